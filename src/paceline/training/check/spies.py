"""Faults that show only in the environment's own objects, before Paceline copies what they return."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.envs.source import Source
from paceline.training.diagnostics.copies import InspectedRecipe
from paceline.training.diagnostics.findings import Findings
from paceline.training.diagnostics.spaces import check_mask_keys


@dataclass(frozen=True)
class SpiedRecipe(InspectedRecipe):
    """Makes environments that add to `findings` while they are played."""

    def make(self, index: int = 0, count: int = 1, seed: int = 0) -> Any:
        env = super().make(index, count, seed)
        if not isinstance(env, Source) and hasattr(env, "__dict__"):
            spy = _Spy(self.findings)
            for name in ("observe",) if hasattr(env, "agent_iter") else ("reset", "step"):
                vars(env)[name] = spy.watching(getattr(env, name), whole=name == "observe")
        return env


class _Spy:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._returned: deque[list[tuple[Any, Any]]] = deque(maxlen=4)

    def watching(self, method: Callable[..., Any], whole: bool) -> Callable[..., Any]:
        """The method returns an observation: as its `whole` result, or first in a tuple that ends in info."""

        def watched(*arguments: Any, **keywords: Any) -> Any:
            result = method(*arguments, **keywords)
            if whole:
                self._look_at(result, None)
            elif isinstance(result, tuple) and result:
                self._look_at(result[0], result[-1])
            return result

        return watched

    def _look_at(self, observation: Any, info: Any) -> None:
        if any(array.tobytes() != content for each in self._returned for array, content in each):
            self._findings.warn(
                "changed_in_place",
                "An observation was changed in place after it had been returned. Paceline copies it in time, "
                "but wrappers that keep observations see the wrong ones. Return a copy.",
            )
        self._returned.append([(array, array.tobytes()) for array in _arrays(observation)])
        check_mask_keys({*_keys(observation), *_keys(info)}, self._findings)


def _arrays(value: Any) -> Iterator[Any]:
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _arrays(each)


def _keys(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield key
            yield from _keys(each)
