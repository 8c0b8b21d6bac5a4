"""`Sampler`, which collects rollouts without a trainer, with its observation filters and fragments."""

import dataclasses
import secrets
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from paceline.closing import Closeable
from paceline.config.values import SWITCH, as_env_args, check_function, checked, count
from paceline.envs import EnvInfo, RolloutOptions, SourceAdapter
from paceline.envs.steps import UNBOUNDED
from paceline.errors import ClosedError, InputError, logger
from paceline.machine import require_memory
from paceline.policy import Normalizer
from paceline.policy.actor import Actor, Request, Response, extras_of
from paceline.rollout.actors import RandomActor, ScriptedActor, architecture_of
from paceline.rollout.collector import Collector
from paceline.rollout.episodes import Episode
from paceline.rollout.experience import Experience, RolloutData
from paceline.rollout.policy_set import PolicySet, env_factory_for
from paceline.rollout.recorder import Recorder
from paceline.rollout.storage import row_bytes
from paceline.rollout.tables import RESTING
from paceline.rollout.views import FILTERED, Rollout, as_postprocess, postprocess_rollout
from paceline.spaces import Array, Codec

_MOST_UNDRAINED_EPISODES = 100_000
_DEFAULT_STRIDE = 64
_BYTES_PER_ENV = 1000
_UNCHECKED_BYTES = 1e8

Filter = Callable[[Array], Any]

# The position of each episode's step 0 on the timeline, by environment and episode (None if unfinished).
_Origins = dict[tuple[int, int | None], int]


@dataclass(frozen=True)
class Bound:
    """How much more to collect from each environment. With both limits, each stops at the first it reaches.

    Args:
        steps: The number of steps per environment.
        episodes: The number of episodes to finish per environment, counting one in progress.
    """

    steps: int | None = None
    episodes: int | None = None

    def __post_init__(self) -> None:
        if self.steps is None and self.episodes is None:
            raise InputError("A bound needs steps or episodes.")
        for name in ("steps", "episodes"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, checked(name, count(), getattr(self, name)))


Hook = Callable[[Rollout], Bound | None]
"""Gets what was collected so far, which it may change, and gives the next bound or None to stop.

If it has a method `reset`, that is called when the sampler is reset.
"""


