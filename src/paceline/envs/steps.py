"""`Steps`: the events that an adapter or the server passes to the recorder."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from paceline.arrays import grown, record_type
from paceline.machine import require_memory
from paceline.spaces import Array

SOLO_AGENT = "agent"
UNBOUNDED = 2**62
# What an event says of its agent.
ACT, TERMINATED, TRUNCATED, WAIT, RETIRED = range(5)
NONE = -1
COST_KEY = "cost"
"""The entry of `info` that `cost_limit` is about, as in Safety-Gymnasium."""
SUCCESS_KEY = "is_success"
FAILED, SUCCEEDED = 1, 2
"""What `info` says under that key. 0 is nothing."""

# One agent's result from one environment step.
EVENT = record_type(
    reward="f8",
    env="i8",
    slot="i8",
    row="i8",  # Filled in by the recorder: the row of the decision that this event answers.
    status="i1",
    observed="?",
    masked="?",
    episode_over="?",
    has_cost="?",
    success="i1",
    cost="f4",
)

_UNCHECKED_BYTES = 1e8


class Steps:
    """Arrays with one event for each agent that has a result. An adapter reuses one instance.

    All events of one environment in one instance are one step of it. With a single agent, `slot` and
    `episode_over` are not read. With several, a slot belongs to one agent until its episode is over.
    """

    def __init__(self, capacity: int, width: int, mask_width: int) -> None:
        self.count = 0
        self.keeps_infos = False
        self.needs_costs = False
        """Whether a cost that cannot be read is an error."""
        self.events = np.zeros(0, EVENT)
        self.observations = np.zeros((0, width), np.float32)
        self.masks = np.zeros((0, mask_width), bool)
        self.agents: dict[int, str] = {}
        """The name of the agent in each slot."""
        self.states: dict[int, Array] = {}
        """The global state of each environment, if the critic needs it."""
        self.infos: dict[int, Mapping[str, Any]] = {}
        """By event, if `keeps_infos`."""
        self.untrained: list[int] = []
        """The events whose transition must not be trained on."""
        self.taken: list[tuple[int, Array, float | None]] = []
        """Event, action row and log-probability where another action was taken than the policy's."""
        self.annotated = False
        """Whether any of the four above, a mask, a cost or a success was set."""
        self.reserve(capacity)

    def reserve(self, capacity: int, width: int = 0, mask_width: int = 0) -> None:
        """Make room for more or wider events, keeping those written."""
        known = len(self.events)
        self.events = grown(self.events, capacity)
        self.events["observed"][known:] = True
        self.observations = _resized(self.observations, len(self.events), width)
        self.masks = _resized(self.masks, len(self.events), mask_width)
        self.env, self.reward, self.status = (self.events[name] for name in ("env", "reward", "status"))

    def clear(self) -> None:
        self.count = 0
        if self.annotated:
            self.events["masked"] = self.events["has_cost"] = self.annotated = False
            self.events["cost"] = self.events["success"] = 0
            self.states, self.infos, self.untrained, self.taken = {}, {}, [], []

    def fill(self, envs: Any, observations: Array, rewards: Any, terminated: Any, truncated: Any) -> None:
        """Replace the events with one for each of `envs`, from columns."""
        self.clear()
        self.count = count = len(envs)
        self.env[:count] = envs
        self.reward[:count] = rewards
        self.observations[:count] = observations
        self.status[:count] = np.where(terminated, TERMINATED, np.where(truncated, TRUNCATED, ACT))

    def set_masks(self, events: int | slice, masks: Array) -> None:
        self.masks[events, : masks.shape[-1]] = masks
        self.events["masked"][events] = self.annotated = True

    def set_info(self, event: int, info: Mapping[str, Any]) -> None:
        self.infos[event] = dict(info)
        self.annotated = True

    def set_cost(self, event: int, cost: float) -> None:
        self.events["cost"][event] = cost
        self.events["has_cost"][event] = self.annotated = True

    def set_success(self, event: int, has_succeeded: bool) -> None:
        self.events["success"][event] = SUCCEEDED if has_succeeded else FAILED
        self.annotated = True

    def set_untrained(self, event: int) -> None:
        self.untrained.append(event)
        self.annotated = True

    def set_state(self, env: int, state: Array) -> None:
        self.states[env] = state
        self.annotated = True

    def set_taken(self, event: int, action: Array, log_prob: float | None = None) -> None:
        self.taken.append((event, action, log_prob))
        self.annotated = True


def _resized(table: Array, rows: int, width: int) -> Array:
    if table.shape[0] >= rows and table.shape[1] >= width:
        return table
    width = max(width, table.shape[1])
    if (size := rows * width * table.itemsize) > _UNCHECKED_BYTES:
        require_memory(
            size, "One step's observations and masks", "Lower num_envs, or make the spaces smaller."
        )
    larger = np.zeros((rows, width), table.dtype)
    larger[: table.shape[0], : table.shape[1]] = table
    return larger
