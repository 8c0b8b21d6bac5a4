"""Adapters from each environment API to one receive/send protocol, and finding an environment by name."""

from paceline.envs.adapter import Adapter, AdapterOptions, StepError
from paceline.envs.env_info import EnvInfo
from paceline.envs.factory import EnvFactory, is_env
from paceline.envs.global_state import joint_state
from paceline.envs.seeding import seeding_is_slow
from paceline.envs.source import SourceAdapter
from paceline.envs.stacking import check_stackable, stacked_layout
