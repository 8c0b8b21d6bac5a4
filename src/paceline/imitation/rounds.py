"""Rounds of gathering demonstrations and fitting each policy to all that it has."""

import dataclasses
from collections.abc import Mapping
from contextlib import closing
from statistics import fmean
from time import perf_counter
from typing import Any

import numpy as np

from paceline.envs import EnvFactory
from paceline.errors import InputError, logger
from paceline.experience import Actor, Experience
from paceline.imitation.cloning import as_played, default_epochs, fit, loss_on, with_statistics
from paceline.imitation.exploration import Snapshots, with_noise
from paceline.imitation.teacher import Teacher, TeacherRollouts
from paceline.spaces import Array
from paceline.training.setup import RunSetup

_ROUNDS = 10
_HELD_OUT_UNTIL = 7  # The last rounds also train on the recordings that were held out.
_NOISY_STD = 0.3


class CloneTraining:
    """A row's `version` is the round from which it is trained on. In that round it is scored first."""

    def __init__(self, run: RunSetup, epochs: int | None) -> None:
        """Without `epochs`, few demonstrations get more of them."""
        self._run, self._epochs, self._started = run, epochs, perf_counter()
        self._policies = dict(run.first_state.policies)
        self._data: dict[str, Experience] = {}
        self._held_out: dict[str, float] = {}
        self.lines: list[dict[str, Any]] = []
        """The metrics of each round."""

    @property
    def clones(self) -> Snapshots:
        return {name: each.snapshot for name, each in self._policies.items()}

    def learn_from_teacher(self, teacher: Teacher, factory: EnvFactory) -> None:
        steps = -(-self._run.config.steps // _ROUNDS)
        with closing(TeacherRollouts(factory, teacher, self._run)) as source:
            for round_ in range(_ROUNDS):
                self._add(source.collect(self._actors(round_), steps, teacher_plays=round_ == 0).experiences)
                self._train_round(round_)

    def learn_from_recordings(self, recordings: Mapping[str, Experience]) -> None:
        generator = np.random.default_rng(self._run.config.seed)
        for data in recordings.values():
            data.rows["version"] = _HELD_OUT_UNTIL * _held_out_rows(data, generator)
        self._add(recordings)
        for round_ in range(_ROUNDS):
            self._train_round(round_)

    def _actors(self, round_: int) -> dict[str, Actor]:
        """Every other round is noisy, so that the teacher shows how to recover from PPO's exploration."""
        return {
            name: self._run.backends[name].network(with_noise(each, _NOISY_STD) if round_ % 2 == 0 else each)
            for name, each in self.clones.items()
        }

    def _add(self, batches: Mapping[str, Experience]) -> None:
        for name, batch in batches.items():
            if not batch.steps:
                continue
            batch = dataclasses.replace(batch, actions=as_played(batch))
            state = self._policies[name]
            snapshot = with_statistics(state.snapshot, batch, self._run.config)
            self._policies[name] = dataclasses.replace(state, snapshot=snapshot)
            if name in self._data:
                batch = Experience.concatenate([self._data[name], batch]).joined()
            self._data[name] = batch

    def _train_round(self, round_: int) -> None:
        assert self._run.config.learning_rate is not None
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
        """Returns the numbers of transitions and of epochs, and the loss after them."""
        config, backend, state = self._run.config, self._run.backends[name], self._policies[name]
        data = self._data.get(name)
        if data is None or not (chosen := _labelled(data) & (data.rows["version"] <= round_)).any():
            raise InputError(
                f"The policy {name!r} has no demonstration in the first round. Gather more steps."
            )
        transitions, generator = int(chosen.sum()), np.random.default_rng([config.seed, round_, index])
        epochs = self._epochs or default_epochs(config, transitions)
        with backend.training():
            if round_ and (new := chosen & (data.rows["version"] == round_)).any():
                self._held_out[name] = loss_on(state.snapshot, data, new, backend, config)
            state = fit(state, data, chosen, backend, config.replace(epochs=epochs), learning_rate, generator)
            loss = loss_on(state.snapshot, data, chosen, backend, config)
        self._policies[name] = state.at_version(round_ + 1)
        return transitions, epochs, loss


def _labelled(data: Experience) -> Array:
    return data.is_trained & data.rows["foreign"]


def _held_out_rows(data: Experience, generator: np.random.Generator) -> Array:
    """A tenth of the episodes or, where there are too few, of the transitions."""
    if len(data.segments) >= 10:
        return np.repeat(generator.permutation(len(data.segments)) % 10 == 1, data.segments["length"] + 1)
    rows = np.zeros(len(data.rows), bool)
    rows[generator.permutation(data.decision_rows)[1::10]] = True
    return rows
