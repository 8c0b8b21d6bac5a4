"""One PPO update of one policy. PPO, IPPO and MAPPO differ only in the transitions and inputs they pass."""

from collections import Counter

import numpy as np

from paceline.config import Config
from paceline.errors import PacelineError
from paceline.experience import Experience
from paceline.experience.tables import CUT, NONE
from paceline.learning.discount import adapted_estimator
from paceline.learning.exploration import exploration_metrics
from paceline.learning.input_statistics import merged_statistics
from paceline.learning.novelty import count_finds, novelty_advantages, novelty_weight
from paceline.learning.outliers import Outliers
from paceline.learning.state import PolicyState
from paceline.policy import TARGETS, Backend, Chunks, Objective, Update
from paceline.spaces import Array

# A lagged transition has weight π_proximal / π_behaviour. The cap keeps one from dominating a minibatch.
_LARGEST_IMPORTANCE = 4.0
_MOST_CRITIC_STATES = 2**16  # A closed sampler never continues its segments, so these need a limit.
_ROWS_A_CALL = 2**16
_OVER_POLICY_ROWS = ("entropy", "kl", "clip_fraction")


def update_policy(
    state: PolicyState,
    experience: Experience,
    backend: Backend,
    config: Config,
    learning_rate: float,
    novelty_left: float,
    generator: np.random.Generator,
) -> tuple[PolicyState, dict[str, float]]:
    """The next state, still with the old version, and the update's metrics."""
    snapshot = state.snapshot
    recurrent = bool(snapshot.architecture.memory_size)
    experience = experience.joined() if recurrent else experience
    rows, is_trained = experience.rows, experience.is_trained
    trained = np.flatnonzero(is_trained)
    if not len(trained):
        return state, {"rows": 0}

    outliers = Outliers(snapshot, config, state.reported_outliers)
    experience = outliers.in_rewards(experience)
    update = backend.begin(snapshot, state.optimizer, experience)
    predictions, last_memory = update.predictions(_first_memory(state, experience))
    if config.normalize_returns and not snapshot.return_statistics.varied:
        # The return scale is unknown yet. Unscaled predictions would swamp tiny rewards for the whole run.
        predictions = np.zeros_like(predictions)
    lengths = state.lengths.merged(experience)
    estimator = adapted_estimator(config, lengths, experience.layout.action.gaussians)
    scale = snapshot.return_statistics
    if config.center_values and config.normalize_returns:
        scale = scale.shifted(estimator.value_offset(experience, scale.unstandardize(predictions)))
    values = scale.unstandardize(predictions)
    advantages, returns = estimator.targets(experience, values)
    finds = state.finds
    if novelty_weight(config, finds, novelty_left):
        finds += count_finds(experience)
    if novelty := novelty_weight(config, finds, novelty_left):
        advantages += novelty * (advantages[trained].std() or 1) * novelty_advantages(snapshot, experience)
    trained_returns = returns[trained]
    scale = scale.merged(trained_returns) if config.normalize_returns else scale

    chunks = _chunks(experience, config.chunk_length) if recurrent else Chunks(trained, np.ones_like(trained))
    targets = np.zeros(len(rows), TARGETS)
    targets["advantage"] = advantages
    targets["returns"], targets["prediction"] = scale(returns), scale(values)
    targets["value_weight"] = is_trained
    _set_policy_weights(targets, experience, is_trained, snapshot.version, update, chunks)
    update.prepare(targets, chunks, Objective.of(config))
    metrics = _run_epochs(update, chunks, targets, config, learning_rate, generator)
    weights, optimizer = update.result()
    if not all(np.isfinite(weight).all() for weight in weights.values()):
        raise PacelineError(
            f"The update of version {snapshot.version} gave weights that are not finite. "
            "Lower learning_rate, or leave the normalisers on."
        )

    # The statistics change only now, so that the epochs saw each observation as the actors did.
    snapshot = snapshot.replace(
        weights=weights,
        return_statistics=scale,
        masked=snapshot.masked or bool(experience.segments["masked"].any()),
        **(
            merged_statistics(snapshot, experience, outliers, config) if config.normalize_observations else {}
        ),
    )
    closed_at = np.maximum(rows["version"], experience.per_row("version"))[trained]
    var, rewards = trained_returns.var(), rows["reward"][trained]
    metrics |= exploration_metrics(experience, state.snapshot, snapshot, metrics["entropy"])
    metrics |= {
        "explained_variance": float(1 - (returns - values)[trained].var() / var) if var > 0 else 0.0,
        "lag": float(snapshot.version - closed_at.mean()),
        "rows": len(trained),
        "reward_min": float(rewards.min()),
        "reward_max": float(rewards.max()),
        "outliers": outliers.count,
        "novelty_weight": novelty,
        "gamma": estimator.gamma,
        "gae_lambda": estimator.gae_lambda,
    }
    critic_memory = _kept_memory(state, experience, last_memory)
    return PolicyState(snapshot, optimizer, critic_memory, finds, lengths, outliers.reported), metrics


