"""`cost_limit`: the highest return whose mean episode cost stays under a limit, by a Lagrangian method."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from paceline.algorithms.interface import (
    RECENT_EPISODES,
    AdvantageTerm,
    Extension,
    Metrics,
    OnPolicyStep,
    PolicyState,
    SideAdvantages,
    TrainState,
    UpdateContext,
    finish,
)
from paceline.algorithms.ppo import estimate_values, train
from paceline.config import Settings
from paceline.config.settings import is_off_policy
from paceline.diagnostics.health import meets_limit
from paceline.errors import EnvError, InputError
from paceline.policy import Statistics, critic_part
from paceline.policy.backend import AdamState, Weights
from paceline.policy.format import read_statistics, statistics_entries
from paceline.rollout.episodes import EpisodeTable
from paceline.rollout.experience import Experience
from paceline.rollout.tables import CUT
from paceline.spaces import Array

_CRITIC = "cost_critic"
_LONGEST_WAIT_FOR_A_COST = 50_000

# The cost wanders around its aim, which is such a share below the limit.
_MARGIN, _LARGEST_MARGIN = 0.02, 0.5
_PROPORTIONAL, _INTEGRAL = 3.0, 0.25
_SMOOTHING = 0.3
_LARGEST = 4.0  # Of log(1 + multiplier), which the controller sets.

_PERIODS, _SHORTEST_PERIOD = 20, 2000  # A `Penalty` changes by at most a factor of e in a period of steps.
_LARGEST_LOG = 6.0


@dataclass(frozen=True)
class Multiplier:
    """The Lagrange multiplier, set by a PI controller (Stooke, Achiam and Abbeel, 2020).

    It weighs standardised advantages and follows a relative error, so no scale of reward or cost matters.
    """

    value: float = 0.0
    integral: float = 0.0
    cost: float | None = None
    """A moving average of an episode's cost."""
    length: float | None = None
    """A moving average of an episode's transitions."""
    reported: bool = False
    """Whether any step has had a cost, even one of 0."""
    latest: float | None = None
    """An episode's cost as the last batch's steps imply it."""

    def updated(
        self, batches: Sequence[Experience], settings: Settings, recent_costs: Sequence[float]
    ) -> "Multiplier":
        """Return the next multiplier. It follows the steps' costs, which change before episodes end."""
        costs = np.concatenate([_checked_costs(batch) for batch in batches])
        length = _episode_length(self.length, batches)
        reported = self.reported or _has_costs(batches)
        if length is None:
            return Multiplier(reported=reported)

        latest, aim = float(costs.mean(dtype=np.float64)) * length, _aim(settings)
        cost = _averaged(self.cost, latest)
        scale = max(abs(aim), abs(cost)) or 1.0
        integral = min(max(self.integral + _INTEGRAL * (latest - aim) / scale, 0.0), _LARGEST)
        value = math.expm1(min(max(integral + _PROPORTIONAL * (cost - aim) / scale, 0.0), _LARGEST))
        return Multiplier(value, integral, cost, length, reported, latest)


@dataclass(frozen=True)
class Penalty:
    """The Lagrange multiplier of SAC and DQN: the reward that a unit of cost takes away.

    A critic needs thousands of steps to follow it, so it moves slowly, by integral control of its logarithm.
    It starts at the rewards' size over the costs', so no scale of either matters.
    """

    value: float = 0.0
    integral: float = 0.0
    reward_squares: float = 0.0
    cost_squares: float = 0.0
    length: float | None = None
    reported: bool = False
    latest: float | None = None
    """A moving average of an episode's cost, as the steps imply it."""

    def updated(
        self, batches: Sequence[Experience], settings: Settings, recent_costs: Sequence[float]
    ) -> "Penalty":
        """The aim lies two standard errors below the limit, since a short run has few episodes to go by."""
        costs = np.concatenate([_checked_costs(batch) for batch in batches]).astype(float)
        rewards = np.concatenate([batch.rows["reward"][batch.decision_rows] for batch in batches]).astype(
            float
        )
        length = _episode_length(self.length, batches)
        reward_squares = self.reward_squares + float(rewards @ rewards)
        cost_squares = self.cost_squares + float(costs @ costs)
        integral, latest = self.integral, self.latest
        if length is not None:
            period = max(settings.steps / _PERIODS, _SHORTEST_PERIOD)
            error = float(np.std(recent_costs or 0)) / math.sqrt(max(period / length, RECENT_EPISODES))
            aim, rate = _aim(settings, 2 * error), min(settings.batch_steps / period, 1.0)
            cost = float(costs.mean()) * length
            latest = cost if latest is None else latest + rate * (cost - latest)
            integral += rate * (cost - aim) / (max(abs(aim), abs(latest)) or 1.0)
            integral = min(max(integral, -_LARGEST_LOG), _LARGEST_LOG)
        value = math.exp(integral) * math.sqrt(reward_squares / cost_squares) if cost_squares else 0.0
        reported = self.reported or _has_costs(batches)
        return Penalty(value, integral, reward_squares, cost_squares, length, reported, latest)


