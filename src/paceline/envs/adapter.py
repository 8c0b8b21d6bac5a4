"""The interface through which the collector steps every kind of environment, and the facts about one."""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from paceline.envs.leases import EnvLease
from paceline.envs.steps import ACT, SOLO_AGENT, Steps
from paceline.errors import EnvError, InputError
from paceline.spaces import LARGEST_STATE, Array, Layout, ObservationOptions, Space

_DISCOVERY_STEPS = 200

# Seeding an ordinary environment takes some tens of microseconds, far from both bounds.
_SLOW_SECONDS = 0.01
_SLOW_RATIO = 4
_ATTEMPTS = 3


@dataclass(frozen=True)
class AdapterOptions:
    """What the collector needs from an adapter besides observations, rewards and endings."""

    infos: bool = False
    state: bool = False
    horizon: int | None = None
    roster: tuple[str, ...] = ()
    seed_once: bool = False
    """Whether only an environment's first reset gets a seed, because seeding it is slow."""


class StepError(EnvError):
    """Invalid data from one environment. The collector adds the episode and the step to the message."""

    def __init__(self, problem: object, env: int = 0, agent: str | None = None) -> None:
        super().__init__(str(problem).removesuffix("."))
        self.env, self.agent = env, agent


class Adapter(ABC):
    """Numbered environments that are reset and sent actions, and report back when they are ready."""

    num_envs: int
    layout: Layout
    """The spaces of a single-agent environment."""
    time_limit: int | None = None
    lockstep = False
    """True if no environment can step until all that are in an episode have their actions."""
    restartable = True
    """False if an environment cannot be reset in the middle of an episode."""
    batched = True
    """False for separate environments, each with a reset seed of its own."""
    compiled = False
    """True if one kernel steps all environments, and no Python code of the user's runs."""
    compilable = False
    """True for `CompiledEnv` and its kin, even where they run as Python."""
    multi_agent = False
    agents_apart = False
    """True if agents that share a world each have an environment, and so episodes, of their own."""
    godot_logits: bool | None = None
    """For a Godot game, whether its plugin reads logits from an exported model."""
    turn_based = False
    roster: tuple[str, ...] = ()
    needs_costs = False
    """True under a `cost_limit`, where a cost that cannot be read is an error."""
    progress = 0
    """Counts environment steps, so that a slow `receive` is not mistaken for a hang."""
    adapter_options = AdapterOptions()
    lease: EnvLease
    """Marks the environments as in use, and closes them. Set by `EnvFactory.open`."""
    _steps: Steps

    @abstractmethod
    def reset(self, envs: Array, seeds: Array, options: dict[str, Any] | None) -> None:
        """Begin a new episode in these environments. A later `receive` reports their first observations."""

    @abstractmethod
    def send(self, envs: Array, actions: Any) -> None:
        """Take these environments' actions, stacked leaf by leaf and in bounds. `envs` is reused."""

    @abstractmethod
    def receive(self) -> Steps:
        """Report on any of the environments that were reset or sent an action."""

    def receive_with_infos(self) -> Steps:
        """`receive`, keeping each event's `info` whatever the options say."""
        kept, self._steps.keeps_infos = self._steps.keeps_infos, True
        try:
            return self.receive()
        finally:
            self._steps.keeps_infos = kept

    def close(self) -> None:
        self.lease.close()

    def layout_of(self, agent: str) -> Layout:
        return self.layout

    def configure(self, options: AdapterOptions) -> None:
        """Call this before the first reset."""
        self.adapter_options = options
        self._steps.keeps_infos = options.infos or (options.state and not self.multi_agent)
        self._steps.needs_costs = self.needs_costs
        self._seeded_envs: set[int] = set()

    def _set_spaces(
        self, num_envs: int, observation_space: Space, action_space: Space, options: ObservationOptions
    ) -> None:
        self.num_envs, self.layout = num_envs, Layout.of(observation_space, action_space, options)
        self._steps = Steps(num_envs, self.layout.observation.width, self.layout.action.logits)

    def _reset_seed(self, env: int, seed: int) -> int | None:
        """The seed to pass to this environment's `reset`. Call it once for each reset."""
        if not self.adapter_options.seed_once:
            return seed
        first = env not in self._seeded_envs
        self._seeded_envs.add(env)
        return seed if first else None


class AdapterWrapper(Adapter):
    """Changes the observations of another adapter. A subclass has its own `layout_of` and `receive`."""

    def __init__(self, inner: Adapter) -> None:
        self._inner, self._steps = inner, Steps(0, 0, 0)
        self.num_envs, self.time_limit = inner.num_envs, inner.time_limit
        self.lockstep, self.restartable = inner.lockstep, inner.restartable
        self.batched, self.multi_agent, self.roster = inner.batched, inner.multi_agent, inner.roster
        self.turn_based, self.agents_apart = inner.turn_based, inner.agents_apart
        self.godot_logits = inner.godot_logits

    @property
    def progress(self) -> int:  # type: ignore[override]
        return self._inner.progress

    def configure(self, options: AdapterOptions) -> None:
        self._inner.configure(options)

    def reset(self, envs: Array, seeds: Array, options: dict[str, Any] | None) -> None:
        self._inner.reset(envs, seeds, options)

    def send(self, envs: Array, actions: Any) -> None:
        self._inner.send(envs, actions)

    def _with_own_observations(self, inner: Steps) -> Steps:
        """The inner adapter's events, with this one's array of observations to fill."""
        vars(self._steps).update(vars(inner), observations=self._steps.observations)
        return self._steps


