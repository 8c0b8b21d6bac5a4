"""The checks of `paceline check` that play random actions: invalid data, constant rewards, and speed."""

import hashlib
from contextlib import closing
from time import monotonic, perf_counter

import numpy as np

from paceline.diagnostics.findings import Findings
from paceline.diagnostics.health import constant_reward
from paceline.envs import Adapter, AdapterOptions, EnvFactory, EnvInfo
from paceline.envs.compiled.adapter import CompiledAdapter
from paceline.envs.compiled.single import declaration_of
from paceline.envs.leases import EnvLease
from paceline.envs.steps import ACT, RETIRED, SOLO_AGENT, Steps
from paceline.rollout.collector import Collector, CollectorConfig
from paceline.rollout.experience import RolloutData
from paceline.rollout.policy_set import PolicySet
from paceline.spaces import Array, Layout, field_name

LONGEST_EPISODE = 10_000
_EPISODES, _STEPS, _SECONDS = 5, 1000, 10.0
_LONGEST_STRETCH = 32
_ROUNDING = 1e-6

_MOST_COPIES, _MOST_BYTES = 1024, 2**22
_ROUNDS, _TIMING_SECONDS = 100, 1.0


class RandomRollout:
    """Plays at least five episodes and a thousand steps, or as much of that as ten seconds allow."""

    def __init__(
        self, env_info: EnvInfo, adapter_options: AdapterOptions, seed: int, findings: Findings
    ) -> None:
        self._env_info, self._options, self._seed, self._findings = env_info, adapter_options, seed, findings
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
            collector, deadline, stretch = self._collector(adapter, self._seed), perf_counter() + _SECONDS, 1
            while not (self._enough() or collector.exhausted or perf_counter() > deadline):
                collector.run(stretch)
                rollout = collector.cut()[0]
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
        return Collector(adapter, CollectorConfig(policies, self._options, seed=seed))

    def _watch(self, adapter: Adapter) -> None:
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
            own, layout = agents == agent, adapter.layout_of(agent)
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
                value, bounds = float(values[row, index]), (float(low[index]), float(high[index]))
                if abs(value - np.clip(value, *bounds)) > _ROUNDING * max(1, abs(value)):
                    self._findings.warn(
                        "outside_space",
                        f"{field_name('observation', part.path)}{whose} is {value:g} at index {index}, "
                        f"outside its space's {bounds[0]:g} to {bounds[1]:g}. Fix the value or the space.",
                    )
                    return


class RewardWatch:
    """A constant reward still teaches something if it is not 0 and episodes differ in their length."""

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
    env_factory: EnvFactory, env_info: EnvInfo, options: AdapterOptions, seed: int
) -> float:
    """On one core, with random actions and many copies in each call, as training steps them."""
    with closing(env_factory.make()) as env:
        declaration = declaration_of(env.unwrapped)
        observation_bytes = 4 * declaration.layout.observation.width * len(declaration.agents)
        copies = _MOST_BYTES // (declaration.state_dtype.itemsize + observation_bytes)
        adapter = CompiledAdapter([env] * min(max(copies, 1), _MOST_COPIES))
    adapter.lease = EnvLease(env_factory)
    policies = PolicySet.for_playing("random", None, env_info)
    collector = Collector(adapter, CollectorConfig(policies, options, seed=seed))
    steps, seconds, deadline = 0, 0.0, monotonic() + _TIMING_SECONDS
    for _ in range(_ROUNDS):
        collector.run(1)
        rollout, stats = collector.cut()
        steps, seconds = steps + rollout.env_steps, seconds + stats.env_seconds
        if monotonic() > deadline:
            break
    return steps / seconds
