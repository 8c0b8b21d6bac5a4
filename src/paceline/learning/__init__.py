"""The state of training, and the update that gives the next one. Nothing here steps an environment."""

from paceline.learning.batch_sizes import stagger_steps
from paceline.learning.checkpoints import read_state, state_entries
from paceline.learning.defaults import DEFAULT_LAG, with_defaults
from paceline.learning.footprint import check_fits, estimate
from paceline.learning.init_from import inherited_policies
from paceline.learning.metrics import RECENT_EPISODES
from paceline.learning.networks import UserNetworks, check_same_network, new_policy
from paceline.learning.parent import Parent
from paceline.learning.policies import training_policies
from paceline.learning.self_play import past_policies, past_snapshots, rule_at, with_first_pool
from paceline.learning.state import TrainState
from paceline.learning.teams import reward_teams
from paceline.learning.unused_settings import (
    WORKER_SETTINGS,
    Reasons,
    unused_by_networks,
    unused_by_run,
    unused_by_workers,
    warn_of_unused,
)
from paceline.learning.update import learn
