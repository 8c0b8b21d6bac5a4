"""The recorder turns steps into rows, for the sampler and the server alike."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from paceline.arrays import grown
from paceline.envs import RolloutOptions
from paceline.envs.steps import NONE, RETIRED, SOLO_AGENT, TERMINATED, UNBOUNDED, Steps
from paceline.errors import EnvError, InputError
from paceline.jit import Pinned
from paceline.machine import require_memory
from paceline.policy.actor import Request, Response, extras_of
from paceline.rollout.episodes import EpisodeTable
from paceline.rollout.experience import Experience, RolloutData
from paceline.rollout.recorder_kernels import begin_episodes, commit_response, gather_request, record_events
from paceline.rollout.storage import (
    PolicySpec,
    RecurrentStates,
    RequestBuffer,
    RolloutStorage,
    recall_states,
    response_column,
    store_states,
)
from paceline.rollout.tables import (
    BUSY,
    COUNTS,
    ENV,
    ENV_STEPS,
    GONE,
    OUTCOMES,
    OUTSTANDING,
    RESTING,
    SLOT,
    STARTING,
)
from paceline.spaces import Array

_LAST_VERSION = 2**31 - 1
_FIRST_ROWS = 256
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # The fractions of its multiples are spread evenly, however many there are.

_record, _gather, _commit = map(Pinned, (record_events, gather_request, commit_response))
_recall, _store = map(Pinned, (recall_states, store_states))

Assign = Callable[[str, int, int], tuple[int, int]]
"""From an agent's name, environment and episode to its policy's index and its index in the roster."""


class Recorder:
    """Records the episodes of numbered environments. It is not thread-safe.

    An episode is `begin`, and then in turn `record` for the environment's results, and `request` and `commit`
    for each policy's actions. `cut` may come at any point. If `solo`, every environment has one agent.
    Without `assign`, that agent gets the first policy. `info_names` are those of a compiled environment.
    """

    def __init__(
        self,
        specs: Sequence[PolicySpec],
        num_envs: int,
        options: RolloutOptions,
        *,
        assign: Assign | None = None,
        solo: bool = True,
        first_env: int = 0,
        horizon: int | None = None,
        info_names: Sequence[str] = (),
        checks_critic_keys: bool = False,
    ) -> None:
        self._checks_critic_keys = checks_critic_keys
        self.specs, self.first_env, self.options = list(specs), first_env, options
        self._assign, self.solo, self.horizon = assign, solo, horizon or UNBOUNDED
        self._counts = np.zeros(COUNTS, np.int64)
        self._room = 0
        _check_memory(self.specs, num_envs)
        self.storage = RolloutStorage(
            self.specs, _FIRST_ROWS, self._counts, info_names if options.record_infos else ()
        )
        self.envs = np.zeros(0, ENV)
        self.slots = np.zeros(0, SLOT)
        self.agents = [] if assign else [SOLO_AGENT]
        """The names that slots, segments and outcomes refer to by index."""
        self.rnn_states = RecurrentStates(max(spec.memory_size for spec in self.specs))
        self.action_history = np.zeros((0, options.history_length, self.storage.actions.shape[1]), np.float32)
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

    @property
    def assigns(self) -> bool:
        """Whether each episode's agents are given their policies as they appear."""
        return self._assign is not None

    def fix_slots(self, agents: Sequence[str], assign_once: bool) -> None:
        """Give agent a of environment e the slot e × len(agents) + a, and optionally its policy for good."""
        count = len(self.envs) * len(agents)
        self._reserve_slots(count)
        if self._assign and assign_once:
            for index, agent in enumerate(agents):
                self.give_policy(slice(index, count, len(agents)), agent, *self._assign(agent, 0, 0))
            self._assign = None

    def give_policy(self, slots: int | slice, agent: str, policy: int, identity: int) -> None:
        table = self.slots[slots]
        table["policy"], table["identity"], table["agent"] = policy, identity, len(self.agents)
        table["key"], table["team"] = (
            _hash(agent),
            _hash(self.options.teams(agent)) if self.options.teams else 0,
        )
        self.agents.append(agent)

    def recount(self) -> None:
        """Call this after adding rows to the storage other than by `record`."""
        self._room = 0

    def add_envs(self, count: int) -> None:
        added = np.zeros(count, ENV)
        added["episode"] = added["first"] = NONE
        added["steps_left"] = added["episodes_left"] = UNBOUNDED
        numbers = self.first_env + len(self.envs) + np.arange(count)
        added["first_length"] = (numbers * _GOLDEN_RATIO % 1 * self.options.stagger).astype(np.int64)
        self.envs = np.concatenate([self.envs, added], dtype=ENV)
        self.action_history = grown(self.action_history, len(self.envs))
        self._reserve_slots(len(self.envs))

    def allow(self, steps: int | Array | None, episodes: int | Array | None) -> None:
        """Set how many more steps and episodes each environment may take. None is no limit."""
        self.envs["steps_left"] = UNBOUNDED if steps is None else steps
        self.envs["episodes_left"] = UNBOUNDED if episodes is None else episodes

    def expect(self, rows: int) -> None:
        """Preallocate, so that the storage is not copied while it grows by that many rows."""
        self.storage.reserve(rows)

    def begin(self, candidates: Array | None = None) -> tuple[Array, Array]:
        """Begin an episode in each idle environment that has episodes left. Returns them and their seeds."""
        candidates = np.arange(len(self.envs)) if candidates is None else candidates
        begun = np.empty((2, len(candidates)), np.int64)
        count = begin_episodes(self.envs, candidates, np.uint64(self.options.seed), self.first_env, begun)
        self._counts[OUTSTANDING] += count
        return begun[0, :count], begun[1, :count]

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
        if self._assign:
            self._assign_new_agents(steps, self._assign)
        self._room -= 2 * steps.count  # An event may add its own row and a closing one.
        if self._room < 0:
            margin = 2 * steps.count + len(self.slots)
            self._room = self.storage.reserve(margin) - margin
        if steps.states:
            self._store_states(steps.states)
        storage = self.storage
        ended = _record.call(
            steps.events,
            steps.count,
            steps.observations,
            steps.masks,
            self.envs,
            self.slots,
            storage.rows,
            storage.observations,
            storage.masks,
            storage.segments,
            storage.outcomes,
            self._counts,
            self.solo,
            self.horizon,
            self.options.team_reward,
        )
        if ended < 0:
            self._refuse_event(steps, steps.events[-1 - ended])
        if steps.annotated:
            self._annotate(steps)
        return ended

    def request(self, policy: int) -> tuple[Array, Request] | None:
        """Return the slots that wait for this policy's actions, and their request.

        The next call reuses both.
        """
        spec, buffer = self.specs[policy], self.buffers[policy]
        whole = buffer.whole
        count = _gather.call(
            policy,
            self.envs,
            self.slots,
            self.storage.observations,
            self.storage.masks,
            self._counts,
            spec.layout.observation.valid_range,
            spec.layout.action.categories,
            buffer.slots,
            whole.observations,
            whole.masks,
            whole.keys,
            whole.identities,
        )
        if count < 0:
            self._refuse_row(spec, buffer, -1 - count)
        if count == 0:
            return None
        if count != buffer.count:
            buffer.narrow(count)
        if spec.memory_size:
            slots, request = buffer.filled
            request.memory = np.empty((count, spec.memory_size), np.float32)
            _recall.call(slots, self.slots, self.rnn_states.states, self.rnn_states.chunks, request.memory)
        return buffer.filled

    def requested_envs(self, policy: int) -> Array:
        """Return the environment of each row in the policy's latest request."""
        return self.slots["env"][self.buffers[policy].filled[0]]

    def commit(self, policy: int, slots: Array, response: Response) -> Array:
        """Store the response to a request, and return its actions as float32 rows."""
        spec, storage = self.specs[policy], self.storage
        codec = spec.layout.action
        try:
            version = int(response.version)
        except (AttributeError, TypeError, ValueError):
            version = UNBOUNDED
        if abs(version) > _LAST_VERSION:
            raise InputError(
                f"The policy {spec.name!r} must return a paceline.Response, with a whole number as its "
                f"version, not {response!r:.200}."
            )
        actions = response_column(response.actions, (len(slots), codec.width), spec, "actions")
        known = response.log_probs is not None
        log_probs = response_column(
            response.log_probs if known else np.zeros(len(slots)), slots.shape, spec, "log_probs"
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
            storage.rows,
            storage.actions,
            self.action_history,
        ):
            _, problem = codec.find_fault(actions) or (0, "its log-probability is NaN")
            raise InputError(f"The policy {spec.name!r} returned an invalid action: {problem}.")
        if not known:
            storage.rows["no_log_prob"][self.slots["row"][slots]] = True
        if spec.memory_size:
            memory = response_column(response.memory, (len(slots), spec.memory_size), spec, "memory")
            if not np.isfinite(memory).all():
                raise InputError(f"The policy {spec.name!r} returned a memory with NaN or infinity.")
            _store.call(
                slots,
                memory,
                version,
                self.options.chunk_length,
                self.slots,
                self.rnn_states.states,
                self.rnn_states.chunks,
                storage.rows,
                storage.rnn_states,
                self._counts,
            )
        if self.options.record_extras:
            for name, values in extras_of(response).items():
                if np.shape(values)[:1] != slots.shape:
                    raise InputError(
                        f"The policy {spec.name!r} returned the extra {name!r} with the shape "
                        f"{np.shape(values)}, but it needs an entry for each of {len(slots)} observations."
                    )
                storage.add_extra(policy, name, self.slots["row"][slots], np.array(values))
        return actions

    def cut(self, version: int = 0) -> RolloutData:
        """Return the finished transitions. Each open row ends its segment and starts the next rollout's.

        `version` is the policy version that was acting at the previous cut.
        """
        storage, env_steps, agents = self.storage, self.env_steps, np.array(self.agents, object)
        outcomes = storage.outcomes.take(np.arange(self._counts[OUTCOMES]))
        outcomes["env"] += self.first_env
        playing = self.playing()
        self.storage = storage.continued(self.slots["row"][playing])
        self.slots["row"][playing] = np.arange(len(playing))
        self._counts[ENV_STEPS] = self._room = 0
        if self.rnn_states.states.size:
            acted = playing[self.slots["acted"][playing]]
            self.rnn_states.carry(acted, self.slots["row"][acted], self.storage)
        if self._assign:
            seated = np.flatnonzero(self.slots["seated"])
            self.agents = agents[self.slots["agent"][seated]].tolist()
            self.slots["agent"][seated] = np.arange(len(seated))
            self.storage.segments["agent"][: len(playing)] = self.slots["agent"][playing]
        experiences = {}
        for name, (experience, critic_columns) in storage.split(agents, self.first_env, version).items():
            self._check_observations(experience)
            experiences[name] = self._with_critic_keys(experience, critic_columns)
        policies = np.array([spec.name for spec in self.specs], object)
        return RolloutData(experiences, env_steps, EpisodeTable.of(outcomes, agents, policies))

    def playing(self) -> Array:
        """Return the slots that have an open row."""
        return np.flatnonzero(self.slots["seated"] & (self.slots["row"] != NONE))

    def _reserve_slots(self, count: int) -> None:
        self.slots = grown(self.slots, count)
        self.rnn_states.reserve(len(self.slots))
        self.buffers = [
            RequestBuffer(spec, len(self.slots), self.options.deterministic) for spec in self.specs
        ]
        self._room = 0

    def _assign_new_agents(self, steps: Steps, assign: Assign) -> None:
        events = steps.events[: steps.count]
        if self.solo:
            events["slot"] = events["env"]
        if steps.count and events["slot"].max() >= len(self.slots):
            self._reserve_slots(events["slot"].max() + 1)
        new = ~self.slots["seated"][events["slot"]] & (events["status"] != RETIRED)
        for env, index in zip(events["env"][new].tolist(), events["slot"][new].tolist(), strict=True):
            agent, episode = steps.agents.get(index, SOLO_AGENT), int(self.envs["episode"][env])
            self.give_policy(index, agent, *assign(agent, self.first_env + env, episode))

    def _store_states(self, states: dict[int, Array]) -> None:
        stacked = np.array(list(states.values()), np.float32)
        if not np.isfinite(stacked).all():
            row, column = np.argwhere(~np.isfinite(stacked))[0]
            problem = f"state() is {stacked[row, column]} at index {column}, but must be finite"
            raise self.fault(list(states)[row], None, problem)
        self.envs["state"][list(states)] = self.storage.states.add(stacked)

    def _annotate(self, steps: Steps) -> None:
        storage, answered = self.storage, steps.events["row"]
        for event in steps.untrained:
            if answered[event] != NONE:
                storage.rows["trainable"][answered[event]] = False
        for event, action, log_prob in steps.taken:
            if (row := answered[event]) != NONE:
                storage.actions[row, : len(action)] = action
                storage.rows["no_log_prob" if log_prob is None else "external_log_prob"][row] = True
                storage.rows["log_prob"][row] = log_prob or 0.0
        if not self.options.record_infos:
            return
        for event, info in steps.infos.items():
            if (row := answered.item(event)) == NONE:
                continue
            if storage.info_names:
                storage.info_numbers[row], storage.rows["has_info"][row] = list(info.values()), True
            else:
                storage.infos[row] = _detached(info)

    def fault(
        self, env: int, agent: str | None, problem: str, tick: int | None = None, episode: int | None = None
    ) -> EnvError:
        """An error that names its step: by default, the one that the environment is about to report."""
        if tick is None:
            tick = self.envs["tick"][env] + (self.envs["phase"][env] != STARTING)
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
        raise self.fault(env, agent, f"reward is {event['reward']}, but must be finite")

    def _refuse_row(self, spec: PolicySpec, buffer: RequestBuffer, index: int) -> NoReturn:
        slot, row = self.slots[buffer.slots[index]], slice(index, index + 1)
        fault = spec.layout.observation.find_fault(buffer.whole.observations[row])
        problem = fault[1] if fault else "action_mask leaves no legal action"
        raise self.fault(slot["env"], self.agents[slot["agent"]], problem, self.envs["tick"][slot["env"]])

    def _check_observations(self, experience: Experience) -> None:
        """Validate what `request` has not: final observations, and grids' codes in images or as fractions."""
        codec, rows = experience.layout.observation, experience.closing_rows
        numbers = experience.observations[rows, : codec.numbers]
        # A terminal observation is never used, so a choice outside the space does no harm there.
        unused = (experience.segments["ending"] == TERMINATED)[:, np.newaxis] & np.isfinite(numbers)
        fault = codec.find_fault(np.where(unused, codec.blank_row()[: codec.numbers], numbers))
        if codec.coded and not fault:
            rows = experience.decision_rows
            fault = codec.find_fault(experience.observations[rows])
        if fault:
            self._refuse_recorded(experience, rows[fault[0]], fault[1])

    def _with_critic_keys(self, experience: Experience, columns: Array) -> Experience:
        """Validate the critic's columns, which no request holds. Unused terminal ones are blanked."""
        if not (self._checks_critic_keys and (codec := experience.layout.critic)):
            return experience.with_critic_keys(columns)
        columns[experience.closing_rows[experience.segments["ending"] == TERMINATED]] = codec.starts
        if fault := codec.find_fault(columns):
            self._refuse_recorded(experience, *fault)
        return experience.with_critic_keys(columns)

    def _refuse_recorded(self, experience: Experience, row: int, problem: str) -> NoReturn:
        segment = np.searchsorted(experience.closing_rows, row)
        env, episode = experience.segments[["env", "episode"]][segment].tolist()
        tick = experience.rows["tick"][row]
        raise self.fault(env - self.first_env, experience.agents[segment], problem, tick, episode)


def _hash(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest())


def _check_memory(specs: Sequence[PolicySpec], num_envs: int) -> None:
    """Refuse spaces or recurrent states so large that not even the first rows fit."""
    for spec in specs:
        row = 4 * spec.layout.observation.width + spec.layout.action.logits
        require_memory(
            max(_FIRST_ROWS, num_envs) * row,
            f"The observations and action masks of the policy {spec.name!r}",
            "Lower num_envs, or make the spaces smaller.",
        )
        # Two float32 states per environment, and a third in the request.
        require_memory(
            12 * num_envs * spec.memory_size,
            f"The recurrent states of the policy {spec.name!r}",
            "Lower num_envs or memory_size.",
        )


def _detached(value: Any) -> Any:
    """Return a copy of the containers and arrays, which an environment may reuse.

    Other objects may not copy.
    """
    if type(value) is dict:
        return {key: each if type(each) is float else _detached(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_detached, value))
    if isinstance(value, np.ndarray):
        return value.copy()
    return value.detach().clone() if hasattr(value, "requires_grad") else value  # A torch tensor.