@dataclass(frozen=True)
class EnvInfo:
    layouts: dict[str, Layout]
    """By agent: those of the roster, else those seen in the first steps of an episode."""
    multi_agent: bool = False
    roster: tuple[str, ...] = ()
    state_size: int = 0
    time_limit: int | None = None
    turn_based: bool = False
    batched: bool = False
    compiled: bool = False
    compilable: bool = False
    restartable: bool = False
    agents_apart: bool = False
    godot_logits: bool | None = None

    @property
    def knows_all_agents(self) -> bool:
        return bool(self.roster) or not self.multi_agent

    @property
    def agents_a_step(self) -> int:
        return 1 if self.turn_based or self.agents_apart else len(self.layouts)

    def require_shared_episodes(self, what: str) -> None:
        if self.agents_apart:
            raise InputError(
                f"{what} needs agents that share an episode, and here each has its own. For a Godot game, "
                "add --env-arg autoreset=false."
            )

    def episode_limit(self, horizon: int | None) -> int:
        """The most steps of an episode, or 0 if no limit is known."""
        return min((limit for limit in (self.time_limit, horizon) if limit), default=0)

    @staticmethod
    def of(adapter: Adapter, roster: tuple[str, ...] = (), state: bool = False) -> "EnvInfo":
        """Steps environment 0 if needed, to find the agents (without a roster) or the `state`'s size."""
        if not adapter.multi_agent:
            return EnvInfo(
                {SOLO_AGENT: adapter.layout_of(SOLO_AGENT)},
                state_size=_discover_agents(adapter, (SOLO_AGENT,), True)[1] if state else 0,
                compiled=adapter.compiled,
                compilable=adapter.compilable,
                time_limit=adapter.time_limit,
                batched=adapter.batched,
                restartable=adapter.restartable,
                agents_apart=adapter.agents_apart,
                godot_logits=adapter.godot_logits,
            )
        roster = roster or adapter.roster
        seen, state_size = _discover_agents(adapter, roster, state) if state or not roster else ((), 0)
        layouts = {agent: adapter.layout_of(agent) for agent in roster or seen}
        return EnvInfo(
            layouts,
            True,
            roster,
            state_size,
            adapter.time_limit,
            adapter.turn_based,
            batched=adapter.batched,
            agents_apart=adapter.agents_apart,
            godot_logits=adapter.godot_logits,
            compiled=adapter.compiled,
            compilable=adapter.compilable,
            restartable=adapter.restartable,
        )


def _discover_agents(adapter: Adapter, roster: tuple[str, ...], state: bool) -> tuple[tuple[str, ...], int]:
    adapter.configure(AdapterOptions(state=state, roster=roster))
    adapter.reset(np.zeros(1, np.int64), np.zeros(1, np.int64), None)
    seen: dict[str, None] = {}
    for step in range(1 if roster else _DISCOVERY_STEPS):
        try:
            steps = adapter.receive()
            while not steps.count and not adapter.multi_agent:  # A `Source` may not be ready yet.
                steps = adapter.receive()
        except StepError as error:
            who = f", agent {error.agent!r}" if error.agent else ""
            raise (EnvError if step else InputError)(f"Environment 0{who}, step {step}: {error}.") from None
        events = steps.events[: steps.count]
        seen |= dict.fromkeys(steps.agents.get(slot, SOLO_AGENT) for slot in events["slot"].tolist())
        if roster or events["episode_over"].any():
            break
        for event in np.flatnonzero(events["status"] == ACT):
            codec = adapter.layout_of(steps.agents[events["slot"][event]]).action
            masks = steps.masks[event : event + 1, : codec.logits] | ~events["masked"][event]
            adapter.send(events["slot"][event : event + 1], codec.read_batch(codec.first_legal(masks)))
    state_size = len(steps.states.get(0, ()))
    if state_size > LARGEST_STATE:
        raise InputError(
            f"state() has {state_size} numbers, and mappo's critic takes at most {LARGEST_STATE}. "
            "Return a smaller state from a wrapper, or use ippo."
        )
    return tuple(seen), state_size


def seeding_is_slow(adapter: Adapter) -> bool:
    """Whether, three times in a row, a seeded reset takes over 10 ms and four times an unseeded one.

    This resets environment 0, usually once, so pass an adapter that is not in use.
    """
    with suppress(Exception):  # A real error recurs in training, which reports it with its context.
        separate = not (adapter.batched or adapter.compiled)
        return separate and all(_is_slow_with(adapter, seed) for seed in range(_ATTEMPTS))
    return False


def _is_slow_with(adapter: Adapter, seed: int) -> bool:
    adapter.configure(AdapterOptions(seed_once=True))  # Only the next reset gets the seed.
    seeded = _time_reset(adapter, seed)
    # A second try keeps one pause of the machine from hiding the difference.
    return seeded > _SLOW_SECONDS and any(_SLOW_RATIO * _time_reset(adapter, seed) < seeded for _ in range(2))


def _time_reset(adapter: Adapter, seed: int) -> float:
    started = perf_counter()
    adapter.reset(np.zeros(1, np.int64), np.array([seed]), None)
    adapter.receive()
    return perf_counter() - started
