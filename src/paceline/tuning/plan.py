"""Planning a search before any trial runs: its fixed settings, its space and its score."""

import dataclasses
import inspect
import json
import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from paceline.config import Config, Settings
from paceline.config.defaults import TaskFacts
from paceline.config.files import read_toml
from paceline.config.settings import (
    DISCOUNTS,
    FIELDS,
    Tag,
    as_config,
    changed,
    decided,
    is_off_policy,
    needing,
    tagged,
)
from paceline.config.values import SWITCH, checked
from paceline.diagnostics.unused_settings import warn_of_unused
from paceline.envs import EnvFactory, EnvInfo
from paceline.errors import InputError, logger, suggest
from paceline.evaluation.episodes import EvalOptions, play
from paceline.runs.folder import RunFolder
from paceline.runs.search import Choice, Range, Search, Space, Trial
from paceline.runs.settings_file import read_config
from paceline.training.environments import Environments, one_copy_each
from paceline.training.request import RunRequest
from paceline.training.setup import RunSetup, resolve_for, set_up, task_facts
from paceline.training.trainer import Trainer
from paceline.training.warm_start import WarmStart
from paceline.tuning.digests import Digests

_ARGUMENTS = inspect.signature(Trainer).parameters.keys() - {"env", "config", "out", "overwrite", "progress"}
_FEWEST_EPISODES, _USUAL_EPISODES, _MOST_EPISODES = 10, 20, 100
_TRAINING_STEPS_AN_EVALUATION_STEP = 25

_FEWEST_UPDATES = 10
_FORMS = "a list of values, or a range such as { low = 1e-4, high = 1e-2, log = true }"


@dataclass(frozen=True)
class SearchPlan:
    """A search that has been checked, with all that its trials need."""

    search: Search
    """The new record, in which trial 0 has not run yet."""
    settings: Settings
    """The settings of trial 0."""
    memory_bytes: int
    code: dict[str, Any]
    """The arguments of `Trainer`. Factories replace names, which another process may not know."""
    named: dict[str, str]
    """The digests of the wrappers and opponents that each trial loads anew."""
    one_copy: bool
    """Whether a trial opens each factory once, as it must if the simulator allows no second copy."""

    def check_unchanged(self) -> None:
        """Raise InputError if a wrapper or an opponent has changed since the search was planned."""
        now = Digests.of_named(self.settings, self.code.get("policies")).by_name
        if changed := [name for name, digest in self.named.items() if now.get(name) != digest]:
            raise InputError(
                f"The search has stopped, because {', '.join(changed)} changed while it ran, and later "
                "trials could not be compared with the earlier ones. Restore it, or start a new search "
                "with a copy that stays as it is."
            )

    def steady_digests(self, digests: Mapping[str, str]) -> dict[str, str]:
        """Return the digests without those of data that changes as the environment runs, such as a log."""
        now = _digests(self.settings, self.code)
        return {
            name: digest
            for name, digest in digests.items()
            if name in now.code or now.by_name.get(name, digest) == digest
        }


