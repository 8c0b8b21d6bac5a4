"""Probes that inspect what an environment returns, before Paceline copies it."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.envs.source import Source
from paceline.training.diagnostics.copies import InspectedEnvFactory
from paceline.training.diagnostics.findings import Findings


@dataclass(frozen=True)
class ProbedEnvFactory(InspectedEnvFactory):
    """Makes environments that add to `findings` while they are played."""

    def make(self, index: int = 0, count: int = 1, seed: int = 0) -> Any:
        env = super().make(index, count, seed)
        if not isinstance(env, Source) and hasattr(env, "__dict__"):
            probe = _Probe(self.findings)
            if hasattr(env, "agent_iter"):
                vars(env).update(observe=probe.wrap(env.observe, whole=True))
            else:
                vars(env).update(reset=probe.wrap(env.reset), step=probe.wrap(env.step))
        return env


class _Probe:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._returned: deque[list[tuple[Any, Any]]] = deque(maxlen=4)

    def wrap(self, method: Callable[..., Any], whole: bool = False) -> Callable[..., Any]:
        """The method returns an observation: as its `whole` result, or first in a tuple."""

        def watched(*arguments: Any, **keywords: Any) -> Any:
            result = method(*arguments, **keywords)
            if whole:
                self._inspect(result)
            elif isinstance(result, tuple) and result:
                self._inspect(result[0])
            return result

        return watched

    def _inspect(self, observation: Any) -> None:
        if any(array.tobytes() != content for each in self._returned for array, content in each):
            self._findings.warn(
                "changed_in_place",
                "An observation was changed in place after it had been returned. Paceline copies it in time, "
                "but wrappers that keep observations see the wrong ones. Return a copy.",
            )
        self._returned.append([(array, array.tobytes()) for array in _arrays(observation)])


def _arrays(value: Any) -> Iterator[Any]:
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, Mapping):
        yield from _arrays(list(value.values()))
    elif isinstance(value, tuple | list):
        for each in value:
            yield from _arrays(each)
