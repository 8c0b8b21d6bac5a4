"""`imitate`: its arguments, its steps and its result."""

import os
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from paceline.config import Config
from paceline.config.settings import FIELDS, Tag, as_config, changed, tagged, with_chosen
from paceline.diagnostics.health import meets_limit
from paceline.diagnostics.unused_settings import warn_of_unused
from paceline.envs import EnvFactory
from paceline.errors import InputError, logger
from paceline.imitation.clone_run import CloneRun
from paceline.imitation.cloning import with_steady_statistics
from paceline.imitation.exploration import with_exploration
from paceline.imitation.recordings import Recordings
from paceline.imitation.rounds import CloneTraining
from paceline.imitation.teacher import Teacher, checked_teacher, teachers_from
from paceline.policy import Policy
from paceline.rollout.trajectory import Trajectory
from paceline.training.csv_log import CsvLog
from paceline.training.environments import Environments
from paceline.training.request import PathLike, RunRequest
from paceline.training.setup import set_up
from paceline.training.warm_start import WarmStart

# PPO's learning rate falls with the number of actions, to keep its KL divergence small. Cloning need not.
_DEFAULTS: dict[str, Any] = {"steps": 50_000, "eval_episodes": 20, "chunk_length": 64, "learning_rate": 1e-3}


@dataclass(frozen=True)
class Imitation:
    """The result of `imitate`.

    Args:
        clone_return: The clone's mean return on the validation episodes, with its most likely actions.
            None without `final_eval`.
        teacher_return: The teacher's on the same episodes, or the mean return of the dataset's. None if a
            log has no whole episodes with rewards, or if a teacher was not evaluated.
        held_out_loss: The mean negative log-likelihood of demonstrations that had not been trained on.
            None if there were too few.
        training_loss: The same for those that had.
        transitions: The number of demonstrations.
        policies: The clones, by policy name.
        clone_cost: The clone's mean cost on those episodes, if they had costs.
        teacher_cost: The teacher's.
        episodes: The number of validation episodes.
    """

    clone_return: float | None
    teacher_return: float | None
    held_out_loss: float | None
    training_loss: float
    transitions: int
    policies: dict[str, Policy]
    clone_cost: float | None = None
    teacher_cost: float | None = None
    episodes: int = 0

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
    teacher: Teacher | Policy | PathLike | None = None,
    dataset: PathLike | CsvLog | Iterable[Trajectory] | None = None,
    overwrite: bool = False,
    trust: bool = False,
    encoder: Any = None,
    actor: Any = None,
    critic: Any = None,
) -> Imitation:
    """Clone a teacher or a dataset, as a start for training with `init_from`.

    Args:
        env: A name, a factory, or a list of those with the same spaces.
        config: The environment's and the network's settings. `steps` is the number that the teacher labels,
            and defaults to 50,000. Without `final_eval`, the clone is not played.
        out: The run folder, which is written at the end. With None, nothing is written.
        teacher: A function of the observation, and of the action mask if it takes two arguments. With
            several agents, also a dict of them by agent. Or a Policy, a run folder or a policy file.
        dataset: In place of a teacher: a CSV file or a `CsvLog`, a Minari dataset or its id, or
            `Trajectory` objects, which need no `log_probs`.
        overwrite: Replace a run that is already in `out`.
        trust: Import the wrappers that a teacher's run names, if it is someone else's.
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
    if isinstance(teacher, Policy | str | os.PathLike):
        config = cast(WarmStart, WarmStart.of(teacher, None, trust)).with_task(config, env, "the teacher")
    code = {"env": env, "encoder": encoder, "actor": actor, "critic": critic}
    EnvFactory.of(env).refuse_editor("Imitation")
    request = RunRequest.new(config, code, out, overwrite, None)
    with closing(Environments.inspect(request, probes=teacher is not None or config.final_eval)) as envs:
        setup = set_up(request, envs.config, envs.info)
        used = {"eval_episodes", "eval_seed", "final_eval"}  # Training would need eval_every for these.
        warn_of_unused(setup.config, setup.unused_settings, only=set(tagged(Tag.IMITATION)) - used)
        run, training = CloneRun(request, envs, setup), CloneTraining(setup, config.epochs)
        if teacher is None:
            recordings = Recordings(dataset, setup, envs.factory)
            training.learn_from_recordings(recordings.by_policy)
            networks = {name: setup.backends[name].network(each) for name, each in training.clones.items()}
            recordings.check_units(networks, envs.factory)
            envs.close()  # Evaluation opens its own copy, and a simulator may allow only one.
            return _finish(run, training, None, recordings.mean_return)
        if isinstance(teacher, Policy | str | os.PathLike):
            teacher = teachers_from(teacher, config.seed, setup.env_info, trust)
        players = checked_teacher(teacher, setup.env_info)
        training.learn_from_teacher(teacher, envs.factory)
        return _finish(run, training, players)


def _finish(
    run: CloneRun, training: CloneTraining, teacher: Teacher | None, teacher_return: float | None = None
) -> Imitation:
    """Measure the clones, make them ready for training, and save them."""
    given, (*earlier, last) = run.request.config, training.lines
    clones = {name: with_steady_statistics(each) for name, each in training.clones.items()}
    result = run.first_evaluation(clones, last["env_steps"]) if given.final_eval else None
    episodes = result.episodes if result else 0
    clone_return, clone_cost = (result.mean_return, result.mean_cost) if result else (None, None)
    teacher_cost = None
    if result and teacher is not None:
        taught = run.evaluate_teacher(teacher, episodes)
        teacher_return, teacher_cost = taught.mean_return, taught.mean_cost
    is_over_limit = not meets_limit(given, (clone_cost or 0.0) if result else None)
    if is_over_limit and result:
        logger.info(f"The clone is over the cost limit {given.cost_limit:g}, at {clone_cost or 0:.4g}.")

    std = given.initial_std if "initial_std" in given.overrides else None
    sampled = partial(run.evaluate_clones, episodes=episodes)
    exploring = with_exploration(clones, result, sampled, std, given.cost_limit)
    if run.request.out is not None:
        returns = {"eval_return": clone_return, "teacher_return": teacher_return}
        run.save(exploring, [*earlier, last | returns], run.request.out, is_over_limit)
    return Imitation(
        clone_return,
        teacher_return,
        last["held_out_loss"],
        last["cloning_loss"],
        last["env_steps"],
        run.policies(exploring, is_over_limit),
        clone_cost,
        teacher_cost,
        episodes,
    )


def _imitation_config(given: Config, has_teacher: bool) -> Config:
    """Return the settings that imitation takes, with its own defaults, and warn of the others."""
    taken = tagged(Tag.IMITATION)
    reasons = {name: "on imitation. Give it to the run that follows" for name in FIELDS if name not in taken}
    if not has_teacher:
        reasons["steps"] = "on a dataset, which is used whole"
    warn_of_unused(given, reasons)
    defaults = {name: value for name, value in _DEFAULTS.items() if name != "chunk_length" or given.recurrent}
    config = with_chosen(
        Config(), **defaults | {name: value for name, value in changed(given).items() if name in taken}
    )
    return config.replace(**{name: value for name, value in given.overrides.items() if name in taken})
