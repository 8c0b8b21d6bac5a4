"""What SAC and DQN share: their defaults, the replay loop, and a critic over bins.

A critic gives a distribution over `bin_values`, and learns by cross-entropy to the distribution of
`reward + discount × next value`, projected on those bins (Bellemare, Dabney and Munos, 2017). With one bin it
gives a number, and learns by the squared error. Rewards are scaled so that values stay within the bins.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from paceline.algorithms.hindsight import Goals
from paceline.algorithms.interface import Metrics, PolicyState, Start, UpdateContext, check_finite
from paceline.algorithms.replay import Replay
from paceline.config import Config, Settings
from paceline.config.defaults import TaskFacts, batch_shape, power_of_two
from paceline.envs.steps import NONE, TERMINATED, TRUNCATED
from paceline.errors import InputError
from paceline.jit import kernel, subroutine
from paceline.policy import Snapshot, Statistics
from paceline.policy.backend import OffPolicyNetworks, OffPolicyObjective, Sample, StepOptions, Weights
from paceline.policy.layers import bin_values
from paceline.rollout.experience import Experience, carried_on, continued_from
from paceline.rollout.tables import CUT
from paceline.spaces import Array

f32 = np.float32

METRICS = ("q_value", "td_error", "entropy")
Q_VALUE, TD_ERROR, ENTROPY = range(len(METRICS))

_HEADROOM = 1.25  # The last bin's value, over the largest discounted return so far.
_LARGEST_REWARD = 2.0  # From the first bin to the last. Only an outlier is larger.
_SMALLEST_DISCOUNTING = 1e-3
_DATASET_SHARE = 0.5
_WARMUP_SHARE, _LONGEST_WARMUP = 0.1, 5000  # In gradient steps.
_ROWS_A_CALL, _COPIED_BYTES = 2**16, 2**25
_MOST_REPLAY_ROWS, _MOST_REPLAY_BYTES = 1_000_000, 2e9


def shared_defaults(config: Config, task: TaskFacts) -> dict[str, Any]:
    num_envs, _ = batch_shape(config)
    batch = min(max(power_of_two(config.steps / 1000), 32), 256)
    layers = {} if task.has_parent else {"hidden": (128, 128), "activation": "relu", "layer_norm": True}
    return layers | {
        "rollout_steps": max(batch // num_envs, 1),
        "minibatch_size": 128,
        "learning_rate": 3e-4 if task.has_images else 1e-3,
        "max_grad_norm": 0.0,
        "adapt_discount": False,
        "stagger_episodes": False,
        "value_bins": 64,
        "n_step": 3,
        "updates_per_step": 1.0,
        "learning_starts": min(max(config.steps // 50, 200), 5000),
        "replay_size": int(min(_MOST_REPLAY_ROWS, _MOST_REPLAY_BYTES // task.row_bytes)),
        "hindsight": task.has_goals,
    }


def start(origin: Start, settings: Settings) -> dict[str, Any]:
    """A trained actor waits for a new critic, whose first gradients are noise."""
    warmup = min(round(_WARMUP_SHARE * settings.steps * settings.updates_per_step), _LONGEST_WARMUP)
    if settings.critic_warmup is not None:
        warmup = round(settings.critic_warmup * settings.batch_steps * settings.updates_per_step)
    elif origin.has_trained_critic or not origin.has_trained_actor:
        warmup = 0
    return {
        "transitions": 0,
        "gradient_steps": 0,
        "steps_due": 0.0,
        "warmup_steps": warmup,
        "targets": {},
        "running_returns": {},
        "has_terminated": False,
    }


def with_dataset(state: PolicyState, dataset: Experience, settings: Settings) -> PolicyState:
    """Return a new policy's state with earlier transitions, which then fill a share of every minibatch."""
    if not dataset.is_trained.any():
        raise InputError("The dataset has no trainable step.")
    replay = Replay.empty(state.snapshot.architecture, settings.replay_size, pinned=len(dataset.rows))
    return _with_batch(dataclasses.replace(state, replay=replay), dataset, settings, 0.0)


