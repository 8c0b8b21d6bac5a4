"""Rearranging observations' rows, for the settings `drop_keys`, `critic_keys` and `frame_stack`.

One kernel does it for every kind of environment. A compiled one calls it in its own loop.
"""

import math
from collections import defaultdict
from typing import Annotated, Any

import numpy as np

from paceline.arrays import grown, record_type
from paceline.envs.adapter import Adapter, AdapterWrapper
from paceline.envs.steps import ACT, RETIRED, WAIT, Steps
from paceline.jit import Pinned, inlined, kernel, subroutine
from paceline.jit.structs import Flags, FloatRows, Struct, array_type
from paceline.spaces import Array, Layout, stacked_layout, with_critic_keys

# Where a part of one row goes in another. An image's offsets count bytes, and other parts' count numbers.
# The part takes the last of `frames` places of its `size`.
SPAN = record_type(source="i8", target="i8", size="i8", frames="i8", from_image="?", to_image="?")
Spans = Annotated[Array, array_type(SPAN)]


def rearranged_layout(layout: Layout, critic_keys: tuple[str, ...], frames: int) -> Layout:
    layout = with_critic_keys(layout, critic_keys)
    return stacked_layout(layout, frames) if frames > 1 else layout


def spans_between(source: Layout, target: Layout, frames: int = 1) -> Array:
    """Return a span for each part of `target`."""
    # Stacking can turn a part into an image, which moves it in the row, so parts are matched by path.
    origins = {part.path: part for part in source.observation.parts}
    places = [(part, 0, frames) for part in target.observation.parts]
    if target.critic:
        places += [(part, target.observation.width, 1) for part in target.critic.parts]
    spans = []
    for part, first, count in places:
        origin = origins[part.path]
        start = origin.columns.start * (4 if origin.image else 1)
        offset = (first + part.columns.start) * (4 if part.image else 1)
        spans.append((start, offset, math.prod(origin.shape), count, origin.image, part.image))
    return np.array(spans, SPAN)


class Rearrangement(Struct):
    """The spans of one layout, and what a frame stack remembers of the agents that have it."""

    spans: Spans
    earlier: FloatRows
    """By slot: the row that the agent's last decision saw. It has no columns if nothing is stacked."""
    has_earlier: Flags


def new_rearrangement(source: Layout, target: Layout, frames: int, slots: int) -> Rearrangement:
    return Rearrangement(
        spans=spans_between(source, target, frames),
        earlier=np.zeros((slots, target.observation.width if frames > 1 else 0), np.float32),
        has_earlier=np.zeros(slots, bool),
    )


@subroutine
def rearrange(plan: Rearrangement, event: Any, slot: int, frame: Array, row: Array) -> None:
    """Write an event's `row` from its `frame`, if it has one. Only a decision's frame stays in the stack."""
    if event.observed and event.status != RETIRED:
        copy_spans(plan.spans, frame, plan.earlier[slot], plan.has_earlier[slot], row)
        if event.status == ACT:
            _copy(plan.earlier[slot], 0, row, 0, plan.earlier.shape[1])
            plan.has_earlier[slot] = True
    if event.status != ACT and event.status != WAIT:
        plan.has_earlier[slot] = False


@subroutine
def copy_spans(spans: Array, frame: Array, earlier: Array, has_earlier: bool, row: Array) -> None:
    """Without an `earlier` row, the frame fills each whole stack."""
    frame_bytes, earlier_bytes, row_bytes = frame.view(np.uint8), earlier.view(np.uint8), row.view(np.uint8)
    for index in range(len(spans)):
        span = spans[index]
        kept = span.frames - 1 if has_earlier else 0
        if span.to_image:
            row[(span.target + span.frames * span.size - 1) // 4] = 0  # Its last column may have padding.
            _copy(row_bytes, span.target, earlier_bytes, span.target + span.size, kept * span.size)
        else:
            _copy(row, span.target, earlier, span.target + span.size, kept * span.size)
        for place in range(kept, span.frames):
            target = span.target + place * span.size
            if span.from_image and span.to_image:
                _copy(row_bytes, target, frame_bytes, span.source, span.size)
            elif span.from_image:
                _copy(row, target, frame_bytes, span.source, span.size)
            elif span.to_image:
                _copy(row_bytes, target, frame, span.source, span.size)
            else:
                _copy(row, target, frame, span.source, span.size)


@inlined
def _copy(target: Array, target_first: int, source: Array, source_first: int, count: int) -> None:
    target, source = target[target_first:], source[source_first:]
    for index in range(count):
        target[index] = source[index]


@kernel
def _rearrange_events(
    plan: Rearrangement, events: Array, chosen: Array, by_env: bool, frames: Array, rows: Array
) -> None:
    for index in chosen:
        event = events[index]
        rearrange(plan, event, event.env if by_env else event.slot, frames[index], rows[index])


_rearrange = Pinned(_rearrange_events)


class Rearranged(AdapterWrapper):
    """Moves the critic's keys to the end of each row, and stacks each agent's latest `frames` of the rest."""

    def __init__(self, inner: Adapter, critic_keys: tuple[str, ...], frames: int) -> None:
        super().__init__(inner)
        self._critic_keys, self._frames = critic_keys, frames
        self._plans: dict[Layout, Rearrangement] = {}
        self._env_of_slot = np.arange(inner.num_envs)

    def layout_of(self, agent: str) -> Layout:
        return rearranged_layout(self._inner.layout_of(agent), self._critic_keys, self._frames)

    def reset(self, envs: Array, seeds: Array, options: dict[str, Any] | None) -> None:
        slots = np.isin(self._env_of_slot, envs) if self.info.multi_agent else envs
        for plan in self._plans.values():
            plan.has_earlier[slots] = False
        super().reset(envs, seeds, options)

    def receive(self) -> Steps:
        given = self._inner.receive()
        steps = self._with_own_observations(given)
        for layout, events in self._events_by_layout(given).items():
            plan = self._plans.get(layout) or self._add_plan(layout)
            if len(steps.observations) < len(given.events):
                steps.reserve(len(given.events))
            by_env = not self.info.multi_agent
            _rearrange.call(plan, given.events, events, by_env, given.observations, steps.observations)
        return steps

    def _events_by_layout(self, steps: Steps) -> dict[Layout, Array]:
        if not self.info.multi_agent:
            return {self._inner.layout_of(""): np.arange(steps.count)}
        events, found = steps.events[: steps.count], defaultdict(list)
        for event, (slot, status) in enumerate(events[["slot", "status"]].tolist()):
            if status != RETIRED:
                self._reserve_slots(slot + 1)
                self._env_of_slot[slot] = steps.env[event]
                found[self._inner.layout_of(steps.agents[slot])].append(event)
        return {layout: np.array(own, np.int64) for layout, own in found.items()}

    def _add_plan(self, layout: Layout) -> Rearrangement:
        target = rearranged_layout(layout, self._critic_keys, self._frames)
        self._plans[layout] = new_rearrangement(layout, target, self._frames, len(self._env_of_slot))
        self._steps.reserve(0, target.row_width)
        return self._plans[layout]

    def _reserve_slots(self, count: int) -> None:
        if count <= len(self._env_of_slot):
            return
        self._env_of_slot = grown(self._env_of_slot, count)
        count = len(self._env_of_slot)
        for layout, plan in self._plans.items():
            earlier, has_earlier = grown(plan.earlier, count), grown(plan.has_earlier, count)
            self._plans[layout] = Rearrangement(spans=plan.spans, earlier=earlier, has_earlier=has_earlier)
