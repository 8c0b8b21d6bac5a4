"""The record of a search: its space, trials and verdict. The fields' names are the keys of search.json."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from paceline.config import Config
from paceline.errors import InputError
from paceline.runs import migrate
from paceline.runs.folder import RunFolder
from paceline.serialization import FORMAT, check_format
from paceline.sharing import masked
from paceline.version import __version__

COMPLETE, PRUNED, FAILED, UNFINISHED = "complete", "pruned", "failed", "unfinished"


@dataclass(frozen=True)
class Range:
    """The numbers that a search may give a setting. Each has a position from 0 to 1."""

    low: float
    high: float
    scale: str = "linear"
    """What is drawn uniformly: x if "linear", log x if "log", and log(1 - x) if "complement"."""
    whole: bool = False

    def __contains__(self, value: Any) -> bool:
        return value is not None and self.low <= value <= self.high

    def position(self, value: float | None) -> float | None:
        """Return a value's position, or None for None. One outside the range is placed at the nearer end."""
        if value is None:
            return None
        start, end = self._ends()
        return (self._scaled(min(max(value, self.low), self.high)) - start) / (end - start)

    def value_at(self, position: float) -> float:
        """Return the value at a position, rounded to a hundredth of the range or finer.

        Rounding here makes the value that is shown the value that was run.
        """
        start, end = self._ends()
        value = scaled = start + position * (end - start)
        derivative = 1.0
        if self.scale == "log":
            value = derivative = math.exp(scaled)
        elif self.scale == "complement":
            derivative = math.exp(-scaled)
            value = 1 - derivative
        decimals = None if self.whole else 2 - math.floor(math.log10(derivative * (end - start)))
        return min(max(round(value, decimals), self.low), self.high)

    def _ends(self) -> tuple[float, float]:
        margin = 0.5 if self.whole else 0  # Otherwise the two ends would be drawn half as often.
        return self._scaled(self.low - margin), self._scaled(self.high + margin)

    def _scaled(self, value: float) -> float:
        if self.scale == "complement":
            return -math.log(1 - value)
        return math.log(value) if self.scale == "log" else value


@dataclass(frozen=True)
class Choice:
    """The options that a search may give a setting. Each has a position from 0 to 1."""

    options: list[Any]
    ordered: bool = False
    """Whether the options are numbers, in rising order."""

    def __contains__(self, value: Any) -> bool:
        return value in self.options

    def position(self, value: Any) -> float | None:
        """Return an option's position. Another number gets the nearest option's, and anything else None."""
        if self.ordered and value is not None:
            value = min(self.options, key=lambda option: abs(option - value))
        return (self.options.index(value) + 0.5) / len(self.options) if value in self.options else None

    def value_at(self, position: float) -> Any:
        return self.options[min(int(position * len(self.options)), len(self.options) - 1)]


Space = dict[str, Range | Choice]


@dataclass
class Outcome:
    """The result of training with one trial's settings and one seed."""

    state: str = UNFINISHED
    score: float | None = None
    """The mean return in the last evaluation."""
    returns: list[float] = field(default_factory=list)
    """That evaluation's episode returns. Only a finalist's runs on fresh seeds keep them."""
    checks: list[float] = field(default_factory=list)
    """The scores at the points where the trial could have been pruned."""
    env_steps: int = 0
    seconds: float = 0.0
    error: str | None = None
    cost: float | None = None
    """The mean cost in the last evaluation, if there is a cost limit."""
    over_limit: bool = False

    @property
    def merit(self) -> tuple[float, ...]:
        """The sort key of trials: how far they got, then their score, then how soon they learned.

        Those over the cost limit rank below all others that have a score, and the lowest cost first.
        """
        if self.score is None:
            return (-1,)
        if self.over_limit:
            return 0, -(self.cost or 0)
        return math.inf if self.state == COMPLETE else len(self.checks), self.score, sum(self.checks)


