"""The recorder turns steps into rows, for the sampler and the server alike."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from paceline.errors import EnvError, InputError
from paceline.experience.desk import Desk, answer_column
from paceline.experience.episodes import Episodes
from paceline.experience.exchange import Request, Response
from paceline.experience.experience import Experience
from paceline.experience.log import Lane, Log
from paceline.experience.memory import Memories
from paceline.experience.recorder_kernels import (
    begin_episodes,
    commit_response,
    gather_request,
    record_events,
)
from paceline.experience.rollout import Rollout
from paceline.experience.steps import Steps
from paceline.experience.tables import (
    BUSY,
    ENV,
    ENV_STEPS,
    GONE,
    NONE,
    OUTCOMES,
    OUTSTANDING,
    RESTING,
    RETIRED,
    SLOT,
    STARTING,
    TERMINATED,
    grown,
)
from paceline.jit import Pinned
from paceline.spaces import Array

SOLO_AGENT = "agent"
UNBOUNDED = 2**62
_LAST_VERSION = 2**31 - 1

_record, _gather, _commit = map(Pinned, (record_events, gather_request, commit_response))

Seating = Callable[[str, int, int], tuple[int, int]]
"""From an agent's name, environment and episode to its lane and its place in the roster."""


class Recorder:
    """Records the episodes of numbered environments. It is not thread-safe.

    An episode is `begin`, and then in turn `record` for what the environment said, and `request` and
    `commit` for each policy's actions. `cut` may come at any point. If `solo`, every environment has one
    agent. Without `seating`, the first lane serves it.
    """

    def __init__(
        self,
        lanes: Sequence[Lane],
        num_envs: int,
        *,
        seed: int,
        seating: Seating | None = None,
        solo: bool = True,
        first_env: int = 0,
        horizon: int | None = None,
        team_reward: bool = False,
        chunk_length: int = 1,
        trail_length: int = 0,
        deterministic: bool = False,
        record_extras: bool = False,
        record_infos: bool = False,
    ) -> None:
        self.lanes = list(lanes)
        self.first_env = first_env
        self._key = np.uint64(seed)
        self._seating, self._solo = seating, solo
        self._horizon = horizon or UNBOUNDED
        self._team_reward = team_reward
        self._deterministic = deterministic
        self._record_extras, self._record_infos = record_extras, record_infos
        self._counts = np.zeros(6, np.int64)
        self._room = 0
        self.log = Log(self.lanes, 256, self._counts)
        self.envs = np.zeros(0, ENV)
        self.slots = np.zeros(0, SLOT)
        self.agents = [] if seating else [SOLO_AGENT]
        """The names that slots, segments and outcomes refer to by index."""
        self.memories = Memories(max(lane.memory_size for lane in self.lanes), chunk_length)
        self.trails = np.zeros((0, trail_length, self.log.actions.shape[1]), np.float32)
        """Per environment, the actions since its reset, as far as they fit."""
        self.add_envs(num_envs)

    @property
    def outstanding(self) -> int:
        """Environments that were reset or sent their actions, and have not answered."""
        return self._counts.item(OUTSTANDING)

    @property
    def env_steps(self) -> int:
        """Environment steps since the last cut."""
        return self._counts.item(ENV_STEPS)

    def add_envs(self, count: int) -> None:
        added = np.zeros(count, ENV)
        added["episode"] = added["first"] = NONE
        added["steps_left"] = added["episodes_left"] = UNBOUNDED
        self.envs = np.concatenate([self.envs, added], dtype=ENV)
        self.trails = grown(self.trails, len(self.envs))
        self._every_env = np.arange(len(self.envs))
        self._begun = np.zeros((2, len(self.envs)), np.int64)
        self._reserve_slots(len(self.envs))

    def allow(self, steps: int | Array | None, episodes: int | Array | None) -> None:
        """Set how many more steps and episodes each environment may take. None is no limit."""
        self.envs["steps_left"] = UNBOUNDED if steps is None else steps
        self.envs["episodes_left"] = UNBOUNDED if episodes is None else episodes

    def expect(self, rows: int) -> None:
        """Make room now, so that the log is not copied while it grows to that many rows."""
        self.log.reserve(rows)

    def begin(self, candidates: Array | None = None) -> tuple[Array, Array]:
        """Begin an episode in each environment that rests and may. Returns them and their reset seeds."""
        candidates = self._every_env if candidates is None else candidates
        count = begin_episodes(self.envs, candidates, self._key, self.first_env, self._begun)
        self._counts[OUTSTANDING] += count
        return self._begun[0, :count].copy(), self._begun[1, :count].copy()

    def abandon(self, envs: Array) -> None:
        """Drop these environments' episodes. Their closed rows stay, as cut segments."""
        phases = self.envs["phase"][envs]
        self._counts[OUTSTANDING] -= np.isin(phases, (STARTING, BUSY)).sum()
        self.envs["phase"][envs] = np.where(phases == GONE, GONE, RESTING)
        self.envs["first"][envs] = NONE
        left = np.isin(self.slots["env"], envs)
        self.slots["seated"][left] = self.slots["due"][left] = False

    def record(self, steps: Steps) -> int:
        """Record one step of each environment in `steps`. Returns how many episodes ended."""
        if self._seating:
            self._seat_newcomers(steps, self._seating)
        self._room -= 2 * steps.count  # An event may add its own row and a closing one.
        if self._room < 0:
            margin = 2 * steps.count + len(self.slots)
            self._room = self.log.reserve(margin) - margin
        if steps.states:
            self._store_states(steps.states)
        log = self.log
        ended = _record.call(
            steps.events,
            steps.count,
            steps.observations,
            steps.masks,
            self.envs,
            self.slots,
            log.rows,
            log.observations,
            log.masks,
            log.segments,
            log.outcomes,
            self._counts,
            self._solo,
            self._horizon,
            self._team_reward,
        )
        if ended < 0:
            self._refuse_event(steps, steps.events[-1 - ended])
        if steps.annotated:
            self._annotate(steps)
        return ended

    def request(self, policy: int) -> tuple[Array, Request] | None:
        """The slots that wait for this lane's actions, and their request. The next call reuses both."""
        lane, desk = self.lanes[policy], self._desks[policy]
        whole = desk.whole
        count = _gather.call(
            policy,
            self.envs,
            self.slots,
            self.log.observations,
            self.log.masks,
            self._counts,
            lane.layout.observation.valid_range,
            lane.layout.action.categories,
            desk.slots,
            whole.observations,
            whole.masks,
            whole.keys,
            whole.identities,
        )
        if count < 0:
            self._refuse_row(lane, desk, -1 - count)
        if count == 0:
            return None
        if count != desk.count:
            desk.narrow(count)
        if lane.memory_size:
            slots, request = desk.filled
            request.memory = self.memories.recall(slots, self.slots["fresh"][slots], lane.memory_size)
        return desk.filled

    def requested_envs(self, policy: int) -> Array:
        """The environment of each row in the lane's latest request."""
        return self.slots["env"][self._desks[policy].filled[0]]

    def commit(self, policy: int, slots: Array, response: Response) -> Array:
        """Store the response to a request, and return its actions as float32 rows."""
        lane, log = self.lanes[policy], self.log
        codec = lane.layout.action
        try:
            version = int(response.version)
        except (AttributeError, TypeError, ValueError):
            version = UNBOUNDED
        if abs(version) > _LAST_VERSION:
            raise InputError(
                f"The policy {lane.name!r} must return a paceline.Response, with a whole number as its "
                f"version, not {response!r:.200}."
            )
        actions = answer_column(response.actions, (len(slots), codec.width), lane, "actions")
        known = response.log_probs is not None
        log_probs = answer_column(
            response.log_probs if known else np.zeros(len(slots)), slots.shape, lane, "log_probs"
        )
        if not _commit.call(
            slots,
            actions,
            log_probs,
            version,
            codec.valid_range,
            codec.categories,
            self.envs,
            self.slots,
            log.rows,
            log.actions,
            self.trails,
        ):
            _, problem = codec.find_fault(actions) or (0, "its log-probability is NaN")
            raise InputError(f"The policy {lane.name!r} returned an invalid action: {problem}.")
        if not known:
            log.rows["foreign"][self.slots["row"][slots]] = True
        if lane.memory_size:
            memory = answer_column(response.memory, (len(slots), lane.memory_size), lane, "memory")
            if not np.isfinite(memory).all():
                raise InputError(f"The policy {lane.name!r} returned a memory with NaN or infinity.")
            self.memories.store(slots, self.slots["row"][slots], memory, version, log)
        if response.extras and self._record_extras:
            for name, values in response.extras.items():
                if np.shape(values)[:1] != slots.shape:
                    raise InputError(
                        f"The policy {lane.name!r} returned the extra {name!r} with the shape "
                        f"{np.shape(values)}, but it needs an entry for each of {len(slots)} rows."
                    )
                log.add_extra(policy, name, self.slots["row"][slots], np.array(values))
        return actions

    def cut(self, version: int = 0) -> Rollout:
        """Take everything that is closed. Each open row ends its segment and starts one in the next rollout.

        `version` is the one that was acting when the last cut was made.
        """
        log, env_steps, agents = self.log, self.env_steps, np.array(self.agents, object)
        outcomes = log.outcomes[: self._counts[OUTCOMES]].copy()
        outcomes["env"] += self.first_env
        playing = self.playing()
        self.log = log.continued(self.slots["row"][playing])
        self.slots["row"][playing] = np.arange(len(playing))
        self._counts[ENV_STEPS] = self._room = 0
        if self.memories.states.size:
            acted = playing[self.slots["acted"][playing]]
            self.memories.carry(acted, self.slots["row"][acted], self.log)
        if self._seating:
            seated = np.flatnonzero(self.slots["seated"])
            self.agents = agents[self.slots["agent"][seated]].tolist()
            self.slots["agent"][seated] = np.arange(len(seated))
            self.log.segments["agent"][: len(playing)] = self.slots["agent"][playing]
        experiences = log.split(agents, self.first_env, version)
        for experience in experiences.values():
            self._check_closing_rows(experience)
        policies = np.array([lane.name for lane in self.lanes], object)
        return Rollout(experiences, Episodes.of(outcomes, agents, policies), env_steps)

    def playing(self) -> Array:
        """The slots that have an open row."""
        return np.flatnonzero(self.slots["seated"] & (self.slots["row"] != NONE))

    def _reserve_slots(self, count: int) -> None:
        self.slots = grown(self.slots, count)
        self.memories.reserve(len(self.slots))
        self._desks = [Desk(lane, len(self.slots), self._deterministic) for lane in self.lanes]
        self._room = 0

    def _seat_newcomers(self, steps: Steps, seating: Seating) -> None:
        events = steps.events[: steps.count]
        if self._solo:
            events["slot"] = events["env"]
        if steps.count and events["slot"].max() >= len(self.slots):
            self._reserve_slots(events["slot"].max() + 1)
        new = ~self.slots["seated"][events["slot"]] & (events["status"] != RETIRED)
        for env, index in events[["env", "slot"]][new].tolist() if new.any() else ():
            agent, slot = steps.agents.get(index, SOLO_AGENT), self.slots[index]
            episode = int(self.envs["episode"][env])
            slot["policy"], slot["identity"] = seating(agent, self.first_env + env, episode)
            slot["key"] = int.from_bytes(hashlib.blake2b(agent.encode(), digest_size=8).digest())
            slot["agent"] = len(self.agents)
            self.agents.append(agent)

    def _store_states(self, states: dict[int, Array]) -> None:
        stacked = np.array(list(states.values()), np.float32)
        for row, column in np.argwhere(~np.isfinite(stacked)):
            env = list(states)[row]
            problem = f"state() is {stacked[row, column]} at index {column}, but must be finite"
            raise self.fault(env, None, problem)
        self.envs["state"][list(states)] = self.log.states.add(stacked)

    def _annotate(self, steps: Steps) -> None:
        log, answered = self.log, steps.events["row"]
        for event in steps.untrained:
            if answered[event] != NONE:
                log.rows["trainable"][answered[event]] = False
        for event, action, log_prob in steps.taken:
            if (row := answered[event]) != NONE:
                log.actions[row, : len(action)] = action
                log.rows["foreign" if log_prob is None else "supplied"][row] = True
                log.rows["log_prob"][row] = log_prob or 0.0
        for event, info in steps.infos.items() if self._record_infos else ():
            if (row := answered[event]) != NONE:
                policy = int(self.slots["policy"][steps.events["slot"][event]])
                log.add_extra(policy, "infos", np.array([row]), np.array([_detached(info)], object))

    def fault(self, env: int, agent: str | None, problem: str) -> EnvError:
        """An error about the step that an environment is about to report."""
        return self._fault(env, agent, self._next_tick(env), problem)

    def _next_tick(self, env: int) -> int:
        return int(self.envs["tick"][env] + (self.envs["phase"][env] != STARTING))

    def _fault(self, env: int, agent: str | None, tick: int, problem: str, episode: Any = None) -> EnvError:
        episode = self.envs["episode"][env] if episode is None else episode
        who = f", agent {agent!r}" if agent else ""
        return EnvError(
            f"Environment {self.first_env + env}{who}, episode {episode}, step {tick}: {problem}."
        )

    def _refuse_event(self, steps: Steps, event: Any) -> NoReturn:
        env = int(event["env"])
        if np.isfinite(event["reward"]) or not 0 <= env < len(self.envs):
            raise EnvError(
                f"The source reported on environment {env}, which was not reset or sent an action."
            )
        agent = steps.agents.get(event["slot"], SOLO_AGENT)
        raise self._fault(
            env, agent, self._next_tick(env), f"reward is {event['reward']}, but must be finite"
        )

    def _refuse_row(self, lane: Lane, desk: Desk, index: int) -> NoReturn:
        slot, row = self.slots[desk.slots[index]], slice(index, index + 1)
        fault = lane.layout.observation.find_fault(desk.whole.observations[row])
        problem = fault[1] if fault else "action_mask leaves no legal action"
        raise self._fault(slot["env"], self.agents[slot["agent"]], self.envs["tick"][slot["env"]], problem)

    def _check_closing_rows(self, experience: Experience) -> None:
        """No policy was asked about these rows, so they have not been checked yet."""
        segments, codec = experience.segments, experience.layout.observation
        closing = experience.closing_rows
        numbers = experience.observations[closing, : codec.numbers]
        # A terminal observation is never used, so a choice outside the space does no harm there.
        unused = (segments["ending"] == TERMINATED)[:, np.newaxis] & np.isfinite(numbers)
        if fault := codec.find_fault(np.where(unused, codec.starts, numbers)):
            index, problem = fault
            env, episode = segments[["env", "episode"]][index].tolist()
            tick = experience.rows["tick"][closing[index]]
            raise self._fault(env - self.first_env, experience.agents[index], tick, problem, episode)


def _detached(value: Any) -> Any:
    """A copy of the containers and arrays, which an environment may reuse. Other objects may not copy."""
    if type(value) is dict:
        return {key: _detached(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_detached, value))
    return value.copy() if isinstance(value, np.ndarray) else value
