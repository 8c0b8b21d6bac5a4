"""Recorded episodes, for imitation and for off-policy training: `Trajectory` objects, Minari's or a log."""

import dataclasses
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from paceline.algorithms.interface import PolicyState
from paceline.algorithms.normalization import Outliers, with_merged_statistics
from paceline.algorithms.off_policy import with_dataset
from paceline.algorithms.replay import replay_row_bytes
from paceline.config.settings import is_off_policy
from paceline.envs import EnvFactory, EnvInfo, RolloutOptions
from paceline.envs.steps import COST_KEY
from paceline.errors import InputError, import_extra, logger, suggest
from paceline.evaluation.log import column_names
from paceline.machine import require_memory
from paceline.rollout.collector import Collector
from paceline.rollout.experience import Experience
from paceline.rollout.policy_set import PolicySet
from paceline.rollout.storage import row_bytes
from paceline.rollout.trajectory import Trajectory, to_experience, without_log_probs
from paceline.spaces import MASK_KEY, ActionCodec, Codec, Layout, stacked_layout
from paceline.spaces.codec import is_list
from paceline.spaces.stacking import stack_rows
from paceline.training.bounds import Overshoot, check_same_scale
from paceline.training.csv_log import CsvLog, LoggedEpisodes
from paceline.training.setup import RunSetup

_COPIES = 4  # While a dataset is read: its episodes, those joined, their stacked frames, and the buffer.
_PIECE_BYTES = 2**22
_SEQUENCES = ("observations", "actions", "rewards", "masks", "trainable")
_STEPS_COMPARED = 32
_FAR_OUTSIDE = 3  # In widths of a log's range.


class Dataset:
    """Recorded episodes for a run's policies, which are checked against its environment as they are read."""

    def __init__(self, source: Any, run: RunSetup, factory: EnvFactory, for_cloning: bool) -> None:
        self._run, self._for_cloning = run, for_cloning
        self._factory = dataclasses.replace(factory, frame_stack=1)
        with self._factory.borrow(range(1), run.config.seed) as adapter:
            self.env_info = EnvInfo.of(adapter, run.config.roster)
            """The facts about the environment with single frames, as a dataset has them."""
        self._needs_costs = run.config.cost_limit is not None and not for_cloning
        self._source = _opened(source)
        if isinstance(self._source, CsvLog):
            self._source = LoggedEpisodes(self._source, self.env_info, for_cloning, self._needs_costs)
        self._rewards, self._episodes = 0.0, 0

    @property
    def known_steps(self) -> int:
        """The number of steps, if that is known before they are read. Otherwise 0."""
        return self._source.total_steps if _is_minari(self._source) else 0

    @property
    def mean_return(self) -> float | None:
        """The mean return of the episodes that were read. None if a log does not give that."""
        is_unknown = isinstance(self._source, LoggedEpisodes) and not self._source.has_returns
        return None if is_unknown else self._rewards / self._episodes

    def place(self, episode: int, step: int) -> str:
        if isinstance(self._source, LoggedEpisodes):
            return self._source.place(episode, step)
        return f"Episode {episode} of the dataset, step {step}"

    def read(self) -> Iterator[tuple[str, int, int, Experience]]:
        """Yield each episode with its policy, its number and 0. For cloning, a long one comes in parts, each
        with its first step, so that it is not copied at once."""
        run, layouts = self._run, self.env_info.layouts
        overshoots = {agent: Overshoot.of(layout.action) for agent, layout in layouts.items()}
        for number, trajectory in enumerate(_trajectories(self._source)):
            agent = self._agent_of(trajectory, number)
            name = run.agent_policies[agent]
            if self._needs_costs and trajectory.costs is None:
                raise InputError(f"Episode {number} of the dataset has no costs, which cost_limit needs.")
            pieces = _pieces(trajectory, layouts[agent]) if self._for_cloning else [(0, trajectory)]
            for start, piece in pieces:
                batch = self._checked(piece, number, start, layouts[agent])
                batch.segments["identity"] = run.policies.identity(agent, name)
                self._rewards += float(batch.rows["reward"].sum())
                if trajectory.log_probs is None:  # Otherwise they are a policy's samples, and were clipped.
                    rows = np.flatnonzero(batch.is_trained)
                    for overshoot in overshoots[agent].values():
                        overshoot.add(batch.actions[rows], start + rows, number)
                yield name, number, start, batch
            self._episodes += 1
        if _is_minari(self._source):
            _check_recorded_spaces(self._source, next(iter(layouts.values())))
        for own in overshoots.values():
            for overshoot in own.values():
                advice = "Convert them or, if the environment clipped them, clip them."
                reason = f"The actions lie so far beyond them that they may be in other units. {advice}"
                overshoot.refuse(overshoot.far, reason, self.place)

    def check_against_simulator(self, episodes: Experience) -> None:
        """Compare a log's own columns with a few random steps, which show a wrong sign, unit or order."""
        if not isinstance(self._source, LoggedEpisodes) or self.env_info.multi_agent:
            return
        log, seed = self._source.log, self._run.config.seed
        if not (log.reward_column or log.observation_columns):
            return
        with self._factory.borrow(range(1), seed) as adapter:
            policies = PolicySet.for_playing("random", None, self.env_info).recording(True)
            collector = Collector(adapter, policies, RolloutOptions(seed=seed))
            collector.run(_STEPS_COMPARED)
            rollout = collector.cut()
        (played,) = rollout.experiences.values()
        signs = [
            set(np.sign(batch.rows["reward"][batch.decision_rows])) - {0} for batch in (episodes, played)
        ]
        name = log.reward_column
        if name and name[0] not in "+-" and len(signs[0]) == len(signs[1]) == 1 and signs[0] != signs[1]:
            raise InputError(
                f"{name!r} and the environment's rewards have opposite signs, as a bill and its reward do. "
                f"To negate it, give --reward-column={shlex.quote(f'-{name}')}. To keep it, put a + there."
            )
        _warn_of_other_ranges(episodes, played)

    def _agent_of(self, trajectory: Any, number: int) -> str:
        if not isinstance(trajectory, Trajectory):
            raise InputError(f"Episode {number} of the dataset must be a Trajectory, not {trajectory!r:.60}.")
        agent = str(trajectory.agent) if self.env_info.multi_agent else next(iter(self.env_info.layouts))
        if agent not in self._run.agent_policies:
            raise InputError(
                f"Episode {number} of the dataset has the agent {agent!r}, which the environment lacks."
                + suggest(agent, self._run.agent_policies)
            )
        return agent

    def _checked(self, trajectory: Trajectory, number: int, start: int, layout: Layout) -> Experience:
        """Validate an episode, or its part from the step `start` on. An error names the place."""
        trajectory = dataclasses.replace(without_log_probs(trajectory), values=None, version=0)
        if self._for_cloning:  # It needs no costs, and nothing of what came after the last action.
            trajectory = dataclasses.replace(
                trajectory, ending="terminated", final_observation=None, costs=None
            )
        try:
            return to_experience(trajectory, layout, layout.critic_features)
        except InputError as error:
            step, problem = _place_of(error, trajectory, layout)
            raise InputError(f"{self.place(number, start + step)}: {problem}") from None


