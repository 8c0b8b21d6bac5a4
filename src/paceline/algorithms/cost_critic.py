"""A second critic, which predicts costs as the first does rewards. It has the same layers and inputs."""

import dataclasses

import numpy as np

from paceline.algorithms.advantages import AdvantageEstimator
from paceline.algorithms.critic import Estimates, estimate_values
from paceline.algorithms.epochs import finite_result, run_epochs
from paceline.algorithms.state import CostCritic, PolicyState
from paceline.config import Settings
from paceline.policy import Backend, Chunks, Objective, Statistics, critic_part
from paceline.rollout.experience import Experience


def update_cost_critic(
    state: PolicyState,
    experience: Experience,
    chunks: Chunks,
    backend: Backend,
    estimator: AdvantageEstimator,
    config: Settings,
    learning_rate: float,
    generator: np.random.Generator,
) -> tuple[PolicyState, Estimates]:
    """The state with its next cost critic, and the old one's estimates, with standardised advantages."""
    critic = state.cost_critic or _new_critic(backend, generator)
    snapshot = state.snapshot.replace(
        weights={**state.snapshot.weights, **critic.weights}, return_statistics=critic.return_statistics
    )
    rows = experience.rows.copy()
    rows["reward"] = rows["cost"]
    experience = dataclasses.replace(experience, rows=rows)
    config = config.replace(normalize_returns=True, target_kl=0)
    estimator = dataclasses.replace(estimator, normalize_advantages=True)

    update = backend.begin(snapshot, critic.optimizer, experience)
    own = PolicyState(snapshot, critic_memory=critic.memory)
    estimates = estimate_values(own, experience, update, estimator, config)
    update.prepare(estimates.targets, chunks, Objective.of(config, critic_only=True))
    run_epochs(update, chunks, estimates.targets, config, learning_rate, generator)
    weights, optimizer = finite_result(update, snapshot.version)
    critic = CostCritic(critic_part(weights), estimates.return_statistics, optimizer, estimates.critic_memory)
    return dataclasses.replace(state, cost_critic=critic), estimates


def _new_critic(backend: Backend, generator: np.random.Generator) -> CostCritic:
    weights = backend.initial_weights(int(generator.integers(2**32)), initial_std=1)
    return CostCritic(critic_part(weights), Statistics.initial((), np.inf))
