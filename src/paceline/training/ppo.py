"""One PPO update of one policy. PPO, IPPO and MAPPO differ only in the rows and inputs that arrive here."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paceline.config import Config
from paceline.errors import PacelineError
from paceline.experience.advantages import Credit
from paceline.experience.experience import Experience
from paceline.experience.tables import CUT, NONE
from paceline.policy.backend import TARGETS, Backend, Chunks, Objective, Update
from paceline.policy.snapshot import Snapshot
from paceline.spaces import Array

# A lagged row counts by π_proximal / π_behaviour. The cap keeps one unlikely action from ruling a minibatch.
_LARGEST_IMPORTANCE = 4.0
_MOST_WAITING_MEMORIES = 2**16  # A sampler that has been closed is never heard from again.
_OVER_POLICY_ROWS = ("entropy", "kl", "clip_fraction")


@dataclass(frozen=True)
class PolicyState:
    """All that one update hands to the next. An update makes a new one, so a failed one spoils nothing."""

    snapshot: Snapshot
    optimizer: Mapping[str, Array] = field(default_factory=dict)
    critic_memory: Mapping[str, Array] = field(default_factory=dict)
    """The critic's recurrent state where each unfinished segment was cut."""

    def to_data(self) -> dict[str, Any]:
        return {
            "snapshot": self.snapshot._to_data(),
            "optimizer": self.optimizer,
            "critic_memory": self.critic_memory,
        }

    @staticmethod
    def from_data(data: Mapping[str, Any]) -> "PolicyState":
        return PolicyState(Snapshot._from_data(data["snapshot"]), data["optimizer"], data["critic_memory"])


def update_policy(
    state: PolicyState,
    experience: Experience,
    backend: Backend,
    config: Config,
    learning_rate: float,
    generator: np.random.Generator,
) -> tuple[PolicyState, dict[str, float]]:
    """The next state, still with the old version, and the update's metrics."""
    snapshot = state.snapshot
    recurrent = bool(snapshot.architecture.memory_size)
    experience = experience.joined() if recurrent else experience
    rows, decisions = experience.rows, experience.decision_rows
    trained = decisions[rows["trainable"][decisions]]
    if not len(trained):
        return state, {"rows": 0}

    update = backend.begin(snapshot, state.optimizer, experience)
    predictions, last_memory = update.predictions(_first_memory(state, experience))
    if config.normalize_returns and not snapshot.return_statistics.varied:
        # Predictions have no unit yet. Read as rewards, they would drown tiny ones for the whole run.
        predictions = np.zeros_like(predictions)
    values = snapshot._reward_units(predictions)
    advantages, returns = Credit.of(config).targets(experience, values)
    scale = snapshot.return_statistics
    scale = scale.merged(returns[trained]) if config.normalize_returns else scale

    chunks = _chunks(experience, config.chunk_length) if recurrent else Chunks(trained, np.ones_like(trained))
    targets = np.zeros(len(rows), TARGETS)
    targets["advantage"], targets["returns"], targets["prediction"] = (
        advantages,
        scale(returns),
        scale(values),
    )
    targets["value_weight"][trained] = 1
    _weigh_policy_rows(targets, experience, trained, snapshot.version, update, chunks)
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
        **(_merged_statistics(snapshot, experience, decisions) if config.normalize_observations else {}),
    )
    closed_at = np.maximum(rows["version"], experience.per_row("version"))[trained]
    spread = returns[trained].var()
    metrics |= {
        "explained_variance": float(1 - (returns - values)[trained].var() / spread) if spread > 0 else 0.0,
        "lag": float(snapshot.version - closed_at.mean()),
        "rows": len(trained),
    }
    return PolicyState(snapshot, optimizer, _kept_memory(state, experience, last_memory)), metrics


