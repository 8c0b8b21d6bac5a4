"""The measurement that ends training, and chooses the checkpoint and the way of acting that ship.

A policy takes its most likely actions unless sampling does better, as when those go round in a circle. In
self-play it samples unless that does worse, since an opponent can exploit a policy that always acts alike.
Under a cost limit, the highest return that meets the limit ships. Without one, the latest checkpoint ships,
unless training's return has fallen from its peak, and this measurement confirms it.

A run's parent plays the same episodes, with as many steps as one candidate. It never ships.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from paceline.algorithms.interface import PolicyState, TrainState
from paceline.algorithms.peak import fall_from_peak
from paceline.config import Settings
from paceline.config.defaults import SHORTEST_MEASURED_RUN
from paceline.errors import logger
from paceline.evaluation.results import Evaluation
from paceline.policy import Snapshot
from paceline.runs.estimates import ERROR_RATE, ROUNDING, student_quantile, variance_of_mean

_ROUNDS = ((10, 0.05), (190, 0.05), (200, 0.1))
"""The most episodes of each candidate, and the most steps so far as a share of the run's."""
_SLIGHT_LEAD = (
    0.2  # In standard deviations of training's returns. Less is not worth leaving the usual choice.
)
_ERROR_RATE = 0.1  # Of both tails, of which only one counts.


@dataclass
class Candidate:
    """A checkpoint with a way of acting, and what its episodes gave."""

    checkpoint: str
    """`latest`, `best` or `parent`."""
    state: TrainState
    returns: list[float] = field(default_factory=list)
    costs: list[float] = field(default_factory=list)
    steps: int = 0

    def add(self, result: Evaluation) -> None:
        self.returns += result.returns
        self.costs += result.costs or [0.0] * result.episodes
        self.steps += round(result.mean_length * result.episodes)

    @property
    def met_limit_before(self) -> bool:
        """Whether this play met the cost limit in training, or in the evaluation that chose `best`."""
        return self.checkpoint == "best" or (
            self.state.stochastic and self.state.default_checkpoint == "latest"
        )

    @property
    def name(self) -> str:
        way = "sampled actions" if self.state.stochastic else "most likely actions"
        if self.checkpoint == "parent":
            return f"{way} of the parent"
        return f"{way} of update {self.state.version}"

    def to_dict(self, with_cost: bool) -> dict[str, Any]:
        return {
            "version": self.state.version,
            "stochastic": self.state.stochastic,
            "episodes": len(self.returns),
            "mean_return": fmean(self.returns),
        } | ({"mean_cost": fmean(self.costs)} if with_cost else {})


Play = Callable[[TrainState, int, int, int], Evaluation]
"""Evaluates a state's policies. It also gets the episodes, the steps after which none begins, and a round."""


def parent_candidate(snapshots: Mapping[str, Snapshot], config: Settings) -> Candidate | None:
    """Return the parent to measure, or None. Self-play has no score to compare without a fixed opponent."""
    if not snapshots or (config.self_play and not config.eval_opponent):
        return None
    policies = {name: PolicyState(snapshot) for name, snapshot in snapshots.items()}
    version = max(snapshot.version for snapshot in snapshots.values())
    return Candidate("parent", TrainState(policies, version=version))


def measure(
    latest: TrainState, best: TrainState | None, parent: Candidate | None, config: Settings, play: Play
) -> list[Candidate]:
    """Return the candidates with their results, and add its own to `parent`.

    There are none if there is nothing to decide, or too few steps for it.
    """
    ways = [True] if config.eval_stochastic else [False, True]
    candidates = [Candidate("latest", latest.acting(stochastic)) for stochastic in ways]
    if best and best.version != latest.version:
        if config.cost_limit is not None:
            candidates.append(Candidate("best", best))
        elif fall_from_peak(latest):
            candidates += [Candidate("best", best.acting(stochastic)) for stochastic in ways]
    has_question = len(candidates) > 1 or config.cost_limit is not None or parent is not None
    if not has_question or latest.env_steps < SHORTEST_MEASURED_RUN or not latest.recent_episodes:
        return []

    length = max(fmean(length for _, length in latest.recent_episodes), 1)
    contenders = candidates
    for number, (most_episodes, share) in enumerate(_ROUNDS):
        spent = sum(candidate.steps for candidate in candidates)
        steps = int(share * latest.env_steps - spent) // len(contenders)
        episodes = min(most_episodes, int(steps / length))
        if number == 0 and episodes < 2:
            episodes, steps = 2, math.ceil(2 * length)
            if steps * len(contenders) > _most_share(config) * latest.env_steps:
                logger.info(
                    "The run has too few episodes for a final evaluation. To see whether the policy does "
                    "better with sampled actions, evaluate it with --deterministic and with --stochastic."
                )
                return []
        if episodes >= 2:
            for candidate in _with_parent(contenders, parent):
                candidate.add(play(candidate.state, episodes, steps, number))
        contenders = _in_doubt(candidates, config, after_round=number)
        if not contenders and number == 0 and parent and _may_lead(parent, choose(candidates, config)):
            contenders = candidates
        if not contenders:
            break
    return candidates