def plan_search(
    env: Any, config: Config | None, start: Any, space: Any, code: Mapping[str, Any]
) -> SearchPlan:
    """Check the arguments of `tune` and set up trial 0 once, without training it."""
    if unknown := [name for name in code if name not in _ARGUMENTS]:
        hint = " A setting goes in config." if unknown[0] in FIELDS else suggest(unknown[0], _ARGUMENTS)
        raise InputError(f"tune has no argument {unknown[0]!r}.{hint}")
    own_space = None if space is None else as_space(space)
    fixed = _given(as_config(config))
    start = _given(_as_start(start))
    for name in fixed.keys() & start.keys():
        overridden = start.pop(name)
        if isinstance(overridden, dict):  # As with a flag, a table is overridden entry by entry.
            fixed[name] = overridden | fixed[name]
    first = Config(**start | fixed)
    if first.ray:
        raise InputError("A search runs its trials on this machine. Leave ray out.")
    EnvFactory.of(env).refuse_editor("A search")

    # Read once, so that all trials start alike, even if the parent is still training.
    code = dict(code)
    trust = code.pop("trust", False)
    parent = WarmStart.of(code.pop("init_from", None), code.pop("init_checkpoint", None), trust)
    request = RunRequest.new(first, {"env": env, **code}, None, False, parent, trust)
    # Trials get factories and no name, so they cannot tell if they inherit the parent's task settings.
    inherited = _given(request.config)
    fixed |= {name: inherited[name] for name in tagged(Tag.TASK) if name in inherited and name not in start}
    for name, given in (("env", env), ("eval_env", code.get("eval_env"))):
        if given is not None:
            code[name] = EnvFactory.of(given, vector=first.vector).factories
    digests = _digests(request.config, code).by_name
    with closing(Environments.inspect(request)) as envs:
        run = set_up(request, envs.config, envs.info)
        searched = _unfixed(own_space or _default_space(request, envs), fixed, is_own=bool(own_space))
        if parent and (shaping := [name for name in searched if name in tagged(Tag.NETWORK)]):
            raise InputError(f"{shaping[0]} cannot be searched with init_from, which fixes the network.")
        _check_score(run, envs)
        envs.warn()
    _warn_of_unused(run, searched)
    adapted = ["gamma"] if "gamma" in searched and run.config.adapt_discount else []

    named = Digests.of_named(run.config, code.get("policies")).by_name
    search = Search(
        env=envs.factory.name or _name_of(env),
        fixed=fixed,
        start=start,
        space=searched,
        code=sorted(name for name in request.needs if name != "env"),
        steps=first.steps,
        episodes=first.eval_episodes if "eval_episodes" in start | fixed else _default_episodes(run),
        adapted=adapted,
        trials=[Trial(0, _plain({name: getattr(run.config, name) for name in searched}))],
        parent=request.parent_entry,
        digests=digests,
    )
    code |= {"init_from": parent and dataclasses.replace(parent, metadata=None), "trust": trust}
    return SearchPlan(search, run.config, run.memory_bytes, code, named, _has_one_copy(envs))


def _digests(config: Config, code: Mapping[str, Any]) -> Digests:
    digests = Digests.of_named(config, code.get("policies"))
    for name in sorted(code.keys() - {"init_from", "trust"}):
        digests.add(name, code[name])
    digests.add_files_in([config.env_args, config.eval_env_args, config.eval_reset_options])
    return digests


def _has_one_copy(envs: Environments) -> bool:
    factory = envs.factory
    if envs.info.compiled or factory.is_godot or factory.sized:
        return False
    return one_copy_each(envs.config, factory, envs.info)


def _as_start(start: Any) -> Config:
    if isinstance(start, str | os.PathLike):
        if RunFolder(start).exists:
            raise InputError(
                f"start takes a file of settings, such as {RunFolder(start).config_file}. "
                "To start from that run's weights, use init_from."
            )
        return read_config(start)
    if not isinstance(start, Config | None):
        raise InputError(f"start must be a paceline.Config or the path of a TOML file, not {start!r:.60}.")
    return start or Config()


def _given(config: Config) -> dict[str, Any]:
    """Return the settings that were given or differ from their defaults, apart from those that are off."""
    values = changed(config)
    if is_off_policy(config):  # The declared defaults are PPO's.
        unused = {*needing("ppo"), *needing("on_policy")}
        values = {name: value for name, value in decided(config).items() if name not in unused}
    values |= config.overrides
    return _plain({name: value for name, value in values.items() if value is not None})


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    """Return the values as they are read back from search.json, with lists for tuples."""
    return json.loads(json.dumps(values))


def _name_of(env: Any) -> str:
    if isinstance(env, list | tuple):
        return ", ".join(map(_name_of, env))
    env = getattr(env, "func", env)  # Of a functools.partial.
    return env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)


def _default_space(request: RunRequest, envs: Environments) -> Space:
    """Return the space around the task's defaults, however far from them the search starts."""
    searched = {
        *default_space(resolve_for(Config(algo=envs.config.algo), TaskFacts()), envs.info),
        "schedules",
    }
    task = Config(**{name: value for name, value in _given(envs.config).items() if name not in searched})
    usual = resolve_for(task, task_facts(task, envs.info, request.networks))
    space = default_space(usual, envs.info)
    if request.parent:  # The run inherits the parent's standard deviation.
        space.pop("initial_std", None)
    return {name: values for name, values in space.items() if name not in envs.config.schedules}


