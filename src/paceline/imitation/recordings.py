"""Demonstrations from a dataset, checked against the environment's units."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from paceline.envs import EnvFactory
from paceline.errors import InputError
from paceline.imitation.demonstrations import UNLABELLED, Demonstrations
from paceline.imitation.teacher import CloneRollouts
from paceline.machine import require_memory
from paceline.policy.actor import Actor
from paceline.rollout.experience import Experience
from paceline.spaces import Array, Layout
from paceline.training.bounds import Overshoot
from paceline.training.datasets import Dataset
from paceline.training.setup import RunSetup

_EPISODES_WATCHED, _STEPS_A_ROLLOUT, _MOST_STEPS_WATCHED = 5, 250, 20_000


class Recordings:
    """A dataset, checked against the environment and stored by policy."""

    def __init__(self, source: Any, run: RunSetup, factory: EnvFactory) -> None:
        self._run = run
        self._dataset = dataset = Dataset(source, run, factory, for_cloning=True)
        layouts = {run.agent_policies[agent]: each for agent, each in dataset.env_info.layouts.items()}
        self.by_policy = {
            name: Demonstrations(layouts[name], run.config.frame_stack) for name in run.backends
        }
        self._observations = {name: Overshoot.of(layouts[name].observation) for name in run.backends}
        size = dataset.known_steps * min(data.row_bytes for data in self.by_policy.values())
        require_memory(size, f"The dataset's {dataset.known_steps:,} steps", "Use a part of its episodes.")

        for name, number, start, batch in dataset.read():
            batch.rows["no_log_prob"] = True
            self.by_policy[name].add(batch, continues=start > 0)
            rows = np.flatnonzero(batch.is_trained)
            for overshoot in self._observations[name].values():
                overshoot.add(batch.observations[rows], start + rows, number)
        for name, data in self.by_policy.items():
            if (data.rounds == UNLABELLED).all():
                raise InputError(f"The dataset has no trainable step for the policy {name!r}.")
        self._check_codes()
        self.mean_return = dataset.mean_return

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
                self._dataset.place,
            )

    def _check_codes(self) -> None:
        for name, snapshot in self._run.first_state.snapshots.items():
            blocks = snapshot.architecture.feature_map.blocks
            for path, overshoot in self._observations[name].items():
                if path in blocks and blocks[path].codes:
                    reason = "The network reads it as a category within them."
                    overshoot.refuse(overshoot.at_all, reason, self._dataset.place)


def _latest_frames(batch: Experience, single: Layout) -> Array:
    """Return the observations as rows of the layout without stacked frames."""
    if batch.layout.observation.width == single.observation.width:
        return batch.observations
    rows = np.zeros((len(batch.rows), single.observation.width), np.float32)
    stacks = {part.path: part.view(batch.observations) for part in batch.layout.observation.parts}
    for part in single.observation.parts:
        part.view(rows)[...] = stacks[part.path][:, -1]
    return rows
