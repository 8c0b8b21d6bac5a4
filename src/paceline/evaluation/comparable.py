"""Checks that runs can be pooled as seeds of one experiment, or compared on one task."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import gymnasium

from paceline.config.settings import Tag, tagged
from paceline.envs import EnvFactory
from paceline.errors import InputError
from paceline.runs.estimates import Seed, lagging
from paceline.runs.folder import RunFolder, Which
from paceline.runs.format import read_checkpoint

_NO_EFFECT_ON_WEIGHTS = {*tagged(Tag.RESUMABLE), "seed", "seed_each_episode", "backend"} - {
    *tagged(Tag.BUDGET)
}
_OBSERVING_WRAPPERS = {
    *("TimeAwareObservation", "FrameStackObservation", "DelayObservation", "RecordEpisodeStatistics"),
}
"""Gymnasium's wrappers that have a `step` of their own, and pass rewards and endings on."""
_REMEDIES = {
    "environments": "Choose one for all with --env.",
    "environment arguments": "Give the values for all with --env-arg.",
    "wrappers": "Give those for all with --wrapper. For none, give it alone.",
    "horizons": "Give one for all with --horizon.",
    "reset options": "Give the values for all with --reset-option.",
}


def check_seeds(runs: Sequence[tuple[str | os.PathLike[str], Which]]) -> None:
    """Raise InputError unless these checkpoints of runs differ only in their training seed."""
    remedy = "Finish it with paceline resume, move it away, or name the runs one by one."
    seeds = []
    for path, which in runs:
        is_chosen = str(which).isdecimal() or RunFolder(path).path.is_file()
        saved = read_checkpoint(path, which if str(which).isdecimal() else "latest")
        if "env_steps" not in saved.entries:  # A policy file does not say how it was trained.
            continue
        if not saved.version and not is_chosen:
            raise InputError(f"{path} is untrained, so it cannot count as a seed. {remedy}")
        best = saved.entries["best_return"]
        recent = [float(episode_return) for episode_return, _ in saved.entries["recent"]]
        returns = [score for score in (best, fmean(recent) if recent else None) if score is not None]
        progress = saved.entries["env_steps"], saved.entries["elapsed_s"], returns
        seeds.append(Seed(str(path), saved.info.env, saved.config, saved.info.parent, *progress))
    if not seeds:
        return
    _check_alike(seeds)
    if behind := lagging(seeds):
        raise InputError(f"{next(iter(behind.values()))}, so they cannot be pooled as seeds. {remedy}")


def _check_alike(seeds: Sequence[Seed]) -> None:
    """Raise InputError if two runs differ in a setting that affects the weights, or share a seed."""
    first = seeds[0]
    by_number: dict[int, Seed] = {}
    for seed in seeds:
        ours, theirs = first.values, seed.values
        for name in ours | theirs:
            if name not in _NO_EFFECT_ON_WEIGHTS and ours.get(name) != theirs.get(name):
                raise InputError(
                    f"{first.name} and {seed.name} are not seeds of one experiment: they differ in {name}, "
                    f"{ours.get(name)} and {theirs.get(name)}. Move one away, or name the runs one by one."
                )
        if (twin := by_number.setdefault(seed.settings.seed, seed)) is not seed:
            raise InputError(
                f"{twin.name} and {seed.name} both have the seed {seed.settings.seed}, so they are one "
                "sample and not two. Leave one out."
            )


@dataclass(frozen=True)
class EvalTask:
    """Everything besides the policy that decides its return."""

    env_factory: EnvFactory
    horizon: int | None
    reset_options: Mapping[str, Any] | None
    frozen: Mapping[str, str] | None = None
    """The setting `frozen`."""
    teams: Mapping[str, str] | None = None
    """The setting `teams`, if there is an opponent."""


def check_same_task(tasks: Sequence[tuple[str, EvalTask]], in_one_env: bool = False) -> None:
    """Raise InputError unless all these named players have the same task.

    Each may have its own wrappers of observations and actions, unless they all play `in_one_env`.
    """
    wrappers = {tuple(wrapper.name for wrapper in task.env_factory.wrappers) for _, task in tasks}
    parts = [_parts(task, in_one_env or len(wrappers) == 1) for _, task in tasks]
    for (name, _), own in zip(tasks, parts, strict=True):
        for what, value in own.items():
            if value != parts[0][what]:
                raise InputError(
                    f"{tasks[0][0]} and {name} play with different {what}, {parts[0][what]} and {value}, so "
                    f"their returns cannot be compared. {_REMEDIES.get(what, 'Evaluate each by itself.')}"
                )


def _parts(task: EvalTask, all_wrappers: bool) -> dict[str, object]:
    """Return the parts of a task that must be equal, by the words that an error uses for them."""
    factory = task.env_factory
    registered = gymnasium.registry.get(str(factory.name).rpartition(":")[2])
    limit = factory.arguments.get("max_episode_steps", registered and registered.max_episode_steps)
    return {
        "environments": registered.id if registered else factory.name,
        "environment arguments": dict(factory.arguments),
        "wrappers": [wrapper.name for wrapper in factory.wrappers]
        if all_wrappers
        else _scoring_wrappers(factory),
        "horizons": None if task.horizon == limit else task.horizon,
        "reset options": dict(task.reset_options or {}),
        "frozen policies": dict(task.frozen or {}),
        "teams": dict(task.teams or {}),
    }


def _scoring_wrappers(factory: EnvFactory) -> list[str]:
    """Return the names of the wrappers that may change a return, and not only observations or actions.

    This makes an environment, because a wrapper that is a function shows its layers only once applied.
    """
    if not factory.wrappers:
        return []
    names = []
    with closing(dataclasses.replace(factory, wrappers=()).make()) as env:
        for wrapper in factory.wrappers:
            inner, env = env, wrapper.wrap(env)
            layer = env
            while layer is not inner and _keeps_returns(layer):
                layer = layer.env
            if layer is not inner or env is inner:  # It may have changed the environment in place.
                names.append(wrapper.name)
    return names


def _keeps_returns(layer: Any) -> bool:
    """Return whether this wrapper is known to pass on rewards and episode ends unchanged."""
    kind = type(layer)
    if kind.__module__.startswith("gymnasium.") and kind.__name__ in _OBSERVING_WRAPPERS:
        return True
    return any(
        getattr(kind, "step", None) is base.step and getattr(kind, "reset", None) is base.reset
        for base in (gymnasium.ObservationWrapper, gymnasium.ActionWrapper)
    )
