"""The checks of `paceline check`: random play, speed, and Gymnasium's and PettingZoo's own checkers."""

import dataclasses
import hashlib
import io
import re
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, redirect_stdout
from dataclasses import dataclass
from time import monotonic, perf_counter
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import env_checker

from paceline.diagnostics.environment import Findings, InspectedEnvFactory, described
from paceline.diagnostics.health import constant_reward
from paceline.envs import Adapter, EnvFactory, EnvInfo, RolloutOptions
from paceline.envs.compiled.adapter import CompiledAdapter
from paceline.envs.compiled.single import Simulation, declaration_of
from paceline.envs.leases import EnvLease
from paceline.envs.source import Source
from paceline.envs.steps import ACT, RETIRED, SOLO_AGENT, Steps
from paceline.rollout.collector import Collector
from paceline.rollout.experience import RolloutData
from paceline.rollout.policy_set import PolicySet
from paceline.spaces import Array, Layout, field_name
from paceline.spending import spend

LONGEST_EPISODE = 10_000
_EPISODES, _STEPS, _SECONDS = 5, 1000, 10.0
_LONGEST_STRETCH = 32
_ROUNDING = 1e-6

_MOST_COPIES, _MOST_BYTES = 1024, 2**22
_ROUNDS, _TIMING_SECONDS = 100, 1.0

_CYCLES = 30