class Sampler(Closeable):
    """Runs policies in environments and returns rollouts. It is not thread-safe.

    Iterating over a sampler yields whole episodes, as `fragments()` does.

    Args:
        env: A name, a factory, a list of those, or an environment, which the sampler then closes.
        policy: A Policy, an Actor, "random", a function of the observation (and of its action mask, if it
            takes two arguments), or a controller with `reset()`. Or a dict of those by name.
        num_envs: The number of environments. Default: one per factory, or the size of an existing batch.
        seed: Seeds the resets and the sampled actions.
        env_args: Keyword arguments for the environment.
        policy_map: A dict from agent to policy name, or a function of the agent (and of an `EpisodeId`, if
            it takes two arguments). Default: policies are matched to agents by name.
        horizon: Truncate episodes after this many steps. Default: the environment's own limit.
        deterministic: Take the most likely actions instead of sampling.
        hook: The default hook of `collect`. If it has a `reset` method, `Sampler.reset` calls it.
        postprocess: A function that changes each segment in place before it is returned. If it takes two
            arguments, it also gets the other agents' segments of the same episode.
        observation_filter: A Normalizer or a function of float32 observations [n, numbers], or a dict of
            those by policy. It changes what the policy sees. The recorded observations stay raw.
        record_infos: Keep each step's `info` in `Segment.infos`.
        record_extras: Keep the actor's `Response.extras` in `Segment.extras`.
    """

    def __init__(
        self,
        env: Any,
        policy: Any,
        *,
        num_envs: int | None = None,
        seed: int = 0,
        env_args: Mapping[str, Any] | None = None,
        policy_map: Any = None,
        horizon: int | None = None,
        deterministic: bool = False,
        hook: Hook | None = None,
        postprocess: Callable[..., Any] | None = None,
        observation_filter: Filter | Mapping[str, Filter] | None = None,
        record_infos: bool = False,
        record_extras: bool = False,
    ) -> None:
        seed = checked("seed", count(0), seed)
        horizon = None if horizon is None else checked("horizon", count(), horizon)
        check_function("hook", hook or None)
        self._hook = hook
        self._postprocess = as_postprocess(postprocess)
        env_factory = env_factory_for(policy, env, as_env_args(env_args), for_critic=True)
        factories = len(env_factory.factories)
        wanted = factories if num_envs is None else checked("num_envs", count(), num_envs)
        require_memory(wanted * _BYTES_PER_ENV, f"{wanted:,} environments", "Lower num_envs.")
        if wanted < factories:
            logger.warning(f"num_envs is {wanted}, so only that many of the {factories} factories are used.")
        adapter = env_factory.open(range(wanted), seed)
        try:
            if num_envs not in (None, adapter.num_envs):
                raise InputError(
                    f"num_envs is {num_envs}, but the environment is a batch of {adapter.num_envs}."
                )
            self._policies = PolicySet.for_playing(policy, policy_map, EnvInfo.of(adapter))
            filters = (
                observation_filter
                if isinstance(observation_filter, Mapping)
                else dict.fromkeys(self._policies.actors, observation_filter)
            )
            self._filters = {
                self._policies.named(name): function
                for name, function in filters.items()
                if function is not None
            }
            for function in self._filters.values():
                check_function("observation_filter", function)
            rollout_options = RolloutOptions(
                infos=record_infos,
                horizon=horizon,
                seed=seed,
                deterministic=deterministic,
                record_extras=record_extras or bool(self._filters),
                record_infos=record_infos,
            )
            self._collector = Collector(adapter, self._policies, rollout_options)
        except BaseException:
            adapter.close()
            raise
        adapter.lease.set_idle(True)
        if deterministic and all(
            isinstance(actor, RandomActor | ScriptedActor) for actor in self._policies.actors.values()
        ):
            logger.warning("deterministic has no effect on random play or on a function.")
        self.num_envs = adapter.num_envs
        """The number of environments."""
        self._episodes: deque[Episode] = deque(maxlen=_MOST_UNDRAINED_EPISODES)
        self._origin = 1 + secrets.randbits(62)
        self._resets = 0
        self._closed = False

    def collect(
        self, steps: int | None = None, episodes: int | None = None, hook: Hook | None = None
    ) -> Rollout:
        """Collect a rollout. Episodes in progress continue in the next call.

        Args:
            steps: The number of steps per environment.
            episodes: The number of episodes to finish per environment. With both limits, each environment
                stops at the first it reaches.
            hook: Called after each bound with everything collected so far, which it may change in place.
                It returns the next `Bound`, or None to stop. Without `steps` and `episodes` it also gives
                the first bound. Default: the sampler's hook.
        """
        check_function("hook", hook or None)
        hook = hook or self._hook
        collected = self._cut()
        bound = (
            hook(Rollout(collected))
            if hook and steps is None and episodes is None
            else Bound(steps, episodes)
        )
        while bound is not None and not self._collector.exhausted:
            if not isinstance(bound, Bound):
                raise InputError(f"A hook must return a Bound or None, not {bound!r:.60}.")
            played = self._play(bound)
            collected = RolloutData.join([collected, played]) if collected.env_steps else played
            bound = hook(Rollout(collected, writable=True)) if hook else None
        return Rollout(postprocess_rollout(collected, self._postprocess))

    def fragments(
        self, length: int | None = None, *, pack: bool = True, until: Callable[[], bool] | None = None
    ) -> Iterator[Rollout]:
        """Yield fragments, each a rollout of one environment, until all environments have retired.

        Args:
            length: Environment steps per fragment. None gives whole episodes.
            pack: If True, a fragment has exactly `length` steps and may span episodes. If False, it also
                ends where an episode ends.
            until: Called before each round of steps. Returning True ends the iteration.
        """
        if self._hook:
            logger.warning("The sampler's hook has no effect on fragments. It applies only to collect().")
        recorder = self._collector.recorder

        def generate(fragmenter: _Fragmenter, resets: int) -> Iterator[Rollout]:
            while not (self._collector.exhausted or (until and until())):
                if resets != self._resets:
                    resets = self._resets
                    fragmenter = _Fragmenter(length, pack)
                before = _episode_ticks(recorder)
                rollout = self._play(Bound(length or _DEFAULT_STRIDE))
                for fragment in fragmenter.add(rollout, before, _episode_ticks(recorder)):
                    if resets == self._resets:
                        yield Rollout(postprocess_rollout(fragment, self._postprocess))

        return generate(_Fragmenter(length, pack), self._resets)

    def __iter__(self) -> Iterator[Rollout]:
        return self.fragments()

    def drain_episodes(self) -> list[Episode]:
        """Return the episodes finished since the last call, at most the latest 100,000. It is thread-safe."""
        return [self._episodes.popleft() for _ in range(len(self._episodes))]

    def set_policy(self, policy: Any, name: str | None = None) -> None:
        """Replace a policy, starting with the next bound.

        Args:
            policy: A Policy, an Actor, a function of the observation or "random".
            name: The policy to replace. Required if there are several.

        Raises:
            InputError: The new policy has other spaces or another `memory_size`.
        """
        self._policies.set_actor(self._policies.named(name), policy)

    def reset(self) -> None:
        """Reset every environment and discard what was collected. A normalizer keeps its statistics."""
        self._collector.restart()
        self._episodes.clear()
        self._resets += 1
        if hasattr(self._hook, "reset"):
            self._hook.reset()  # type: ignore[union-attr]

    def close(self) -> None:
        """Close the environments."""
        if not self._closed:
            self._closed = True
            self._collector.adapter.close()

    def _play(self, bound: Bound) -> RolloutData:
        """Collect up to a bound, and return that as a rollout."""
        if self._closed:
            raise ClosedError("The sampler is closed.")
        if bound.steps and not bound.episodes:
            self._check_memory(bound.steps * self.num_envs)
        actors = dict(self._policies.actors)
        filtered = {
            spec.name: _FilteredActor(actors[spec.name], self._filters[spec.name], spec.layout.observation)
            for spec in self._policies.specs.values()
            if spec.name in self._filters
        }
        self._collector.actors = actors | filtered
        self._collector.adapter.lease.set_idle(False)
        try:
            self._collector.run(bound.steps, bound.episodes)
        except BaseException:
            self._collector.discard()
            raise
        finally:
            self._collector.adapter.lease.set_idle(True)
        rollout = self._cut()
        for name, actor in filtered.items():
            actor.finish(rollout.experiences[name])
        self._episodes.extend(rollout.episodes)
        return rollout

    def _check_memory(self, steps: int) -> None:
        """Raise InputError if this many steps would not fit into memory.

        A user's `Source` is exempt, because it may retire its environments long before the bound.
        """
        size = steps * max(
            row_bytes(spec.layout) + 4 * spec.memory_size for spec in self._policies.specs.values()
        )
        if size > _UNCHECKED_BYTES and not isinstance(self._collector.adapter, SourceAdapter):
            require_memory(size, f"Collecting {steps:,} steps", "Lower steps or num_envs.")

    def _cut(self) -> RolloutData:
        rollout = self._collector.cut()
        for experience in rollout.experiences.values():
            experience.segments["origin"] = self._origin
        return rollout


