"""An episode, or a part of one, that was collected outside Paceline."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from paceline.config.values import checked, choice, count
from paceline.envs.steps import NONE, SOLO_AGENT
from paceline.errors import InputError
from paceline.rollout.experience import Experience
from paceline.rollout.tables import ENDINGS, ROW, SEGMENT, Ending
from paceline.spaces import FLOAT32_MAX, Array, Codec, Layout

VALUES = "values"
"""The extra that holds the values that came with a trajectory."""

_LOG_PROB_ROUNDING = 1e-4
_numbers = itertools.count()


@dataclass(frozen=True, kw_only=True, eq=False)
class Trajectory:
    """One agent's episode, or a part of it, with one entry per transition in each sequence.

    It is validated when a buffer or a learner receives it.

    Args:
        observations: A list of observations, or observations stacked as from a vector environment.
        actions: The actions as sampled, before clipping to the bounds. A list or stacked, like
            `observations`.
        rewards: The reward that followed each action.
        log_probs: The actions' log-probabilities under the policy that acted. Only SAC and DQN do without.
        ending: "terminated", "truncated" or "cut". The last two bootstrap from `final_observation`.
        final_observation: The observation after the last step. Required unless the trajectory terminated.
        masks: True where a choice was legal. Defaults to the observations' `action_mask` entry, if any.
        agent: The key by which a learner finds the agent's policy.
        version: The version of the policy that acted; the oldest, if there were several.
        values: Value estimates in reward units. Unless the trajectory terminated, it needs one more entry for
            the final observation.
        states: For MAPPO, the global state at each step, with as many entries as `values` needs.
        memory: A recurrent policy's state before the first step. Defaults to zeros.
        trainable: False for a transition that must not be trained on. Defaults to all True.
        costs: The cost that followed each action, for the setting `cost_limit`.
    """

    observations: Any
    actions: Any
    rewards: Any
    log_probs: Any = None
    ending: Ending | str = Ending.TERMINATED
    final_observation: Any = None
    masks: Any = None
    agent: str | int = SOLO_AGENT
    version: int = 0
    values: Any = None
    states: Any = None
    memory: Any = None
    trainable: Any = None
    costs: Any = None


def without_log_probs(trajectory: Trajectory) -> Trajectory:
    """Return the trajectory with zeros in place of its `log_probs`, for a reader that needs none."""
    return replace(trajectory, log_probs=np.zeros(np.size(trajectory.rewards)))


def to_experience(
    trajectory: Trajectory, layout: Layout, state_size: int = 0, memory_size: int = 0
) -> Experience:
    """Validate a trajectory and return it as one segment. An InputError names the invalid field."""
    rewards = Codec.as_numbers(trajectory.rewards, "rewards")
    if rewards.ndim != 1 or not len(rewards):
        raise InputError(
            f"rewards must have one number a step and at least one, not the shape {rewards.shape}."
        )
    steps = len(rewards)
    ending = Ending(checked("ending", choice(*ENDINGS), trajectory.ending))
    terminated = ending is Ending.TERMINATED
    if trajectory.log_probs is None:
        raise InputError("log_probs is missing: training needs the probability that each action had.")
    if trajectory.final_observation is None and not terminated:
        raise InputError(f"final_observation is missing: a {ending} trajectory bootstraps from it.")

    observations = _observations(trajectory, layout.observation, steps)
    actions = layout.action.encode_many(trajectory.actions, steps)
    masks = _masks(trajectory, layout, actions)
    rows = np.zeros(steps + 1, ROW)
    rows["reward"][:-1] = _finite(rewards, "rewards", steps)[:, 0]
    rows["log_prob"][:-1] = _finite(trajectory.log_probs, "log_probs", steps)[:, 0]
    if (
        not layout.action.num_continuous
        and (positive := np.flatnonzero(rows["log_prob"] > _LOG_PROB_ROUNDING)).size
    ):
        raise InputError(
            f"log_probs is {rows['log_prob'][positive[0]]:g} at step {positive[0]}, but must be at most 0 "
            "for discrete actions. Pass the logarithm of each probability."
        )
    rows["version"] = version = checked("version", count(0, 2**31 - 1), trajectory.version)
    rows["tick"] = rows["state"] = np.arange(steps + 1)
    rows["rnn_state"] = NONE
    rows["trainable"] = True
    rows["external_log_prob"] = True
    if trajectory.trainable is not None:
        rows["trainable"][:-1] = _finite(trajectory.trainable, "trainable", steps)[:, 0]
    if trajectory.costs is not None:
        rows["cost"][:-1] = _finite(trajectory.costs, "costs", steps)[:, 0]
        rows["has_cost"] = True

    tables: dict[str, Any] = {}
    if trajectory.values is not None:
        tables["extras"] = {VALUES: _with_final(trajectory.values, "values", steps, 1, terminated)[:, 0]}
    if state_size := state_size - layout.critic_features:
        if trajectory.states is None:
            raise InputError("states is missing: mappo's critic needs the global state at each step.")
        states = _with_final(trajectory.states, "states", steps, state_size, terminated)
        tables["states"] = states.astype(np.float32)
    if memory_size:
        rnn_state = np.zeros(memory_size) if trajectory.memory is None else trajectory.memory
        tables["rnn_states"] = _finite([rnn_state], "memory", 1, memory_size).astype(np.float32)
        rows["rnn_state"][0] = 0

    segments = np.zeros(1, SEGMENT)
    segments["env"] = NONE
    segments["episode"] = next(_numbers)
    segments["length"] = steps
    segments["ending"] = ENDINGS.index(ending)
    segments["version"] = version
    segments["masked"] = masks is not None
    legal = np.ones((steps + 1, layout.action.logits), bool)
    if masks is not None:
        legal[:-1], legal[-1] = masks, _final_mask(trajectory, layout)
    agents = np.array([str(trajectory.agent)], object)
    experience = Experience(
        layout,
        observations,
        legal,
        np.vstack([actions, actions[-1]]),
        rows,
        segments,
        agents,
        **tables,
    )
    if layout.critic:
        return experience.with_critic_keys(_observations(trajectory, layout.critic, steps))
    return experience


def _observations(trajectory: Trajectory, codec: Codec, steps: int) -> Array:
    """Encode the observations: a row for each step, and the closing row."""
    seen = codec.encode_many(trajectory.observations, steps)
    if trajectory.final_observation is None:
        return np.vstack([seen, seen[-1]])
    try:
        return np.vstack([seen, codec.encode(trajectory.final_observation)])
    except InputError as error:
        raise InputError(f"final_{error}") from None


def _masks(trajectory: Trajectory, layout: Layout, actions: Array) -> Array | None:
    """Return the validated masks, from the trajectory or its observations, or None if it has none."""
    masks = trajectory.masks
    codec = layout.observation
    if masks is None and codec.has_mask:
        listed = isinstance(trajectory.observations, list | np.ndarray)
        masks = (
            [codec.mask_in(observation) for observation in trajectory.observations]
            if listed
            else codec.mask_in(trajectory.observations)
        )
    if masks is None:
        return None
    return layout.action.check_masks(layout.action.encode_masks(masks, (len(actions),)), actions)


def _final_mask(trajectory: Trajectory, layout: Layout) -> Array | bool:
    """Return the mask in the final observation, or False if that is unknown."""
    if trajectory.final_observation is None or not layout.observation.has_mask:
        return False
    mask = layout.observation.mask_in(trajectory.final_observation)
    return False if mask is None else layout.action.encode_masks(mask)


def _finite(values: Any, name: str, steps: int, width: int = 1) -> Array:
    """Return the values as float64 [steps, width]. Raises InputError unless they are finite as float32."""
    array = Codec.as_numbers(values, name).astype(np.float64)
    if array.shape[:1] != (steps,) or array.size != steps * width:
        raise InputError(
            f"{name} has the shape {array.shape}, but needs {(steps, width) if width > 1 else (steps,)}."
        )
    array = array.reshape(steps, width)
    if not (finite := abs(array) <= FLOAT32_MAX).all():
        step, column = np.argwhere(~finite)[0]
        raise InputError(f"{name} is {array[step, column]} at step {step}, but must be finite as a float32.")
    return array


def _with_final(values: Any, name: str, steps: int, width: int, terminated: bool) -> Array:
    """Return [steps + 1, width]. After a termination the last entry is unused, and may be left out."""
    if terminated and Codec.as_numbers(values, name).shape[:1] == (steps,):
        return _finite(values, name, steps, width)[[*range(steps), -1]]
    return _finite(values, name, steps + 1, width)
