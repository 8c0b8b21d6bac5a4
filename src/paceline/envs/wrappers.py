"""Wrappers: those that the setting `wrapper` names, and what any wrapper hides or changes."""

import inspect
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv

from paceline.envs.adapter import Adapter, AdapterWrapper, StepError
from paceline.envs.names import Factory, FileFactory, find_wrapper, naming_missing_modules
from paceline.envs.source import Source
from paceline.envs.values import layers_of
from paceline.errors import InputError
from paceline.experience import Steps
from paceline.experience.tables import ACT, COST_KEY
from paceline.spaces import MASK_KEY, Layout

_SINGLE, _VECTOR, _SOURCE = "a single Gymnasium environment", "a vector environment", "a Source"
_AEC, _PARALLEL = "a PettingZoo AEC environment", "a PettingZoo Parallel environment"
# What each base class of wrappers takes. They are named as text, since PettingZoo is optional.
_TAKES = {
    "gymnasium.core.Wrapper": _SINGLE,
    "gymnasium.vector.vector_env.VectorWrapper": _VECTOR,
    "pettingzoo.utils.wrappers.base.BaseWrapper": _AEC,
    "pettingzoo.utils.wrappers.base_parallel.BaseParallelWrapper": _PARALLEL,
}
# The beginnings of the names of standard wrappers. These sum several steps' rewards, and keep one's info.
_FRAME_SKIPS = ("RepeatAction", "MaxAndSkipObservation", "AtariPreprocessing", "FrameSkip", "frame_skip")
# These pass on a mask in the observation, but not as that of the present step.
_MASK_SHIFTERS = ("FrameStackObservation", "DelayObservation")
_STATISTICS = ("obs_rms", "return_rms", "ret_rms")
_GIVE_A_MASK = f"give the mask as info[{MASK_KEY!r}]"


@dataclass(frozen=True)
class NamedWrapper:
    name: str
    """It finds the wrapper again from any folder."""
    function: Factory

    @staticmethod
    def find(name: str) -> "NamedWrapper":
        function, name = find_wrapper(name)
        wrapper = NamedWrapper(name, function)
        wrapper._check_signature()
        return wrapper

    def wrap(self, env: Any) -> Any:
        function, kind = self._loaded(), _kind_of(env)
        bases = [f"{base.__module__}.{base.__name__}" for base in getattr(function, "__mro__", ())]
        takes = next((_TAKES[base] for base in bases if base in _TAKES), kind)
        if takes != kind:
            hint = " Use one from gymnasium.wrappers.vector, or leave vector off." if kind == _VECTOR else ""
            raise InputError(f"The wrapper {self.name} takes {takes}, but this is {kind}.{hint}")
        with naming_missing_modules(self.name):
            return function(env)

    def _loaded(self) -> Factory:
        return self.function.load() if isinstance(self.function, FileFactory) else self.function

    def _check_signature(self) -> None:
        try:
            signature = inspect.signature(self._loaded())
        except ValueError:  # Some compiled functions have none.
            return
        try:
            signature.bind("env")
        except TypeError as error:
            raise InputError(
                f"The wrapper {self.name} cannot be called with the environment alone: {error}. "
                "Name a function that takes the environment and passes the other arguments."
            ) from None


def _kind_of(env: Any) -> str:
    if isinstance(env, Source):
        return _SOURCE
    if isinstance(env, gymnasium.vector.VectorEnv):
        return _VECTOR
    if callable(env.action_space):
        return _AEC if hasattr(env, "agent_iter") else _PARALLEL
    return _SINGLE


def running_normalizer(env: Any) -> str | None:
    """The name of a wrapper whose statistics change as the environment is played, or None."""
    for layer in layers_of(env):
        own = getattr(layer, "__dict__", {})
        kinds = {type(each).__name__ for each in own.values()}
        if own.keys() & _STATISTICS or "RunningMeanStd" in kinds:
            # Gymnasium's switch, or else that of Stable-Baselines3 and its imitators.
            if getattr(layer, "update_running_mean", own.get("training", True)):
                return type(layer).__name__
        elif isinstance(layer, AsyncVectorEnv):  # Its copies are in other processes.
            has_switch = all(layer.call("has_wrapper_attr", "update_running_mean"))
            if has_switch and any(layer.get_attr("update_running_mean")):
                return "NormalizeObservation or NormalizeReward"
    return None


def refuse_hidden_costs(env: Any) -> None:
    """Raise if a frame skip drops costs. A wrapper of the user's around it may be what reports them."""
    for layer in layers_of(env):
        if (name := type(layer).__name__).startswith(_FRAME_SKIPS):
            raise InputError(
                f"The wrapper {name} keeps only the last info[{COST_KEY!r}] of the steps that it joins, so "
                "cost_limit would miss the others. Repeat actions in the environment, and sum their costs."
            )
        if not type(layer).__module__.startswith(("gymnasium.", "pettingzoo.", "supersuit.")):
            return


def hidden_mask(env: Any) -> str | None:
    """A message about a mask that the environment has and its adapter does not read, or None."""
    if isinstance(env, Source):
        return None
    if _kind_of(env) in (_AEC, _PARALLEL) and hasattr(getattr(env, "unwrapped", env), "action_masks"):
        return f"action_masks() is not read with several agents. Instead, {_GIVE_A_MASK}"
    for wrapper, inner in pairwise(layers_of(env)):
        (outer_space, _), (space, actions) = _spaces_of(wrapper), _spaces_of(inner)
        if not _has_mask(space) or actions != _spaces_of(env)[1]:  # It is no mask of the policy's actions.
            continue
        name = type(wrapper).__name__
        if not _has_mask(outer_space):
            return (
                f"The wrapper {name} hides the observation's {MASK_KEY!r}, so illegal actions would be "
                f"played. Leave it out, since Paceline reads a Dict as it is, or {_GIVE_A_MASK}"
            )
        if name.startswith(_MASK_SHIFTERS) and getattr(wrapper, "delay", None) != 0:
            raise InputError(
                f"The wrapper {name} gives earlier steps' {MASK_KEY!r} in the observation. To stack frames, "
                f"use the setting frame_stack. Otherwise, {_GIVE_A_MASK} and not in the observation."
            )
    return None


def _spaces_of(layer: Any) -> tuple[Any, Any]:
    """The observation and action spaces of one copy or of the first agent. None where they are unknown."""
    with suppress(AttributeError, LookupError, TypeError):
        if isinstance(layer, gymnasium.vector.VectorEnv):
            return layer.single_observation_space, layer.single_action_space
        if not callable(layer.action_space):
            return layer.observation_space, layer.action_space
        agent = layer.possible_agents[0]
        return layer.observation_space(agent), layer.action_space(agent)
    return None, None


def _has_mask(space: Any) -> bool:
    return isinstance(space, gymnasium.spaces.Dict) and MASK_KEY in space.spaces


class RequiredMasks(AdapterWrapper):
    """Refuses a decision without a mask. Only a step shows whether a hidden one also comes in `info`."""

    def __init__(self, inner: Adapter, problem: str) -> None:
        super().__init__(inner)
        self._problem = problem

    def layout_of(self, agent: str) -> Layout:
        return self._inner.layout_of(agent)

    def receive(self) -> Steps:
        steps = self._inner.receive()
        for env, slot, status, masked in steps.events[["env", "slot", "status", "masked"]][
            : steps.count
        ].tolist():
            if status == ACT and not masked and self.layout_of(steps.agents.get(slot, "")).action.logits:
                raise StepError(self._problem, env)
        return steps
