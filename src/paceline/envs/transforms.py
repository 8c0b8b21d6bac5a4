"""Adapters that rewrite another adapter's observations, for the settings `critic_keys` and `frame_stack`."""

from collections import defaultdict
from functools import lru_cache
from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.envs.adapter import Adapter, AdapterWrapper, StepError
from paceline.envs.steps import ACT, RETIRED, TERMINATED, WAIT, Steps
from paceline.errors import InputError
from paceline.machine import require_memory
from paceline.spaces import MASK_KEY, Array, Layout, Path, Space, field_name, with_critic_keys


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
        events, found = steps.events[: steps.count], defaultdict(list)
        for event in np.flatnonzero(events["observed"] & (events["status"] != RETIRED)).tolist():
            found[self._inner.layout_of(steps.agents.get(events["slot"][event], ""))].append(event)
        return found

    def _check(self, rows: Array, events: list[int], layout: Layout) -> None:
        """The recorder checks only what actors read. A terminal observation is never used."""
        if not layout.critic:
            return
        steps, columns = self._steps, rows[:, layout.observation.width :]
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
    """Gives every leaf of an observation a leading axis of the latest `frames`, oldest first.

    An agent's first observation fills the whole stack. An action mask and the critic's keys are not stacked.
    """

    def __init__(self, inner: Adapter, frames: int) -> None:
        super().__init__(inner)
        self._frames = frames
        self._stacks: list[dict[int, Array]] = [{} for _ in range(inner.num_envs)]

    def layout_of(self, agent: str) -> Layout:
        return stacked_layout(self._inner.layout_of(agent), self._frames)

    def reset(self, envs: Array, seeds: Array, options: dict[str, Any] | None) -> None:
        for env in envs.tolist():
            self._stacks[env].clear()
        super().reset(envs, seeds, options)

    def receive(self) -> Steps:
        single = self._inner.receive()
        steps = self._with_own_observations(single)
        columns = single.events[["env", "slot", "status", "observed"]][: single.count].tolist()
        for event, (env, slot, status, observed) in enumerate(columns):
            slot = slot if self.info.multi_agent else 0
            stacks = self._stacks[env]
            if observed and status != RETIRED:
                layout = self._inner.layout_of(single.agents.get(slot, ""))
                stack = self._pushed(stacks.get(slot), single.observations[event : event + 1], layout)
                steps.reserve(len(single.events), stack.shape[1])
                steps.observations[event, : stack.shape[1]] = stack[0]
                if status == ACT:
                    stacks[slot] = stack
            if status not in (ACT, WAIT):
                stacks.pop(slot, None)
        return steps

    def _pushed(self, stack: Array | None, frame: Array, layout: Layout) -> Array:
        codec = stacked_layout(layout, self._frames).observation
        for_critic = frame[:, layout.observation.width : layout.row_width]
        pushed = np.hstack([np.zeros((1, codec.width), np.float32), for_critic])
        frames = {part.path: part.view(frame) for part in layout.observation.parts}
        for part in codec.parts:
            part.view(pushed)[0, :-1] = frames[part.path] if stack is None else part.view(stack)[0, 1:]
            part.view(pushed)[:, -1] = frames[part.path]
        return pushed


@lru_cache(maxsize=64)
def stacked_layout(layout: Layout, frames: int) -> Layout:
    check_stackable(layout)
    size = 100 * frames * layout.observation.width  # The bounds and statistics of each number.
    require_memory(size, f"A stack of {frames:,} frames", "Lower frame_stack.")
    space = _stacked_space(layout.observation.space, frames)
    return Layout.of_reduced(space, layout.action.space, layout.dropped, layout.critic)


def check_stackable(layout: Layout) -> None:
    if sequences := layout.observation.sequences:
        name = field_name("observation", sequences[0].path)
        raise InputError(f"frame_stack cannot stack {name}, which is a Sequence. Use recurrent instead.")


def _stacked_space(space: Any, frames: int, path: Path = ()) -> Space:
    def repeat(values: Any) -> Array:
        return np.repeat(np.asarray(values)[np.newaxis], frames, axis=0)

    if path == (MASK_KEY,):
        return space
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _stacked_space(each, frames, (*path, key))) for key, each in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_stacked_space(each, frames, (*path, 0)) for each in space])
    if isinstance(space, spaces.Box):
        return spaces.Box(repeat(space.low), repeat(space.high), dtype=space.dtype.type)
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiBinary([frames, *space.shape])
    choices = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return spaces.MultiDiscrete(repeat(choices), start=repeat(space.start))
