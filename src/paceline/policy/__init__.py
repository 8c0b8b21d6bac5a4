"""Policies: their networks, snapshots and statistics, and the interface that both backends implement."""

from paceline.policy.actor import RequestForm, check_replacement, columns_of
from paceline.policy.architecture import Architecture
from paceline.policy.backend import ADAM_BETAS, ADAM_EPSILON, Backend, Chunks, Network, Objective, Update
from paceline.policy.distribution import HEAD, ActionDistribution, Distribution
from paceline.policy.features import Block, FeatureMap, choose_grids
from paceline.policy.metadata import PolicyMetadata
from paceline.policy.normalizer import Normalizer, Statistics
from paceline.policy.policy import Policy, PolicyEpisode, metadata_of, network_of
from paceline.policy.snapshot import (
    Snapshot,
    check_snapshot,
    critic_part,
    feature_sources,
    features_of,
    initial_snapshot,
)
