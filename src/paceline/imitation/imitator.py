"""`imitate`: its arguments, its steps and its result."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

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
from paceline.imitation.teacher import Teacher, checked_teacher
from paceline.policy import Policy
from paceline.rollout.trajectory import Trajectory
from paceline.training.environments import Environments
from paceline.training.request import PathLike, RunRequest
from paceline.training.setup import set_up

# PPO's learning rate falls with the number of actions, to keep its KL divergence small. Cloning need not.
_DEFAULTS: dict[str, Any] = {"steps": 50_000, "eval_episodes": 20, "chunk_length": 64, "learning_rate": 1e-3}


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
    request = RunRequest.new(config, code, out, overwrite, None)
    with closing(Environments.inspect(request)) as envs:
        setup = set_up(request, envs.config, envs.info)
        used = {"eval_episodes", "eval_seed"}  # Training would need eval_every for these.
        warn_of_unused(setup.config, setup.unused_settings, only=set(tagged(Tag.IMITATION)) - used)
        run, training = CloneRun(request, envs, setup), CloneTraining(setup, config.epochs)
        if teacher is None:
            recordings = Recordings(dataset, setup, envs.factory)
            training.learn_from_recordings(recordings.by_policy)
            networks = {name: setup.backends[name].network(each) for name, each in training.clones.items()}
            recordings.check_units(networks, envs.factory)
            envs.close()  # Evaluation opens its own copy, and a simulator may allow only one.
            return _finish(run, training, recordings.mean_return)
        players = checked_teacher(teacher, setup.env_info)
        training.learn_from_teacher(teacher, envs.factory)
        return _finish(run, training, run.teacher_return(players))


def _finish(run: CloneRun, training: CloneTraining, teacher_return: float) -> Imitation:
    """Make the clones ready for PPO, and save them."""
    given = run.request.config
    clones = {name: with_steady_statistics(each) for name, each in training.clones.items()}
    result = run.evaluate_clones(clones, deterministic=True)
    clone_return, is_over_limit = result.mean_return, not meets_limit(given, result.mean_cost or 0.0)
    if is_over_limit:
        logger.info(f"The clone is over the cost limit {given.cost_limit:g}, at {result.mean_cost or 0:.4g}.")
    std = given.initial_std if "initial_std" in given.overrides else None
    exploring = with_exploration(
        clones, clone_return, lambda noisy: run.evaluate_clones(noisy, deterministic=False).mean_return, std
    )
    *earlier, last = training.lines
    if run.request.out is not None:
        returns = {"eval_return": clone_return, "teacher_return": teacher_return}
        run.save(exploring, [*earlier, last | returns], run.request.out, is_over_limit)
    losses = last["held_out_loss"], last["cloning_loss"]
    return Imitation(
        clone_return, teacher_return, *losses, last["env_steps"], run.policies(exploring, is_over_limit)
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
