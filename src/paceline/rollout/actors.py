"""Actors that need no network."""

import copy
import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from paceline.config.values import checked, count
from paceline.envs import is_env
from paceline.errors import InputError
from paceline.policy import ActionDistribution, Architecture, Policy, network_of
from paceline.policy.actor import Actor, Request, Response
from paceline.policy.kernels import sample_actions
from paceline.spaces import MASK_KEY, MASK_NAMES, Array, Layout, ObservationCodec

Script = Callable[[Any, Any], Any]
"""From an observation and its mask to an action."""


class RandomActor:
    """Uniform over the legal choices and over a Box's bounds, even when asked to be deterministic."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._heads = layout, ActionDistribution(layout.action).heads

    def decide(self, request: Request) -> Response:
        codec, rows = self._layout.action, len(request)
        outputs = np.zeros((rows, codec.outputs), np.float32)
        if codec.num_continuous:
            for row, key in enumerate(request.keys.tolist()):
                outputs[row, codec.logits :] = np.random.default_rng(key).uniform(-1, 1, codec.num_continuous)
        actions, unused = np.empty((rows, codec.width), np.float32), np.empty(rows, np.float32)
        no_noise = np.full(codec.num_continuous, -np.inf, np.float32)
        sample_actions(
            outputs, request.masks, request.keys, np.zeros(rows, bool), no_noise, self._heads, actions, unused
        )
        return Response(actions)


class Controllers:
    """Gives each agent in each episode its own controller, freshly reset. A plain function serves all.

    A controller is a callable object with `reset()`, a method of such an object, or an instance of the class
    `source`. With `lends`, the first in use is `source` itself. The others are copies.
    """

    def __init__(self, source: Any, lends: bool = True) -> None:
        self._source = source
        self._plain = None if has_state(source) else with_optional_argument(source)
        self._idle = [source] if lends and not isinstance(source, type) else []
        self._episodes: dict[int, tuple[int, dict[int, tuple[Any, Script]]]] = {}
        """For each environment: its episode, and by slot a controller and its form with two arguments."""

    def get(self, env: int, episode: int, slot: int) -> Script:
        if self._plain:
            return self._plain
        known, seats = self._episodes.get(env, (None, {}))
        if known != episode:
            self._idle += [controller for controller, _ in seats.values() if _reset_of(controller)]
            seats = {}
            self._episodes[env] = episode, seats
        if slot not in seats:
            controller = self._idle.pop() if self._idle else self._another()
            if reset := _reset_of(controller):
                reset()
            seats[slot] = controller, with_optional_argument(controller)
        return seats[slot][1]

    def _another(self) -> Any:
        source = self._source
        if isinstance(source, type):
            return source()
        problem = f"{_name_of(source)} has reset(), so each agent that plays at a time needs a copy of it"
        advice = "Pass a class that takes no arguments, or give it __deepcopy__."
        try:
            controller = copy.deepcopy(source)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{problem}, and copying failed: {error}. {advice}") from None
        if controller is source:
            raise InputError(f"{problem}, and a function cannot be copied. {advice}")
        return controller


def has_state(script: Any) -> bool:
    """Return whether it is a controller, or a class whose instances are called."""
    if isinstance(script, type):
        return any("__call__" in vars(base) for base in script.__mro__)
    return _reset_of(script) is not None


def _reset_of(script: Any) -> Callable[[], Any] | None:
    owner = script.__self__ if inspect.ismethod(script) else script
    reset = getattr(owner, "reset", None)
    # An environment's own expert is a method of something with `reset`, too.
    if not callable(reset) or isinstance(owner, type) or is_env(owner):
        return None
    try:
        with suppress(ValueError):  # Some compiled functions have no signature.
            inspect.signature(reset).bind()
    except TypeError:  # It needs arguments, so it is for its owner to call.
        return None
    return reset


def _name_of(script: Any) -> str:
    return getattr(script, "__name__", type(script).__name__)


@dataclass(slots=True)
class ScriptRequest(Request):
    """A request with the controller of each row's agent."""

    scripts: list[Script]