def _with_parent(candidates: Sequence[Candidate], parent: Candidate | None) -> list[Candidate]:
    return [*candidates, parent] if parent else list(candidates)


def _most_share(config: Settings) -> float:
    """Return the share of a run's steps that two long episodes of each candidate may take."""
    return 0.1 if config.cost_limit is None else 0.2


def choose(candidates: Sequence[Candidate], config: Settings) -> Candidate | None:
    """Return the candidate that ships, or None if none meets the cost limit."""
    if config.cost_limit is None:
        return _better(candidates, config)
    limit = config.cost_limit
    if within := [candidate for candidate in candidates if _is_within(candidate, limit)]:
        return _better(within, config)
    # A few costly episodes can be chance. Then earlier evidence that the limit was met still stands.
    unrefuted = [
        candidate
        for candidate in candidates
        if candidate.met_limit_before and fmean(candidate.costs) - 2 * _error(candidate.costs) <= limit
    ]
    return min(unrefuted, key=lambda candidate: fmean(candidate.costs), default=None)


def best_after(chosen: Candidate, best: TrainState, is_rated: bool) -> TrainState:
    """Return the best checkpoint, given the chosen way of acting, in a run without a cost limit."""
    if chosen.checkpoint == "best":
        return chosen.state
    if is_rated or best.best_return is None:  # Ratings are of sampled play, and say nothing of the way.
        return best.acting(chosen.state.stochastic)
    was_misjudged = chosen.state.stochastic and not best.stochastic
    return chosen.state if was_misjudged and fmean(chosen.returns) > best.best_return else best


def results(
    candidates: Sequence[Candidate], chosen: Candidate | None, parent: Candidate | None, config: Settings
) -> dict[str, Any]:
    """Return what was measured as `Trainer.final_evaluation` has it."""
    with_cost = config.cost_limit is not None
    found: dict[str, Any] = {
        "env_steps": sum(candidate.steps for candidate in _with_parent(candidates, parent)),
        "candidates": [candidate.to_dict(with_cost) for candidate in candidates],
    }
    if parent:
        # If nothing meets the cost limit, the latest checkpoint's sampled play stands for the run.
        run = chosen or next(candidate for candidate in candidates if candidate.state.stochastic)
        found["parent"] = parent.to_dict(with_cost) | {
            "compared_with": [candidate is run for candidate in candidates].index(True),
            "better_by": _better_by(parent, chosen, config),
        }
    return found


def summary(
    candidates: Sequence[Candidate], chosen: Candidate | None, parent: Candidate | None, config: Settings
) -> str:
    """Say what was measured, in how many steps, and what ships."""
    played = _with_parent(candidates, parent)
    lines = [f"The final evaluation took {sum(candidate.steps for candidate in played):,} steps:"]
    for candidate in played:
        cost = "" if config.cost_limit is None else f", cost {fmean(candidate.costs):.4g}"
        choice = ". This is the default" if candidate is chosen else ""
        if candidate is parent and config.cost_limit is not None and fmean(parent.costs) > config.cost_limit:
            choice = ". It is over the cost limit"
        episodes = f"{len(candidate.returns)} episode{'s' if len(candidate.returns) > 1 else ''}"
        lines.append(
            f"  {candidate.name}: return {fmean(candidate.returns):.4g}{cost} in {episodes}{choice}."
        )
    if chosen and config.cost_limit is not None and fmean(chosen.costs) > config.cost_limit:
        lines.append(
            "It met the limit before, and is over it here by less than chance. To be sure, use eval."
        )
    return "\n".join(lines)


