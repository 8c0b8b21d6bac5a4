"""Why a run may not have learned, read from its metrics. docs/troubleshooting.md explains each finding."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.config import Config, Settings
from paceline.config.settings import is_off_policy
from paceline.errors import logger
from paceline.spaces import Array

_MOST_LINES = 2048
_EPISODES_A_MEAN = 20  # A logged return is a mean over at least this many episodes.
_FEWEST_EPISODES, _FEWEST_RETURNS = 40, 6
_PARTS = 5

_FEWEST_STEPS = 2_000  # A shorter run only tries whether things work.
_FEWEST_STEPS_FOR_A_TREND = 5_000
_FEW_UPDATES, _FEW_GRADIENT_STEPS = 8, 200
_IMPLAUSIBLE_VALUE = 0.95  # As a share of value_limit, which is a quarter above the largest return.
_COLLAPSED = {"entropy_fraction": 0.05, "action_std": 0.1}
_FLAT_REWARDS, _RARE_SLIPS = 0.05, 0.005  # Fractions of the rewards' range in the first update.
_SATURATED = 0.8
_COST_TOLERANCE = 0.05
_LARGE_KL, _SMALL_KL = 0.1, 1e-5
_RISE, _FALL = 0.1, 0.3  # Fractions of all that the return has gained.

_STEPS_BEFORE_INFO_CHECK = 10_000
# Exploration may need tens of thousands of steps to reach a goal once, as on Acrobot-v1.
_STEPS_BEFORE_REWARD_CHECK = 100_000


@dataclass(frozen=True)
class Trend:
    """How the return changed over a run."""

    first: float
    """The return of the first episodes."""
    means: Array
    """The mean return in each fifth of the run."""
    noise: float
    """Three standard errors of a difference between two of the means."""


class History:
    """A run's metrics in bounded memory: evenly spaced lines, and whether the rewards ever varied."""

    def __init__(self) -> None:
        self.last: Mapping[str, Any] = {}
        self.lowest: dict[str, float] = {}
        """The lowest `episode_cost` and `eval_cost` so far."""
        self._lines: list[Mapping[str, Any]] = []
        self._added = 0
        self._stride = 1
        self._rewards: set[float] = set()
        self._lengths: set[float] = set()

    def add(self, line: Mapping[str, Any]) -> None:
        self.last = line
        for name in ("episode_cost", "eval_cost"):
            if line.get(name) is not None:
                self.lowest[name] = min(line[name], self.lowest.get(name, np.inf))
        for seen, name in (
            (self._rewards, "reward_min"),
            (self._rewards, "reward_max"),
            (self._lengths, "episode_length"),
        ):
            if len(seen) < 2 and line.get(name) is not None:
                seen.add(line[name])
        if self._added % self._stride == 0:
            self._lines.append(dict(line))
        self._added += 1
        if len(self._lines) == _MOST_LINES:
            self._lines = self._lines[::2]
            self._stride *= 2

    @property
    def steps(self) -> int:
        return self.last.get("env_steps", 0)

    @property
    def constant_reward(self) -> float | None:
        """The reward if it never varied and so teaches nothing, and otherwise None.

        A constant reward other than 0 still teaches something if episodes differ in length.
        """
        if len(self._rewards) != 1 or (len(self._lengths) > 1 and self._rewards != {0}):
            return None
        return next(iter(self._rewards))

    def values(self, name: str, start: float = 0, end: float = 1) -> Array:
        """Return a metric's values between two fractions of the run's steps."""
        lines = [line for line in self._lines if start < line["env_steps"] / max(self.steps, 1) <= end]
        return np.array([line[name] for line in lines if line.get(name) is not None], float)

    def median(self, name: str, start: float = 0, end: float = 1) -> float:
        """Return the median of `values`, or NaN if there are none, so that any comparison is false."""
        values = self.values(name, start, end)
        return float(np.median(values)) if len(values) else np.nan

    def trend(self) -> Trend | None:
        """Return the trend of the return, or None if too few episodes have ended to tell."""
        parts = [self.values("episode_return", part / _PARTS, (part + 1) / _PARTS) for part in range(_PARTS)]
        logged = [(line["episodes"], line["episode_return"]) for line in self._lines if line.get("episodes")]
        if not logged or not all(len(part) for part in parts) or logged[-1][0] < _FEWEST_EPISODES:
            return None
        episodes, returns = np.array(list(dict(logged).items())).T
        if len(returns) < _FEWEST_RETURNS:
            return None
        # Two means that differ in a share s of their episodes differ by 2 s times the variance of one.
        shares = np.minimum(np.diff(episodes) / _EPISODES_A_MEAN, 1)
        changes = np.diff(returns) / np.sqrt(2 * shares)
        variance = np.mean(np.diff(changes) ** 2) / 2  # Differencing again removes the trend.
        error = np.sqrt(2 * variance / max(1, shares.sum() / _PARTS))
        first = returns[np.searchsorted(episodes, _EPISODES_A_MEAN)]
        return Trend(float(first), np.array([part.mean() for part in parts]), float(3 * error))


