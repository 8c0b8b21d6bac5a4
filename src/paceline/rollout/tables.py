"""The record types of the rollout storage. Kernels and NumPy code read the same tables."""

import enum

from paceline.arrays import record_type
from paceline.envs.steps import ACT


class Ending(enum.StrEnum):
    """How a segment or a trajectory ended."""

    CUT = "cut"
    """The episode continues, or was abandoned. Returns bootstrap from the final observation."""
    TERMINATED = "terminated"
    """A terminal state was reached. Its value is 0."""
    TRUNCATED = "truncated"
    """A limit outside the task ended the episode. Returns bootstrap from the final observation."""


# A segment ends as CUT, TERMINATED or TRUNCATED, in the order of `Ending`.
CUT = ACT
ENDINGS = tuple(Ending)

# An environment's phase: idle between episodes, reset but not yet reported, waiting for actions,
# stepping, or retired.
RESTING, STARTING, READY, BUSY, GONE = range(5)

# The storage's running counts.
COUNTS = 7
ROWS, SEGMENTS, OUTCOMES, RNN_STATES, ENV_STEPS, OUTSTANDING, STAMP = range(COUNTS)


# One transition. The observation, mask and action are in arrays beside this table.
ROW = record_type(
    reward="f8",
    cost="f4",
    log_prob="f4",
    version="i4",
    segment="i4",
    step="i4",  # The index in the segment.
    tick="i4",  # The environment's step in its episode.
    state="i4",  # The global state's index in its table.
    rnn_state="i4",  # Where a chunk starts, the recurrent state's index in its table.
    trainable="?",
    has_cost="?",  # The environment reported one, even if it was 0.
    has_info="?",  # It has `info_numbers`.
    no_log_prob="?",  # Someone else chose the action, with an unknown probability.
    external_log_prob="?",  # Someone else chose the action, and supplied its probability.
)

# Consecutive steps of one agent: `length` transitions from `offset` on, and then a closing row.
SEGMENT = record_type(
    origin="i8",  # Tells `Sampler` objects apart, which all number from 0. It is 0 within a run.
    env="i8",
    episode="i8",
    seat="i8",  # Agents take seats in the order in which they appear in the episode.
    start="i8",  # The agent's transitions in the episode before this segment.
    offset="i8",
    length="i8",
    version="i8",  # No transition was completed before this version. Staleness counts from here.
    policy="i4",
    agent="i4",
    identity="i4",  # The agent's index in the roster.
    ending="i1",
    masked="?",
)

# One agent's result in a finished episode.
OUTCOME = record_type(
    env="i8",
    episode="i8",
    seat="i8",
    length="i8",
    total="f8",
    cost="f8",
    policy="i4",
    agent="i4",
    success="i1",
)

# One agent in an episode in progress.
SLOT = record_type(
    key="u8",
    team="u8",  # A hash of its side's name, or 0 where all agents share their rewards.
    total="f8",
    cost="f8",
    step_reward="f8",  # What it has earned in this step, until that is shared with its team.
    step_cost="f8",
    env="i8",
    seat="i8",
    next="i8",  # The slot in the next seat.
    row="i8",  # The open row, or NONE while the agent is not in the episode.
    decisions="i8",
    policy="i4",
    agent="i4",
    identity="i4",
    success="i1",  # What its latest info said of that.
    seated="?",
    due="?",  # The open row waits to be requested.
    acted="?",  # The open row has its action.
    fresh="?",  # The agent has not acted since it entered the episode.
    dead="?",  # It has terminated, and its open row waits for what its team still earns.
)

# One environment.
ENV = record_type(
    key="u8",
    episode="i8",
    tick="i8",
    first_length="i8",  # The step at which the first episode is cut short, or 0.
    steps_left="i8",
    episodes_left="i8",
    first="i8",  # The slot in the first seat.
    last="i8",
    seats="i8",
    decisions="i8",
    state="i8",
    stamp="i8",
    phase="i1",
    over="?",
    unshared="?",  # Some agent has a `step_reward` or a `step_cost`.
    cut_short="?",  # Only `first_length` ends this episode, so its return is not reported.
)
