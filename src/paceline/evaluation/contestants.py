"""Loading runs, folders of seeds, policies and scripts, and evaluating them on the same episodes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

from paceline.envs import EnvFactory, EnvInfo
from paceline.errors import InputError, logger
from paceline.evaluation.comparable import EvalTask, check_same_task, check_seeds
from paceline.evaluation.episodes import EvalOptions, play
from paceline.evaluation.log import EvalLog
from paceline.evaluation.results import Evaluation, pooled
from paceline.evaluation.saved_run import SavedRun
from paceline.rollout.actors import architecture_of
from paceline.rollout.policy_set import env_factory_for
from paceline.runs.folder import RunFolder
from paceline.runs.loading import load_opponent, run_and_checkpoint
from paceline.sharing import masked


@dataclass(frozen=True)
class Entry:
    """One evaluation to play. A contestant has one for each training seed."""

    contestant: str
    run: str | None
    """Its name among the seeds. None if the contestant is not a group of seeds."""
    saved: SavedRun | None
    policy: Any
    env_factory: EnvFactory
    options: EvalOptions

    def in_condition(self, arguments: Mapping[str, Any], reset_options: Mapping[str, Any]) -> "Entry":
        """Return the entry with these arguments of the environment and options of its resets changed."""
        factory = replace(self.env_factory, arguments={**self.env_factory.arguments, **arguments})
        options = self.options.replace(reset_options={**(self.options.reset_options or {}), **reset_options})
        return replace(self, env_factory=factory, options=options)


def entries_for(contestants: Mapping[str, Any], options: EvalOptions) -> list[Entry]:
    """Load the contestants for the same episodes. Raises InputError if their returns cannot be compared."""
    members = [
        (name, run, member)
        for name, contestant in contestants.items()
        for run, member in _members(name, contestant, options).items()
    ]
    runs = [member for _, _, member in members if isinstance(member, SavedRun)]
    if not runs and options.env is None:
        raise InputError("Give an env to play in. Only a run folder knows its own.")
    if not runs and options.checkpoint not in (None, "latest"):
        raise InputError("checkpoint chooses among the checkpoints of a run folder, and none is given.")
    options = options.replace(seed=_common_seed(options.seed, runs), opponent=_common_opponent(options, runs))
    entries = []
    for name, run, member in members:
        if isinstance(member, SavedRun):
            entry = _run_entry(name, run, member, options)
            if len(contestants) > 1:
                entry = replace(entry, options=entry.options.replace(scored=member.learning))
        elif runs:
            entry = _in_place_of_run(member, _run_entry(name, run, runs[0], options), runs[0])
        else:
            factory = env_factory_for(member, options.env, options.env_args or {})
            entry = Entry(name, run, None, member, factory, options)
        entries.append(entry)
    _check_comparable(entries)
    return _with_cost_limits(entries, options.cost_limit)


def play_entries(
    entries: Sequence[Entry], log: EvalLog | None = None, condition: Mapping[str, Any] | None = None
) -> dict[str, Evaluation]:
    """Play the entries, and return the result of each contestant, pooled over its seeds."""
    if log is None:
        with entries[0].options.open_log(sum(entry.options.episodes for entry in entries)) as own_log:
            return play_entries(entries, own_log)
    results: dict[str, dict[str | None, Evaluation]] = {entry.contestant: {} for entry in entries}
    for entry in entries:
        log.labels = labels_of(entry, entries, condition or {})
        try:
            results[entry.contestant][entry.run] = play(entry.policy, entry.env_factory, entry.options, log)
        except Exception as error:
            if len(results) > 1:
                error.add_note(f"The contestant was {entry.contestant}.")
            raise
    return {
        name: runs.get(None) or pooled({str(run): result for run, result in runs.items()})
        for name, runs in results.items()
    }


def labels_of(entry: Entry, entries: Sequence[Entry], condition: Mapping[str, Any]) -> dict[str, Any]:
    """Return the columns that tell an entry's CSV rows from the others'."""
    labels = {f"sweep.{key}": value for key, value in condition.items()}
    if any(other.contestant != entry.contestant for other in entries):
        labels["contestant"] = entry.contestant
    if any(other.run for other in entries):
        labels["run"] = entry.run or ""
    return labels


def notes(entries: Sequence[Entry]) -> Iterator[str]:
    """Yield sentences on which checkpoint each run played, and whether baselines had the runs' wrappers."""
    wrappers = next((entry.env_factory.wrappers for entry in entries if entry.saved), ())
    names = ", ".join(masked(wrapper.name) for wrapper in wrappers)
    for entry in entries:
        if entry.saved:
            checkpoint = entry.saved.checkpoint
            is_own_way = entry.options.deterministic is None and entry.options.temperature is None
            samples = is_own_way and any(snapshot.stochastic for snapshot in checkpoint.learning.values())
            way = " It samples its actions." if samples else ""
            yield f"{entry.saved.path} is {checkpoint.description}.{way}"
        elif entry.env_factory.wrappers:
            yield f"{entry.contestant} played inside {names}. For the bare environment, add --bare-baselines."
        elif wrappers:
            yield f"{entry.contestant} played the bare environment, without {names}."


def warn_of_broken_limits(results: Mapping[str, Evaluation]) -> None:
    for name, result in results.items():
        for seed, own in (result.runs or {"": result}).items():
            if own.over_limit:
                logger.warning(
                    f"{f'{name} {seed}'.strip()} is over the cost limit {own.cost_limit:g}, "
                    f"with a mean cost of {own.mean_cost:.4g}."
                )