def learn_from_replay(
    state: PolicyState,
    batch: Experience,
    context: UpdateContext,
    objective_for: Callable[[PolicyState, UpdateContext], OffPolicyObjective],
) -> tuple[PolicyState, Metrics]:
    """Add the batch to the replay buffer, and take the gradient steps that its transitions have earned."""
    settings, batch = context.settings, batch.joined()
    goals = None
    if settings.hindsight and context.compute_reward and batch.layout.goals:
        goals = Goals(context.compute_reward, state.snapshot.architecture)
    if goals and not state.data["transitions"]:
        goals.check(batch)
        staying = goals.reward_at_goal(batch) / max(1 - settings.gamma, _SMALLEST_DISCOUNTING)
        state = _with_room_for(state, abs(staying))
    state, steps = _with_earned_steps(
        _with_batch(state, batch, settings, context.cost_penalty), batch, settings
    )
    replay = cast(Replay, state.replay)
    metrics: Metrics = {"replay_rows": len(replay), "gradient_steps": state.data["gradient_steps"]}
    if not steps:
        return state, metrics

    objective, size = objective_for(state, context), settings.minibatch_size
    options = StepOptions(size, settings.learning_rate, settings.max_grad_norm, settings.target_rate)
    targets = state.data["targets"] or _first_targets(state.snapshot)
    networks = OffPolicyNetworks(
        state.snapshot, state.optimizers, targets, state.data["gradient_steps"] - steps
    )
    sums: Counter[str] = Counter()
    rows_a_call = min(_ROWS_A_CALL, _COPIED_BYTES // replay.row_bytes) if goals else _ROWS_A_CALL
    together = max(rows_a_call // size, 1)
    for first in range(0, steps, together):
        sample = _sample(replay, state.snapshot, min(together, steps - first) * size, context, goals)
        networks, own_sums = context.backend.train_off_policy(networks, sample, objective, options)
        sums.update(own_sums)
    check_finite(networks.snapshot.weights, state.snapshot.version)

    scale = float(state.snapshot.return_statistics.std)
    metrics |= {name: total / (steps * size) for name, total in sums.items()}
    metrics["q_value"] *= scale
    metrics["td_error"] *= scale
    metrics["value_limit"] = scale
    metrics["temperature"] = scale * math.exp(networks.snapshot.weights["log_temperature"][0])
    state = dataclasses.replace(state, snapshot=networks.snapshot, optimizers=networks.optimizers)
    return state.with_data(targets=networks.targets), metrics


def _with_earned_steps(state: PolicyState, batch: Experience, settings: Settings) -> tuple[PolicyState, int]:
    """Count a batch's transitions, and return the number of gradient steps that are now due."""
    added = int(np.count_nonzero(batch.is_trained))
    transitions = state.data["transitions"] + added
    earning = min(max(transitions - settings.learning_starts, 0), added)
    due = state.data["steps_due"] + earning * settings.updates_per_step
    total = state.data["gradient_steps"] + int(due)
    return state.with_data(transitions=transitions, steps_due=due % 1, gradient_steps=total), int(due)


def _with_batch(
    state: PolicyState, batch: Experience, settings: Settings, cost_penalty: float
) -> PolicyState:
    """Return the state with a batch in its buffer, and with bins that are wide enough for its returns."""
    architecture, segments, replay = state.snapshot.architecture, batch.segments, state.replay
    if replay is None:
        replay = Replay.empty(architecture, settings.replay_size)
    state = dataclasses.replace(state, replay=replay.added(batch, architecture, settings.bootstrap_truncated))

    running = np.array(continued_from(batch, state.data["running_returns"], 0.0))
    rewards = batch.rows["reward"] - f32(cost_penalty) * batch.rows["cost"]
    largest = _largest_return(rewards, segments, settings.gamma, running)
    # A value goes on beyond the last step that is seen of an episode, so count its rewards as going on.
    goes_on = (segments["ending"] == TRUNCATED) & settings.bootstrap_truncated
    goes_on |= (segments["ending"] == CUT) & (segments["env"] == NONE)
    seen = 1 - min(settings.gamma, 1 - _SMALLEST_DISCOUNTING) ** np.maximum(
        segments["start"] + segments["length"], 1
    )
    state = _with_room_for(state, abs(running / seen)[goes_on].max(initial=largest))
    return state.with_data(
        running_returns=carried_on(batch, state.data["running_returns"], running.tolist()),
        has_terminated=state.data["has_terminated"] or bool((segments["ending"] == TERMINATED).any()),
    )


def _with_room_for(state: PolicyState, value: float) -> PolicyState:
    """Widen the bins, if need be. As with PPO, a value is the critic's output times the statistics' `std`."""
    statistics, limit = state.snapshot.return_statistics, _HEADROOM * float(value)
    if limit <= (statistics.std if statistics.varied else 0):
        return state
    return state.with_snapshot(return_statistics=Statistics(1.0, np.array(0.0), np.array(limit**2), np.inf))


@kernel
def _largest_return(rewards: Array, segments: Array, gamma: float, running: Array) -> float:
    """Advance each segment's discounted sum of its episode's latest rewards, and return the largest size."""
    largest = 0.0
    for index in range(len(segments)):
        first = segments[index].offset
        for row in range(first, first + segments[index].length):
            running[index] = gamma * running[index] + rewards[row]
            largest = max(largest, abs(running[index]))
    return largest


def _first_targets(snapshot: Snapshot) -> dict[str, Weights]:
    names = ["actor"] if snapshot.architecture.has_q_actor else ["critic", "critic_2"]
    return dict.fromkeys(names, snapshot.weights)


def _sample(
    replay: Replay, snapshot: Snapshot, count: int, context: UpdateContext, goals: Goals | None
) -> Sample:
    settings, generator = context.settings, context.generator
    rows_key, goals_key = generator.integers(2**63, size=2).tolist()
    tables, rows = replay.columns, replay.draw(count, rows_key, _DATASET_SHARE)
    returns = replay.returns(rows, settings.n_step, settings.gamma, context.cost_penalty)
    if goals:
        tables, returns = goals.relabel(replay, returns, settings.gamma, context.cost_penalty, goals_key)
    continuous = snapshot.architecture.layout.action.num_continuous
    return Sample(
        **{name: tables[name] for name in ("observations", "identities", "states", "masks", "actions")},
        rows=returns.rows,
        next_rows=returns.next_rows,
        rewards=np.clip(
            returns.rewards / f32(snapshot.return_statistics.std), -_LARGEST_REWARD, _LARGEST_REWARD
        ),
        discounts=returns.discounts,
        noise=generator.standard_normal((count, 2 * continuous), np.float32),
    )


@subroutine
def project(probs: Array, reward: np.float32, discount: np.float32, target: Array) -> None:
    """Write the distribution of `reward + discount × value` to `target`, given the value's `probs`.

    Each bin's probability is split between the two bins around its new value, which keeps the mean.
    """
    bins = len(probs)
    if bins == 1:
        target[0] = reward + discount * probs[0]
        return
    for index in range(bins):
        target[index] = 0
    first = (reward - discount + f32(1)) * f32(0.5 * (bins - 1))
    for index in range(bins):
        position = first + discount * f32(index)
        position = min(position, f32(bins - 1)) if position > 0 else f32(0)  # NaN gives 0.
        lower = min(int(position), bins - 2)
        upper_share = probs[index] * (position - f32(lower))
        target[lower] += probs[index] - upper_share
        target[lower + 1] += upper_share


@subroutine
def write_value_deltas(probs: Array, target: Array, weight: np.float32, deltas: Array) -> None:
    """∂L/∂logits is probs − target. With one bin, that is the value's error."""
    for index in range(len(target)):
        deltas[index] = weight * (probs[index] - target[index])


def torch_expectation(logits: Any) -> tuple[Any, Any]:
    """Return the `probs` [..., bins] and the expected values [...], as the kernel `expectation` does."""
    bins = logits.shape[-1]
    if bins == 1:
        return logits, logits[..., 0]
    probs = logits.softmax(-1)
    return probs, probs @ _torch_bin_values(logits)


def torch_value_loss(logits: Any, next_probs: Any, rewards: Any, discounts: Any) -> Any:
    """Return the loss of each of the `logits` [..., rows, bins], whose gradient is `probs − project(…)`."""
    bins = logits.shape[-1]
    if bins == 1:
        return 0.5 * (logits[..., 0] - rewards - discounts * next_probs[:, 0]).square()
    values = _torch_bin_values(logits)
    moved = (rewards[:, None] + discounts[:, None] * values).clamp(-1, 1)
    shares = (1 - (moved[:, :, None] - values).abs() * (bins - 1) / 2).clamp(min=0)
    target = (next_probs[:, None] @ shares)[:, 0]
    return -(target * logits.log_softmax(-1)).sum(-1)


def _torch_bin_values(logits: Any) -> Any:
    return logits.new_tensor(bin_values(logits.shape[-1]))