class _FilteredActor:
    """Gives an actor filtered observations. A normalizer is frozen during a bound, and updated after it.

    Images are packed bytes, and are not filtered.
    """

    def __init__(self, actor: Actor, function: Filter, codec: Codec) -> None:
        if not codec.numbers:
            raise InputError("observation_filter is not for images. Change those in a wrapper.")
        if codec.sequences:
            raise InputError("observation_filter is not for a Sequence. Change its entities in a wrapper.")
        self._actor = dataclasses.replace(actor, filtered=True) if isinstance(actor, ScriptedActor) else actor
        self._original = function
        self._numbers = codec.numbers
        self._any_width = not (isinstance(actor, ScriptedActor) or architecture_of(actor))
        self._filter = function.frozen() if isinstance(function, Normalizer) else function

    def decide(self, request: Request) -> Response:
        filtered = self._filtered(request.observations)
        response = self._actor.decide(dataclasses.replace(request, observations=filtered))
        return dataclasses.replace(response, extras={**extras_of(response), FILTERED: filtered})

    def finish(self, experience: Experience) -> None:
        """Filter the final observations, on which no actor ran, and update a normalizer with the others."""
        if experience.steps:
            closing = experience.closing_rows
            experience.extras[FILTERED][closing] = self._filtered(experience.observations[closing])
            if isinstance(self._original, Normalizer):
                self._original.update(experience.observations[experience.decision_rows, : self._numbers])

    def _filtered(self, rows: Array) -> Array:
        numbers, images = np.hsplit(rows, [self._numbers])
        filtered = Codec.as_numbers(self._filter(numbers.copy()), "The result of observation_filter")
        needed = (len(rows), filtered.shape[1]) if self._any_width and filtered.ndim == 2 else numbers.shape
        if filtered.shape != needed:
            raise InputError(f"observation_filter gave the shape {filtered.shape}, but {needed} is needed.")
        if not np.isfinite(filtered).all():
            raise InputError("observation_filter gave NaN or infinity.")
        return np.ascontiguousarray(np.hstack([filtered.astype(np.float32), images]))


@dataclass
class _Piece:
    """The part of one fragment that lies in one rollout."""

    env: int
    steps: int = 0
    episodes: list[int] = field(default_factory=list)
    """The episodes that ended here, as indices into the rollout's finished episodes."""
    completes: bool = False


