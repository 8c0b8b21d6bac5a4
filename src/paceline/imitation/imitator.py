"""`imitate`: rounds of gathering demonstrations and fitting to them, saved as an ordinary run."""

import dataclasses
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from paceline.config import Config
from paceline.config.settings import IMITATION_SETTINGS, as_config, validation_seed, was_given
from paceline.envs import EnvFactory, EnvInfo
from paceline.errors import InputError, logger
from paceline.evaluation.episodes import RunEnv, evaluate
from paceline.experience import Actor, Experience, RolloutData, Trajectory
from paceline.imitation.cloning import fit, loss_on, with_statistics, with_steady_statistics
from paceline.imitation.exploration import Snapshots, with_exploration, with_noise
from paceline.imitation.recordings import read_recordings
from paceline.imitation.teacher import Teacher, TeacherRollouts, function_for
from paceline.learning import state_entries, warn_of_unused
from paceline.learning.init_from import LONGEST_WARMUP
from paceline.learning.novelty import ENOUGH_FINDS
from paceline.learning.state import PolicyState
from paceline.policy import Policy
from paceline.runs.format import RunInfo, run_entries
from paceline.runs.writer import RunWriter
from paceline.spaces import Array
from paceline.training.environments import Environments
from paceline.training.request import PathLike, RunRequest
from paceline.training.setup import set_up

_ROUNDS = 10
_HELD_OUT_UNTIL = 7  # The last rounds also train on the recordings that were held out.
_NOISY_STD = 0.3
_DEFAULTS: dict[str, Any] = {"steps": 50_000, "eval_episodes": 20, "chunk_length": 64}


@dataclass(frozen=True)
class Imitation:
    """The result of `imitate`.

    Args:
        clone_return: The clone's mean return on the validation episodes, with its most likely actions.
        teacher_return: The teacher's on the same episodes, or the mean return of the dataset's.
        held_out_loss: The mean negative log-likelihood of demonstrations that had not been trained on.
            None if there were too few.
        training_loss: The same for those that had.
        transitions: The number of demonstrations.
        policies: The clones, by policy name.
    """

    clone_return: float
    teacher_return: float
    held_out_loss: float | None
    training_loss: float
    transitions: int
    policies: dict[str, Policy]

    @property
    def policy(self) -> Policy:
        """The only clone. With several, this raises InputError."""
        if len(self.policies) > 1:
            raise InputError(f"There are several clones. Take one of {list(self.policies)} from policies.")
        return next(iter(self.policies.values()))


def imitate(
    env: Any,
    config: Config | None = None,
    out: PathLike | None = None,
    *,
    teacher: Teacher | None = None,
    dataset: str | Iterable[Trajectory] | None = None,
    overwrite: bool = False,
    encoder: Any = None,
    actor: Any = None,
    critic: Any = None,
) -> Imitation:
    """Clone a teacher or a dataset, as a start for PPO with `init_from`.

    Args:
        env: A name, a factory, or a list of those with the same spaces.
        config: The environment's and the network's settings. `steps` is the number that the teacher labels,
            and defaults to 50,000.
        out: The run folder, which is written at the end. With None, nothing is written.
        teacher: A function of the observation, and of the action mask if it takes two arguments. With
            several agents, also a dict of them by agent.
        dataset: In place of a teacher: a Minari dataset or its id, or `Trajectory` objects, which need no
            `log_probs`.
        overwrite: Replace a run that is already in `out`.
        encoder: Your own torch module for the encoder, or a dict of them by policy.
        actor: Your own torch module for the actor, or a dict of them by policy.
        critic: Your own torch module for the critic, or a dict of them by policy.

    Raises:
        InputError: The dataset does not fit the environment. The message names the episode and the step.
        EnvError: The teacher returned an action that is invalid or masked.
    """
    if (teacher is None) == (dataset is None):
        raise InputError("imitate needs either a teacher or a dataset.")
    config = _imitation_config(as_config(config), has_teacher=teacher is not None)
    code = {"env": env, "encoder": encoder, "actor": actor, "critic": critic}
    EnvFactory.of(env).refuse_editor("Imitation")
    imitator = _Imitator(RunRequest.new(config, code, out, overwrite, None))
    with closing(imitator):
        teacher_return = (
            imitator.learn_dataset(dataset) if teacher is None else imitator.learn_teacher(teacher)
        )
        return imitator.finish(teacher_return)


