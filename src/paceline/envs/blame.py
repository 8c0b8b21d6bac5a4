"""Finding the environment at fault when a whole batch of results was refused."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from paceline.envs.adapter import StepError
from paceline.envs.infos import info_of
from paceline.envs.values import as_flag, as_reward
from paceline.errors import InputError
from paceline.spaces import Layout


def blame(error: Exception, envs: Sequence[int], layout: Layout, **columns: Any) -> StepError:
    """`error` for the first of `envs` whose entry in `columns` is invalid alone, else for the first."""
    row = np.zeros(layout.observation.width, np.float32)
    readers: dict[str, Callable[[Any], object]] = {
        "observations": partial(layout.observation.write, row=row),
        "rewards": as_reward,
        "terminated": partial(as_flag, name="terminated"),
        "truncated": partial(as_flag, name="truncated"),
        "masks": layout.action.encode_masks,
    }
    if isinstance(columns.get("observations"), tuple) and not layout.observation.nested:
        columns["observations"] = list(columns["observations"])  # As Gymnasium batches a Sequence.
    for name, values in columns.items():
        for env, entry in zip(envs, _entries(values, len(envs)), strict=False):
            try:
                readers[name](entry)
            except InputError:
                return StepError(error, env)
    return StepError(error, envs[0] if envs else 0)


def _entries(values: Any, count: int) -> list[Any]:
    """Each environment's entry, or none if `values` is not a list, an array or a dict of those."""
    if isinstance(values, Mapping):
        return [info_of(values, index, count) for index in range(count)]
    listed = isinstance(values, list) or getattr(values, "ndim", None)
    return list(values) if listed and len(values) == count else []