def _with_cost_limits(entries: Sequence[Entry], given: float | None) -> list[Entry]:
    """Hold each entry to the given limit, or else to its own, or else to the first run's that has one."""
    own = [entry.saved.settings.cost_limit if entry.saved else None for entry in entries]
    limited = []
    for entry, own_limit in zip(entries, own, strict=True):
        limit = next((limit for limit in (given, own_limit, *own) if limit is not None), None)
        factory = replace(entry.env_factory, needs_costs=entry.env_factory.needs_costs or given is not None)
        limited.append(replace(entry, env_factory=factory, options=entry.options.replace(cost_limit=limit)))
    return limited


def _members(name: str, contestant: Any, options: EvalOptions) -> dict[str | None, Any]:
    """Return a contestant's saved runs and policies by their names among its seeds, or by None if single."""
    if isinstance(contestant, list | tuple):
        members = [member for item in contestant for member in _members(name, item, options).values()]
        if not members:
            raise InputError(f"The contestant {name!r} is an empty list.")
        return {str(index): member for index, member in enumerate(members)}
    if not isinstance(contestant, str | os.PathLike) or contestant == "random":
        return {None: contestant}
    contestant, checkpoint = run_and_checkpoint(contestant, options.checkpoint)
    folder = RunFolder(contestant)
    runs = [folder] if folder.path.is_file() else folder.runs()
    return {
        None if run is folder else run.path.name: SavedRun.open(run.path, checkpoint, trust=options.trust)
        for run in runs
    }


def _common_seed(seed: int | None, runs: Sequence[SavedRun]) -> int:
    """Return the seed of all contestants' episodes: the given one, or else the first run's `test_seed`."""
    validation_seeds = {run.settings.eval_seed for run in runs if run.which == "best"}
    if seed is None:
        seed = runs[0].settings.test_seed if runs else 0
        if any(run.settings.test_seed != seed for run in runs):
            logger.warning(f"The runs differ in test_seed. All play the episodes of the first, with {seed}.")
        while seed in validation_seeds:  # A best checkpoint scores too well on the episodes that chose it.
            seed += 1
    elif seed in validation_seeds:
        logger.warning(
            f"The episodes of the seed {seed} chose the best checkpoint, so its score on them is too high. "
            "For a fair test, give another --seed."
        )
    return seed


def _common_opponent(options: EvalOptions, runs: Sequence[SavedRun]) -> Any:
    """Return the opponent of all contestants: the given one, or else that of the self-play runs, if any."""
    self_play_runs = [run for run in runs if run.settings.self_play]
    if options.opponent is not None or not self_play_runs:
        return load_opponent(options.opponent, options.trust)
    names = {run.settings.eval_opponent for run in self_play_runs}
    opponent, name = (
        (self_play_runs[0].usual_opponent(), names.pop()) if len(names) == 1 else ("random", None)
    )
    logger.info(
        f"A run was trained by self-play, so the opponent is {name or 'random play'}. See --opponent."
    )
    return opponent


def _run_entry(name: str, run: str | None, saved: SavedRun, options: EvalOptions) -> Entry:
    factory = saved.env_factory(options)
    saved.check_reset_options(options)
    return Entry(name, run, saved, saved.policies, factory, saved.options(options))


def _in_place_of_run(policy: Any, entry: Entry, saved: SavedRun) -> Entry:
    """Return a run's entry with `policy` in place of the run's learning policies."""
    options = entry.options
    factory = entry.env_factory
    if options.bare_baselines and not architecture_of(policy):
        factory = replace(factory, wrappers=())
    factory = _as_seen_by(policy, factory, options.keep_open)
    if isinstance(policy, Mapping) or len(saved.learning) == len(saved.policies):
        options = options.replace(policy_map=None)
    else:
        policy = saved.policies | dict.fromkeys(saved.learning, policy)
        options = options.replace(scored=saved.learning)
    return Entry(entry.contestant, entry.run, None, policy, factory, options)


def _as_seen_by(policy: Any, factory: EnvFactory, keep_open: bool) -> EnvFactory:
    """Return the factory with this policy's frame stack and keys. A script gets the whole observation."""
    own = env_factory_for(policy, factory.factories, {})
    whole = replace(own.observations, max_entities=factory.observations.max_entities)
    factory = replace(factory, frame_stack=own.frame_stack)
    if whole == factory.observations:
        return factory
    with suppress(InputError):  # A key may have been dropped because Paceline cannot hold its space.
        changed = replace(factory, observations=whole)
        adapter = changed.open(range(1), 0)
        with nullcontext() if keep_open else closing(adapter):
            EnvInfo.of(adapter)
        return changed
    return factory


def _check_comparable(entries: Sequence[Entry]) -> None:
    """Raise InputError if pooled runs are not seeds of one experiment, or if runs have different tasks."""
    runs = [(entry, entry.saved) for entry in entries if entry.saved]
    for name in dict.fromkeys(entry.contestant for entry, _ in runs if entry.run):
        check_seeds([(saved.path, saved.which) for entry, saved in runs if entry.contestant == name])
    tasks = []
    for entry, saved in runs:
        options = entry.options
        teams = None if options.opponent is None else options.teams
        task = EvalTask(
            entry.env_factory, options.horizon, options.reset_options, saved.settings.frozen, teams
        )
        tasks.append((entry.contestant, task))
    check_same_task(tasks)