def run_findings(
    config: Settings, lines: Iterable[Mapping[str, Any]], inherited: bool = False
) -> dict[str, str]:
    """Return what a run's lines of metrics show to be wrong, as a message for each kind of finding."""
    history = History()
    for line in lines:
        history.add(line)
    return judge(config, history, inherited)


def judge(config: Settings, history: History, inherited: bool = False) -> dict[str, str]:
    """Return what a history shows to be wrong, as a message for each kind of finding.

    An `inherited` policy may have mastered its task already, so its return need not vary or rise.
    """
    if "cloning_loss" in history.last:  # PPO has not run.
        return {}
    over_limit = _over_cost_limit(config, history)
    return ({"over_cost_limit": over_limit} if over_limit else {}) | _symptoms(config, history, inherited)


def parent_findings(config: Settings, final_evaluation: Mapping[str, Any] | None) -> dict[str, str]:
    """Return the finding `below_parent`, if the final evaluation found the run's parent to be better."""
    if not final_evaluation or not final_evaluation.get("parent", {}).get("better_by"):
        return {}
    parent = final_evaluation["parent"]
    run = final_evaluation["candidates"][parent["compared_with"]]
    if parent["better_by"] == "cost":
        seen = (
            "The run ended over a cost limit that its parent meets: "
            f"its cost is {run['mean_cost']:.4g}, and the parent's {parent['mean_cost']:.4g}."
        )
    else:
        seen = (
            f"The run ended below its parent, by more than chance: its return is {run['mean_return']:.4g}, "
            f"and the parent's {parent['mean_return']:.4g}."
        )
    return {
        "below_parent": f"{seen} The parent is still the better policy. Train for more steps, or start "
        f"from the parent again and lower {_setting(config, 'learning_rate')}."
    }


def meets_limit(config: Config, cost: float | None) -> bool:
    """Return True if there is no cost limit, or the cost is known and within it."""
    return config.cost_limit is None or (cost is not None and cost <= config.cost_limit)


def _over_cost_limit(config: Settings, history: History) -> str | None:
    if config.cost_limit is None or not history.steps:
        return None
    name = "eval_cost" if "eval_cost" in history.lowest else "episode_cost"
    lowest, latest = history.lowest.get(name), history.last.get(name)
    remedy = "Train for more steps, or check that some policy can meet the limit."
    if lowest is None:
        return "The cost limit was never checked, because no episode ended. Set horizon, or raise steps."
    if lowest > config.cost_limit:
        met_in_training = meets_limit(config, history.lowest.get("episode_cost"))
        where = " in evaluation" if met_in_training else ", so there is no best checkpoint"
        return (
            f"The cost limit {config.cost_limit:g} was never met{where}: "
            f"{name} was {lowest:.4g} at its lowest. {remedy}"
        )
    latest = history.median(name, 0.9) if name == "episode_cost" else latest
    if latest is not None and latest - config.cost_limit > _COST_TOLERANCE * abs(config.cost_limit):
        best = "The best checkpoint meets it." if name == "eval_cost" else remedy
        return f"The run ended above the cost limit {config.cost_limit:g}: {name} was {latest:.4g}. {best}"
    return None


def _symptoms(config: Settings, history: History, inherited: bool) -> dict[str, str]:
    if history.steps < _FEWEST_STEPS:
        return {}
    reward = history.constant_reward
    if reward == 0 or (reward is not None and _lengths_never_differed(history)):
        message = constant_reward(reward, history.steps)  # Every other symptom would only follow from this.
        return {} if inherited else {"constant_reward": message}
    # In self-play the opponents improve too, so the return says nothing about progress.
    trend = None if config.self_play or history.steps < _FEWEST_STEPS_FOR_A_TREND else history.trend()
    messages: dict[str, str | None]
    if is_off_policy(config):
        messages = {
            "no_updates": _no_updates(config, history),
            "values_too_large": _values_too_large(config, history),
        }
    else:
        messages = _ppo_symptoms(config, history, trend, inherited)
    messages |= {
        "no_episodes": _no_episodes(config, history),
        "return_fell": _return_fell(config, trend),
        "still_rising": _still_rising(trend) if history.steps >= config.steps else None,
    }
    return {kind: message for kind, message in messages.items() if message}


def _ppo_symptoms(
    config: Settings, history: History, trend: Trend | None, inherited: bool
) -> dict[str, str | None]:
    return {
        "few_updates": few_updates(config.num_envs, config.rollout_steps, config.steps),
        "large_updates": _large_updates(config, history),
        "small_updates": None if inherited else _small_updates(config, history, trend),
        "exploration_ended": None if inherited else _exploration_ended(config, history, trend),
        "actions_at_bounds": _actions_at_bounds(history),
    }


