"""Trajectories from clients that act for themselves."""

import re

import numpy as np

from paceline.errors import InputError
from paceline.experience.episodes import Episodes
from paceline.experience.recorder import SOLO_AGENT
from paceline.experience.rollout import Rollout
from paceline.experience.tables import NONE, OUTCOME
from paceline.experience.trajectory import Trajectory
from paceline.serving.messages import Upload
from paceline.serving.refusals import RequestError, in_field
from paceline.serving.ticks import Rules
from paceline.serving.values import read_actions, read_masks, read_row, read_rows
from paceline.spaces import Array
from paceline.training.learner import routed

# The names that a trajectory's errors begin with, where the message spells them differently.
_FIELDS = {"observation": "observations", "action": "actions", "action_mask": "action_masks"}


def read_upload(upload: Upload, rules: Rules) -> Rollout:
    """Raises RequestError if any part of the trajectory is unfit."""
    policies = rules.policies
    if not policies.lane_of(upload.agent).recorded:
        raise RequestError("not_training", f"The policy of {upload.agent!r} does not learn.", "agent")
    name, policy = policies.policy_of(upload.agent)
    if upload.version > policy.version:
        message = f"version is {upload.version:.0f}, but the policy is only at {policy.version}."
        raise RequestError("unknown_version", message, "version")
    if len(upload.rewards) > rules.settings.max_episode_steps:
        message = f"The trajectory is longer than max_episode_steps, {rules.settings.max_episode_steps}."
        raise RequestError("episode_too_long", message, "rewards")
    for field in ("observations", "actions"):
        if (count := len(getattr(upload, field))) != len(upload.rewards):
            message = f"{field} has {count} entries, but rewards has {len(upload.rewards)}."
            raise RequestError("invalid_value", message, field)
    trajectory = _trajectory(upload, rules)
    try:
        experience = routed(trajectory, policy.snapshot)
    except InputError as error:
        first = re.split(r"\W", str(error))[0]
        code = "missing_field" if str(error).startswith(f"{first} is missing") else "invalid_value"
        raise RequestError(code, str(error), _FIELDS.get(first, first)) from None

    outcomes = np.zeros(int(upload.ending != "cut"), OUTCOME)
    outcomes["env"], outcomes["episode"] = NONE, experience.segments["episode"][0]
    outcomes["total"] = upload.earlier_return + sum(upload.rewards)
    outcomes["length"] = upload.earlier_steps + experience.steps
    finished = Episodes.of(outcomes, experience.agents, np.array([name], object))
    return Rollout({name: experience}, finished, experience.steps)


def _trajectory(upload: Upload, rules: Rules) -> Trajectory:
    layout, final = rules.policies.lane_of(upload.agent).layout, None
    seen = layout.observation
    if upload.final_observation is not None:
        final = seen.unstack(
            seen.read_raw(read_row(seen, upload.final_observation, "final_observation")[None])
        )[0]
    states: Array | list[Array] | None = upload.states
    if rules.state and upload.states:
        states = read_rows(rules.state, upload.states, "states")
    actions = read_actions(layout.action, upload.actions, "actions")
    masks = read_masks(layout, upload.action_masks, upload.observations, "action_masks")
    if masks is not None:
        in_field("action_masks", layout.action.check_masks, masks, actions)
    return Trajectory(
        observations=seen.read_raw(read_rows(seen, upload.observations, "observations")),
        actions=layout.action.read_raw(actions),
        rewards=upload.rewards,
        log_probs=upload.log_probs,
        ending=upload.ending,
        final_observation=final,
        masks=masks,
        agent=upload.agent or SOLO_AGENT,
        version=int(upload.version),
        states=states,
        memory=upload.memory,
        trainable=upload.trainable,
    )