@dataclass(frozen=True)
class CostState:
    multiplier: Multiplier | Penalty
    recent_costs: list[float] = field(default_factory=list)


class CostLimit(Extension):
    name = "cost_limit"

    @staticmethod
    def applies(settings: Settings) -> bool:
        return settings.cost_limit is not None

    def start(self, state: TrainState) -> CostState:
        return CostState(self._kind())

    def entries(self, remembered: CostState) -> dict[str, Any]:
        return {
            "multiplier": dataclasses.asdict(remembered.multiplier),
            "recent_costs": remembered.recent_costs,
        }

    def read(self, entries: Mapping[str, Any]) -> CostState:
        return CostState(self._kind(**entries["multiplier"]), entries["recent_costs"])

    @property
    def _kind(self) -> type[Multiplier | Penalty]:
        return Penalty if is_off_policy(self.settings) else Multiplier

    def before_update(self, state: TrainState, batches: Sequence[Experience]) -> TrainState:
        """Update the multiplier. The policies sample by default, since the limit holds only that play."""
        own = state.extensions[self.name]
        if batches:
            own = CostState(
                own.multiplier.updated(batches, self.settings, own.recent_costs), own.recent_costs
            )
        return self.remembering(state.acting(stochastic=True), own)

    def advantage_terms(self, state: TrainState) -> list[AdvantageTerm]:
        return [partial(_penalize, state.extensions[self.name].multiplier.value)]

    def cost_penalty(self, state: TrainState) -> float:
        return state.extensions[self.name].multiplier.value

    def after_update(self, state: TrainState, episodes: EpisodeTable) -> tuple[TrainState, Metrics]:
        """Measure the learners' cost, and let the latest checkpoint ship only if that is within the limit."""
        own = state.extensions[self.name]
        self._check_costs_are_reported(state, own.multiplier)
        latest = episodes.means(episodes.outcomes["cost"], np.isin(episodes.policies, list(state.policies)))
        window = np.append(own.recent_costs, latest)[-max(RECENT_EPISODES, len(latest)) :]
        cost = float(window.mean()) if len(window) else None
        # Long episodes span many versions, so the batch's own steps must meet the limit too.
        is_within = meets_limit(self.settings, cost) and meets_limit(self.settings, own.multiplier.latest)
        state = state.replace(default_checkpoint="latest" if is_within else "best")
        state = self.remembering(state, CostState(own.multiplier, window[-RECENT_EPISODES:].tolist()))
        return state, {"episode_cost": cost, "cost_multiplier": own.multiplier.value}

    def admits(self, metrics: Mapping[str, Any], prefix: str) -> bool:
        """Of many evaluations some are lucky, so the top of the cost's interval must be within the limit."""
        return meets_limit(self.settings, metrics.get(f"{prefix}_cost_high", metrics.get(f"{prefix}_cost")))

    def nominate(
        self, before: TrainState, state: TrainState, is_admitted: bool
    ) -> tuple[TrainState, TrainState | None]:
        """Nominate the version that collected this batch, if that met the limit."""
        return state, before.acting(stochastic=True) if state.default_checkpoint == "latest" else None

    def as_validated(self, state: TrainState) -> TrainState:
        return state.acting(self.settings.eval_stochastic)

    def _check_costs_are_reported(self, state: TrainState, multiplier: Multiplier | Penalty) -> None:
        """Raise InputError if no cost has come. Some come only at an episode's end, or only if not 0."""
        steps = min(self.settings.steps, _LONGEST_WAIT_FOR_A_COST)
        if not multiplier.reported and (state.episodes >= RECENT_EPISODES or state.env_steps >= steps):
            raise InputError(
                f"cost_limit is set, but none of {state.env_steps:,} steps had a number in info['cost']. "
                "Report it at every step, as 0 where there is no cost."
            )


