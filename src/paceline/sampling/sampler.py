"""The sampler as a part that is used alone."""

import logging
import secrets
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from paceline.config.values import checked, count
from paceline.envs.facts import Facts
from paceline.envs.recipe import Recipe
from paceline.envs.source import Wants
from paceline.errors import ClosedError, InputError
from paceline.experience.episodes import Episode
from paceline.experience.log import row_bytes
from paceline.experience.rollout import Rollout
from paceline.machine import require_memory
from paceline.sampling.actors import RandomActor, ScriptedActor
from paceline.sampling.cast import Cast
from paceline.sampling.collector import Collector
from paceline.sampling.filters import Filter, FilteredActor
from paceline.sampling.fragments import Fragmenter, episode_ticks
from paceline.sampling.postprocess import postprocess_rollout

_MOST_UNDRAINED_EPISODES = 100_000
_DEFAULT_STRIDE = 64
_BYTES_AN_ENV = 1000
_SURELY_FITS = 1e8

_log = logging.getLogger("paceline")


@dataclass(frozen=True)
class Bound:
    """How much more each environment plays. With both, it stops at whichever comes first."""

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


class Sampler:
    """Plays environments with policies, and gives back what happened. It is not thread-safe.

    `env` is a name, a factory, a list of them, or an environment. `policy` is a Policy, an Actor, a function
    of the observation or "random", or a dict of those by name. `observation_filter` is a function of rows or
    a Normalizer, or a dict of those by policy.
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
        recipe = Recipe.of(env, env_args, frame_stack=Cast.frame_stack(policy))
        wanted = len(recipe.factories) if num_envs is None else checked("num_envs", count(), num_envs)
        require_memory(wanted * _BYTES_AN_ENV, f"{wanted:,} environments", "Lower num_envs.")
        if wanted < len(recipe.factories):
            _log.warning(
                f"num_envs is {wanted}, so only that many of the {len(recipe.factories)} factories are used."
            )
        source = recipe.open(range(wanted), seed)
        try:
            if num_envs not in (None, source.num_envs):
                raise InputError(
                    f"num_envs is {num_envs}, but the environment is a batch of {source.num_envs}."
                )
            self._cast = Cast(policy, policy_map, Facts.of(source))
            names = list(self._cast.actors)
            per_policy = isinstance(observation_filter, Mapping)
            filters: Any = observation_filter if per_policy else dict.fromkeys(names, observation_filter)
            self._filters = {
                self._cast.name(name): each for name, each in filters.items() if each is not None
            }
            plan = self._cast.plan(
                wants=Wants(infos=record_infos, horizon=horizon),
                seed=seed,
                deterministic=deterministic,
                record_extras=record_extras or bool(self._filters),
                record_infos=record_infos,
            )
            self._collector = Collector(source, plan)
        except BaseException:
            source.close()
            raise
        if deterministic and all(
            isinstance(each, RandomActor | ScriptedActor) for each in self._cast.actors.values()
        ):
            _log.warning("deterministic has no effect on random play or on a function.")
        self.num_envs = source.num_envs
        self._hook, self._postprocess = hook, postprocess
        self._episodes: deque[Episode] = deque(maxlen=_MOST_UNDRAINED_EPISODES)
        self._origin = 1 + secrets.randbits(62)
        self._resets = 0
        self._closed = False

    def collect(
        self, steps: int | None = None, episodes: int | None = None, hook: Hook | None = None
    ) -> Rollout:
        """Play `steps` or `episodes` more in each environment, and then on for as long as the hook says.

        Episodes in progress go on in the next call.
        """
        hook = hook or self._hook
        collected = self._cut()
        bound = hook(collected) if hook and steps is None and episodes is None else Bound(steps, episodes)
        while bound is not None and not self._collector.exhausted:
            if not isinstance(bound, Bound):
                raise InputError(f"A hook must return a Bound or None, not {bound!r:.60}.")
            played = self._play(bound)
            collected = Rollout.join([collected, played]) if collected.env_steps else played
            bound = hook(collected._view(writable=True)) if hook else None
        return postprocess_rollout(collected, self._postprocess)

    def fragments(
        self, length: int | None = None, *, pack: bool = True, until: Callable[[], bool] | None = None
    ) -> Iterator[Rollout]:
        """Fragments of one environment each, for as long as there are environments.

        Packed, each is exactly `length` steps. Unpacked, they are also cut at each episode's end.
        Without a length they are whole episodes. `until` is asked before each round of steps whether to stop.
        """
        if self._hook:
            _log.warning("The sampler's hook has no effect on fragments. It steers only collect().")
        fragmenter, recorder = Fragmenter(length, pack), self._collector.recorder

        def rounds(resets: int) -> Iterator[Rollout]:
            while not (self._collector.exhausted or (until and until())):
                if resets != self._resets:
                    resets = self._resets
                    fragmenter.clear()
                before, rollout = episode_ticks(recorder), self._play(Bound(length or _DEFAULT_STRIDE))
                for fragment in fragmenter.add(rollout, before, episode_ticks(recorder)):
                    if resets == self._resets:
                        yield postprocess_rollout(fragment, self._postprocess)

        return rounds(self._resets)

    def __iter__(self) -> Iterator[Rollout]:
        return self.fragments()

    def drain_episodes(self) -> list[Episode]:
        """The episodes finished since the last call, up to the latest 100,000. Any thread may call this."""
        return [self._episodes.popleft() for _ in range(len(self._episodes))]

    def set_policy(self, policy: Any, name: str | None = None) -> None:
        """Act with `policy` from the next bound on. With several policies, `name` says which it replaces."""
        self._cast.replace(self._cast.name(name), policy)

    def reset(self) -> None:
        """Restart every environment and forget what was collected. A normalizer keeps its statistics."""
        self._collector.restart()
        self._episodes.clear()
        self._resets += 1
        if hasattr(self._hook, "reset"):
            self._hook.reset()  # type: ignore[union-attr]

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._collector.source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _play(self, bound: Bound) -> Rollout:
        if self._closed:
            raise ClosedError("The sampler is closed.")
        if bound.steps and not bound.episodes:
            self._check_memory(bound.steps * self.num_envs)
        actors = dict(self._cast.actors)
        filtered = {
            lane.name: FilteredActor(actors[lane.name], self._filters[lane.name], lane.layout.observation)
            for lane in self._collector.plan.lanes
            if lane.name in self._filters
        }
        self._collector.actors = actors | filtered
        try:
            self._collector.run(bound.steps, bound.episodes)
        except BaseException:
            self._collector.discard()
            raise
        rollout = self._cut()
        for name, actor in filtered.items():
            actor.finish(rollout._experiences[name])
        self._episodes.extend(rollout._finished)
        return rollout

    def _check_memory(self, steps: int) -> None:
        """A user's own source may retire its environments long before the bound."""
        size = steps * max(row_bytes(lane.layout) for lane in self._collector.plan.lanes)
        if size > _SURELY_FITS and type(self._collector.source).__module__.startswith("paceline."):
            require_memory(size, f"Collecting {steps:,} steps", "Lower steps or num_envs.")

    def _cut(self) -> Rollout:
        rollout, _ = self._collector.cut()
        for experience in rollout._experiences.values():
            experience.segments["origin"] = self._origin
        return rollout
