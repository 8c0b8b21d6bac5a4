"""From a critic's predictions to advantages and to its own targets, for rewards and for costs alike."""

from dataclasses import dataclass

import numpy as np

from paceline.algorithms.advantages import AdvantageEstimator
from paceline.algorithms.state import PolicyState
from paceline.config import Settings
from paceline.envs.steps import NONE
from paceline.policy import TARGETS, Statistics, Update
from paceline.rollout.experience import Experience
from paceline.rollout.tables import CUT
from paceline.spaces import Array

_MOST_CRITIC_STATES = 2**16  # A closed sampler never continues its segments, so these need a limit.


@dataclass(frozen=True)
class Estimates:
    advantages: Array
    targets: Array
    """`TARGETS`, with the critic's three fields filled in."""
    return_statistics: Statistics
    explained_variance: float
    critic_memory: dict[str, Array]


def estimate_values(
    state: PolicyState,
    experience: Experience,
    update: Update,
    estimator: AdvantageEstimator,
    config: Settings,
) -> Estimates:
    scale, is_trained = state.snapshot.return_statistics, experience.is_trained
    predictions, last_memory = update.predictions(_first_memory(state, experience))
    if config.normalize_returns and not scale.varied:
        # The return scale is unknown yet. Unscaled predictions would swamp tiny rewards for the whole run.
        predictions = np.zeros_like(predictions)
    if config.center_values and config.normalize_returns:
        scale = scale.shifted(estimator.value_offset(experience, scale.unstandardize(predictions)))
    values = scale.unstandardize(predictions)
    advantages, returns = estimator.targets(experience, values)
    trained_returns = returns[is_trained]
    scale = scale.merged(trained_returns) if config.normalize_returns else scale

    targets = np.zeros(len(returns), TARGETS)
    targets["returns"], targets["prediction"] = scale(returns), scale(values)
    targets["value_weight"] = is_trained
    variance = trained_returns.var()
    explained = float(1 - (returns - values)[is_trained].var() / variance) if variance > 0 else 0.0
    return Estimates(advantages, targets, scale, explained, _kept_memory(state, experience, last_memory))


def _env_names(segments: Array) -> list[str]:
    return [f"{origin}/{env}" if origin else str(env) for origin, env in segments[["origin", "env"]].tolist()]


def _memory_keys(segments: Array, steps: Array) -> list[str]:
    """The keys of `PolicyState.critic_memory`: environment, episode, seat and step."""
    parts = zip(_env_names(segments), segments["episode"], segments["seat"], steps, strict=True)
    return [" ".join(map(str, each)) for each in parts]


def _first_memory(state: PolicyState, experience: Experience) -> Array:
    """The critic's recurrent state at the start of each segment."""
    segments, size = experience.segments, state.snapshot.architecture.memory_size
    memory = np.zeros((len(segments), size), np.float32)
    if size:
        for index, key in enumerate(_memory_keys(segments, segments["start"])):
            memory[index] = state.critic_memory.get(key, 0)
    return memory


def _kept_memory(state: PolicyState, experience: Experience, last_memory: Array) -> dict[str, Array]:
    """The critic's states for continuing cut segments. States of abandoned episodes are dropped."""
    if not last_memory.size:
        return {}
    segments = experience.segments
    newest = dict(zip(_env_names(segments), segments["episode"].tolist(), strict=True))
    used = set(_memory_keys(segments, segments["start"]))
    kept = {
        key: memory
        for key, memory in state.critic_memory.items()
        if key not in used and int(key.split()[1]) >= newest.get(key.split()[0], 0)
    }
    kept = dict(list(kept.items())[-_MOST_CRITIC_STATES:])
    cut = (segments["ending"] == CUT) & (segments["env"] != NONE)
    keys = _memory_keys(segments[cut], (segments["start"] + segments["length"])[cut])
    return kept | dict(zip(keys, last_memory[cut], strict=True))