def with_earlier_data(run: RunSetup, source: Any, factory: EnvFactory) -> RunSetup:
    """Return a new run whose replay buffers hold a dataset."""
    config = run.config
    if not is_off_policy(config):
        raise InputError(
            f"{config.algo} learns only from its own steps, so a dataset needs algo sac or dqn. "
            "Or clone the dataset with imitate, and start from that with init_from."
        )
    if not run.agent_policies:
        raise InputError(
            "A dataset needs each agent's policy in advance, so policy_map cannot be a function."
        )
    dataset, policies = Dataset(source, run, factory, for_cloning=False), dict(run.first_state.policies)
    bytes_a_row = _COPIES * max(replay_row_bytes(each.snapshot.architecture) for each in policies.values())
    episodes: dict[str, list[Experience]] = defaultdict(list)
    rows = 0
    for name, number, _, episode in dataset.read():
        if name not in policies:
            raise InputError(f"Episode {number} of the dataset is for {name!r}, a policy that is frozen.")
        rows += len(episode.rows)
        require_memory(rows * bytes_a_row, f"A dataset of {rows:,} steps", "Use a part of its episodes.")
        episodes[name].append(episode)
    if not rows:
        raise InputError("The dataset has no episode.")
    for name in list(episodes):
        joined = Experience.concatenate(episodes.pop(name))
        dataset.check_against_simulator(joined)
        policies[name] = _with_episodes(policies[name], _stacked(joined, config.frame_stack), run)
    return dataclasses.replace(run, first_state=run.first_state.replace(policies=policies))


def _warn_of_other_ranges(logged: Experience, played: Experience) -> None:
    names = column_names(logged.layout)
    for part in logged.layout.observation.parts:
        if part.capacity:
            continue
        recorded, values = logged.observations[:, part.columns], played.observations[:, part.columns].mean(0)
        low, high = recorded.min(axis=0), recorded.max(axis=0)
        is_far = (abs(values - np.clip(values, low, high)) > _FAR_OUTSIDE * (high - low)) & (low < high)
        for index in np.flatnonzero(is_far):
            logger.warning(
                f"{names['observation', part.path][index]} is {low[index]:.4g} to {high[index]:.4g} in the "
                f"log, but about {values[index]:.4g} in the environment. Check its unit and its column."
            )


def _with_episodes(state: PolicyState, episodes: Experience, run: RunSetup) -> PolicyState:
    snapshot = state.snapshot
    if run.config.normalize_observations and not snapshot.observation_statistics.count:
        snapshot = with_merged_statistics(snapshot, episodes, Outliers(snapshot, run.config, frozenset()))
    return with_dataset(dataclasses.replace(state, snapshot=snapshot), episodes, run.config)


