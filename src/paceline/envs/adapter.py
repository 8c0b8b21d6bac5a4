"""The interface through which the collector steps every kind of environment, and the facts about one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

import numpy as np

from paceline.envs.leases import EnvLease
from paceline.envs.steps import ACT, SOLO_AGENT, Steps
from paceline.errors import EnvError, InputError
from paceline.spaces import LARGEST_STATE, Array, Layout, ObservationOptions, Space
from paceline.spending import spend

_DISCOVERY_STEPS = 200

# Seeding an ordinary environment takes some tens of microseconds, far from both bounds.
_SLOW_SECONDS = 0.01
_SLOW_RATIO = 4
_ATTEMPTS = 3


@dataclass(frozen=True, kw_only=True)
class RolloutOptions:
    """How episodes are played and what is recorded of them. The adapter and the recorder both read this."""

    seed: int = 0
    deterministic: bool = False
    horizon: int | None = None
    stagger: int = 0
    """The number of steps over which the ends of first episodes are spread."""
    roster: tuple[str, ...] = ()
    team_reward: bool = False
    teams: Callable[[str], str] | None = None
    """Each agent's side, if `team_reward` is shared within sides and not among all."""
    chunk_length: int = 1
    history_length: int = 0
    """How many of an episode's actions are kept for replay."""
    state: bool = False
    """Whether to read the global state."""
    infos: bool = False
    """Whether to read each step's `info`."""
    log_info: tuple[str, ...] = ()
    record_infos: bool = False
    record_extras: bool = False
    seed_once: bool = False
    """Whether only an environment's first reset gets a seed, because seeding it is slow."""
    purpose: str | None = "checks"
    """What the steps are counted as. None leaves that to whoever receives the rollouts."""


class StepError(EnvError):
    """Invalid data from one environment. The collector adds the episode and the step to the message."""

    def __init__(self, problem: object, env: int = 0, agent: str | None = None) -> None:
        super().__init__(str(problem).removesuffix("."))
        self.env, self.agent = env, agent


@dataclass(frozen=True)
class EnvInfo:
    """The facts about an environment that policies, collectors and defaults depend on.

    An adapter declares them as its `info`, but for `layouts` and `state_size`. Those depend on the run's
    settings and may take steps to find, so `EnvInfo.of` adds them.
    """

    layouts: dict[str, Layout] = field(default_factory=dict)
    """By agent: those of the roster, else those seen in the first steps of an episode."""
    multi_agent: bool = False
    roster: tuple[str, ...] = ()
    """The names of all agents, if they are known in advance."""
    state_size: int = 0
    """The size of the global state, or 0 if there is none or it was not asked for."""
    time_limit: int | None = None
    turn_based: bool = False
    batched: bool = False
    """False for separate environments, each with a reset seed of its own."""
    compiled: bool = False
    """True if the adapter is a `CompiledAdapter`: one kernel steps all environments."""
    compilable: bool = False
    """True for `CompiledEnv` and its multi-agent forms, even where they run as Python."""
    restartable: bool = False
    """Whether an environment can be reset in the middle of an episode."""
    agents_apart: bool = False
    """True if agents that share a world each have an environment, and so episodes, of their own."""
    godot_logits: bool | None = None
    """For a Godot game, whether its plugin reads logits from an exported model."""
    has_critic_keys: bool = False
    """Whether its rows end with the critic's keys. For a policy that only acts, they are left blank."""
    lockstep: bool = False
    """True if no environment can step until all that are in an episode have their actions."""
    compute_reward: Callable[..., Any] | None = field(default=None, compare=False)
    """The method of an environment with goals. Only a trainer looks for it."""

    @property
    def knows_all_agents(self) -> bool:
        return bool(self.roster) or not self.multi_agent

    @property
    def has_goals(self) -> bool:
        return self.compute_reward is not None and any(layout.goals for layout in self.layouts.values())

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
        """The maximum length of an episode, or 0 if no limit is known."""
        return min((limit for limit in (self.time_limit, horizon) if limit), default=0)

    @staticmethod
    def of(adapter: "Adapter", roster: tuple[str, ...] = (), state: bool = False) -> "EnvInfo":
        """The adapter's `info` with its layouts, and with `state` the size of its global state.

        This steps environment 0 if the state is asked for, or if there are several agents and no roster.
        """
        info = adapter.info
        agents = (roster or info.roster) if info.multi_agent else (SOLO_AGENT,)
        seen: tuple[str, ...] = ()
        state_size = 0
        if state or not agents:
            seen, state_size = _discover_agents(adapter, agents, state)
        layouts = {agent: adapter.layout_of(agent) for agent in agents or seen}
        return replace(
            info, layouts=layouts, roster=agents if info.multi_agent else (), state_size=state_size
        )


