"""The loop that plays environments: receive, record, decide, send."""

import numbers
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np

from paceline.envs.source import Source, StepError, Wants
from paceline.errors import EnvError, InputError, suggest
from paceline.experience.exchange import Actor
from paceline.experience.log import Lane
from paceline.experience.recorder import Recorder
from paceline.experience.rollout import Rollout
from paceline.experience.steps import Steps
from paceline.experience.tables import GONE, RESTING
from paceline.sampling.mapping import EpisodeId, PolicyMap


@dataclass(frozen=True)
class Plan:
    """What a collector plays and records. It is the same for all workers of a run."""

    policy_map: PolicyMap
    lanes: tuple[Lane, ...]
    rosters: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each policy that is told its agent's identity, the agents that it knows."""
    wants: Wants = field(default_factory=Wants)
    seed: int = 0
    team_reward: bool = False
    chunk_length: int = 1
    trail_length: int = 0
    deterministic: bool = False
    record_extras: bool = False
    record_infos: bool = False
    log_info: tuple[str, ...] = ()


@dataclass
class Tally:
    """What was measured since the last cut."""

    env_seconds: float = 0.0
    seconds: float = 0.0
    info_sums: Counter[str] = field(default_factory=Counter)
    info_counts: Counter[str] = field(default_factory=Counter)


class Collector:
    """Plays a source's environments with one actor per lane. It owns the source."""

    def __init__(self, source: Source, plan: Plan, first_env: int = 0) -> None:
        self.source, self.plan = source, plan
        self.actors: dict[str, Actor] = {}
        self.options: dict[str, Any] | None = None
        """What environments get at their next reset."""
        self.episode_options = np.full(source.num_envs, None, object)
        self.fixed_seats: dict[tuple[int, str], str] = {}
        """Policies by environment and agent that override the map, for episodes that are being replayed."""
        self.tally = Tally()
        self.rounds = 0
        """How often the source has answered."""
        self._lane_numbers = {lane.name: index for index, lane in enumerate(plan.lanes)}
        source._want(plan.wants)
        self.recorder = Recorder(
            plan.lanes,
            source.num_envs,
            seed=plan.seed,
            seating=self._seat if source._multi_agent or len(plan.lanes) > 1 else None,
            solo=not source._multi_agent,
            first_env=first_env,
            horizon=check_horizon(source, plan.wants.horizon),
            team_reward=plan.team_reward,
            chunk_length=plan.chunk_length,
            trail_length=0 if source.lockstep else plan.trail_length,
            deterministic=plan.deterministic,
            record_extras=plan.record_extras,
            record_infos=plan.record_infos,
        )

    @property
    def exhausted(self) -> bool:
        """Whether the source has retired all its environments."""
        return bool((self.recorder.envs["phase"] == GONE).all())

    def run(self, steps: Any = None, episodes: Any = None) -> None:
        """Play until each environment has taken `steps` more steps or finished `episodes` more episodes.

        Each is a number, a number per environment, or None. Environments in lockstep cannot wait for each
        other, so they meet `steps` on average.
        """
        recorder, source, started = self.recorder, self.source, perf_counter()
        if source._claim and source._claim.displaced:
            source._claim.renew(in_episode=not np.isin(recorder.envs["phase"], (RESTING, GONE)).all())
        together = steps is not None and source.lockstep
        goal = recorder.env_steps + steps * source.num_envs if together else None
        recorder.allow(None if together else steps, episodes)
        lanes = [
            (index, self.actors[lane.name].decide, lane.layout.action.read_batch)
            for index, lane in enumerate(self.plan.lanes)
        ]
        self._begin_episodes()
        while goal is None or recorder.env_steps < goal:
            for index, decide, read_actions in lanes:
                if asked := recorder.request(index):
                    slots, request = asked
                    source.send(slots, read_actions(recorder.commit(index, slots, decide(request))))
            if not recorder.outstanding:
                break
            # Resets are heard at once, so that their first observations join the next batch of requests.
            while recorder.record(self._receive()) and self._begin_episodes():
                pass
        self.tally.seconds += perf_counter() - started

    def cut(self, version: int = 0) -> tuple[Rollout, Tally]:
        tally, self.tally = self.tally, Tally()
        return self.recorder.cut(version), tally

    def restart(self) -> None:
        """Drop what was collected and the episodes in progress. The next run begins new ones."""
        while self.recorder.outstanding and not (self.source.lockstep or self.source._multi_agent):
            self.recorder.record(self._receive())
        self.discard()

    def discard(self) -> None:
        """`restart` without waiting for any environment, as is needed after an error within a step."""
        self.abandon()
        with suppress(EnvError):  # The faulty observation may be among the rows.
            self.cut()

    def abandon(self) -> None:
        """Give up the episodes in progress."""
        self.recorder.abandon(np.arange(self.source.num_envs))

    def _begin_episodes(self) -> int:
        envs, seeds = self.recorder.begin()
        if len(envs):
            self.episode_options[envs] = self.options
            self.source.reset(envs, seeds, self.options)
        return len(envs)

    def _receive(self) -> Steps:
        started = perf_counter()
        try:
            steps = self.source.receive()
        except StepError as error:
            raise self.recorder.fault(error.env, error.agent, str(error)) from None
        self.rounds += 1
        self.tally.env_seconds += perf_counter() - started
        if steps.infos and self.plan.log_info:
            self._tally_infos(steps)
        return steps

    def _tally_infos(self, steps: Steps) -> None:
        for info in steps.infos.values():
            for name in self.plan.log_info:
                value = info.get(name)
                if isinstance(value, np.ndarray | np.generic) and value.size == 1:
                    value = value.item()
                if isinstance(value, numbers.Real) and np.isfinite(float(value)):
                    self.tally.info_sums[name] += float(value)  # type: ignore[assignment]
                    self.tally.info_counts[name] += 1

    def _seat(self, agent: str, env: int, episode: int) -> tuple[int, int]:
        policy_map = self.plan.policy_map
        name = self.fixed_seats.get((env, agent)) or policy_map.rule(agent, EpisodeId(env, episode))
        policy_map.check(name, agent, self.source._layout_of(agent))
        roster = self.plan.rosters.get(name, ())
        if roster and agent not in roster:
            raise InputError(f"The agent {agent!r} is not in the roster of {name!r}.{suggest(agent, roster)}")
        return self._lane_numbers[name], roster.index(agent) if roster else 0


def check_horizon(source: Source, horizon: int | None) -> int | None:
    """The horizon that the recorder applies. A source keeps its own time limit by itself."""
    if source.restartable:
        return horizon
    if horizon and not (source.time_limit and source.time_limit <= horizon):
        raise InputError(
            "horizon needs environments that can be reset in the middle of an episode, and these cannot. "
            "Set the environment's own time limit instead."
        )
    return None
