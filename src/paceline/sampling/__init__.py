"""Collecting rollouts: the collector, the sampler, the agent-to-policy map and the inference server."""

from paceline.sampling.actors import RandomActor
from paceline.sampling.collector import Collector, CollectorConfig, CollectStats, check_horizon
from paceline.sampling.cursors import Cursors, episodes_begun, policies_in_play, restore, take_cursors
from paceline.sampling.mapping import (
    SHARED_POLICY,
    SOLO_POLICY,
    EpisodeId,
    EpisodeRule,
    Teams,
    as_rule,
    check_agent_names,
    look_up,
    stem,
)
from paceline.sampling.policy_set import PolicySet, env_factory_for, spec_of
from paceline.sampling.postprocess import as_postprocess, postprocess_rollout
from paceline.sampling.replay import HISTORY_LENGTH
from paceline.sampling.warm_up import warm_up