@dataclass
class Trial:
    number: int
    values: dict[str, Any]
    """The values of the searched settings. Trial 0 is given none, so its values are those that it used."""
    outcome: Outcome = field(default_factory=Outcome)
    reruns: dict[int, Outcome] = field(default_factory=dict)
    """A finalist's runs on fresh seeds, by seed."""


@dataclass
class Finalist:
    number: int
    scores: list[float]
    """Its scores on the fresh seeds that all finalists have run. Empty if one of its runs failed."""
    difference: list[float] | None = None
    """Its mean minus trial 0's, and the ends of that difference's 95% interval, if it has one."""
    cost: float | None = None
    """Its mean cost on those seeds, if there is a cost limit."""
    over_limit: bool = False


@dataclass
class Verdict:
    winner: int | None
    """None if no finalist met the cost limit."""
    improved: bool
    text: str
    finalists: list[Finalist]


@dataclass
class Search:
    env: str
    fixed: dict[str, Any]
    start: dict[str, Any]
    space: Space
    code: list[str]
    """The names of the arguments from Python, which a folder cannot hold."""
    steps: int
    episodes: int
    adapted: list[str]
    """The searched settings that trial 0 adapts while it trains."""
    trials: list[Trial] = field(default_factory=list)
    elapsed_s: float = 0.0
    verdict: Verdict | None = None
    best_toml: str | None = None
    """The SHA-256 of what was last written to best.toml."""
    parent: Mapping[str, Any] | None = None
    """The run or policy that every trial starts from, as in run.json."""
    digests: dict[str, str] = field(default_factory=dict)
    """Hashes of the code, data files and opponents that the trials used, by name."""

    @property
    def baseline(self) -> str:
        """What trial 0 is called in a sentence."""
        return "the starting settings" if self.start else "the defaults"

    @property
    def config(self) -> Config:
        """The settings that were given, which are those of trial 0."""
        return Config(**self.start | self.fixed)

    def overrides(self, trial: Trial) -> dict[str, Any]:
        """Return the settings that a trial is given."""
        if not trial.number:
            return self.start | self.fixed
        drawn = (
            {"adapt_discount": False} if "gamma" in trial.values and "adapt_discount" in self.start else {}
        )
        return self.start | drawn | self.fixed | trial.values

    def ranked(self, *states: str) -> list[Trial]:
        """Return the trials in these states, best first."""
        chosen = [trial for trial in self.trials if trial.outcome.state in states]
        return sorted(chosen, key=lambda trial: trial.outcome.merit, reverse=True)


def is_search(folder: str | os.PathLike[str]) -> bool:
    return RunFolder(folder).search_file.is_file() and not RunFolder(folder).exists


def encode_search(search: Search) -> bytes:
    """Return the content of search.json, with secrets masked. A continued search gets them from its call."""
    given = {"fixed": masked(search.fixed, keep_paths=True), "start": masked(search.start, keep_paths=True)}
    data = {"format": FORMAT, "paceline": __version__} | dataclasses.asdict(search) | given
    return json.dumps(data).encode()


def read_search(folder: str | os.PathLike[str]) -> Search:
    file = RunFolder(folder).search_file
    try:
        data = dict(json.loads(file.read_bytes()))
        check_format(data["format"], file)
        data = migrate.search(data)
        del data["format"], data["paceline"]
        return _search(**data)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"{file} is damaged, or Paceline did not write it.") from None


def _search(space: dict[str, Any], trials: list[dict[str, Any]], verdict: Any, **rest: Any) -> Search:
    if verdict:
        verdict = Verdict(**verdict | {"finalists": [Finalist(**fields) for fields in verdict["finalists"]]})
    return Search(
        space={
            name: Choice(**entry) if "options" in entry else Range(**entry) for name, entry in space.items()
        },
        trials=[_trial(**fields) for fields in trials],
        verdict=verdict,
        **rest,
    )


def _trial(number: int, values: dict[str, Any], outcome: dict[str, Any], reruns: dict[str, Any]) -> Trial:
    by_seed = {int(seed): Outcome(**fields) for seed, fields in reruns.items()}
    return Trial(number, values, Outcome(**outcome), by_seed)
