"""Adapters from each environment API to one receive/send protocol, and finding an environment by name."""

from paceline.envs.adapter import Adapter, EnvInfo, RolloutOptions, StepError, seeding_is_slow
from paceline.envs.factory import EnvFactory
from paceline.envs.introspection import is_env
from paceline.envs.results import joint_state
from paceline.envs.source import SourceAdapter
