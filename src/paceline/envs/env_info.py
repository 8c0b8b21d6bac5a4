"""What must be known of an environment before policies can be built for it."""

from dataclasses import dataclass

import numpy as np

from paceline.envs.adapter import Adapter, AdapterOptions, StepError
from paceline.envs.steps import ACT, SOLO_AGENT
from paceline.errors import EnvError, InputError
from paceline.spaces import LARGEST_STATE, Layout

_DISCOVERY_STEPS = 200


@dataclass(frozen=True)
class EnvInfo:
    layouts: dict[str, Layout]
    """By agent: those of the roster, else those seen in the first steps of an episode."""
    multi_agent: bool = False
    roster: tuple[str, ...] = ()
    state_size: int = 0
    time_limit: int | None = None
    turn_based: bool = False
    batched: bool = False
    compiled: bool = False
    compilable: bool = False
    restartable: bool = False
    agents_apart: bool = False
    godot_logits: bool | None = None

    @property
    def knows_all_agents(self) -> bool:
        return bool(self.roster) or not self.multi_agent

    @property
    def agents_a_step(self) -> int:
        return 1 if self.turn_based or self.agents_apart else len(self.layouts)

    def require_shared_episodes(self, what: str) -> None:
        if self.agents_apart:
            raise InputError(
                f"{what} needs agents that share an episode, and here each has its own. For a Godot game, "
                "add --env-arg autoreset=false."
            )

    def episode_limit(self, horizon: int | None) -> int:
        """The most steps of an episode, or 0 if no limit is known."""
        return min((limit for limit in (self.time_limit, horizon) if limit), default=0)

    @staticmethod
    def of(adapter: Adapter, roster: tuple[str, ...] = (), state: bool = False) -> "EnvInfo":
        """Steps environment 0 if needed, to find the agents (without a roster) or the `state`'s size."""
        if not adapter.multi_agent:
            return EnvInfo(
                {SOLO_AGENT: adapter.layout_of(SOLO_AGENT)},
                state_size=_discover_agents(adapter, (SOLO_AGENT,), True)[1] if state else 0,
                compiled=adapter.compiled,
                compilable=adapter.compilable,
                time_limit=adapter.time_limit,
                batched=adapter.batched,
                restartable=adapter.restartable,
                agents_apart=adapter.agents_apart,
                godot_logits=adapter.godot_logits,
            )
        roster = roster or adapter.roster
        seen, state_size = _discover_agents(adapter, roster, state) if state or not roster else ((), 0)
        layouts = {agent: adapter.layout_of(agent) for agent in roster or seen}
        return EnvInfo(
            layouts,
            True,
            roster,
            state_size,
            adapter.time_limit,
            adapter.turn_based,
            batched=adapter.batched,
            agents_apart=adapter.agents_apart,
            godot_logits=adapter.godot_logits,
            compiled=adapter.compiled,
            compilable=adapter.compilable,
            restartable=adapter.restartable,
        )


def _discover_agents(adapter: Adapter, roster: tuple[str, ...], state: bool) -> tuple[tuple[str, ...], int]:
    adapter.configure(AdapterOptions(state=state, roster=roster))
    adapter.reset(np.zeros(1, np.int64), np.zeros(1, np.int64), None)
    seen: dict[str, None] = {}
    for step in range(1 if roster else _DISCOVERY_STEPS):
        try:
            steps = adapter.receive()
            while not steps.count and not adapter.multi_agent:  # A `Source` may not be ready yet.
                steps = adapter.receive()
        except StepError as error:
            who = f", agent {error.agent!r}" if error.agent else ""
            raise (EnvError if step else InputError)(f"Environment 0{who}, step {step}: {error}.") from None
        events = steps.events[: steps.count]
        seen |= dict.fromkeys(steps.agents.get(slot, SOLO_AGENT) for slot in events["slot"].tolist())
        if roster or events["episode_over"].any():
            break
        for event in np.flatnonzero(events["status"] == ACT):
            codec = adapter.layout_of(steps.agents[events["slot"][event]]).action
            masks = steps.masks[event : event + 1, : codec.logits] | ~events["masked"][event]
            adapter.send(events["slot"][event : event + 1], codec.read_batch(codec.first_legal(masks)))
    state_size = len(steps.states.get(0, ()))
    if state_size > LARGEST_STATE:
        raise InputError(
            f"state() has {state_size} numbers, and mappo's critic takes at most {LARGEST_STATE}. "
            "Return a smaller state from a wrapper, or use ippo."
        )
    return tuple(seen), state_size
