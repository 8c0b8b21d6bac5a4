"""Wrappers: those that the setting `wrapper` names, and what any wrapper hides or changes."""

import inspect
import re
from collections.abc import Set
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import gymnasium
from gymnasium.spaces import Box
from gymnasium.vector import AsyncVectorEnv

from paceline.envs.adapter import Adapter, AdapterWrapper, StepError
from paceline.envs.introspection import layers_of
from paceline.envs.names import Factory, FileFactory, find_wrapper, naming_missing_modules
from paceline.envs.source import Source
from paceline.envs.steps import ACT, COST_KEY, SOLO_AGENT, Steps
from paceline.errors import InputError
from paceline.spaces import MASK_KEY, MASK_NAMES, ActionCodec, Layout, is_list, leaves

_SINGLE, _VECTOR, _SOURCE = "a single Gymnasium environment", "a vector environment", "a Source"
_AEC, _PARALLEL = "a PettingZoo AEC environment", "a PettingZoo Parallel environment"
# The kind of environment that each base class of wrappers takes. By name, since PettingZoo is optional.
_TAKES = {
    "gymnasium.core.Wrapper": _SINGLE,
    "gymnasium.vector.vector_env.VectorWrapper": _VECTOR,
    "pettingzoo.utils.wrappers.base.BaseWrapper": _AEC,
    "pettingzoo.utils.wrappers.base_parallel.BaseParallelWrapper": _PARALLEL,
}
# Prefixes of the names of standard wrappers. Frame skips sum several steps' rewards, and keep one's info.
_FRAME_SKIPS = ("RepeatAction", "MaxAndSkipObservation", "AtariPreprocessing", "FrameSkip", "frame_skip")
# These play an action again on a step whose mask may forbid it.
_REPEATERS = (*_FRAME_SKIPS, "StickyAction", "sticky_actions")
# These put an earlier step's mask in the observation.
_MASK_SHIFTERS = ("FrameStackObservation", "DelayObservation")
_STATISTICS = ("obs_rms", "return_rms", "ret_rms")
_GIVE_A_MASK = f"give the mask as info[{MASK_KEY!r}]"


@dataclass(frozen=True)
class NamedWrapper:
    name: str
    """A name for the wrapper that works from any folder."""
    function: Factory

    @staticmethod
    def find(name: str) -> "NamedWrapper":
        function, name = find_wrapper(name)
        wrapper = NamedWrapper(name, function)
        wrapper._check_signature()
        return wrapper

    def wrap(self, env: Any) -> Any:
        function = self._loaded()
        kind = _kind_of(env)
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
        kinds = {type(value).__name__ for value in own.values()}
        if own.keys() & _STATISTICS or "RunningMeanStd" in kinds:
            # Gymnasium's switch, or else that of Stable-Baselines3 and its imitators.
            if getattr(layer, "update_running_mean", own.get("training", True)):
                return type(layer).__name__
        elif isinstance(layer, AsyncVectorEnv):  # Its copies are in other processes.
            has_switch = all(layer.call("has_wrapper_attr", "update_running_mean"))
            if has_switch and any(layer.get_attr("update_running_mean")):
                return "NormalizeObservation or NormalizeReward"
    return None


def inspected_layers(env: Any) -> list[Any]:
    """The environment's layers, including those inside an `AsyncVectorEnv` if they may hide something.

    Its processes can send their wrappers' names, but not the spaces between them. So one more copy is made
    and closed here, as Gymnasium does to read the spaces.
    """
    layers = list(layers_of(env))
    if isinstance(batch := layers[-1], AsyncVectorEnv):
        is_discrete = not all(
            isinstance(leaf, Box) for _, leaf in leaves(batch.single_action_space, "action")
        )
        observes = is_discrete and batch.call("has_wrapper_attr", "observation")[0]
        if observes or re.search("|".join(_REPEATERS + _MASK_SHIFTERS), batch.call("__str__")[0]):
            # A simulator may allow no further copy.
            with suppress(Exception), closing(batch.env_fns[0]()) as copy:
                layers += layers_of(copy)
    return layers


