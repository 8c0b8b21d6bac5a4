"""From runs, folders of seeds, policies and scripts to evaluations of the same episodes."""

import dataclasses
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from paceline.config.values import as_env_args
from paceline.envs import EnvFactory, EnvInfo, is_env
from paceline.errors import InputError, logger
from paceline.evaluation.comparable import EvalTask, check_same_task, check_seeds
from paceline.evaluation.episodes import EvalSpec, as_reset_options, play
from paceline.evaluation.log import CsvPath, open_log
from paceline.evaluation.results import Evaluation, pooled
from paceline.evaluation.saved_run import SavedRun
from paceline.rollout.actors import architecture_of
from paceline.rollout.policy_set import env_factory_for
from paceline.runs.folder import RunFolder, Which
from paceline.runs.loading import load_opponent, run_and_checkpoint
from paceline.sharing import masked


@dataclass(frozen=True)
class Conditions:
    """What the caller asks for, as in `compare`. Where a field is None, each run has its own way."""

    episodes: int
    env: Any = None
    checkpoint: Which = None
    deterministic: bool | None = None
    seed: int | None = None
    env_args: Mapping[str, Any] | None = None
    wrapper: Sequence[str] | None = None
    opponent: Any = None
    horizon: int | None = None
    reset_options: Mapping[str, Any] | None = None
    temperature: float | None = None
    bare_baselines: bool = False
    trust: bool = False


@dataclass(frozen=True)
class Entry:
    """One policy set of a contestant, which has one for each training seed."""

    contestant: str
    run: str | None
    """Its name among the seeds. None if the contestant is no group of seeds."""
    spec: EvalSpec
    saved: SavedRun | None


def entries_for(contestants: Mapping[str, Any], conditions: Conditions) -> list[Entry]:
    members = [
        (name, run, member)
        for name, contestant in contestants.items()
        for run, member in _members(name, contestant, conditions).items()
    ]
    runs = [member for _, _, member in members if isinstance(member, SavedRun)]
    if not runs and conditions.env is None:
        raise InputError("Give an env to play in. Only a run folder knows its own.")
    if not runs and conditions.checkpoint not in (None, "latest"):
        raise InputError("checkpoint chooses among the checkpoints of a run folder, and none is given.")
    common = _common_options(conditions, runs)
    given_options, entries = as_reset_options(conditions.reset_options), []
    for name, run, member in members:
        saved = member if isinstance(member, SavedRun) else None
        spec = _run_spec(saved, conditions) if saved else _policy_spec(member, conditions, runs[:1])
        if saved and len(contestants) > 1:
            spec = spec.replace(scored=saved.learning)
        options = {**(spec.reset_options or {}), **given_options}
        entries.append(Entry(name, run, spec.replace(reset_options=options, **common), saved))
    _check_alike(entries)
    return entries


def play_entries(
    entries: Sequence[Entry], episodes_csv: CsvPath, steps_csv: CsvPath, overwrite: bool
) -> dict[str, Evaluation]:
    """The result of each contestant, pooled over its seeds."""
    results: dict[str, dict[str | None, Evaluation]] = {entry.contestant: {} for entry in entries}
    with open_log(sum(entry.spec.episodes for entry in entries), episodes_csv, steps_csv, overwrite) as log:
        for entry in entries:
            log.labels = {"contestant": entry.contestant} if len(results) > 1 else {}
            if any(each.run for each in entries):
                log.labels["run"] = entry.run or ""
            try:
                results[entry.contestant][entry.run] = play(entry.spec, log)
            except Exception as error:
                if len(results) > 1:
                    error.add_note(f"The contestant was {entry.contestant}.")
                raise
    return {
        name: runs.get(None) or pooled({str(run): each for run, each in runs.items()})
        for name, runs in results.items()
    }


def notes(entries: Sequence[Entry]) -> Iterator[str]:
    """Say which checkpoint each run played, and whether the other contestants had the runs' wrappers."""
    wrappers = next((entry.spec.env_factory.wrappers for entry in entries if entry.saved), ())
    names = ", ".join(masked(wrapper.name) for wrapper in wrappers)
    for entry in entries:
        if entry.saved:
            checkpoint, spec = entry.saved.checkpoint, entry.spec
            is_own_way = spec.deterministic is None and spec.temperature is None
            samples = is_own_way and any(snapshot.stochastic for snapshot in checkpoint.learning.values())
            way = " It samples its actions." if samples else ""
            yield f"{entry.saved.path} is {checkpoint.description}.{way}"
        elif entry.spec.env_factory.wrappers:
            yield f"{entry.contestant} played inside {names}. For the bare environment, add --bare-baselines."
        elif wrappers:
            yield f"{entry.contestant} played the bare environment, without {names}."


def over_limit(entries: Sequence[Entry], results: Mapping[str, Evaluation]) -> dict[str, float]:
    """Return and log the cost limit of each contestant that is over it. One without a limit has a run's."""
    limits = {
        entry.contestant: entry.saved.config.cost_limit
        for entry in entries
        if entry.saved and entry.saved.config.cost_limit is not None
    }
    broken = {}
    for name, result in results.items():
        limit = limits.get(name, next(iter(limits.values()), math.inf))
        if result.mean_cost is not None and result.mean_cost > limit:
            broken[name] = limit
            logger.warning(
                f"{name} is over the cost limit {limit:g}, with a mean cost of {result.mean_cost:.4g}."
            )
    return broken


