"""Demonstrations that were recorded: `Trajectory` objects, or a Minari dataset."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from paceline.envs import EnvFactory, EnvInfo
from paceline.errors import InputError, import_extra, suggest
from paceline.imitation.bounds import Overshoot, check_same_scale
from paceline.imitation.demonstrations import UNLABELLED, Demonstrations
from paceline.imitation.teacher import CloneRollouts
from paceline.machine import require_memory
from paceline.policy.actor import Actor
from paceline.rollout.experience import Experience
from paceline.rollout.storage import row_bytes
from paceline.spaces import MASK_KEY, ActionCodec, Array, Codec, Layout, Space
from paceline.spaces.codec import is_list
from paceline.toolkit.trajectory import Trajectory, to_experience
from paceline.training.setup import RunSetup

_PIECE_BYTES = 2**22
_SEQUENCES = ("observations", "actions", "rewards", "masks", "trainable")
_EPISODES_WATCHED, _STEPS_A_ROLLOUT, _MOST_STEPS_WATCHED = 5, 250, 20_000


class Recordings:
    """A dataset, checked against the environment and stored by policy."""

    def __init__(self, dataset: Any, run: RunSetup, factory: EnvFactory) -> None:
        with dataclasses.replace(factory, frame_stack=1).borrow(range(1), run.config.seed) as adapter:
            self._unstacked = EnvInfo.of(adapter, run.config.roster)
        layouts = {run.agent_policies[agent]: each for agent, each in self._unstacked.layouts.items()}
        self.by_policy = {
            name: Demonstrations(layouts[name], run.config.frame_stack) for name in run.backends
        }
        self._observations = {name: Overshoot.of(layouts[name].observation) for name in run.backends}
        self._actions = {name: Overshoot.of(layouts[name].action) for name in run.backends}
        self._run, self._rewards, self._episodes = run, 0.0, 0

        dataset = _load_minari(dataset) if isinstance(dataset, str) else dataset
        self._check_memory(dataset)
        for trajectory in _trajectories(dataset):
            self._add(trajectory)
        for name, data in self.by_policy.items():
            if (data.rounds == UNLABELLED).all():
                raise InputError(f"The dataset has no trainable step for the policy {name!r}.")
        if _is_minari(dataset):
            layout = next(iter(layouts.values()))
            _check_action_space(dataset.action_space, layout)
            check_same_scale(dataset.observation_space, layout.observation)
        self._check_bounds()

    @property
    def mean_return(self) -> float:
        return self._rewards / self._episodes

    def check_units(self, clones: Mapping[str, Actor], factory: EnvFactory) -> None:
        """Refuse observations that are far beyond their bounds, unless the clones meet such ones too.

        Many environments leave their own bounds, and some only when they are played well.
        """
        far = [
            (name, each)
            for name, own in self._observations.items()
            for each in own.values()
            if each.far.any()
        ]
        if not far:
            return
        met = [Overshoot(each.part, "observation") for _, each in far]
        longest = max(int(data.episodes.lengths.max()) for data in self.by_policy.values())
        with CloneRollouts(factory, self._run) as source:
            for _ in range(0, min(_EPISODES_WATCHED * longest, _MOST_STEPS_WATCHED), _STEPS_A_ROLLOUT):
                batches = source.collect(clones, _STEPS_A_ROLLOUT).experiences
                for (name, _), overshoot in zip(far, met, strict=True):
                    if name in batches:
                        rows = _latest_frames(batches[name], self.by_policy[name].layout)
                        overshoot.add(rows, np.arange(len(rows)))
        for (_, recorded), overshoot in zip(far, met, strict=True):
            recorded.refuse(
                recorded.far_beyond(overshoot),
                "The environment gives no such values, so the dataset seems to be in other units. "
                "Convert it, or clone in the environment and wrappers that it was made with.",
            )

    def _check_memory(self, dataset: Any) -> None:
        """Refuse a dataset whose size is known not to fit. `Demonstrations` checks again as it grows."""
        if _is_minari(dataset):
            per_row = min(data.row_bytes for data in self.by_policy.values())
            what = f"The dataset's {dataset.total_steps:,} steps"
            require_memory(dataset.total_steps * per_row, what, "Use a part of its episodes.")

    def _add(self, trajectory: Any) -> None:
        run, number = self._run, self._episodes
        if not isinstance(trajectory, Trajectory):
            raise InputError(f"Episode {number} of the dataset must be a Trajectory, not {trajectory!r:.60}.")
        agent = str(trajectory.agent) if self._unstacked.multi_agent else next(iter(self._unstacked.layouts))
        if agent not in run.agent_policies:
            raise InputError(
                f"Episode {number} of the dataset has the agent {agent!r}, which the environment lacks."
                + suggest(agent, run.agent_policies)
            )
        name, layout = run.agent_policies[agent], self._unstacked.layouts[agent]
        for start, piece in _pieces(trajectory, layout):
            batch = _checked(piece, number, start, layout)
            batch.segments["identity"] = run.policies.identity(agent, name)
            batch.rows["no_log_prob"] = True
            self.by_policy[name].add(batch, continues=start > 0)
            self._rewards += float(batch.rows["reward"].sum())
            rows = np.flatnonzero(batch.is_trained)
            for overshoot in self._observations[name].values():
                overshoot.add(batch.observations[rows], start + rows, number)
            # With log_probs, actions are a policy's samples, which were clipped when they were played.
            if trajectory.log_probs is None:
                for overshoot in self._actions[name].values():
                    overshoot.add(batch.actions[rows], start + rows, number)
        self._episodes += 1

    def _check_bounds(self) -> None:
        for name, snapshot in self._run.first_state.snapshots.items():
            for overshoot in self._actions[name].values():
                overshoot.refuse(
                    overshoot.far,
                    "The actions lie so far beyond them that they may be in other units. Convert them or, "
                    "if the environment clipped them, clip them.",
                )
            blocks = snapshot.architecture.feature_map.blocks
            for path, overshoot in self._observations[name].items():
                if path in blocks and blocks[path].codes:
                    overshoot.refuse(overshoot.at_all, "The network reads it as a category within them.")


def _latest_frames(batch: Experience, single: Layout) -> Array:
    """Return the observations as rows of the layout without stacked frames."""
    if batch.layout.observation.width == single.observation.width:
        return batch.observations
    rows = np.zeros((len(batch.rows), single.observation.width), np.float32)
    stacks = {part.path: part.view(batch.observations) for part in batch.layout.observation.parts}
    for part in single.observation.parts:
        part.view(rows)[...] = stacks[part.path][:, -1]
    return rows


def _load_minari(name: str) -> Any:
    minari = import_extra("minari", "minari", "A Minari dataset")
    try:
        return minari.load_dataset(name)
    except (FileNotFoundError, ValueError) as error:
        raise InputError(f"Minari cannot load the dataset {name!r}: {error}") from None


def _is_minari(dataset: Any) -> bool:
    return hasattr(dataset, "iterate_episodes")


def _check_action_space(space: Space, layout: Layout) -> None:
    """Refuse a dataset with another action space.

    Actions of another range may all be valid here, and yet mean something else.
    """
    own, wanted = ActionCodec(space), layout.action
    for name in ("categories", "starts", "center", "scale"):
        found, expected = getattr(own, name), getattr(wanted, name)
        if found.shape != expected.shape or not np.allclose(found, expected):
            raise InputError(
                f"The dataset's action space is {space}, but the environment's is {wanted.space}."
            )


def _trajectories(dataset: Any) -> Iterable[Any]:
    if _is_minari(dataset):
        return _minari_trajectories(dataset)
    if not isinstance(dataset, Iterable) or isinstance(dataset, Mapping):
        raise InputError(
            f"dataset must be a Minari dataset, its id, or Trajectory objects, not {dataset!r:.60}."
        )
    return dataset


def _minari_trajectories(dataset: Any) -> Iterator[Trajectory]:
    for episode in dataset.iterate_episodes():
        # Minari also stores what came after the last action.
        steps, masks = slice(len(episode.rewards)), (episode.infos or {}).get(MASK_KEY)
        yield Trajectory(
            observations=_sliced(episode.observations, steps),
            actions=episode.actions,
            rewards=episode.rewards,
            masks=None if masks is None else _sliced(masks, steps),
        )


def _pieces(trajectory: Trajectory, layout: Layout) -> Iterator[tuple[int, Trajectory]]:
    """Yield consecutive parts, each with its first step, so that a long episode is not copied at once."""
    size = max(1, _PIECE_BYTES // row_bytes(layout))
    steps = len(trajectory.rewards) if is_list(trajectory.rewards) else 0
    if steps <= size:
        yield 0, trajectory
        return
    for start in range(0, steps, size):
        # The last part takes all that is left, so that a sequence that is too long is still refused.
        part = slice(start, start + size if start + size < steps else None)
        sequences = {name: _sliced(getattr(trajectory, name), part, steps) for name in _SEQUENCES}
        yield start, dataclasses.replace(trajectory, **sequences)


def _sliced(values: Any, part: slice, steps: int | None = None) -> Any:
    """Return some steps of values that are listed or stacked.

    A tuple with `steps` entries counts as a list.
    """
    if isinstance(values, Mapping):
        return {key: _sliced(each, part) for key, each in values.items()}
    if isinstance(values, tuple) and len(values) != steps:
        return tuple(_sliced(each, part) for each in values)
    if values is None:
        return None
    return (values if is_list(values) else np.atleast_1d(values))[part]


def _checked(trajectory: Trajectory, number: int, start: int, layout: Layout) -> Experience:
    """Validate a recorded episode.

    Cloning needs no probabilities or costs, and nothing of what came after the last action.
    """
    unneeded = {
        "ending": "terminated",
        "final_observation": None,
        "values": None,
        "costs": None,
        "version": 0,
    }
    trajectory = dataclasses.replace(trajectory, log_probs=np.zeros(np.size(trajectory.rewards)), **unneeded)  # type: ignore[arg-type]
    try:
        return to_experience(trajectory, layout, layout.critic_features)
    except InputError as error:
        step, problem = _place_of(error, trajectory, layout)
        raise InputError(f"Episode {number} of the dataset, step {start + step}: {problem}") from None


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