class RandomRollout:
    """Random play that checks the environment's output as it goes.

    It plays at least five episodes and a thousand steps, or as much of that as ten seconds allow.
    """

    def __init__(self, env_info: EnvInfo, options: RolloutOptions, seed: int, findings: Findings) -> None:
        self._env_info = env_info
        self._options = options
        self._seed = seed
        self._findings = findings
        self.steps = self.steps_without_end = 0
        self.seconds = 0.0
        """The time spent in the environment."""
        self.rewards = RewardWatch()
        self.returns: list[float] = []
        self.lengths: list[int] = []
        self.digests: list[bytes] = []
        """A hash of the environment's output, for each `receive`."""
        self.masked: dict[str, set[bool]] = {}
        """By agent, whether its decisions came with a mask."""

    def play(self, env_factory: EnvFactory, num_envs: int, used: bool = False) -> None:
        """Run the rollout. With `used`, take a few steps first, which a seeded reset must erase."""
        with closing(env_factory.open(range(num_envs), self._seed)) as adapter:
            if used and not adapter.info.batched:
                self._collector(adapter, self._seed ^ 1).run(_LONGEST_STRETCH // 4)
            self._watch(adapter)
            collector = self._collector(adapter, self._seed)
            deadline = perf_counter() + _SECONDS
            stretch = 1
            while not (self._enough() or collector.exhausted or perf_counter() > deadline):
                collector.run(stretch)
                rollout = collector.cut()
                finished = rollout.episodes
                self.rewards.add(rollout)
                self.steps += rollout.env_steps
                self.steps_without_end = 0 if len(finished) else self.steps_without_end + stretch
                self.returns += finished.returns.tolist()
                self.lengths += finished.column("length").tolist()
                stretch = min(2 * stretch, _LONGEST_STRETCH)

    def _enough(self) -> bool:
        plenty = len(self.returns) >= _EPISODES and self.steps >= _STEPS
        return plenty or self.steps_without_end >= LONGEST_EPISODE

    def _collector(self, adapter: Adapter, seed: int) -> Collector:
        policies = PolicySet.for_playing("random", None, self._env_info)
        return Collector(adapter, policies, dataclasses.replace(self._options, seed=seed))

    def _watch(self, adapter: Adapter) -> None:
        """Wrap the adapter's `receive`, to time it and to inspect what it returns."""
        receive = adapter.receive

        def watched() -> Steps:
            started = perf_counter()
            steps = receive()
            self.seconds += perf_counter() - started
            self._inspect(adapter, steps)
            return steps

        vars(adapter)["receive"] = watched

    def _inspect(self, adapter: Adapter, steps: Steps) -> None:
        events = steps.events[: steps.count]
        digest = hashlib.sha256(events["reward"].tobytes() + events["status"].tobytes())
        agents = np.array(
            [
                steps.agents[slot] if adapter.info.multi_agent else SOLO_AGENT
                for slot in events["slot"].tolist()
            ]
        )
        for agent in dict.fromkeys(agents.tolist()):
            own = agents == agent
            layout = adapter.layout_of(agent)
            observed = own & events["observed"].astype(bool) & (events["status"] != RETIRED)
            rows = steps.observations[: steps.count][observed, : layout.observation.width]
            digest.update(rows.tobytes())
            self._check_bounds(rows, layout, f" of {agent!r}" if adapter.info.multi_agent else "")
            masked = events["masked"][own & (events["status"] == ACT)].astype(bool)
            self.masked.setdefault(agent, set()).update(masked.tolist())
        self.digests.append(digest.digest())

    def _check_bounds(self, rows: Array, layout: Layout, whose: str) -> None:
        for part in layout.observation.parts:
            if part.capacity:
                entities, present = part.entities(rows)
                box, values = part.space.feature_space, entities[present > 0]
            elif part.is_box:
                box, values = part.space, part.view(rows)
            else:
                continue
            low, high = box.low.ravel(), box.high.ravel()
            values = values.reshape(len(values), low.size)
            outside = (values < low) | (values > high)
            for row, index in np.argwhere(outside & np.isfinite(values)):
                value = float(values[row, index])
                bounds = float(low[index]), float(high[index])
                if abs(value - np.clip(value, *bounds)) > _ROUNDING * max(1, abs(value)):
                    self._findings.warn(
                        "outside_space",
                        f"{field_name('observation', part.path)}{whose} is {value:g} at index {index}, "
                        f"outside its space's {bounds[0]:g} to {bounds[1]:g}. Fix the value or the space.",
                    )
                    return


class RewardWatch:
    """Tracks whether the rewards give anything to learn from.

    A constant reward other than 0 still does if episodes differ in length.
    """

    def __init__(self) -> None:
        self.steps = 0
        self._rewards: set[float] = set()
        self._lengths: set[int] = set()

    @property
    def varied(self) -> bool:
        return len(self._rewards) > 1 or (len(self._lengths) > 1 and self._rewards != {0.0})

    def add(self, rollout: RolloutData) -> None:
        self.steps += rollout.env_steps
        if self.varied:
            return
        for experience in rollout.experiences.values():
            self._rewards.update(np.unique(experience.rows["reward"][experience.decision_rows])[:2].tolist())
        self._lengths.update(np.unique(rollout.episodes.column("length"))[:2].tolist())

    def check(self, findings: Findings) -> None:
        if self._rewards and not self.varied:
            (reward,) = self._rewards
            findings.warn("constant_reward", constant_reward(reward, self.steps))


def compiled_steps_per_s(
    env_factory: EnvFactory, env_info: EnvInfo, options: RolloutOptions, seed: int
) -> float:
    """Measure a compiled environment's speed on one core, stepping many copies as training does."""
    with closing(env_factory.make()) as env:
        declaration = declaration_of(env.unwrapped)
        observation_bytes = 4 * declaration.layout.observation.width * len(declaration.agents)
        copies = _MOST_BYTES // (declaration.state_dtype.itemsize + observation_bytes)
        adapter = CompiledAdapter([env] * min(max(copies, 1), _MOST_COPIES))
    adapter.lease = EnvLease(env_factory)
    policies = PolicySet.for_playing("random", None, env_info)
    collector = Collector(adapter, policies, dataclasses.replace(options, seed=seed))
    steps = 0
    seconds = 0.0
    deadline = monotonic() + _TIMING_SECONDS
    for _ in range(_ROUNDS):
        collector.run(1)
        rollout = collector.cut()
        steps += rollout.env_steps
        seconds += rollout.stats.env_seconds
        if monotonic() > deadline:
            break
    return steps / seconds


@dataclass(frozen=True)
class ProbedEnvFactory(InspectedEnvFactory):
    """A factory whose environments add to `findings` while they are played."""

    def make(self, index: int = 0, count: int = 1, seed: int = 0) -> Any:
        env = super().make(index, count, seed)
        if not isinstance(env, Source) and hasattr(env, "__dict__"):
            probe = _Probe(self.findings)
            if hasattr(env, "agent_iter"):
                vars(env).update(observe=probe.wrap(env.observe, whole=True))
            else:
                vars(env).update(reset=probe.wrap(env.reset), step=probe.wrap(env.step))
        return env


class _Probe:
    """Warns if an environment changes an observation after returning it."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._returned: deque[list[tuple[Any, Any]]] = deque(maxlen=4)

    def wrap(self, method: Callable[..., Any], whole: bool = False) -> Callable[..., Any]:
        """Wrap a method that returns an observation, as its `whole` result or first in a tuple."""

        def watched(*arguments: Any, **keywords: Any) -> Any:
            result = method(*arguments, **keywords)
            if whole:
                self._inspect(result)
            elif isinstance(result, tuple) and result:
                self._inspect(result[0])
            return result

        return watched

    def _inspect(self, observation: Any) -> None:
        if any(array.tobytes() != content for arrays in self._returned for array, content in arrays):
            self._findings.warn(
                "changed_in_place",
                "An observation was changed in place after it had been returned. Paceline copies it in time, "
                "but wrappers that keep observations see the wrong ones. Return a copy.",
            )
        self._returned.append([(array, array.tobytes()) for array in _arrays(observation)])


def _arrays(value: Any) -> Iterator[Any]:
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, Mapping):
        yield from _arrays(list(value.values()))
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _arrays(item)


def check_standards(env_factory: EnvFactory, masked: bool, findings: Findings) -> None:
    """Run Gymnasium's or PettingZoo's checker, and report its errors as warnings.

    They are not errors, since Paceline has already run the environment. The checkers' own warnings are
    ignored: they concern style, and most standard environments trigger some.
    """
    with closing(env_factory.make()) as env, warnings.catch_warnings(), redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        is_gymnasium = isinstance(env, gymnasium.Env)
        if hasattr(env, "__dict__") and hasattr(env, "step"):
            vars(env).update(step=_counted(env.step))
        if masked and isinstance(env, Simulation) and not is_gymnasium:
            return  # Paceline shapes its masks, and PettingZoo's checker cannot read those of bits.
        try:
            if is_gymnasium:
                _check_gymnasium(env, masked)
            elif "pettingzoo" in sys.modules:
                _check_pettingzoo(env)
        except Exception as error:
            has_message = isinstance(error, AssertionError | gymnasium.error.Error) and str(error) != ""
            text = re.sub(r"\s+", " ", str(error) if has_message else described(error))
            findings.warn("api", f"{'Gymnasium' if is_gymnasium else 'PettingZoo'}'s checker: {text:.400}")


def _counted(step: Callable[..., Any]) -> Callable[..., Any]:
    def counted(*arguments: Any, **keywords: Any) -> Any:
        spend("checks", 1)
        return step(*arguments, **keywords)

    return counted


def _check_gymnasium(env: Any, masked: bool) -> None:
    if masked:  # The whole checker would take illegal actions.
        env_checker.check_reset_return_type(env)
        env_checker.check_reset_options(env)
    else:
        env_checker.check_env(env, skip_render_check=True, skip_close_check=True)


def _check_pettingzoo(env: Any) -> None:
    import pettingzoo
    from pettingzoo.test import api_test, parallel_api_test

    if isinstance(env, pettingzoo.AECEnv):
        api_test(env, _CYCLES)
    elif isinstance(env, pettingzoo.ParallelEnv):
        parallel_api_test(env, _CYCLES)