class _Fragmenter:
    """Queues each environment's steps until they make a fragment.

    A transition belongs to the fragment of the step that brought the agent's next observation, because only
    then is its reward known.
    """

    def __init__(self, length: int | None = None, pack: bool = True) -> None:
        self._length = UNBOUNDED if length is None else checked("length", count(), length)
        self._pack = checked("pack", SWITCH, pack) and length is not None
        self._queues: dict[int, list[RolloutData]] = defaultdict(list)
        self._queued_steps: dict[int, int] = defaultdict(int)

    def add(self, rollout: RolloutData, before: Array, after: Array) -> list[RolloutData]:
        """Queue a rollout's steps, and return the fragments that they complete.

        `before` and `after` are the `_episode_ticks` at the rollout's start and end. They cannot be derived
        from the rollout: with several agents, a step may complete no transition.
        """
        pieces, origins = self._divide(rollout, before, after)
        ends = np.cumsum([piece.steps for piece in pieces])
        shares = {name: _split(whole, origins, ends) for name, whole in rollout.experiences.items()}
        finished = rollout.episodes
        fragments = []
        for index, piece in enumerate(pieces):
            ended = np.zeros(len(finished), bool)
            ended[piece.episodes] = True
            experiences = {name: parts[index] for name, parts in shares.items()}
            self._queues[piece.env].append(RolloutData(experiences, piece.steps, finished.where(ended)))
            if piece.completes:
                fragments.append(RolloutData.join(self._queues.pop(piece.env)))
        return fragments

    def _divide(self, rollout: RolloutData, before: Array, after: Array) -> tuple[list[_Piece], _Origins]:
        """Lay all environments' steps end to end on one timeline, and divide that into pieces."""
        finished = defaultdict(list)
        columns = (rollout.episodes.column(name).tolist() for name in ("env", "episode", "length"))
        for index, (env, episode, length) in enumerate(zip(*columns, strict=True)):
            finished[env].append((index, episode, length))
        pieces: list[_Piece] = []
        origins: _Origins = {}
        position = 0
        for env, (tick, last_tick) in enumerate(zip(before.tolist(), after.tolist(), strict=True)):
            for index, episode, length in finished[env]:
                origins[env, episode] = position - tick
                self._advance(pieces, env, length - tick)
                pieces[-1].episodes.append(index)
                if not self._pack:
                    pieces[-1].completes = True
                    self._queued_steps[env] = 0
                position += length - tick
                tick = 0
            if last_tick > tick:
                origins[env, None] = position - tick
                self._advance(pieces, env, last_tick - tick)
                position += last_tick - tick
        return pieces, origins

    def _advance(self, pieces: list[_Piece], env: int, steps: int) -> None:
        """Add an environment's next steps to the pieces, completing one at each full fragment."""
        while True:
            if not pieces or pieces[-1].env != env or pieces[-1].completes:
                pieces.append(_Piece(env))
            taken = min(steps, self._length - self._queued_steps[env])
            pieces[-1].steps += taken
            self._queued_steps[env] += taken
            if self._queued_steps[env] == self._length:
                pieces[-1].completes = True
                self._queued_steps[env] = 0
            steps -= taken
            if not steps:
                return


def _episode_ticks(recorder: Recorder) -> Array:
    """Return each environment's step in its episode, or 0 between episodes."""
    return np.where(recorder.envs["phase"] == RESTING, 0, recorder.envs["tick"])


def _split(experience: Experience, origins: _Origins, ends: Array) -> list[Experience]:
    """Return the transitions completed in each piece, given where each piece ends on the timeline."""
    segments = experience.segments
    rows = experience.decision_rows
    keys = segments[["env", "episode"]].tolist()
    origin = np.array([origins[key if key in origins else (key[0], None)] for key in keys], np.int64)
    segment = np.repeat(np.arange(len(segments)), segments["length"])
    piece = np.searchsorted(ends, origin[segment] + experience.rows["tick"][rows + 1])
    firsts = np.flatnonzero(np.diff(segment, prepend=-1) | np.diff(piece, prepend=-1))
    lengths = np.diff(firsts, append=len(rows))
    order = np.argsort(piece[firsts], kind="stable")
    firsts, lengths = firsts[order], lengths[order]
    runs = experience.select(segment[firsts], rows[firsts] - segments["offset"][segment[firsts]], lengths)
    limits = np.searchsorted(piece[firsts], np.arange(len(ends) + 1)).tolist()
    return [runs.slice(first, end).compacted() for first, end in pairwise(limits)]
