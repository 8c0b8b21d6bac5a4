"""The interface through which the collector steps every kind of environment."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from paceline.envs.claims import Claim
from paceline.envs.steps import Steps
from paceline.errors import EnvError
from paceline.spaces import Array, Layout, ObservationOptions, Space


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
    claim: Claim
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
        self.claim.close()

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