def _no_updates(config: Settings, history: History) -> str | None:
    steps = history.last.get("gradient_steps", 0)
    if steps >= _FEW_GRADIENT_STEPS or history.steps < config.steps:
        return None
    return (
        f"The run took only {steps:,.0f} gradient steps, and {config.algo} needs thousands. Lower "
        f"{_setting(config, 'learning_starts')}, or raise {_setting(config, 'updates_per_step')} or steps."
    )


def _values_too_large(config: Settings, history: History) -> str | None:
    """Return a message if the mean value is beyond every discounted return that the run has seen."""
    value, limit = history.median("q_value", 0.8), history.median("value_limit", 0.8)
    if not abs(value) > _IMPLAUSIBLE_VALUE * limit:
        return None
    return (
        f"The critic's values ran away: their mean was {value:.4g} at the end, beyond any discounted return "
        f"of the run. Lower {_setting(config, 'gamma')} or updates_per_step, or raise n_step."
    )


def _lengths_never_differed(history: History) -> bool:
    """Return True if no episode has ended, or all had the same length.

    Only means are logged, so this needs the same whole-number mean at two different episode counts.
    """
    lengths, counts = history.values("episode_length"), set(history.values("episodes")) - {0}
    return not len(lengths) or (len(counts) > 1 and lengths[0].is_integer())


def constant_reward(reward: float, steps: int) -> str:
    """Return the message for a reward that never varied."""
    message = (
        f"The reward was {reward:g} in each of {steps:,} steps, so no action looks better than another yet. "
        "Learning starts once exploration finds another reward. If it finds none, add one for progress or "
        "begin episodes nearer the goal."
    )
    if reward > 0:
        message += " A reward for survival teaches only once some episodes end sooner than others."
    return message


