"""`Learner`: training on trajectories that were collected elsewhere."""

import copy
import dataclasses
import hashlib
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any, Self

from gymnasium import spaces

from paceline.algorithms.interface import TrainState
from paceline.algorithms.registry import Extensions
from paceline.closing import Closeable
from paceline.config import Config, Settings
from paceline.config.settings import (
    as_settings,
    changed,
    has_many_agents,
    is_off_policy,
    usable_lag,
    with_chosen,
)
from paceline.config.values import checked, count
from paceline.diagnostics.unused_settings import (
    unmet_by_learner,
    unmet_by_networks,
    unmet_by_settings,
    unmet_by_spaces,
    unused_settings,
    warn_of_unused,
)
from paceline.envs import EnvInfo
from paceline.envs.steps import SOLO_AGENT
from paceline.errors import ClosedError, InputError, PacelineError, logger, suggest
from paceline.policy import Architecture, Backend, Policy, PolicyMetadata, Snapshot
from paceline.rollout.experience import RolloutData
from paceline.rollout.policy_set import SHARED_POLICY, SOLO_POLICY, look_up, stem
from paceline.rollout.trajectory import Trajectory, without_log_probs
from paceline.rollout.views import Segment
from paceline.runs.folder import RunFolder, Which
from paceline.runs.format import Checkpoint, RunInfo
from paceline.runs.writer import RunWriter
from paceline.spaces import Layout, ObservationOptions, Space, check_stackable, unknown_key, with_critic_keys
from paceline.toolkit.buffer import Buffer, Piece, as_piece, put_piece, take_experience
from paceline.training.checkpoints import checkpoint_entries, read_state
from paceline.training.memory import check_fits, check_spaces_fit, estimate
from paceline.training.request import NETWORK_ARGUMENTS, RunRequest
from paceline.training.setup import resolve_run, start_policy
from paceline.training.update import learn
from paceline.training.warm_start import WarmStart

PathLike = str | os.PathLike[str]

_MOST_LINES = 4096


class LearnerRun:
    def __init__(self) -> None:
        self.lines: deque[Mapping[str, Any]] = deque(maxlen=_MOST_LINES)
        """The metrics of the latest updates."""
        self._left: dict[Path, tuple[bytes | None, int]] = {}
        """For each folder that holds this run: its stamp and its version when it was last used."""

    def adopt(self, run: str | os.PathLike[str], version: int, stamp: bytes | None) -> None:
        """Take a folder as this run's, as it was at that version and with that `_stamp`."""
        folder = RunFolder(run)
        self.lines.extend(line for line in folder.metrics() if line["version"] <= version)
        self._left[folder.path.resolve()] = stamp, version

    def save(
        self, out: str | os.PathLike[str], config: Settings, data: Mapping[str, Any], overwrite: bool
    ) -> None:
        folder = RunFolder(out)
        key = folder.path.resolve()
        stamp, logged = self._left.get(key, (None, 0))

        def is_this_run() -> bool:
            return stamp is not None and stamp == _stamp(folder)

        if not is_this_run():  # Before taking the lock, which would displace an idle trainer.
            RunWriter.check_free(out, overwrite)
        with closing(RunWriter(out)) as writer, writer.in_use():
            if not is_this_run():
                writer.make_room(overwrite)
                logged = 0
            try:
                writer.begin(config, data, [line for line in self.lines if line["version"] > logged])
                logged = data["version"]
            finally:  # After a full disk, the folder is still this run's.
                self._left[key] = _stamp(folder), logged


def _stamp(folder: RunFolder) -> bytes | None:
    """Return a hash of the latest checkpoint, which changes when anyone else saves here.

    None if there is none.
    """
    try:
        return hashlib.sha256(folder.checkpoint_file(folder.versions()[-1]).read_bytes()).digest()
    except (OSError, IndexError):
        return None


@dataclass(frozen=True)
class UpdateResult:
    """A finished update, which takes effect when it is passed to `Learner.apply`.

    Args:
        version: The learner's version after it is applied.
        metrics: The update's metrics, by policy.
    """

    version: int
    metrics: dict[str, dict[str, float]]
    _state: TrainState = field(repr=False)
    _line: dict[str, Any] = field(default_factory=dict, repr=False)