class Adapter(ABC):
    """Numbered environments that are reset and sent actions, and report back when they are ready."""

    num_envs: int
    info: EnvInfo
    """Its `layouts` are empty: use `layout_of`, or `EnvInfo.of`."""
    layout: Layout
    """The spaces of a single-agent environment."""
    needs_costs = False
    """True under a `cost_limit`, where a cost that cannot be read is an error."""
    progress = 0
    """The number of environment steps so far, by which a slow `receive` is told from a hang."""
    options = RolloutOptions()
    lease: EnvLease
    """Marks the environments as in use, and closes them. Set by `EnvFactory.open`."""
    _steps: Steps

    @abstractmethod
    def reset(self, envs: Array, seeds: Array, options: dict[str, Any] | None) -> None:
        """Begin a new episode in these environments. A later `receive` reports their first observations."""

    @abstractmethod
    def send(self, envs: Array, actions: Any) -> None:
        """Accept these environments' actions, stacked leaf by leaf and in bounds. `envs` is reused."""

    @abstractmethod
    def receive(self) -> Steps:
        """Return the events of any environments that were reset or sent an action, and are ready."""

    def receive_with_infos(self) -> Steps:
        """Like `receive`, but keep each event's `info` whatever the options say."""
        kept, self._steps.keeps_infos = self._steps.keeps_infos, True
        try:
            return self.receive()
        finally:
            self._steps.keeps_infos = kept

    def close(self) -> None:
        self.lease.close()

    def layout_of(self, agent: str) -> Layout:
        return self.layout

    def configure(self, options: RolloutOptions) -> None:
        """Set what `receive` must report. Call this before the first reset."""
        self.options = options
        self._steps.keeps_infos = options.infos or (options.state and not self.info.multi_agent)
        self._steps.needs_costs = self.needs_costs
        self._seeded_envs: set[int] = set()

    def _set_spaces(
        self, num_envs: int, observation_space: Space, action_space: Space, options: ObservationOptions
    ) -> None:
        self.num_envs = num_envs
        self.layout = Layout.of(observation_space, action_space, options)
        self._steps = Steps(num_envs, self.layout.observation.width, self.layout.action.logits)

    def _reset_seed(self, env: int, seed: int) -> int | None:
        """The seed to pass to this environment's `reset`. Call it once for each reset."""
        if not self.options.seed_once:
            return seed
        first = env not in self._seeded_envs
        self._seeded_envs.add(env)
        return seed if first else None


class AdapterWrapper(Adapter):
    """An adapter around another adapter. A subclass defines `layout_of` and `receive`."""

    def __init__(self, inner: Adapter) -> None:
        self._inner = inner
        self._steps = Steps(0, 0, 0)
        self.num_envs = inner.num_envs
        self.info = replace(inner.info, compiled=False)  # The fused loop would bypass this wrapper.

    @property
    def progress(self) -> int:  # type: ignore[override]
        return self._inner.progress

    def configure(self, options: RolloutOptions) -> None:
        self._inner.configure(options)

    def reset(self, envs: Array, seeds: Array, options: dict[str, Any] | None) -> None:
        self._inner.reset(envs, seeds, options)

    def send(self, envs: Array, actions: Any) -> None:
        self._inner.send(envs, actions)

    def _with_own_observations(self, inner: Steps) -> Steps:
        """The inner adapter's events, with this one's array of observations to fill."""
        vars(self._steps).update(vars(inner), observations=self._steps.observations)
        return self._steps


def _discover_agents(adapter: Adapter, roster: tuple[str, ...], state: bool) -> tuple[tuple[str, ...], int]:
    adapter.configure(RolloutOptions(state=state, roster=roster))
    adapter.reset(np.zeros(1, np.int64), np.zeros(1, np.int64), None)
    seen: dict[str, None] = {}
    for step in range(1 if roster else _DISCOVERY_STEPS):
        try:
            steps = adapter.receive()
            while not steps.count and not adapter.info.multi_agent:  # A `Source` may not be ready yet.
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
        spend("checks", 1)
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
        separate = not (adapter.info.batched or adapter.info.compiled)
        return separate and all(_is_slow_with(adapter, seed) for seed in range(_ATTEMPTS))
    return False


def _is_slow_with(adapter: Adapter, seed: int) -> bool:
    adapter.configure(RolloutOptions(seed_once=True))  # Only the next reset gets the seed.
    seeded = _time_reset(adapter, seed)
    # A second try keeps one pause of the machine from hiding the difference.
    return seeded > _SLOW_SECONDS and any(_SLOW_RATIO * _time_reset(adapter, seed) < seeded for _ in range(2))


def _time_reset(adapter: Adapter, seed: int) -> float:
    started = perf_counter()
    adapter.reset(np.zeros(1, np.int64), np.array([seed]), None)
    adapter.receive()
    return perf_counter() - started
