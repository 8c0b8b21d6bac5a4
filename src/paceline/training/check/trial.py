"""Random play through the sampler's own loop, which so raises whatever training would."""

import hashlib
from contextlib import closing
from time import perf_counter

import numpy as np
from gymnasium import spaces

from paceline.envs.facts import Facts
from paceline.envs.recipe import Recipe
from paceline.envs.source import Source, Wants
from paceline.experience.recorder import SOLO_AGENT
from paceline.experience.steps import Steps
from paceline.experience.tables import ACT, RETIRED
from paceline.sampling.cast import Cast
from paceline.sampling.collector import Collector
from paceline.spaces import Array, Layout
from paceline.spaces.codec import field_name
from paceline.training.diagnostics.findings import Findings
from paceline.training.diagnostics.rewards import RewardWatch

LONGEST_EPISODE = 10_000
_EPISODES, _STEPS, _SECONDS = 5, 1000, 10.0
_LONGEST_STRETCH = 32
_ROUNDING = 1e-6


class Trial:
    """Plays at least five episodes and a thousand steps, or as much of that as ten seconds allow."""

    def __init__(self, facts: Facts, wants: Wants, seed: int, findings: Findings) -> None:
        self._facts, self._wants, self._seed, self._findings = facts, wants, seed, findings
        self.steps = self.steps_without_end = 0
        self.seconds = 0.0
        """The time spent in the environment."""
        self.rewards = RewardWatch()
        self.returns: list[float] = []
        self.lengths: list[int] = []
        self.digests: list[bytes] = []
        """Of all that the environment said, for each time that it answered."""
        self.masked: dict[str, set[bool]] = {}
        """By agent, whether its decisions came with a mask."""

    def play(self, recipe: Recipe, num_envs: int, used: bool = False) -> None:
        """A `used` environment has been in another episode before, which a seeded reset must erase."""
        with closing(recipe.open(range(num_envs), self._seed)) as source:
            if used and not source._batched:
                self._collector(source, self._seed ^ 1).run(_LONGEST_STRETCH // 4)
            self._watch(source)
            collector, deadline, stretch = self._collector(source, self._seed), perf_counter() + _SECONDS, 1
            while not (self._enough() or collector.exhausted or perf_counter() > deadline):
                collector.run(stretch)
                rollout = collector.cut()[0]
                finished = rollout._finished
                self.rewards.add(rollout)
                self.steps += rollout.env_steps
                self.steps_without_end = 0 if len(finished) else self.steps_without_end + stretch
                self.returns += finished.returns.tolist()
                self.lengths += finished.column("length").tolist()
                stretch = min(2 * stretch, _LONGEST_STRETCH)

    def _enough(self) -> bool:
        plenty = len(self.returns) >= _EPISODES and self.steps >= _STEPS
        return plenty or self.steps_without_end >= LONGEST_EPISODE

    def _collector(self, source: Source, seed: int) -> Collector:
        cast = Cast("random", None, self._facts)
        collector = Collector(source, cast.plan(wants=self._wants, seed=seed))
        collector.actors = cast.actors
        return collector

    def _watch(self, source: Source) -> None:
        receive = source.receive

        def watched() -> Steps:
            started = perf_counter()
            steps = receive()
            self.seconds += perf_counter() - started
            self._inspect(source, steps)
            return steps

        vars(source)["receive"] = watched

    def _inspect(self, source: Source, steps: Steps) -> None:
        events = steps.events[: steps.count]
        digest = hashlib.sha256(events["reward"].tobytes() + events["status"].tobytes())
        agents = np.array(
            [steps.agents[slot] if source._multi_agent else SOLO_AGENT for slot in events["slot"].tolist()]
        )
        for agent in dict.fromkeys(agents.tolist()):
            own, layout = agents == agent, source._layout_of(agent)
            observed = own & events["observed"].astype(bool) & (events["status"] != RETIRED)
            rows = steps.observations[: steps.count][observed, : layout.observation.width]
            digest.update(rows.tobytes())
            self._check_bounds(rows, layout, f" of {agent!r}" if source._multi_agent else "")
            masked = events["masked"][own & (events["status"] == ACT)].astype(bool)
            self.masked.setdefault(agent, set()).update(masked.tolist())
        self.digests.append(digest.digest())

    def _check_bounds(self, rows: Array, layout: Layout, whose: str) -> None:
        for part in layout.observation.parts:
            if not isinstance(part.space, spaces.Box) or not len(rows):
                continue
            values = part.view(rows).reshape(len(rows), -1)
            low, high = part.space.low.ravel(), part.space.high.ravel()
            outside = (values < low) | (values > high)
            for row, index in np.argwhere(outside & np.isfinite(values)):
                value, bounds = float(values[row, index]), (float(low[index]), float(high[index]))
                if abs(value - np.clip(value, *bounds)) > _ROUNDING * max(1, abs(value)):
                    self._findings.warn(
                        "outside_space",
                        f"{field_name('observation', part.path)}{whose} is {value:g} at index {index}, "
                        f"outside its space's {bounds[0]:g} to {bounds[1]:g}. Mend the value or the space.",
                    )
                    return
