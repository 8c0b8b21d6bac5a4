"""Adapters that rewrite another adapter's observations, for the settings `critic_keys` and `frame_stack`."""

from collections import defaultdict
from typing import Any

import numpy as np

from paceline.envs.adapter import Adapter, AdapterWrapper, StepError
from paceline.envs.steps import ACT, RETIRED, TERMINATED, WAIT, Steps
from paceline.spaces import (
    Array,
    Layout,
    push_frame,
    stack_rows,
    stacked_layout,
    with_critic_keys,
)

# Frames are stacked in batches of this many numbers, so that images stay in the processor's cache.
_NUMBERS_A_BATCH = 2**15


class CriticKeys(AdapterWrapper):
    """Moves some keys to the end of each row, where no actor reads them."""

    def __init__(self, inner: Adapter, keys: tuple[str, ...]) -> None:
        super().__init__(inner)
        self._keys = keys

    def layout_of(self, agent: str) -> Layout:
        return with_critic_keys(self._inner.layout_of(agent), self._keys)

    def receive(self) -> Steps:
        whole = self._inner.receive()
        steps = self._with_own_observations(whole)
        for layout, events in self._observed(whole).items():
            own = with_critic_keys(layout, self._keys)
            rows = _rearranged(whole.observations[events], layout, own)
            self._check(rows, events, own)
            steps.reserve(len(whole.events), own.row_width)
            steps.observations[events, : own.row_width] = rows
        return steps

    def _observed(self, steps: Steps) -> dict[Layout, list[int]]:
        """The events that have an observation, by their agent's layout."""
        events = steps.events[: steps.count]
        found = defaultdict(list)
        for event in np.flatnonzero(events["observed"] & (events["status"] != RETIRED)).tolist():
            found[self._inner.layout_of(steps.agents.get(events["slot"][event], ""))].append(event)
        return found

    def _check(self, rows: Array, events: list[int], layout: Layout) -> None:
        """Validate the critic's columns, which the recorder does not. Unused terminal ones are blanked."""
        if not layout.critic:
            return
        steps = self._steps
        columns = rows[:, layout.observation.width :]
        columns[steps.status[events] == TERMINATED] = layout.critic.starts
        if fault := layout.critic.find_fault(columns):
            event = steps.events[events[fault[0]]]
            agent = steps.agents[event["slot"]] if self.info.multi_agent else None
            raise StepError(fault[1], int(event["env"]), agent)


def _rearranged(rows: Array, whole: Layout, layout: Layout) -> Array:
    values = {part.path: part.view(rows) for part in whole.observation.parts}
    result = np.zeros((len(rows), layout.row_width), np.float32)
    for part in layout.observation.parts:
        part.view(result)[...] = values[part.path]
    if layout.critic:
        for part in layout.critic.parts:
            part.view(result[:, layout.observation.width :])[...] = values[part.path]
    return result


class FrameStack(AdapterWrapper):
    """Replaces each agent's observation with a stack of its latest `count` frames."""

    def __init__(self, inner: Adapter, count: int) -> None:
        super().__init__(inner)
        self._count = count
        self._frames: list[dict[int, list[Array]]] = [{} for _ in range(inner.num_envs)]
        """By environment and slot: the rows that the agent's last decision saw."""

    def layout_of(self, agent: str) -> Layout:
        return stacked_layout(self._inner.layout_of(agent), self._count)

    def reset(self, envs: Array, seeds: Array, options: dict[str, Any] | None) -> None:
        for env in envs.tolist():
            self._frames[env].clear()
        super().reset(envs, seeds, options)

    def receive(self) -> Steps:
        single = self._inner.receive()
        steps = self._with_own_observations(single)
        for layout, stacks in self._push_frames(single).items():
            events = list(stacks)
            batch_size = max(1, _NUMBERS_A_BATCH // (self._count * layout.row_width))
            for first in range(0, len(events), batch_size):
                batch = events[first : first + batch_size]
                rows = stack_rows(layout, np.array([stacks[event] for event in batch]))
                if (
                    len(steps.observations) < len(single.events)
                    or steps.observations.shape[1] < rows.shape[1]
                ):
                    steps.reserve(len(single.events), rows.shape[1])
                steps.observations[batch, : rows.shape[1]] = rows
        return steps

    def _push_frames(self, single: Steps) -> dict[Layout, dict[int, list[Array]]]:
        """The frames of each event that has an observation, by layout. Only a decision's are kept."""
        stacks: dict[Layout, dict[int, list[Array]]] = defaultdict(dict)
        columns = single.events[["env", "slot", "status", "observed"]][: single.count].tolist()
        for event, (env, slot, status, observed) in enumerate(columns):
            slot = slot if self.info.multi_agent else 0
            kept = self._frames[env]
            if observed and status != RETIRED:
                layout = self._inner.layout_of(single.agents.get(slot, ""))
                frame = single.observations[event, : layout.row_width].copy()
                stacks[layout][event] = frames = push_frame(kept.get(slot, []), frame, self._count)
                if status == ACT:
                    kept[slot] = frames
            if status not in (ACT, WAIT):
                kept.pop(slot, None)
        return stacks
