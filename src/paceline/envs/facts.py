"""What must be known of an environment before policies can be built for it."""

from dataclasses import dataclass

import numpy as np

from paceline.envs.source import Source, StepError, Wants
from paceline.errors import EnvError, InputError
from paceline.experience.recorder import SOLO_AGENT
from paceline.experience.tables import ACT
from paceline.spaces import Layout

_DISCOVERY_STEPS = 200
_LARGEST_STATE = 2**16


@dataclass(frozen=True)
class Facts:
    layouts: dict[str, Layout]
    """By agent: those of the roster, else those seen in the first steps of an episode."""
    multi_agent: bool = False
    roster: tuple[str, ...] = ()
    state_size: int = 0
    time_limit: int | None = None
    turn_based: bool = False

    @property
    def agents_a_step(self) -> int:
        return 1 if self.turn_based else len(self.layouts)

    @staticmethod
    def of(source: Source, roster: tuple[str, ...] = (), state: bool = False) -> "Facts":
        """To find agents that no roster lists, or the size of the `state`, this plays in environment 0."""
        if not source._multi_agent:
            return Facts({SOLO_AGENT: source._layout_of(SOLO_AGENT)}, time_limit=source.time_limit)
        roster = roster or source._roster
        seen, state_size = _explore(source, roster, state) if state or not roster else ((), 0)
        if state_size > _LARGEST_STATE:
            raise InputError(
                f"state() has {state_size} numbers, and mappo's critic takes at most {_LARGEST_STATE}. "
                "Return a smaller state from a wrapper, or use ippo."
            )
        layouts = {agent: source._layout_of(agent) for agent in roster or seen}
        return Facts(layouts, True, roster, state_size, source.time_limit, source._turn_based)


def _explore(source: Source, roster: tuple[str, ...], state: bool) -> tuple[tuple[str, ...], int]:
    source._want(Wants(state=state, roster=roster))
    source.reset(np.zeros(1, np.int64), np.zeros(1, np.int64), None)
    seen: dict[str, None] = {}
    for step in range(1 if roster else _DISCOVERY_STEPS):
        try:
            steps = source.receive()
        except StepError as error:
            who = f", agent {error.agent!r}" if error.agent else ""
            raise (EnvError if step else InputError)(f"Environment 0{who}, step {step}: {error}.") from None
        events = steps.events[: steps.count]
        seen |= dict.fromkeys(steps.agents[slot] for slot in events["slot"].tolist())
        if events["episode_over"].any():
            break
        for event in np.flatnonzero(events["status"] == ACT):
            codec = source._layout_of(steps.agents[events["slot"][event]]).action
            masks = steps.masks[event : event + 1, : codec.logits] | ~events["masked"][event]
            source.send(events["slot"][event : event + 1], codec.read_batch(codec.first_legal(masks)))
    return tuple(seen), len(steps.states[0]) if state else 0