def _unfixed(space: Space, fixed: Mapping[str, Any], is_own: bool) -> Space:
    """Return the space without the fixed settings. Raises InputError if nothing is left."""
    left = {name: values for name, values in space.items() if name not in fixed}
    advice = "To start from a value and still search it, give it with --start."
    if not left:
        raise InputError(f"Nothing is left to search, since you have fixed {', '.join(space)}. {advice}")
    if is_own and (both := [name for name in space if name in fixed]):
        logger.warning(f"Not searching {', '.join(both)}: a setting that you give stays fixed. {advice}")
    return left


def _warn_of_unused(run: RunSetup, searched: Space) -> None:
    """Warn of settings that no trial can use. One that needs a searched setting is unused only in some."""
    used = {*needing("evaluation"), "test_seed", *tagged(Tag.OUTPUT)}
    reasons = {
        name: reason
        for name, reason in run.unused_settings.items()
        if name not in used and not any(name in needing(f"with_{other}") for other in searched)
    }
    warn_of_unused(run.config, reasons)
    for name in searched:
        if name in reasons:
            logger.warning(f"The space has {name}, which has no effect {reasons[name]}.")
    for name in tagged(Tag.OUTPUT):
        if name in changed(run.config):
            logger.warning(f"The setting {name} has no effect on trials. It is passed on to best.toml.")


def _check_score(run: RunSetup, envs: Environments) -> None:
    """Refuse a zero-sum game, and warn if agents may compete. If all learn, their mean is the score."""
    settings = run.config
    if len(envs.info.layouts) < 2 or settings.self_play or settings.eval_opponent or run.policies.actors:
        return
    advice = "use --self-play, or fix one side with --frozen NAME=random."
    played = play(
        "random", envs.eval_factory, EvalOptions.for_run(settings).replace(episodes=_FEWEST_EPISODES)
    )
    largest_std = max(agent["std_return"] for agent in played.agents.values())
    if played.std_return < 1e-6 * largest_std:
        raise InputError(
            f"What one agent wins here another loses, so their mean return is no score. Instead, {advice}"
        )
    common_reward = len({agent["mean_return"] for agent in played.agents.values()}) == 1
    if len(run.backends) > 1 and not common_reward and not settings.team_reward:
        logger.warning(
            f"The score is all agents' mean return, which misleads if they compete. In that case, {advice}"
        )


def _default_episodes(run: RunSetup) -> int:
    """Return the number of episodes in a score: about 4% of the training steps, within 10 to 100."""
    limit = run.env_info.episode_limit(run.config.horizon)
    if not limit:
        return _MOST_EPISODES if run.env_info.turn_based else _USUAL_EPISODES
    affordable = run.config.steps // (_TRAINING_STEPS_AN_EVALUATION_STEP * limit)
    return min(max(affordable, _FEWEST_EPISODES), _MOST_EPISODES)