def _members(name: str, contestant: Any, conditions: Conditions) -> dict[str | None, Any]:
    """Saved runs and policies, by their names among the seeds."""
    if isinstance(contestant, list | tuple):
        members = [each for one in contestant for each in _members(name, one, conditions).values()]
        if not members:
            raise InputError(f"The contestant {name!r} is an empty list.")
        return {str(index): member for index, member in enumerate(members)}
    if not isinstance(contestant, str | os.PathLike) or contestant == "random":
        return {None: contestant}
    contestant, checkpoint = run_and_checkpoint(contestant, conditions.checkpoint)
    folder = RunFolder(contestant)
    runs = [folder] if folder.path.is_file() else folder.runs()
    return {
        None if each is folder else each.path.name: SavedRun.open(
            each.path, checkpoint, trust=conditions.trust
        )
        for each in runs
    }


def _common_options(conditions: Conditions, runs: Sequence[SavedRun]) -> dict[str, Any]:
    """The fields of `EvalSpec` that are the same for all."""
    seed, opponent = conditions.seed, conditions.opponent
    validation_seeds = {run.config.eval_seed for run in runs if run.which == "best"}
    if seed is None:
        seed = runs[0].config.test_seed if runs else 0
        if any(each.config.test_seed != seed for each in runs):
            logger.warning(f"The runs differ in test_seed. All play the episodes of the first, with {seed}.")
        while seed in validation_seeds:  # A best checkpoint scores too well on the episodes that chose it.
            seed += 1
    elif seed in validation_seeds:
        logger.warning(
            f"The episodes of the seed {seed} chose the best checkpoint, so its score on them is too high. "
            "For a fair test, give another --seed."
        )
    opponent = load_opponent(opponent, conditions.trust)
    if opponent is None and (rivals := [run for run in runs if run.config.self_play]):
        names = {run.config.eval_opponent for run in rivals}
        opponent = rivals[0].usual_opponent() if len(names) == 1 else "random"
        name = (names.pop() if len(names) == 1 else None) or "random play"
        logger.info(f"A run was trained by self-play, so the opponent is {name}. See --opponent.")
    return {
        "episodes": conditions.episodes,
        "deterministic": conditions.deterministic,
        "seed": seed,
        "opponent": opponent,
        "temperature": conditions.temperature,
        "keep_open": is_env(conditions.env),
    } | ({} if conditions.horizon is None else {"horizon": conditions.horizon})


def _run_spec(saved: SavedRun, conditions: Conditions) -> EvalSpec:
    factory = saved.env_factory(conditions.env, as_env_args(conditions.env_args), conditions.wrapper)
    spec = saved.spec(factory, conditions.env)
    if spec.reset_options:
        saved.metadata.check_reset_options(saved.path, conditions.reset_options or {}, "--reset-option")
    return spec


def _policy_spec(policy: Any, conditions: Conditions, runs: Sequence[SavedRun]) -> EvalSpec:
    """It plays in the first run's environment, if there is a run, in place of its learning policies."""
    if not runs:
        return EvalSpec(policy, env_factory_for(policy, conditions.env, as_env_args(conditions.env_args)))
    saved, spec = runs[0], _run_spec(runs[0], conditions)
    if conditions.bare_baselines and not architecture_of(policy):
        spec = spec.replace(env_factory=dataclasses.replace(spec.env_factory, wrappers=()))
    spec = spec.replace(env_factory=_as_seen_by(policy, spec.env_factory, is_env(conditions.env)))
    if isinstance(policy, Mapping) or len(saved.learning) == len(saved.policies):
        return spec.replace(policy=policy, policy_map=None)
    return spec.replace(policy=saved.policies | dict.fromkeys(saved.learning, policy), scored=saved.learning)


def _as_seen_by(policy: Any, factory: EnvFactory, keep_open: bool) -> EnvFactory:
    """With the frame stack and the keys that this policy takes. A script gets the whole observation."""
    own = env_factory_for(policy, factory.factories, {})
    whole = dataclasses.replace(own.observations, max_entities=factory.observations.max_entities)
    factory = dataclasses.replace(factory, frame_stack=own.frame_stack)
    if whole == factory.observations:
        return factory
    with suppress(InputError):  # A key may have been dropped because Paceline cannot hold its space.
        changed = dataclasses.replace(factory, observations=whole)
        adapter = changed.open(range(1), 0)
        with nullcontext() if keep_open else closing(adapter):
            EnvInfo.of(adapter)
        return changed
    return factory


def _check_alike(entries: Sequence[Entry]) -> None:
    """Refuse to pool runs that are not seeds of one experiment, or to compare runs on different tasks."""
    runs = [(entry, entry.saved) for entry in entries if entry.saved]
    for name in dict.fromkeys(entry.contestant for entry, _ in runs if entry.run):
        check_seeds([(saved.path, saved.which) for entry, saved in runs if entry.contestant == name])
    tasks = []
    for entry, saved in runs:
        spec = entry.spec
        teams = None if spec.opponent is None else spec.teams
        task = EvalTask(spec.env_factory, spec.horizon, spec.reset_options, saved.config.frozen, teams)
        tasks.append((entry.contestant, task))
    check_same_task(tasks)
