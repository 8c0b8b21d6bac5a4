"""Rounds of gathering demonstrations and fitting each policy to all that it has."""

import dataclasses
from collections.abc import Mapping
from statistics import fmean
from time import perf_counter
from typing import Any

import numpy as np

from paceline.algorithms.interface import UpdateContext
from paceline.envs import EnvFactory
from paceline.errors import InputError, logger
from paceline.imitation.cloning import default_epochs, fit, loss_on, with_statistics
from paceline.imitation.demonstrations import UNLABELLED, Demonstrations
from paceline.imitation.exploration import Snapshots, with_noise
from paceline.imitation.teacher import CloneRollouts, Teacher
from paceline.machine import require_memory
from paceline.policy.actor import Actor
from paceline.rollout.storage import row_bytes
from paceline.spaces import Array
from paceline.training.setup import RunSetup

_ROUNDS = 10
_HELD_OUT_UNTIL = 7  # The last rounds also train on the recordings that were held out.
_NOISY_STD = 0.3
_ROLLOUT_COPIES = 4  # While a round's transitions are sorted, joined and stored.


class CloneTraining:
    """A transition is trained on from its round on. In that round it is scored first."""

    def __init__(self, run: RunSetup, epochs: int | None) -> None:
        """Without `epochs`, few demonstrations get more of them."""
        self._run, self._epochs, self._started = run, epochs, perf_counter()
        self._policies = dict(run.first_state.policies)
        self._data: dict[str, Demonstrations] = {}
        self._held_out: dict[str, float] = {}
        self.lines: list[dict[str, Any]] = []
        """The metrics of each round."""

    @property
    def clones(self) -> Snapshots:
        return {name: each.snapshot for name, each in self._policies.items()}

    def learn_from_teacher(self, teacher: Teacher, factory: EnvFactory) -> None:
        steps = -(-self._run.config.steps // _ROUNDS)
        self._data = {name: Demonstrations(each.architecture.layout) for name, each in self.clones.items()}
        self._check_memory()
        with CloneRollouts(factory, self._run, teacher) as source:
            for round_ in range(_ROUNDS):
                batches = source.collect(self._actors(round_), steps, teacher_plays=round_ == 0).experiences
                for name, batch in batches.items():
                    if batch.steps:
                        self._data[name].add_rollout(batch)
                        self._merge_statistics(name, self._data[name].rounds == round_)
                self._train_round(round_)

    def learn_from_recordings(self, recordings: Mapping[str, Demonstrations]) -> None:
        generator = np.random.default_rng(self._run.config.seed)
        self._data = dict(recordings)
        for name, data in recordings.items():
            labelled = data.rounds != UNLABELLED
            data.rounds[labelled & _held_out_rows(data, generator)] = _HELD_OUT_UNTIL
            self._merge_statistics(name, labelled)
        for round_ in range(_ROUNDS):
            self._train_round(round_)

    def _actors(self, round_: int) -> dict[str, Actor]:
        """Return the clones that play a round.

        Every other round is noisy, so that the teacher shows how to recover from PPO's exploration.
        """
        return {
            name: self._run.backends[name].network(with_noise(each, _NOISY_STD) if round_ % 2 == 0 else each)
            for name, each in self.clones.items()
        }

    def _check_memory(self) -> None:
        """Refuse more labels than fit in memory. Every label is kept until the end."""
        steps = self._run.config.steps
        transitions = steps * self._run.env_info.agents_a_step
        per_row = max(
            data.row_bytes + _ROLLOUT_COPIES * row_bytes(data.layout) / _ROUNDS
            for data in self._data.values()
        )
        require_memory(transitions * per_row, f"The teacher's labels for {steps:,} steps", "Lower steps.")

    def _merge_statistics(self, name: str, new: Array) -> None:
        state, config = self._policies[name], self._run.config
        generator = np.random.default_rng(config.seed)
        snapshot = with_statistics(state.snapshot, self._data[name], new, config, generator)
        self._policies[name] = dataclasses.replace(state, snapshot=snapshot)

    def _train_round(self, round_: int) -> None:
        learning_rate = self._run.config.learning_rate * (1 - round_ / _ROUNDS)
        results = [
            self._train_policy(name, round_, learning_rate, index)
            for index, name in enumerate(self._policies)
        ]
        transitions, epochs, losses = zip(*results, strict=True)
        self.lines.append(
            {
                "version": round_ + 1,
                "env_steps": sum(transitions),
                "elapsed_s": perf_counter() - self._started,
                "cloning_loss": fmean(losses),
                "held_out_loss": fmean(self._held_out.values()) if self._held_out else None,
                "learning_rate": learning_rate,
                "epochs": fmean(epochs),
            }
        )
        logger.info(
            f"Round {round_ + 1}/{_ROUNDS}: {sum(transitions):,} transitions, loss {fmean(losses):.3g}"
        )

    def _train_policy(
        self, name: str, round_: int, learning_rate: float, index: int
    ) -> tuple[int, int, float]:
        """Return the numbers of transitions and of epochs, and the loss after them."""
        config, backend, state = self._run.config, self._run.backends[name], self._policies[name]
        data = self._data[name]
        if not (chosen := data.rounds <= round_).any():
            raise InputError(
                f"The policy {name!r} has no demonstration in the first round. Gather more steps."
            )
        transitions, generator = int(chosen.sum()), np.random.default_rng([config.seed, round_, index])
        epochs = self._epochs or default_epochs(config, transitions)
        with backend.training():
            if round_ and (new := data.rounds == round_).any():
                self._held_out[name] = loss_on(state.snapshot, data, new, backend, config)
            context = UpdateContext(
                backend, config.replace(epochs=epochs, learning_rate=learning_rate), generator
            )
            state = fit(state, data, chosen, context)
            loss = loss_on(state.snapshot, data, chosen, backend, config)
        self._policies[name] = state.at_version(round_ + 1)
        return transitions, epochs, loss


def _held_out_rows(data: Demonstrations, generator: np.random.Generator) -> Array:
    """Return a tenth of the episodes or, where there are too few, of the transitions."""
    lengths = data.episodes.lengths
    units = len(lengths) if len(lengths) >= 10 else len(data)
    held_out = np.zeros(units, bool)
    held_out[1::10] = True
    generator.shuffle(held_out)
    return np.repeat(held_out, lengths) if len(lengths) >= 10 else held_out