def _imitation_config(given: Config, has_teacher: bool) -> Config:
    names = [field.name for field in dataclasses.fields(Config)]
    reasons = {
        name: "on imitation. Give it to the run that follows"
        for name in names
        if name not in IMITATION_SETTINGS
    }
    warn_of_unused(given, reasons | ({} if has_teacher else {"steps": "on a dataset, which is used whole"}))
    usual = Config()
    own = {
        name: getattr(given, name)
        for name in IMITATION_SETTINGS
        if was_given(given, name) or getattr(given, name) != getattr(usual, name)
    }
    defaults = {name: each for name, each in _DEFAULTS.items() if name != "chunk_length" or given.recurrent}
    return Config(**defaults | own)


class _Imitator:
    """A row's `version` is the round from which it is trained on. In that round it is scored first."""

    def __init__(self, request: RunRequest) -> None:
        self._request, self._envs, self._started = request, Environments.inspect(request), perf_counter()
        self._run = run = set_up(request, self._envs.config, self._envs.info)
        unused = {name: each for name, each in run.unused_settings.items() if name != "eval_episodes"}
        warn_of_unused(run.config, unused, only=set(IMITATION_SETTINGS) - {"eval_seed"})
        self._policies = dict(run.first_state.policies)
        self._data: dict[str, Experience] = {}
        self._lines: list[dict[str, Any]] = []
        self._held_out: dict[str, float] = {}

    def close(self) -> None:
        self._envs.close()

    def learn_teacher(self, teacher: Teacher) -> float:
        """Returns the teacher's return."""
        functions = {agent: function_for(teacher, agent) for agent in self._run.env_info.layouts}
        steps = -(-self._run.config.steps // _ROUNDS)
        with closing(TeacherRollouts(self._envs.factory, teacher, self._run)) as source:
            for round_ in range(_ROUNDS):
                self._add(source.collect(self._actors(round_), steps, teacher_plays=round_ == 0))
                self._train_round(round_)
        return self._play(
            functions if isinstance(teacher, Mapping) else teacher, self._unstacked(critic_keys=())
        )

    def learn_dataset(self, dataset: Any) -> float:
        """Returns the mean return of its episodes."""
        with self._unstacked().borrow(range(1), self._run.config.seed) as adapter:
            unstacked = EnvInfo.of(adapter, self._run.config.roster)
        recordings = read_recordings(dataset, self._run, unstacked)
        generator = np.random.default_rng(self._run.config.seed)
        for data in recordings.values():
            data.rows["version"] = _HELD_OUT_UNTIL * _held_out_rows(data, generator)
        self._add(RolloutData(recordings, 0))
        for round_ in range(_ROUNDS):
            self._train_round(round_)
        rewards = sum(each.rows["reward"].sum() for each in recordings.values())
        return float(rewards / sum(len(each.segments) for each in recordings.values()))

    def finish(self, teacher_return: float) -> Imitation:
        config, clones = (
            self._run.config,
            {name: with_steady_statistics(each) for name, each in self._clones.items()},
        )
        clone_return = self._play_clones(clones)
        std = config.initial_std if was_given(self._request.config, "initial_std") else None
        clones = dict(
            with_exploration(clones, clone_return, lambda each: self._play_clones(each, False), std)
        )
        last = self._lines[-1]
        last |= {"eval_return": clone_return, "teacher_return": teacher_return}
        if self._request.out is not None:
            self._save(clones, self._request.out)
        losses = last["held_out_loss"], last["cloning_loss"]
        return Imitation(clone_return, teacher_return, *losses, last["env_steps"], self._as_policies(clones))

    @property
    def _clones(self) -> Snapshots:
        return {name: each.snapshot for name, each in self._policies.items()}

    def _actors(self, round_: int) -> dict[str, Actor]:
        """Every other round is noisy, so that the teacher shows how to recover from PPO's exploration."""
        return {
            name: self._run.backends[name].network(with_noise(each, _NOISY_STD) if round_ % 2 == 0 else each)
            for name, each in self._clones.items()
        }

    def _add(self, rollout: RolloutData) -> None:
        for name, batch in rollout.experiences.items():
            if not batch.steps:
                continue
            state, codec = self._policies[name], batch.layout.action
            codec.write_batch(
                codec.read_batch(batch.actions.copy()), batch.actions
            )  # Clipped, as they are played.
            snapshot = with_statistics(state.snapshot, batch, self._run.config)
            self._policies[name] = dataclasses.replace(state, snapshot=snapshot)
            self._data[name] = (
                Experience.concatenate([self._data[name], batch]).joined() if name in self._data else batch
            )

    def _train_round(self, round_: int) -> None:
        config, training_losses, transitions = self._run.config, [], 0
        assert config.learning_rate is not None
        learning_rate = config.learning_rate * (1 - round_ / _ROUNDS)
        for index, (name, state) in enumerate(self._policies.items()):
            data, backend = self._data.get(name), self._run.backends[name]
            if data is None or not (released := _labelled(data) & (data.rows["version"] <= round_)).any():
                raise InputError(f"The policy {name!r} has no demonstration yet. Raise steps.")
            generator = np.random.default_rng([config.seed, round_, index])
            with backend.training():
                if round_ and (new := released & (data.rows["version"] == round_)).any():
                    self._held_out[name] = loss_on(state.snapshot, data, new, backend, config)
                state = fit(state, data, released, backend, config, learning_rate, generator)
                training_losses.append(loss_on(state.snapshot, data, released, backend, config))
            self._policies[name] = state.at_version(round_ + 1)
            transitions += int(released.sum())
        held_out = float(np.mean(list(self._held_out.values()))) if self._held_out else None
        line = {"version": round_ + 1, "env_steps": transitions, "elapsed_s": perf_counter() - self._started}
        self._lines.append(
            line | {"cloning_loss": float(np.mean(training_losses)), "held_out_loss": held_out}
        )
        logger.info(
            f"Round {round_ + 1}/{_ROUNDS}: {transitions:,} transitions, loss {np.mean(training_losses):.3g}"
        )

    def _unstacked(self, **changes: Any) -> EnvFactory:
        return dataclasses.replace(self._envs.factory, frame_stack=1, **changes)

    def _as_policies(self, clones: Snapshots) -> dict[str, Policy]:
        origin = self._info().origin(self._run.config, clones)
        return {name: Policy(self._run.backends[name].network(each), origin) for name, each in clones.items()}

    def _play_clones(self, clones: Snapshots, deterministic: bool = True) -> float:
        options = {"policy_map": self._run.policies.rule, "deterministic": deterministic}
        return self._play(self._as_policies(clones), self._envs.eval_factory, **options)

    def _play(self, policy: Any, factory: EnvFactory, **options: Any) -> float:
        config = self._run.config
        env, seed = RunEnv(factory, config), validation_seed(config)
        return evaluate(
            policy, env, config.eval_episodes, seed=seed, horizon=config.horizon, **options
        ).mean_return

    def _info(self) -> RunInfo:
        env = self._envs.factory.name
        needs = [name for name in self._request.needs if not (name == "env" and env)]
        return RunInfo(env, needs, self._run.agent_policies, {})

    def _save(self, clones: Snapshots, out: PathLike) -> None:
        """A resume goes on with PPO, so the state is the one that `init_from` would make."""
        first, last = self._run.first_state, self._lines[-1]
        policies = {
            name: PolicyState(
                each, finds=ENOUGH_FINDS, lengths=first.policies[name].lengths, warmup=LONGEST_WARMUP
            )
            for name, each in clones.items()
        }
        state = first.replace(
            policies=policies, **{name: last[name] for name in ("version", "env_steps", "elapsed_s")}
        )
        config = self._run.config.replace(steps=state.env_steps)
        with closing(RunWriter(out)) as writer:
            writer.check_free(out, self._request.overwrite)
            writer.clear()
            writer.begin(config, run_entries(config, self._info()) | state_entries(state), self._lines)


def _labelled(data: Experience) -> Array:
    return data.is_trained & data.rows["foreign"]


def _held_out_rows(data: Experience, generator: np.random.Generator) -> Array:
    """A tenth of the episodes or, where there are too few, of the transitions."""
    if len(data.segments) >= 10:
        return np.repeat(generator.permutation(len(data.segments)) % 10 == 1, data.segments["length"] + 1)
    rows = np.zeros(len(data.rows), bool)
    rows[generator.permutation(data.decision_rows)[1::10]] = True
    return rows