def default_space(usual: Settings, env_info: EnvInfo) -> Space:
    """Return a space around `usual`, which holds the task's default hyperparameters."""
    rate = usual.learning_rate
    if is_off_policy(usual):
        return {
            "learning_rate": Range(_to_one_digit(rate / 10), _to_one_digit(rate * 3), "log"),
            "gamma": Range(0.9, 0.999, "complement"),
            "n_step": Choice(sorted({1, 3, 5, 10, usual.n_step}), ordered=True),
            "target_rate": Range(0.002, 0.05, "log"),
        }
    rollout = usual.rollout_steps
    longest = max(rollout, usual.steps // (_FEWEST_UPDATES * usual.num_envs))
    rollouts = {max(2, int(rollout * factor)) for factor in (0.25, 0.5, 1, 2, 4)}
    minibatches = {max(64, int(usual.minibatch_size * factor)) for factor in (0.5, 1, 2, 4, 8)}
    num_continuous = max(layout.action.num_continuous for layout in env_info.layouts.values())
    space: Space = {
        "learning_rate": Range(_to_one_digit(rate / 10), _to_one_digit(rate * 10), "log"),
        "gamma": Range(0.9, 0.9999, "complement"),
        "gae_lambda": Range(0.5, 0.995, "complement"),
        "rollout_steps": Choice(
            sorted(steps for steps in rollouts if steps <= max(longest, 2)), ordered=True
        ),
        "minibatch_size": Choice(sorted(minibatches), ordered=True),
        "epochs": Range(2, 16, whole=True),
        "clip_range": Range(0.1, 0.4),
    }
    if num_continuous:
        space["initial_std"] = Range(_to_one_digit(usual.initial_std / 3), usual.initial_std * 2, "log")
    else:
        space["entropy_coef"] = Range(0.003, 0.3, "log") if usual.self_play else Range(0.0001, 0.1, "log")
    return {
        name: values for name, values in space.items() if isinstance(values, Range) or len(values.options) > 1
    }


def _to_one_digit(bound: float) -> float:
    return float(f"{bound:.1g}")


def as_space(space: Mapping[str, Any] | str | os.PathLike[str]) -> Space:
    """Parse a space from a table, or from the TOML file that holds one."""
    if isinstance(space, Mapping):
        return _parse(space)
    if not isinstance(space, str | os.PathLike):
        raise InputError(f"space must be a dict or the path of a TOML file, not {space!r:.60}.")
    table = read_toml(space)
    try:
        return _parse(table)
    except InputError as error:
        raise InputError(f"{space}: {error}") from None


def _parse(table: Mapping[str, Any]) -> Space:
    space: Space = {}
    for key, entry in table.items():
        name = str(key).replace("-", "_")
        if name == "space":
            raise InputError("The settings go at the top of the file. Leave out the line [space].")
        if name not in FIELDS:
            Config(**{name: entry})  # Its error knows the names that other libraries use.
        if name not in tagged(Tag.SEARCH):
            raise InputError(f"{name} cannot be searched: it is not a hyperparameter of learning.")
        if name in space:
            raise InputError(f"{name} is in the space twice.")
        if isinstance(entry, Mapping):
            space[name] = _range(name, entry)
        elif isinstance(entry, list | tuple):
            space[name] = _choice(name, entry)
        else:
            raise InputError(f"{name} must be {_FORMS}, not {entry!r:.60}. To fix it, give it as a setting.")
    if not space:
        raise InputError(f"The space is empty. Give each setting {_FORMS}.")
    return space


def _range(name: str, entry: Mapping[str, Any]) -> Range:
    kind = FIELDS[name].metadata["kind"]
    if kind.shape != "one" or kind.metavar not in ("N", "X"):
        raise InputError(f"{name} is not a number, so it takes a list of values and not a range.")
    if unknown := [key for key in entry if key not in ("low", "high", "log")]:
        raise InputError(
            f"The range of {name} has no key {unknown[0]!r}.{suggest(unknown[0], ('low', 'high', 'log'))}"
        )
    if "low" not in entry or "high" not in entry:
        raise InputError(f"The range of {name} needs both low and high.")
    low, high = (checked(f"{name}.{end}", kind, entry[end]) for end in ("low", "high"))
    if low >= high:
        raise InputError(f"{name}.low must be below {name}.high, but they are {low:g} and {high:g}.")
    if not checked(f"{name}.log", SWITCH, entry.get("log", False)):
        return Range(low, high, whole=kind.metavar == "N")
    if name in DISCOUNTS:
        if high == 1:
            raise InputError(f"{name}.high must be below 1: with log, the scale is that of 1 - {name}.")
        return Range(low, high, "complement")
    if low <= 0:
        raise InputError(f"{name}.low must be above 0 on a log scale.")
    return Range(low, high, "log", whole=kind.metavar == "N")


def _choice(name: str, entry: list[Any] | tuple[Any, ...]) -> Choice:
    options: list[Any] = []
    for given in entry:
        value = getattr(Config().replace(**{name: None if given == {"none": True} else given}), name)
        if isinstance(value, tuple) and not isinstance(given, list | tuple):
            raise InputError(f"Each value of {name} must be a list, as in {name} = [[64, 64], [256, 256]].")
        value = list(value) if isinstance(value, tuple) else value
        if value not in options:
            options.append(value)
    if len(options) < 2:
        raise InputError(f"{name} needs two values or more to choose from. To fix it, give it as a setting.")
    ordered = all(type(option) in (int, float) for option in options)
    return Choice(sorted(options) if ordered else options, ordered)