def _set_policy_weights(
    targets: Array, experience: Experience, is_trained: Array, version: int, update: Update, chunks: Chunks
) -> None:
    """Set each transition's importance weight, for decoupled PPO (Hilton, Cobbe and Schulman, 2022).

    The ratio is clipped around the current policy, and each transition is weighted by its action's
    probability now over that when it was taken. On on-policy data this is plain PPO.
    """
    rows = experience.rows
    own = is_trained & ~rows["foreign"]
    targets["policy_weight"], targets["proximal_log_prob"] = own, np.where(own, rows["log_prob"], 0)
    lagged = np.flatnonzero(own & ((rows["version"] != version) | rows["supplied"]))
    if len(lagged):
        proximal = targets["proximal_log_prob"][lagged] = update.log_probs(chunks)[lagged]
        log_ratio = np.minimum(proximal - rows["log_prob"][lagged], np.log(_LARGEST_IMPORTANCE))
        targets["policy_weight"][lagged] = np.exp(log_ratio)


def _run_epochs(
    update: Update,
    chunks: Chunks,
    targets: Array,
    config: Config,
    learning_rate: float,
    generator: np.random.Generator,
) -> dict[str, float]:
    """Run the epochs and return mean metrics. Minibatches have equal size, so none is a tiny remainder."""
    assert config.minibatch_size
    assert config.epochs
    count, rows = len(chunks.firsts), int(chunks.lengths.sum())
    minibatches = min(count, -(-rows // config.minibatch_size))
    policy_rows = max(1, int(np.count_nonzero(targets["policy_weight"])))
    totals: Counter[str] = Counter()
    # Without a stop between them, several small epochs go to the backend at once.
    together, epochs = 1 if config.target_kl else max(1, _ROWS_A_CALL // rows), 0
    while epochs < config.epochs:
        orders = [generator.permutation(count) for _ in range(min(together, config.epochs - epochs))]
        limits = np.arange(len(orders) * minibatches + 1) * count // minibatches
        sums = update.epoch(np.concatenate(orders), limits, learning_rate)
        totals.update(sums)
        epochs += len(orders)
        if 0 < config.target_kl < sums["kl"] / policy_rows:
            break
    return {
        name: float(total / epochs / (policy_rows if name in _OVER_POLICY_ROWS else rows))
        for name, total in totals.items()
    } | {"epochs": epochs}


def _chunks(experience: Experience, chunk_length: int) -> Chunks:
    """Split segments into chunks for backpropagation through time, at each stored recurrent state.

    A `Sampler` knows no chunk length, and stores every state. Its chunks are counted from each segment's
    start, and from wherever the version changes.
    """
    rows, decisions = experience.rows, experience.decision_rows
    begins = rows["memory"] != NONE
    if experience.segments["origin"].any():
        numbers, restarts = np.arange(len(rows)), np.diff(rows["version"], prepend=NONE) != 0
        restarts[experience.segments["offset"]] = True
        since_restart = numbers - np.maximum.accumulate(numbers * restarts)
        begins &= (experience.per_row("origin") == 0) | (since_restart % chunk_length == 0)
    firsts = decisions[begins[decisions]]
    stops = np.sort(np.concatenate([firsts, experience.closing_rows]))
    return Chunks(firsts, stops[np.searchsorted(stops, firsts, side="right")] - firsts)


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