def few_updates(num_envs: int, rollout_steps: int, steps: int) -> str | None:
    """Return a message if the run has too few updates for PPO, and otherwise None."""
    updates = -(-steps // (num_envs * rollout_steps))
    if updates >= _FEW_UPDATES or steps < _FEWEST_STEPS:
        return None
    return (
        f"With {num_envs:,} environments and rollouts of {rollout_steps:,} steps, {steps:,} steps end at "
        f"update {updates}, and PPO needs dozens. Lower num_envs or rollout_steps, or raise steps."
    )


def _no_episodes(config: Settings, history: History) -> str | None:
    if history.steps < config.steps or history.last.get("episodes") != 0:
        return None
    return (
        f"No whole episode was played in {history.steps:,} steps, so the run has no return. "
        "Lower num_envs, raise steps, or set horizon."
    )


def _setting(config: Settings, name: str) -> str:
    """Name a setting to change, with its value. If a schedule overrides it, name the schedule."""
    if name in config.schedules:
        return f"the schedule of {name}"
    value = getattr(config, name)
    return name if value is None else f"{name} (now {value:g})"


def _large_updates(config: Settings, history: History) -> str | None:
    """Return a message if the KL divergence was too large, overall or in the run's first fifth.

    The first fifth counts by itself, because a policy that large steps have made deterministic stops moving.
    """
    early = history.values("kl", end=0.2)
    kl = max(early.mean() if len(early) else 0.0, history.median("kl"))
    if not kl > _LARGE_KL:
        return None
    return (
        f"Updates were too large: the KL divergence of one was about {kl:.2g}, where 0.01 is usual. "
        f"Lower {_setting(config, 'learning_rate')} or epochs, or set target_kl to 0.02."
    )


def _small_updates(config: Settings, history: History, trend: Trend | None) -> str | None:
    kl = history.values("kl")
    if len(kl) < _FEW_UPDATES or kl.max() > _SMALL_KL or not _stalled(trend):
        return None
    return (
        f"Updates were too small: the KL divergence of one was at most {kl.max():.1g}, where 0.01 is usual, "
        f"and the return did not rise. Raise {_setting(config, 'learning_rate')} or epochs, or lower "
        "minibatch_size."
    )


def _exploration_ended(config: Settings, history: History, trend: Trend | None) -> str | None:
    """Return a message if the entropy or the action noise had collapsed halfway through the run.

    A policy that has solved its task stops exploring too, so the return must also have stalled, or the policy
    must be idling.
    """
    if not _stalled(trend) and not _idles(history):
        return None
    for name, limit in _COLLAPSED.items():
        if (value := history.median(name, 0.4, 0.6)) < limit:
            remedy = _setting(config, "initial_std" if name == "action_std" else "entropy_coef")
            return (
                f"Exploration ended early: {name} was {value:.2g} halfway through the run, and the return "
                f"stopped rising. Raise {remedy} or novelty_coef, or lower learning_rate."
            )
    return None


def _stalled(trend: Trend | None) -> bool:
    """Return True if the return rose by no more than its noise."""
    return trend is not None and trend.means[-1] - trend.first <= trend.noise


def _idles(history: History) -> bool:
    """Return True if the policy only avoids costs: full-length episodes with flat rewards of 0 or less."""
    lengths, highs, lows = map(history.values, ("episode_length", "reward_max", "reward_min"))
    if not len(lengths) or not len(highs):
        return False
    late_high, late_low = history.median("reward_max", 0.8), history.median("reward_min", 0.8)
    late_mean = history.median("episode_return", 0.8) / lengths[-1]
    first_range = highs[0] - lows[0]
    # A rare mistake widens a batch's range, and hardly moves its mean.
    is_flat = (
        late_high - late_low <= _FLAT_REWARDS * first_range
        or late_high - late_mean <= _RARE_SLIPS * first_range
    )
    return bool(is_flat and late_high <= 0 and lengths[-1] == lengths.max() > 1)


def _actions_at_bounds(history: History) -> str | None:
    share = history.median("saturated_fraction", 0.8)
    if not share > _SATURATED:
        return None
    return (
        f"Actions sat at their bounds: {share:.0%} of them were clipped at the end of the run. If the best "
        "actions lie beyond the bounds, widen the Box. If not, add a cost for large actions, or "
        "lower initial_std and entropy_coef."
    )


def _return_fell(config: Settings, trend: Trend | None) -> str | None:
    if trend is None or config.cost_limit is not None:  # It may have to fall to meet the limit.
        return None
    best, last = trend.means.max(), trend.means[-1]
    if best - last <= max(trend.noise, _FALL * (best - trend.first)):
        return None
    return (
        f"The return fell from its best, {best:.4g}, to {last:.4g} in the last fifth of the run. Unless the "
        f"task became harder, lower {_setting(config, 'learning_rate')}. The final evaluation may have "
        "chosen an earlier checkpoint."
    )


def _still_rising(trend: Trend | None) -> str | None:
    if trend is None:
        return None
    *_, before, last = trend.means
    if last < trend.means.max() or last - before <= max(trend.noise, _RISE * (last - trend.first)):
        return None
    return (
        f"The return was still rising, from {before:.4g} to {last:.4g} over the last two fifths of the run. "
        "Train for more steps."
    )


class RunWatch:
    """Warns once of each finding about a run's metrics, and of each name in `log_info` that never came."""

    def __init__(self, config: Settings, earlier: Iterable[Mapping[str, Any]], inherited: bool) -> None:
        self._config = config
        self._history = History()
        self._missing = list(config.log_info)
        self._inherited = inherited
        self.ships_within_limit: bool | None = None
        """Whether the final evaluation met the cost limit, which overrules the metrics. None without one."""
        self.final_evaluation: Mapping[str, Any] | None = None
        """What that found, until the next update."""
        self._warned = {"few_updates"}  # `check_budget` warned of that before training began.
        for line in earlier:
            self._history.add(line)
        self._first_step = self._history.steps

    @property
    def findings(self) -> dict[str, str]:
        findings = judge(self._config, self._history, self._inherited)
        if self.ships_within_limit:
            findings.pop("over_cost_limit", None)
        elif self.ships_within_limit is False:
            findings["over_cost_limit"] = (
                f"No checkpoint met the cost limit {self._config.cost_limit:g} in the final evaluation. "
                "Train for more steps, or check that some policy can meet the limit."
            )
        return findings | parent_findings(self._config, self.final_evaluation)

    def add(self, line: Mapping[str, Any]) -> None:
        self._history.add(line)
        self.ships_within_limit = None
        self.final_evaluation = None
        self._missing = [name for name in self._missing if line.get("info", {}).get(name) is None]
        if not line["episodes"]:
            return
        if self._steps >= _STEPS_BEFORE_INFO_CHECK:
            self._warn_of_info()
        if self._steps >= _STEPS_BEFORE_REWARD_CHECK and self._history.constant_reward is not None:
            self._warn_of(self.findings)

    def finish(self) -> None:
        if self._steps:
            self._warn_of(self.findings)
            self._warn_of_info()
        else:  # A resume may only have made up for the final evaluation.
            self._warn_of(parent_findings(self._config, self.final_evaluation))

    @property
    def _steps(self) -> int:
        return self._history.steps - self._first_step

    def _warn_of(self, findings: Mapping[str, str]) -> None:
        for kind, message in findings.items():
            if kind not in self._warned:
                logger.warning(message)
                self._warned.add(kind)

    def _warn_of_info(self) -> None:
        steps = self._steps
        for name in self._missing:
            logger.warning(
                f"log_info names {name!r}, but no info has had a number of that name in {steps:,} steps."
            )
        self._missing = []
