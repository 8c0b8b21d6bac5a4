"""Trajectories uploaded by clients that run the policy locally."""

import re

import numpy as np

from paceline.envs.steps import NONE, SOLO_AGENT
from paceline.errors import InputError
from paceline.rollout.episodes import EpisodeTable
from paceline.rollout.experience import RolloutData
from paceline.rollout.tables import OUTCOME
from paceline.serving.protocol.messages import Upload
from paceline.serving.protocol.refusals import RequestError, in_field
from paceline.serving.ticks import ItemRules
from paceline.serving.values import read_actions, read_masks, read_row, read_rows, unpacked
from paceline.toolkit.learner import routed
from paceline.toolkit.trajectory import Trajectory

# A trajectory's error begins with a field's name. These fields have another name in an upload.
_FIELDS = {"observation": "observations", "action": "actions", "action_mask": "action_masks"}


def read_upload(upload: Upload, rules: ItemRules) -> RolloutData:
    """Raises RequestError if any part of the trajectory is invalid."""
    policies = rules.policies
    if not policies.spec_of(upload.agent).recorded:
        raise RequestError("not_training", f"The policy of {upload.agent!r} does not learn.", "agent")
    name, network = policies.network_of(upload.agent)
    if upload.version > network.snapshot.version:
        message = f"version is {upload.version:.0f}, but the policy is only at {network.snapshot.version}."
        raise RequestError("unknown_version", message, "version")
    if len(upload.rewards) > rules.settings.max_episode_steps:
        message = f"The trajectory is longer than max_episode_steps, {rules.settings.max_episode_steps}."
        raise RequestError("episode_too_long", message, "rewards")
    for field in ("observations", "actions"):
        if (count := len(getattr(upload, field))) != len(upload.rewards):
            message = f"{field} has {count} entries, but rewards has {len(upload.rewards)}."
            raise RequestError("invalid_value", message, field)
    if rules.needs_costs and upload.costs is None:
        raise RequestError("missing_field", "costs is missing: the run has a cost_limit.", "costs")
    trajectory = _trajectory(upload, rules)
    try:
        experience = routed(trajectory, network.snapshot)
    except InputError as error:
        first = re.split(r"\W", str(error))[0]
        code = "missing_field" if str(error).startswith(f"{first} is missing") else "invalid_value"
        raise RequestError(code, str(error), _FIELDS.get(first, first)) from None

    if trajectory.masks is not None:
        policies.trained_with_masks.add(name)
    outcomes = np.zeros(int(upload.ending != "cut"), OUTCOME)
    outcomes["env"], outcomes["episode"] = NONE, experience.segments["episode"][0]
    outcomes["total"] = upload.earlier_return + sum(upload.rewards)
    outcomes["cost"] = upload.earlier_cost + sum(upload.costs or ())
    outcomes["length"] = upload.earlier_steps + experience.steps
    finished = EpisodeTable.of(outcomes, experience.agents, np.array([name], object))
    return RolloutData({name: experience}, experience.steps, finished)


def _trajectory(upload: Upload, rules: ItemRules) -> Trajectory:
    spec = rules.policies.spec_of(upload.agent)
    layout, codec, final = spec.layout, spec.layout.observation, None
    if upload.final_observation is not None:
        final = codec.unstack(
            codec.read_raw(read_row(codec, upload.final_observation, "final_observation")[None])
        )[0]
    observations = codec.read_raw(read_rows(codec, upload.observations, "observations"))
    if layout.critic:  # Its keys are not in those rows.
        observations = [unpacked(each, layout.critic.space) for each in upload.observations]
        final = None if final is None else unpacked(upload.final_observation, layout.critic.space)
    states = (
        read_rows(rules.state, upload.states, "states") if rules.state and upload.states else upload.states
    )
    actions = read_actions(layout.action, upload.actions, "actions")
    needs_masks = rules.policies.needs_mask(spec) or upload.action_masks is not None
    masks = read_masks(layout, upload.action_masks, upload.observations, "action_masks", needs_masks)
    if masks is not None:
        in_field("action_masks", layout.action.check_masks, masks, actions)
    return Trajectory(
        observations=observations,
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
        costs=upload.costs,
    )
