"""The learner as a part that is used alone."""

import logging
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from gymnasium import spaces

from paceline.config import Config
from paceline.config.values import checked, count
from paceline.errors import ClosedError, InputError, PacelineError, suggest
from paceline.experience.buffer import Buffer, as_experience
from paceline.experience.experience import Experience
from paceline.experience.recorder import SOLO_AGENT
from paceline.experience.segment import Segment
from paceline.experience.trajectory import Trajectory
from paceline.policy.architecture import Architecture
from paceline.policy.policy import Policy
from paceline.policy.snapshot import Snapshot
from paceline.sampling.mapping import SHARED_POLICY, SOLO_POLICY, look_up, stem
from paceline.spaces import Layout
from paceline.spaces.codec import Space
from paceline.training.core import LearnerCore, UpdateResult, UserNetworks
from paceline.training.defaults import with_defaults
from paceline.training.footprint import check_fits, estimate
from paceline.training.unused_settings import (
    FOLLOW_SPACES,
    unused_by_learner,
    unused_by_networks,
    warn_of_unused,
)

_log = logging.getLogger("paceline")

DEFAULT_LAG = 2
"""Where acting goes on during updates by nature, some lag must be allowed."""


class Learner:
    """Trains policies from trajectories, with no environment in sight. It is thread-safe.

    The spaces are those of every agent that is not registered with its own. With the algorithm ppo there is
    one policy, and the agent "agent" is registered already. mappo needs the `state_space`, a Box.

    An update is due at `update_episodes` episodes if that is given, else at `update_steps` steps, which
    defaults to num_envs × rollout_steps. A falling learning rate reaches 0 at `config.steps` trained steps.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        config: Config | None = None,
        *,
        state_space: spaces.Box | None = None,
        update_steps: int | None = None,
        update_episodes: int | None = None,
        encoder: Any = None,
        actor: Any = None,
        critic: Any = None,
        loss: Callable[..., Any] | None = None,
    ) -> None:
        if not isinstance(config, Config | None):
            raise InputError(f"config must be a paceline.Config, not {config!r:.60}.")
        config = given = config or Config()
        self._layout = Layout.of(observation_space, action_space)
        several = config.algo not in (None, "ppo")
        self.config = config = with_defaults(
            config, [self._layout], multi_agent=several, time_limit=None, max_lag=DEFAULT_LAG
        )
        if config.algo == "mappo" and not isinstance(state_space, spaces.Box):
            raise InputError(
                f"mappo's critic sees a global state. Pass its Box as state_space, not {state_space}."
            )
        if config.agent_identity and not config.roster:
            raise InputError("agent_identity needs the setting roster, a list of all agents.")
        self._state_size = math.prod(state_space.shape) if state_space and config.algo == "mappo" else 0
        default_steps = (config.num_envs or 1) * (config.rollout_steps or 1)
        self._update_steps = checked(
            "update_steps", count(), default_steps if update_steps is None else update_steps
        )
        self._update_episodes = (
            None if update_episodes is None else checked("update_episodes", count(), update_episodes)
        )
        capacity = 1_000_000 if update_episodes else self._update_steps * ((config.max_lag or 0) + 2)
        self._core = LearnerCore(config, UserNetworks(encoder, actor, critic, loss), capacity)
        self._seats: dict[str, str] = {}
        self._lock = threading.RLock()
        self._background = ThreadPoolExecutor(1, "paceline-learner")
        self._running: Future[UpdateResult] | None = None
        self._steps_done = 0
        self._closed = False
        self.metrics: dict[str, dict[str, float]] = {}
        """Those of the update that was applied last, by policy."""
        architecture = self._architecture(SHARED_POLICY if several else SOLO_POLICY, self._layout)
        _check_frames(architecture)
        if several:
            self._check_memory(architecture)
            self._core.choice(SHARED_POLICY).build(architecture)
        else:
            self._core.networks.check_names({SOLO_POLICY: None})
            self.register(SOLO_AGENT)
        # Agents that are registered later may have other spaces.
        reasons = unused_by_networks(config, [architecture])
        reasons = {name: each for name, each in reasons.items() if not several or name not in FOLLOW_SPACES}
        warn_of_unused(given, reasons | unused_by_learner(given, bool(update_steps or update_episodes)))
        if update_steps and update_episodes:
            _log.warning("update_steps has no effect beside update_episodes.")
        if state_space is not None and not self._state_size:
            _log.warning("state_space has no effect unless the setting algo is mappo.")

    @property
    def version(self) -> int:
        return self._core.version

    @property
    def due(self) -> bool:
        """Whether there is enough for an update, and the one before has been applied."""
        buffers = list(self._core.buffers.values())
        if self._update_episodes:
            enough = sum(buffer.episodes for buffer in buffers) >= self._update_episodes
        else:
            enough = sum(buffer.steps for buffer in buffers) >= self._update_steps
        return self._running is None and (enough or any(buffer.full for buffer in buffers))

    def register(
        self,
        agent: str | int,
        policy: str | None = None,
        *,
        observation_space: Space | None = None,
        action_space: Space | None = None,
    ) -> str:
        """Give an agent key its policy, which is made if it is new. Returns the policy's name.

        Without `policy`, the settings policy_map and sharing decide. The key `bot` also covers `bot_0`.
        """
        layout = Layout.of(
            self._layout.observation.space if observation_space is None else observation_space,
            self._layout.action.space if action_space is None else action_space,
        )
        config, agent = self.config, str(agent)
        by_sharing = {"auto": stem(agent), "none": agent, "all": SHARED_POLICY}[config.sharing]
        name = (
            policy
            or look_up(config.policy_map, agent)
            or (SOLO_POLICY if config.algo == "ppo" else by_sharing)
        )
        with self._lock:
            if self._seats.get(agent, name) != name:
                raise InputError(
                    f"The agent {agent!r} is registered already, with the policy {self._seats[agent]!r}."
                )
            if name not in self._core.states:
                if config.algo == "ppo" and self._core.states:
                    raise InputError(
                        f"ppo trains one policy, so there is no {name!r}. Use algo ippo or mappo."
                    )
                architecture = self._architecture(name, layout)
                self._check_memory(architecture)
                self._core.add_policy(name, architecture)
            elif not layout.fits(wanted := self._core.snapshots[name].architecture.layout):
                raise InputError(
                    f"The agent {agent!r} has {layout}, but the policy {name!r} is for {wanted}."
                )
            self._seats[agent] = name
        return name

    def receive(self, trajectory: Trajectory | Segment, timeout: float | None = 60.0) -> bool:
        """Insert a trajectory in its agent's buffer. Returns whether an update is due."""
        if not isinstance(trajectory, Trajectory | Segment):
            raise InputError(f"A Trajectory or a Segment is needed, not {trajectory!r:.60}.")
        name = self._policy_of(trajectory.agent)
        buffer = self._core.buffers[name]
        buffer._put(routed(trajectory, self._core.snapshots[name]), timeout)
        buffer.purge()
        return self.due

    def update(self) -> Future[UpdateResult]:
        """Start an update on all that is held and fresh. Its result takes effect only through `apply`."""
        with self._lock:
            if self._closed:
                raise ClosedError("The learner is closed.")
            if self._running:
                raise PacelineError(
                    "The last update has not been applied. Call apply() with its result first."
                )
            batches = self._core.take()
            if not batches:
                raise PacelineError("There is no fresh trajectory to learn from.")
            self._running = future = self._background.submit(self._learn, batches, self._steps_done)
            self._steps_done += sum(batch.steps for batch in batches.values())
        return future

    def apply(self, result: "UpdateResult | Future[UpdateResult]") -> dict[str, dict[str, float]]:
        """Swap the new weights in and raise the version, waiting if given a future. Returns the metrics."""
        result = result.result() if isinstance(result, Future) else result
        with self._lock:
            self._core.apply(result)
            self._running, self.metrics = None, result.metrics
            for buffer in self._core.buffers.values():
                buffer.purge()
        return result.metrics

    def snapshot(self, agent: str | int | None = None) -> Snapshot:
        """The agent's present actor and critic, as a value that never changes."""
        return self._core.snapshots[self._policy_of(agent)]

    def policy(self, agent: str | int | None = None) -> Policy:
        """The same, ready to act and to give values."""
        return self._core.policy(self._policy_of(agent))

    def buffer(self, agent: str | int | None = None) -> Buffer:
        return self._core.buffers[self._policy_of(agent)]

    def close(self) -> None:
        """Wait for an update in progress, and wake those who wait to insert."""
        with self._lock:
            self._closed = True
            for buffer in self._core.buffers.values():
                buffer.close()
        self._background.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _architecture(self, name: str, layout: Layout) -> Architecture:
        return self._core.architecture(name, layout, self.config.roster, self._state_size)

    def _check_memory(self, added: Architecture) -> None:
        """With update_episodes, update_steps says nothing of a batch's size."""
        architectures = [added, *(each.architecture for each in self._core.snapshots.values())]
        steps = 1 if self._update_episodes else self._update_steps
        check_fits(estimate(self.config.replace(workers=None, max_lag=0), architectures, steps))

    def _learn(self, batches: dict[str, Experience], steps_done: int) -> UpdateResult:
        try:
            return self._core.learn(batches, steps_done)
        except BaseException:
            with self._lock:
                self._running = None
            raise

    def _policy_of(self, agent: str | int | None) -> str:
        if agent is None and len(self._core.states) == 1:
            return next(iter(self._core.states))
        if agent is None:
            raise InputError(f"Name one of the agents.{suggest(agent, self._seats)}")
        name = look_up(self._seats, str(agent))
        if name is None:
            raise InputError(f"The agent {agent!r} is not registered.{suggest(agent, self._seats)}")
        return name


def _check_frames(architecture: Architecture) -> None:
    frames = architecture.frame_stack
    if frames > 1 and any(part.shape[:1] != (frames,) for part in architecture.layout.observation.parts):
        _log.warning(
            f"The setting frame_stack has no effect on a Learner, which stacks nothing. Give it the space "
            f"and the observations with a first axis of {frames} frames."
        )


def routed(trajectory: Trajectory | Segment, snapshot: Snapshot) -> Experience:
    """A trajectory checked against the policy that is to learn from it, with its agent's identity."""
    architecture = snapshot.architecture
    piece = as_experience(trajectory, architecture.layout, architecture.state_size, architecture.memory_size)
    if roster := architecture.roster:
        if (agent := piece.agents[0]) not in roster:
            raise InputError(f"agent is {agent!r}, which the roster lacks.{suggest(agent, roster)}")
        piece.segments["identity"] = roster.index(agent)
    return piece