class Learner(Closeable):
    """Trains policies from trajectories, without an environment. It is thread-safe.

    With the algorithm ppo there is one policy, and the agent "agent" is already registered. With ippo or
    mappo, call `register` for each agent. sac and dqn are like ppo, unless you set `sharing`, `policy_map` or
    `roster`.

    Args:
        observation_space: The observation space of every agent that is not registered with its own.
        action_space: The action space of every agent that is not registered with its own.
        config: The hyperparameters. `max_lag` defaults to 2. The learning rate is constant. If `steps` is
            given, it falls to 0 over that many trained steps.
        state_space: The Box of the global state. Required for mappo.
        update_steps: An update is due at this many steps over all policies.
            Default: num_envs × rollout_steps.
        update_episodes: If given, an update is due at this many episodes instead.
        init_from: What to start from, as for `Trainer`: a run folder, a file or a `Policy`.
        init_checkpoint: Which of that run folder's checkpoints, as for `load`.
        encoder: Your own torch module for the encoder, or a dict of them by policy.
        actor: Your own torch module for the actor, or a dict of them by policy.
        critic: Your own torch module for the critic, or a dict of them by policy.
        loss: A function `loss(minibatch, outputs, terms)` that returns the loss terms to use, by name.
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
        init_from: PathLike | Policy | None = None,
        init_checkpoint: Which = None,
        encoder: Any = None,
        actor: Any = None,
        critic: Any = None,
        loss: Callable[..., Any] | None = None,
    ) -> None:
        code = {"encoder": encoder, "actor": actor, "critic": critic, "loss": loss}
        parent = WarmStart.of(init_from, init_checkpoint)
        request = RunRequest.new(config, code, None, False, parent)
        given, self._observation_space = request.config, observation_space
        if update_steps is not None:
            update_steps = checked("update_steps", count(), update_steps)
        check_spaces_fit(given, observation_space, action_space, 1 if update_episodes else update_steps)
        self._options = ObservationOptions(given.drop_keys, given.max_entities)
        self._layout = with_critic_keys(
            Layout.of(observation_space, action_space, self._options), given.critic_keys
        )
        multi_agent = has_many_agents(given)
        if parent and not multi_agent:
            given = parent.without_absent_keys(given, [self._layout])
            self._options = dataclasses.replace(self._options, drop_keys=given.drop_keys)
        if typo := unknown_key(given, [self._layout]):
            if not multi_agent:
                raise InputError(typo)
            logger.warning(f"{typo} It applies only to agents that are registered with that key.")
        env_info = EnvInfo({SOLO_AGENT: self._layout}, multi_agent)
        alone = with_chosen(given, self_play=False, teams={})  # Both need whole episodes.
        config = resolve_run(request, alone, env_info, acts_while_learning=True)
        has_steps = "steps" in given.overrides or "steps" in changed(given)
        self._endless = not has_steps and given.schedule == "linear"
        if self._endless and "schedule" in given.overrides and "learning_rate" not in given.schedules:
            raise InputError('schedule="linear" needs steps on a Learner: where the learning rate reaches 0.')
        self.config = config = with_chosen(config, schedule="constant") if self._endless else config
        """The settings, with defaults filled in."""
        if config.algo == "mappo" and not isinstance(state_space, spaces.Box):
            raise InputError(
                f"mappo's critic sees a global state. Pass its Box as state_space, not {state_space}."
            )
        self._state_size = math.prod(state_space.shape) if state_space and config.algo == "mappo" else 0
        self._update_steps = update_steps or config.batch_steps
        self._update_episodes = (
            None if update_episodes is None else checked("update_episodes", count(), update_episodes)
        )
        self._start(request, Extensions(config).start(TrainState({})))
        architecture = self._architecture(SHARED_POLICY if multi_agent else SOLO_POLICY, self._layout)
        _check_frames(architecture)
        if multi_agent:
            self._check_memory(architecture)
            self._networks.backend(SHARED_POLICY, architecture, config)
        else:
            self._networks.check_names([SOLO_POLICY])
            self.register(SOLO_AGENT)
        unmet = unmet_by_settings(config) | unmet_by_networks(config, [architecture])
        by_spaces = unmet_by_spaces(config, [architecture])
        if not multi_agent:
            unmet |= by_spaces
        elif "max_entities" in by_spaces:  # Agents that are registered later may have other spaces.
            unmet["max_entities"] = "unless an agent is registered with a Sequence in its observations"
        unmet |= unmet_by_learner(config, bool(update_steps or update_episodes))
        warn_of_unused(given, unused_settings(unmet))
        if update_steps and update_episodes:
            logger.warning("update_steps has no effect with update_episodes.")
        if state_space is not None and not self._state_size:
            logger.warning("state_space has no effect unless the setting algo is mappo.")

    @classmethod
    def resume(cls, run: PathLike, **arguments: Any) -> Self:
        """Continue exactly from a learner's last `save`, with its agents registered and its buffers empty.

        Args:
            run: The run folder.
            **arguments: The modules and the loss that the learner had, and any settings to change, such as
                `steps` or `device`.

        Raises:
            InputError: No learner saved the run, a module or the loss is missing, or a setting cannot change.
        """
        stamp = _stamp(RunFolder(run))  # First, so that a save by someone else meanwhile is noticed.
        request = RunRequest.resume(run, arguments, NETWORK_ARGUMENTS, by_learner=True)
        assert request.checkpoint and request.changed is not None  # noqa: PT018
        learner, config = cls.__new__(cls), as_settings(request.config)
        was_endless = request.checkpoint.entries["learner"]["endless"]
        learner._endless = was_endless and "steps" not in request.changed
        if was_endless and not learner._endless:
            config = with_chosen(config, schedule="linear")
        learner.config = config
        learner._restore(request, request.checkpoint)
        learner._run.adopt(run, learner.version, stamp)
        warn_of_unused(config, unused_settings(unmet_by_learner(config, False)), only=request.changed)
        return learner

    def _start(self, request: RunRequest, state: TrainState) -> None:
        self._request, self._networks = request, request.networks
        self._state, self._run = state, LearnerRun()
        self._clock_origin = perf_counter() - state.elapsed_s
        self._backends: dict[str, Backend] = {}
        self._buffers: dict[str, Buffer] = {}
        self._agent_policies: dict[str, str] = {}
        self._lock = threading.RLock()
        self._background = ThreadPoolExecutor(1, "paceline-learner")
        self._running: Future[UpdateResult] | None = None
        self._closed = False
        self.metrics: dict[str, dict[str, float]] = {}
        """The metrics of the last applied update, by policy."""

    def _restore(self, request: RunRequest, checkpoint: Checkpoint) -> None:
        config, saved = self.config, checkpoint.entries["learner"]
        self._layout, self._state_size = Layout.parse(saved["layout"]), saved["state_size"]
        self._observation_space = self._layout.observation.space
        self._options = ObservationOptions(config.drop_keys, config.max_entities)
        self._update_steps, self._update_episodes = saved["update_steps"], saved["update_episodes"]
        self._start(request, read_state(checkpoint, request.out))
        self._agent_policies |= checkpoint.info.agent_policies
        for name, snapshot in self._state.snapshots.items():
            self._backends[name] = self._networks.backend_for(name, snapshot, config)
            self._buffers[name] = self._new_buffer(snapshot.architecture.layout)

    @property
    def version(self) -> int:
        """The number of updates applied so far."""
        return self._state.version

    @property
    def due(self) -> bool:
        """Whether there is enough data for an update, and the previous update has been applied."""
        buffers = list(self._buffers.values())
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
        """Map an agent to a policy, and create the policy if it is new.

        Args:
            agent: The key that the agent's trajectories carry. The key `bot` also covers `bot_0`.
            policy: The policy's name. Default: chosen by the settings `policy_map` and `sharing`.
            observation_space: The agent's observation space. Default: the learner's.
            action_space: The agent's action space. Default: the learner's.

        Returns:
            The policy's name.

        Raises:
            InputError: The agent already has another policy, the policy has other spaces, or ppo would get
                a second policy.
        """
        layout = Layout.of(
            self._observation_space if observation_space is None else observation_space,
            self._layout.action.space if action_space is None else action_space,
            self._options,
        )
        config, agent = self.config, str(agent)
        layout = with_critic_keys(layout, config.critic_keys)
        if observation_space is None and action_space is None:
            layout = self._layout  # After a resume, only this knows the keys that were left out.
        by_sharing = {"auto": stem(agent), "none": agent, "all": SHARED_POLICY}[config.sharing]
        multi_agent = has_many_agents(config)
        default = by_sharing if multi_agent else SOLO_POLICY
        name = policy or look_up(config.policy_map, agent) or default
        with self._lock:
            if (earlier := self._agent_policies.get(agent, name)) != name:
                raise InputError(f"The agent {agent!r} is registered already, with the policy {earlier!r}.")
            if name not in self._state.policies:
                if not multi_agent and self._state.policies:
                    advice = (
                        "Set sharing or policy_map" if is_off_policy(config) else "Use algo ippo or mappo"
                    )
                    raise InputError(f"{config.algo} trains one policy, so there is no {name!r}. {advice}.")
                self._add_policy(name, layout)
            elif not layout.fits(wanted := self._state.snapshots[name].architecture.layout):
                raise InputError(
                    f"The agent {agent!r} has {layout}, but the policy {name!r} is for {wanted}."
                )
            self._agent_policies[agent] = name
        return name

    def receive(self, trajectory: Trajectory | Segment, timeout: float | None = 60.0) -> bool:
        """Insert a trajectory into the buffer of its agent's policy.

        Args:
            trajectory: A Trajectory, or a sampler's Segment.
            timeout: The most seconds to wait while the buffer is full. None waits without limit.

        Returns:
            Whether an update is due.

        Raises:
            InputError: The trajectory is invalid, or its agent is not registered.
            WaitTimeoutError: The buffer stayed full.
            ClosedError: The learner is closed.
        """
        if not isinstance(trajectory, Trajectory | Segment):
            raise InputError(f"A Trajectory or a Segment is needed, not {trajectory!r:.60}.")
        name = self._policy_of(trajectory.agent)
        buffer = self._buffers[name]
        put_piece(buffer, routed(trajectory, self._state.snapshots[name]), timeout)
        buffer.purge()
        return self.due

    def update(self) -> Future[UpdateResult]:
        """Start an update in the background, on all buffered data that is within `max_lag`.

        Returns:
            A future of the result, which takes effect only through `apply`.

        Raises:
            PacelineError: The previous update has not been applied, or there is no such data.
            ClosedError: The learner is closed.
        """
        with self._lock:
            if self._closed:
                raise ClosedError("The learner is closed.")
            if self._running:
                raise PacelineError(
                    "The last update has not been applied. Call apply() with its result first."
                )
            rollouts = [
                RolloutData({name: piece}, piece.steps)
                for name, buffer in self._buffers.items()
                for piece in take_experience(buffer)
            ]
            if not rollouts:
                raise PacelineError("There is no fresh trajectory to learn from.")
            self._running = future = self._background.submit(self._learn, self._state, rollouts)
        return future

    def apply(self, result: "UpdateResult | Future[UpdateResult]") -> dict[str, dict[str, float]]:
        """Switch to an update's weights, and increment the version.

        Args:
            result: The future from `update`, which is waited for, or its result.

        Returns:
            The update's metrics, by policy.

        Raises:
            InputError: The result is not an update's, or not for the next version.
        """
        result = result.result() if isinstance(result, Future) else result
        if not isinstance(result, UpdateResult):
            raise InputError(f"apply() needs the future from update(), or its result, not {result!r:.60}.")
        with self._lock:
            if result.version != self.version + 1:
                raise InputError(
                    f"This update gives version {result.version}, but the learner is at {self.version}."
                )
            for buffer in self._buffers.values():
                buffer.version = result.version
                buffer.purge()
            # Policies that were registered during the update join at its version.
            policies = {name: each.at_version(result.version) for name, each in self._state.policies.items()}
            elapsed_s = perf_counter() - self._clock_origin
            self._state = result._state.replace(
                policies={**policies, **result._state.policies}, elapsed_s=elapsed_s
            )
            self._run.lines.append(result._line | {"elapsed_s": elapsed_s})
            self._running, self.metrics = None, result.metrics
        return result.metrics

    def snapshot(self, agent: str | int | None = None) -> Snapshot:
        """Return an agent's current weights and statistics, which later updates do not change.

        Args:
            agent: A registered agent. Required if there are several policies.
        """
        return self._state.snapshots[self._policy_of(agent)]

    def policy(self, agent: str | int | None = None) -> Policy:
        """Return an agent's current policy, which later updates do not change.

        Args:
            agent: A registered agent. Required if there are several policies.
        """
        return Policy(
            self._backends[self._policy_of(agent)].network(self.snapshot(agent)), PolicyMetadata(self.config)
        )

    def buffer(self, agent: str | int | None = None) -> Buffer:
        """Return the buffer of an agent's policy.

        Args:
            agent: A registered agent. Required if there are several policies.
        """
        return self._buffers[self._policy_of(agent)]

    def save(self, out: PathLike, *, overwrite: bool = False) -> None:
        """Add a checkpoint of the last applied update to a run folder. Buffered trajectories are not saved.

        Args:
            out: The run folder: a new one, or one that this learner saved to or was resumed from.
            overwrite: Replace another run that is in `out`.

        Raises:
            InputError: The folder holds another run or a file that is in the way, or no agent is registered.
        """
        with self._lock:
            if not self._state.policies:
                raise InputError("There is no policy to save yet. Register an agent first.")
            arguments = {
                "layout": self._layout.description,
                "state_size": self._state_size,
                "update_steps": self._update_steps,
                "update_episodes": self._update_episodes,
                "endless": self._endless,
            }
            info = RunInfo(
                None,
                self._request.needs,
                self._agent_policies,
                {},
                parent=self._request.parent_entry,
                learner=arguments,
            )
            self._run.save(out, self.config, checkpoint_entries(self.config, info, self._state), overwrite)

    def close(self) -> None:
        """Wait for an update in progress. Waiting and later calls of `receive` raise ClosedError."""
        with self._lock:
            self._closed = True
            for buffer in self._buffers.values():
                buffer.close()
        self._background.shutdown()

    def _architecture(self, name: str, layout: Layout) -> Architecture:
        return self._networks.architecture(name, layout, self.config, self.config.roster, self._state_size)

    def _add_policy(self, name: str, layout: Layout) -> None:
        state, architecture = self._state, self._architecture(name, layout)
        self._check_memory(architecture)
        policy, backend = start_policy(self._request, self.config, name, architecture, len(state.policies))
        self._backends[name], self._buffers[name] = backend, self._new_buffer(layout)
        self._state = state.replace(policies={**state.policies, name: policy.at_version(state.version)})

    def _new_buffer(self, layout: Layout) -> Buffer:
        capacity = 1_000_000 if self._update_episodes else self._update_steps * (self.config.max_lag + 2)
        max_lag = usable_lag(self.config)
        buffer = Buffer(layout.observation.space, layout.action.space, capacity=capacity, max_lag=max_lag)
        buffer.version = self.version
        return buffer

    def _check_memory(self, added: Architecture) -> None:
        """Refuse a policy that would not fit in memory.

        With update_episodes, update_steps says nothing of a batch's size.
        """
        architectures = [added, *(each.architecture for each in self._state.snapshots.values())]
        steps = 1 if self._update_episodes else self._update_steps
        check_fits(
            estimate(self.config.replace(workers=None, num_envs=None, max_lag=0), architectures, steps)
        )

    def _learn(self, state: TrainState, rollouts: list[RolloutData]) -> UpdateResult:
        try:
            state, metrics = learn(state, rollouts, self._backends, self.config)
            left_out = ("agents",) if has_many_agents(self.config) else ("agents", "policies")
            line = {key: value for key, value in copy.deepcopy(metrics).items() if key not in left_out}
            return UpdateResult(state.version, metrics["policies"], state, line)
        except BaseException:
            with self._lock:
                self._running = None
            raise

    def _policy_of(self, agent: str | int | None) -> str:
        if agent is None and len(self._state.policies) == 1:
            return next(iter(self._state.policies))
        if agent is None:
            raise InputError(f"Name one of the agents.{suggest(agent, self._agent_policies)}")
        name = look_up(self._agent_policies, str(agent))
        if name is None:
            raise InputError(f"The agent {agent!r} is not registered.{suggest(agent, self._agent_policies)}")
        return name


def _check_frames(architecture: Architecture) -> None:
    frames = architecture.frame_stack
    if frames > 1:
        check_stackable(architecture.layout)
    if frames > 1 and any(part.shape[:1] != (frames,) for part in architecture.layout.observation.parts):
        logger.warning(
            f"The setting frame_stack has no effect on a Learner, which stacks nothing. Give it the space "
            f"and the observations with a first axis of {frames} frames."
        )


def routed(trajectory: Trajectory | Segment, snapshot: Snapshot) -> Piece:
    """Check a trajectory against the policy that will learn from it."""
    architecture = snapshot.architecture
    if architecture.value_bins and isinstance(trajectory, Trajectory) and trajectory.log_probs is None:
        trajectory = without_log_probs(trajectory)
    sizes = architecture.state_size, architecture.memory_size
    return as_piece(trajectory, architecture.layout, *sizes, architecture.roster)