def _stacked(episodes: Experience, frames: int) -> Experience:
    if frames == 1:
        return episodes
    steps = np.arange(len(episodes.rows))[:, np.newaxis] + np.arange(1 - frames, 1)
    steps = np.maximum(steps, episodes.per_row("offset")[:, np.newaxis])
    single = dataclasses.replace(episodes.layout, critic=None)
    observations = stack_rows(single, episodes.observations[steps])
    return dataclasses.replace(
        episodes, layout=stacked_layout(episodes.layout, frames), observations=observations
    )


def _opened(source: Any) -> Any:
    """Return the log or the Minari dataset that a name stands for, and anything else as it is."""
    if not isinstance(source, str | os.PathLike):
        return source
    path = Path(source).expanduser()
    if not isinstance(source, str) or path.suffix.lower() == ".csv" or path.is_file():
        return CsvLog(source)
    minari = import_extra("minari", "minari", "A Minari dataset")
    try:
        return minari.load_dataset(source)
    except (FileNotFoundError, ValueError) as error:
        raise InputError(f"Minari cannot load the dataset {source!r}: {error}") from None


def _is_minari(dataset: Any) -> bool:
    return hasattr(dataset, "iterate_episodes")


def _check_recorded_spaces(dataset: Any, layout: Layout) -> None:
    """Refuse a Minari dataset with other spaces. Its values may be valid here, and mean something else."""
    space = dataset.action_space
    own, wanted = ActionCodec(space), layout.action
    for name in ("categories", "starts", "center", "scale"):
        found, expected = getattr(own, name), getattr(wanted, name)
        if found.shape != expected.shape or not np.allclose(found, expected):
            raise InputError(
                f"The dataset's action space is {space}, but the environment's is {wanted.space}."
            )
    check_same_scale(dataset.observation_space, layout.observation)


def _trajectories(dataset: Any) -> Iterable[Any]:
    if _is_minari(dataset):
        return _minari_trajectories(dataset)
    if not isinstance(dataset, Iterable) or isinstance(dataset, Mapping):
        raise InputError(
            f"dataset must be a CSV file, a Minari dataset or Trajectory objects, not {dataset!r:.60}."
        )
    return dataset


def _minari_trajectories(dataset: Any) -> Iterator[Trajectory]:
    for episode in dataset.iterate_episodes():
        # Minari also stores what came after the last action, and the info of the reset.
        steps, infos = len(episode.rewards), episode.infos or {}
        yield Trajectory(
            observations=sliced(episode.observations, slice(steps)),
            actions=episode.actions,
            rewards=episode.rewards,
            ending="terminated" if episode.terminations[-1:].any() else "truncated",
            final_observation=_last(episode.observations),
            masks=sliced(infos.get(MASK_KEY), slice(steps)),
            costs=sliced(infos.get(COST_KEY), slice(-steps, None)),
        )


def _pieces(trajectory: Trajectory, layout: Layout) -> Iterator[tuple[int, Trajectory]]:
    """Yield consecutive parts, each with its first step."""
    size = max(1, _PIECE_BYTES // row_bytes(layout))
    steps = len(trajectory.rewards) if is_list(trajectory.rewards) else 0
    if steps <= size:
        yield 0, trajectory
        return
    for start in range(0, steps, size):
        # The last part takes all that is left, so that a sequence that is too long is still refused.
        part = slice(start, start + size if start + size < steps else None)
        sequences = {name: sliced(getattr(trajectory, name), part, steps) for name in _SEQUENCES}
        yield start, dataclasses.replace(trajectory, **sequences)


def _last(values: Any) -> Any:
    if isinstance(values, Mapping):
        return {key: _last(each) for key, each in values.items()}
    return tuple(map(_last, values)) if isinstance(values, tuple) else values[-1]


def sliced(values: Any, part: slice, steps: int | None = None) -> Any:
    """Return some steps of values that are listed or stacked.

    A tuple with `steps` entries counts as a list.
    """
    if isinstance(values, Mapping):
        return {key: sliced(each, part) for key, each in values.items()}
    if isinstance(values, tuple) and len(values) != steps:
        return tuple(sliced(each, part) for each in values)
    if values is None:
        return None
    return (values if is_list(values) else np.atleast_1d(values))[part]


def _place_of(error: InputError, trajectory: Trajectory, layout: Layout) -> tuple[int, str]:
    """Return the first step with a fault, and the fault. One in the shape of a whole array is at step 0."""
    if found := re.search(r" \(row (\d+)\)| at step (\d+)", str(error)):
        return int(found[1] or found[2]), str(error).replace(found[0], "")
    columns: list[tuple[Codec, Any]] = [
        (layout.observation, trajectory.observations),
        (layout.action, trajectory.actions),
    ]
    for codec, values in columns:
        for step, value in enumerate(values if isinstance(values, list) else ()):
            try:
                codec.encode(value)
            except InputError as own:
                return step, str(own)
    return 0, str(error)
