"""Demonstrations from a dataset, checked against the environment's units."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from paceline.envs import EnvFactory
from paceline.errors import InputError
from paceline.imitation.demonstrations import UNLABELLED, Demonstrations
from paceline.imitation.teacher import CloneRollouts
from paceline.machine import require_memory
from paceline.policy.actor import Actor
from paceline.rollout.experience import Experience
from paceline.rollout.storage import row_bytes
from paceline.rollout.trajectory import Trajectory
from paceline.spaces import Array, Layout
from paceline.spaces.codec import is_list
from paceline.training.bounds import Overshoot
from paceline.training.datasets import (
    ACTIONS_IN_OTHER_UNITS,
    agent_of,
    check_recorded_spaces,
    checked_episode,
    is_minari,
    opened,
    sliced,
    trajectories,
    unstacked_info,
)
from paceline.training.setup import RunSetup

_PIECE_BYTES = 2**22
_SEQUENCES = ("observations", "actions", "rewards", "masks", "trainable")
_EPISODES_WATCHED, _STEPS_A_ROLLOUT, _MOST_STEPS_WATCHED = 5, 250, 20_000


class Recordings:
    """A dataset, checked against the environment and stored by policy."""

    def __init__(self, dataset: Any, run: RunSetup, factory: EnvFactory) -> None:
        self._unstacked = unstacked_info(factory, run.config)
        layouts = {run.agent_policies[agent]: each for agent, each in self._unstacked.layouts.items()}
        self.by_policy = {
            name: Demonstrations(layouts[name], run.config.frame_stack) for name in run.backends
        }
        self._observations = {name: Overshoot.of(layouts[name].observation) for name in run.backends}
        self._actions = {name: Overshoot.of(layouts[name].action) for name in run.backends}
        self._run, self._rewards, self._episodes = run, 0.0, 0

        dataset = opened(dataset)
        self._check_memory(dataset)
        for trajectory in trajectories(dataset):
            self._add(trajectory)
        for name, data in self.by_policy.items():
            if (data.rounds == UNLABELLED).all():
                raise InputError(f"The dataset has no trainable step for the policy {name!r}.")
        check_recorded_spaces(dataset, next(iter(layouts.values())))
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
        if is_minari(dataset):
            per_row = min(data.row_bytes for data in self.by_policy.values())
            what = f"The dataset's {dataset.total_steps:,} steps"
            require_memory(dataset.total_steps * per_row, what, "Use a part of its episodes.")

    def _add(self, trajectory: Any) -> None:
        run, number = self._run, self._episodes
        agent = agent_of(trajectory, number, self._unstacked, run.agent_policies)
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
                overshoot.refuse(overshoot.far, ACTIONS_IN_OTHER_UNITS)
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
        sequences = {name: sliced(getattr(trajectory, name), part, steps) for name in _SEQUENCES}
        yield start, dataclasses.replace(trajectory, **sequences)


def _checked(trajectory: Trajectory, number: int, start: int, layout: Layout) -> Experience:
    """Validate a recorded episode. Cloning needs no costs, and nothing of what came after the last action."""
    trajectory = dataclasses.replace(trajectory, ending="terminated", final_observation=None, costs=None)
    return checked_episode(trajectory, number, start, layout)