def _penalize(
    multiplier: float, state: PolicyState, step: OnPolicyStep
) -> tuple[PolicyState, SideAdvantages, Metrics]:
    """Return the costs' advantages negated, and train a second critic to predict them as the first does."""
    critic = state.data.get(_CRITIC) or _new_critic(step.context)
    step.update.add_network(
        step.context.backend.graph("critic", _CRITIC), critic["weights"], critic["optimizer"]
    )
    context = dataclasses.replace(
        step.context, settings=step.context.settings.replace(normalize_returns=True)
    )
    estimator = dataclasses.replace(step.estimator, normalize_advantages=True)
    on_costs = OnPolicyStep(
        context, step.batch.with_rewards(step.batch.rows["cost"]), step.update, step.chunks, estimator
    )
    costs = estimate_values(
        on_costs, _CRITIC, read_statistics(critic["return_statistics"]), critic["rnn_states"]
    )
    _, advantages = train(on_costs, [_CRITIC], costs, (), context.settings.learning_rate)

    weights, optimizer = finish(step.update, _CRITIC, state.snapshot.version)
    critic = _critic_entries(weights, optimizer, costs.return_statistics, costs.rnn_states)
    metrics = {"cost_explained_variance": costs.explained_variance}
    return state.with_data(cost_critic=critic), SideAdvantages(multiplier, -advantages), metrics


def _new_critic(context: UpdateContext) -> dict[str, Any]:
    fresh = context.backend.initial_weights(int(context.generator.integers(2**32)), initial_std=1)
    weights = {f"cost_{name}": weight for name, weight in critic_part(fresh).items()}
    return _critic_entries(weights, {}, Statistics.initial((), np.inf), {})


def _critic_entries(
    weights: Weights, optimizer: AdamState, returns: Statistics, rnn_states: Mapping[str, Array]
) -> dict[str, Any]:
    return {
        "weights": weights,
        "optimizer": optimizer,
        "return_statistics": statistics_entries(returns),
        "rnn_states": rnn_states,
    }


def _aim(settings: Settings, margin: float = 0.0) -> float:
    limit = settings.cost_limit or 0.0
    return limit - min(max(margin, _MARGIN * abs(limit)), _LARGEST_MARGIN * abs(limit))


def _has_costs(batches: Sequence[Experience]) -> bool:
    return any(batch.rows["has_cost"].any() for batch in batches)


def _episode_length(average: float | None, batches: Sequence[Experience]) -> float | None:
    """Return the moving average of an episode's transitions, or None until one has ended."""
    ended = np.concatenate([batch.segments[batch.segments["ending"] != CUT] for batch in batches])
    return _averaged(average, (ended["start"] + ended["length"]).mean()) if len(ended) else average


def _averaged(average: float | None, latest: float) -> float:
    return float(latest if average is None else average + _SMOOTHING * (latest - average))


def _checked_costs(batch: Experience) -> Array:
    decisions = batch.decision_rows
    costs = batch.rows["cost"][decisions]
    if not np.isfinite(costs).all():
        row = decisions[np.argmin(np.isfinite(costs))]
        env, episode = (batch.per_row(name)[row] for name in ("env", "episode"))
        raise EnvError(
            f"Environment {env}, episode {episode}, step {batch.rows['tick'][row] + 1}: "
            f"info['cost'] is {batch.rows['cost'][row]}, but must be finite."
        )
    return costs