@dataclass(frozen=True)
class ScriptedActor:
    """A function or a controller: from one observation, and its mask if it takes one, to an action."""

    source: Any
    layout: Layout
    filtered: bool = False
    """Whether the observations were filtered, after which an integer Box may hold fractions."""

    @cached_property
    def _function(self) -> Script:
        return with_optional_argument(self.source)

    def decide(self, request: Request) -> Response:
        codec, rows = self.layout.observation, request.observations.copy()
        values = codec.read_raw(rows, True) if self.filtered else codec.read_batch(rows)
        observations = observations_for_script(codec, values, request.masks)
        scripts = request.scripts if isinstance(request, ScriptRequest) else [self._function] * len(request)
        chosen = [
            script(observation, mask)
            for script, observation, mask in zip(scripts, observations, request.masks.copy(), strict=True)
        ]
        name, action = _name_of(self.source), self.layout.action
        try:
            actions = np.array([action.encode(each) for each in chosen])
        except InputError as error:
            raise InputError(f"The function {name} returned an invalid action: {error}") from None
        if not request.masks.all() and (fault := action.find_mask_fault(request.masks, actions)):
            raise InputError(
                f"The function {name} returned the action {chosen[fault[0]]!s:.60}, which action_mask "
                "forbids. A function gets the mask if it has a second parameter, mask."
            )
        return Response(actions)


def observations_for_script(codec: ObservationCodec, stacked: Any, masks: Array) -> list[Any]:
    """Return each observation as the environment gave it, with its mask if that was inside."""
    observations = codec.unstack(stacked)
    if not codec.has_mask:
        return list(observations)
    return [each | {MASK_KEY: mask.astype(np.int8)} for each, mask in zip(observations, masks, strict=True)]


def as_actor(policy: Any, layout: Layout, name: str) -> Actor:
    """Convert a Policy, an Actor, "random", a function of the observation or a controller to an Actor."""
    if isinstance(policy, str) and policy == "random":
        return RandomActor(layout)
    if isinstance(policy, Policy):  # The recorder has checked its requests already.
        return network_of(policy)
    if isinstance(policy, type) and hasattr(policy, "decide"):
        raise InputError(f"The policy {name!r} is the class {policy.__name__}. Pass an instance of it.")
    if hasattr(policy, "decide"):
        checked(f"memory_size of the policy {name!r}", count(0), getattr(policy, "memory_size", 0))
        return policy
    if isinstance(policy, type) and hasattr(policy, "reset") and not has_state(policy):
        raise InputError(f"The controller {policy.__name__} needs a method __call__(self, observation).")
    if callable(policy):
        return ScriptedActor(policy, layout)
    raise InputError(
        f"The policy {name!r} must be a Policy, an Actor, a function or 'random', not {policy!r:.60}."
    )


def architecture_of(policy: Any) -> Architecture | None:
    """Return the architecture of a Policy or of any actor with a `snapshot`, else None."""
    return getattr(getattr(policy, "snapshot", None), "architecture", None)


def with_optional_argument(
    function: Callable[..., Any], names: str = MASK_NAMES
) -> Callable[[Any, Any], Any]:
    """Make a user's function of one or two arguments callable with two.

    An optional parameter gets the second only if it defaults to None and its whole name matches `names`.
    """
    try:
        others = list(inspect.signature(function).parameters.values())[1:]
    except (TypeError, ValueError):
        others = []
    if others and others[0].default is others[0].empty and others[0].kind <= others[0].POSITIONAL_OR_KEYWORD:
        return function
    for parameter in others:
        by_keyword = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        is_open = parameter.default is None or parameter.default is parameter.empty
        if by_keyword and is_open and re.fullmatch(names, parameter.name):
            keyword = parameter.name
            return lambda first, second: function(first, **{keyword: second})
    return lambda first, _: function(first)