def refuse_hidden_costs(layers: list[Any]) -> None:
    """Raise if a frame skip drops costs, unless a wrapper of the user's around it may report them."""
    for layer in layers:
        if (name := type(layer).__name__).startswith(_FRAME_SKIPS):
            raise InputError(
                f"The wrapper {name} keeps only the last info[{COST_KEY!r}] of the steps that it joins, so "
                "cost_limit would miss the others. Repeat actions in the environment, and sum their costs."
            )
        step = getattr(type(layer), "step", None)
        if not getattr(step, "__module__", "").startswith(("gymnasium.", "pettingzoo.", "supersuit.")):
            return


def repeated_actions(layers: list[Any]) -> str | None:
    """A message about a wrapper that would break a mask by repeating the policy's actions, or None."""
    for layer in layers:
        name = type(layer).__name__
        if name.startswith(_REPEATERS) and _spaces_of(layer)[1] == _spaces_of(layers[0])[1]:
            return (
                f"The wrapper {name} repeats an action on steps whose {MASK_KEY!r} may forbid it. Leave it "
                "out, or repeat actions in the environment while they are legal"
            )
    return None


def hidden_mask(layers: list[Any]) -> str | None:
    """A message about a mask that the environment has and its adapter does not read, or None."""
    if isinstance(env := layers[0], Source):
        return None
    if _kind_of(env) in (_AEC, _PARALLEL) and hasattr(getattr(env, "unwrapped", env), "action_masks"):
        return f"action_masks() is not read with several agents. Instead, {_GIVE_A_MASK}"
    for wrapper, inner in pairwise(layers):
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


class MaskGuard(AdapterWrapper):
    """Raises for a decision without a mask if one is `required`, and otherwise for one with a mask.

    Only a step shows whether `info` has a mask.
    """

    def __init__(self, inner: Adapter, problem: str, required: bool) -> None:
        super().__init__(inner)
        self._problem = problem
        self._required = required

    def layout_of(self, agent: str) -> Layout:
        return self._inner.layout_of(agent)

    def receive(self) -> Steps:
        steps = self._inner.receive()
        if self._required or steps.annotated:
            events = steps.events[: steps.count]
            for event in events[(events["status"] == ACT) & (events["masked"] != self._required)]:
                if self.layout_of(steps.agents.get(event["slot"], SOLO_AGENT)).action.logits:
                    raise StepError(self._problem, int(event["env"]))
        return steps


class MaskNameCheck(AdapterWrapper):
    """Raises if the first observation or info has an action mask under another name than `action_mask`."""

    def __init__(self, inner: Adapter) -> None:
        super().__init__(inner)
        self._checked = False

    def layout_of(self, agent: str) -> Layout:
        return self._inner.layout_of(agent)

    def receive(self) -> Steps:
        if self._checked:
            return self._inner.receive()
        steps = self._inner.receive_with_infos()
        for index, event in enumerate(steps.events[: steps.count]):
            layout = self.layout_of(steps.agents.get(event["slot"], SOLO_AGENT))
            if event["status"] != ACT or event["masked"] or not layout.action.logits:
                continue
            row = steps.observations[index : index + 1]
            parts = {part.path[-1]: part.view(row)[0] for part in layout.observation.parts if part.path}
            for key, value in [*parts.items(), *steps.infos.get(index, {}).items()]:
                if re.fullmatch(MASK_NAMES, str(key)) and _gives_actions(value, layout.action):
                    raise StepError(
                        f"{key!r} looks like an action mask, but Paceline applies only {MASK_KEY!r}, at the "
                        "top of the observation or in info. Give that too, with 1 for each legal action",
                        int(event["env"]),
                    )
        if not steps.keeps_infos:
            steps.infos = {}
        self._checked = True
        return steps


def _gives_actions(value: Any, codec: ActionCodec) -> bool:
    """Whether it is a mask for this action space, or a list of different actions from it."""
    with suppress(InputError):
        if codec.encode_masks(value).any():
            return True
    with suppress(InputError):
        if is_list(value) or isinstance(value, Set):
            return 0 < len(value) == len({codec.encode(action).tobytes() for action in value})
    return False