def _weigh_policy_rows(
    targets: Array, experience: Experience, trained: Array, version: int, update: Update, chunks: Chunks
) -> None:
    """Decoupled PPO (Hilton, Cobbe and Schulman, 2022): clip around the present policy, and weigh each row
    by how much more likely its action is now than when it was taken. On fresh rows that is plain PPO.
    """
    rows = experience.rows
    own = trained[~rows["foreign"][trained]]
    targets["policy_weight"][own] = 1
    targets["proximal_log_prob"][own] = rows["log_prob"][own]
    lagged = own[(rows["version"][own] != version) | rows["supplied"][own]]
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
    """Minibatches are of equal size, so that none is a remainder of a few rows. Returns mean metrics."""
    assert config.minibatch_size
    assert config.epochs
    count, rows = len(chunks.firsts), int(chunks.lengths.sum())
    minibatches = min(count, -(-rows // config.minibatch_size))
    limits = np.arange(minibatches + 1) * count // minibatches
    policy_rows = max(1, int(np.count_nonzero(targets["policy_weight"])))
    totals: Counter[str] = Counter()
    for epochs in range(1, config.epochs + 1):  # noqa: B007 - read after the loop
        sums = update.epoch(generator.permutation(count), limits, learning_rate)
        totals.update(sums)
        if 0 < config.target_kl < sums["kl"] / policy_rows:
            break
    means = {
        name: total / epochs / (policy_rows if name in _OVER_POLICY_ROWS else rows)
        for name, total in totals.items()
    }
    return {name: float(mean) for name, mean in means.items()} | {"epochs": epochs}


def _chunks(experience: Experience, chunk_length: int) -> Chunks:
    """From each row that stored its recurrent state to the next such row, or to the segment's end.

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


def _merged_statistics(snapshot: Snapshot, experience: Experience, decisions: Array) -> dict[str, Any]:
    numbers = experience.observations[:, : experience.layout.observation.numbers]
    merged = {"observation_statistics": snapshot.observation_statistics.merged(numbers[decisions])}
    if snapshot.architecture.state_size:
        # Each state once, in the order of the rows: the table's own order follows the workers.
        used = experience.rows["state"][decisions]
        firsts = np.sort(np.unique(used, return_index=True)[1])
        merged["state_statistics"] = snapshot.state_statistics.merged(experience.states[used[firsts]])
    return merged


def _env_names(segments: Array) -> list[str]:
    return [f"{origin}/{env}" if origin else str(env) for origin, env in segments[["origin", "env"]].tolist()]


def _places(segments: Array, steps: Array) -> list[str]:
    places = zip(_env_names(segments), segments["episode"], segments["seat"], steps, strict=True)
    return [" ".join(map(str, place)) for place in places]


def _first_memory(state: PolicyState, experience: Experience) -> Array:
    segments, size = experience.segments, state.snapshot.architecture.memory_size
    memory = np.zeros((len(segments), size), np.float32)
    for index, place in enumerate(_places(segments, segments["start"]) if size else ()):
        memory[index] = state.critic_memory.get(place, 0)
    return memory


def _kept_memory(state: PolicyState, experience: Experience, last_memory: Array) -> dict[str, Array]:
    """Each environment's states are replaced whenever it is heard from, so that abandoned ones go."""
    if not last_memory.size:
        return {}
    segments = experience.segments
    newest = dict(zip(_env_names(segments), segments["episode"].tolist(), strict=True))
    used = set(_places(segments, segments["start"]))
    kept = {
        place: memory
        for place, memory in state.critic_memory.items()
        if place not in used and int(place.split()[1]) >= newest.get(place.split()[0], 0)
    }
    kept = dict(list(kept.items())[-_MOST_WAITING_MEMORIES:])
    cut = (segments["ending"] == CUT) & (segments["env"] != NONE)
    return kept | dict(
        zip(
            _places(segments[cut], (segments["start"] + segments["length"])[cut]),
            last_memory[cut],
            strict=True,
        )
    )
