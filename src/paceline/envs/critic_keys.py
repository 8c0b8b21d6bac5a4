"""The setting `critic_keys`, for any adapter."""

from collections import defaultdict

import numpy as np

from paceline.envs.adapter import Adapter, AdapterWrapper, StepError
from paceline.envs.steps import RETIRED, TERMINATED, Steps
from paceline.spaces import Array, Layout, with_critic_keys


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
            agent = steps.agents[event["slot"]] if self.multi_agent else None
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
