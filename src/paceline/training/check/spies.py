"""Faults that show only in the environment's own objects, before Paceline copies what they return."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paceline.envs.recipe import Recipe
from paceline.envs.source import Source
from paceline.spaces import MASK_KEY
from paceline.training.check.findings import Findings

_NORMALISERS = ("NormalizeObservation", "NormalizeReward", "VecNormalize")
_STATISTICS = {"obs_rms", "return_rms", "ret_rms"}
_OTHER_MASK_KEYS = ("action_masks", "legal_actions", "legal_moves", "valid_actions", "avail_actions")


@dataclass(frozen=True)
class SpiedRecipe(Recipe):
    """Makes environments that add to `findings` while they are played."""

    findings: Findings = field(default_factory=Findings)

    def make(self, index: int = 0, count: int = 1, seed: int = 0) -> Any:
        env = super().make(index, count, seed)
        for layer in _layers(env):
            if type(layer).__name__ in _NORMALISERS or _STATISTICS & getattr(layer, "__dict__", {}).keys():
                self.findings.warn(
                    "normalising_wrapper",
                    f"The wrapper {type(layer).__name__} keeps statistics that are not saved, so the policy "
                    "would act differently once loaded. Remove it: Paceline normalises and saves its own.",
                )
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
        keys = {*_keys(observation), *_keys(info)}
        for key in _OTHER_MASK_KEYS if MASK_KEY not in keys else ():
            if key in keys:
                self._findings.warn(
                    "mask_ignored", f"{key!r} looks like an action mask, but only {MASK_KEY!r} is applied."
                )


def _layers(env: Any) -> Iterator[Any]:
    """The environment and all that it wraps, with the first of a vector's."""
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        yield env
        own = getattr(env, "__dict__", {})
        inner = [own[name] for name in ("env", "aec_env", "venv", "envs") if name in own]
        env = next((each[0] if isinstance(each, list) and each else each for each in inner), None)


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