def _better(candidates: Sequence[Candidate], config: Settings) -> Candidate:
    """Return the usual choice, unless another's return is higher by more than chance."""
    chosen, *others = sorted(
        candidates, key=lambda each: (each.checkpoint != "latest", each.state.stochastic != config.self_play)
    )
    for other in others:
        if _is_better(other, chosen) and _confirms_fall(other, chosen):
            chosen = other
    return chosen


def _confirms_fall(other: Candidate, usual: Candidate) -> bool:
    """Return whether an earlier checkpoint leads by half of training's fall. If not, the task got harder."""
    if other.checkpoint == usual.checkpoint:
        return True
    return fmean(other.returns) - fmean(usual.returns) >= fall_from_peak(usual.state) / 2


def _is_within(candidate: Candidate, limit: float) -> bool:
    """Return whether a candidate meets the limit.

    Training held only sampled play to the limit, so deterministic play must meet it with a margin.
    """
    margin = 0 if candidate.state.stochastic else _error(candidate.costs)
    return fmean(candidate.costs) + margin <= limit


def _in_doubt(candidates: list[Candidate], config: Settings, after_round: int) -> list[Candidate]:
    """Return the candidates that are worth another round.

    The last one only keeps a run from failing by chance.
    """
    limit = config.cost_limit
    if limit is not None:
        if after_round and any(_is_within(candidate, limit) for candidate in candidates):
            return []
        return [each for each in candidates if fmean(each.costs) - 3 * _error(each.costs) <= limit]
    chosen = _better(candidates, config)
    if config.self_play:
        is_settled = not chosen.state.stochastic
    else:
        is_settled = fmean(chosen.returns) >= max(fmean(candidate.returns) for candidate in candidates)
    return [] if after_round or is_settled else candidates


def _is_better(one: Candidate, other: Candidate) -> bool:
    """Return whether one is better by Student's t test. Episodes are paired, unless one's were cut short."""
    is_paired = len(one.returns) == len(other.returns)
    if is_paired or len(one.returns) > len(other.returns):
        leads = np.subtract(one.returns, other.returns if is_paired else fmean(other.returns))
    else:
        leads = np.subtract(fmean(one.returns), other.returns)
    chance = student_quantile(_ERROR_RATE, max(len(leads) - 1, 1)) * _error(leads)
    slight = _SLIGHT_LEAD * np.std([episode_return for episode_return, _ in one.state.recent_episodes])
    return bool(leads.mean() > max(chance, slight))


def _better_by(parent: Candidate, chosen: Candidate | None, config: Settings) -> str | None:
    """Return "cost" or "return" if the parent is the better policy for that reason, and otherwise None."""
    if config.cost_limit is not None and not _is_within(parent, config.cost_limit):
        return None
    if chosen is None:
        return "cost"
    return "return" if _clearly_leads(parent, chosen) else None


def _may_lead(parent: Candidate, chosen: Candidate | None) -> bool:
    """Return whether the parent's return is higher, but by no more than chance."""
    if chosen is None:
        return False
    return fmean(parent.returns) > fmean(chosen.returns) and not _clearly_leads(parent, chosen)


def _clearly_leads(parent: Candidate, chosen: Candidate) -> bool:
    """Return whether the parent's return is higher by a t test, which is paired unless one was cut short."""
    fewest = min(len(parent.returns), len(chosen.returns))
    if fewest < 2:
        return False
    if len(parent.returns) == len(chosen.returns):
        error = _error(np.subtract(parent.returns, chosen.returns))
    else:
        error = math.hypot(_error(parent.returns), _error(chosen.returns))
    lead = fmean(parent.returns) - fmean(chosen.returns)
    return lead > max(student_quantile(ERROR_RATE, fewest - 1) * error, ROUNDING * abs(fmean(parent.returns)))


def _error(values: Any) -> float:
    """Return the standard error of the mean, or 0 for one value."""
    return math.sqrt(variance_of_mean(np.asarray(values))) if len(values) > 1 else 0.0
