"""Checks that need some thousands of training steps."""

from collections.abc import Collection, Sequence

from paceline.errors import logger
from paceline.experience import RolloutData
from paceline.sampling import CollectStats
from paceline.training.diagnostics.findings import Findings
from paceline.training.diagnostics.rewards import RewardWatch

_STEPS_BEFORE_CHECK = 10_000
_FEWEST_STEPS_TO_JUDGE = 2_000


class RunWatch:
    """Warns once if rewards never varied, or if a name in `log_info` never appeared.

    Rewards are judged only in a run `from_scratch`: a policy that has mastered its task may earn the same
    at every step.
    """

    def __init__(self, log_info: Collection[str], from_scratch: bool) -> None:
        self._missing = list(log_info)
        self._rewards, self._judges_rewards = RewardWatch(), from_scratch
        self._episodes = 0
        self._done = False

    def add(self, rollouts: Sequence[RolloutData], stats: Sequence[CollectStats]) -> None:
        if self._done:
            return
        for rollout in rollouts:
            self._rewards.add(rollout)
            self._episodes += len(rollout.episodes)
        self._missing = [name for name in self._missing if not any(name in s.info_counts for s in stats)]
        if self._rewards.steps >= _STEPS_BEFORE_CHECK and self._episodes:
            self.finish()

    def finish(self) -> None:
        steps = self._rewards.steps
        if self._done or not steps:
            return
        self._done, findings = True, Findings()
        if self._judges_rewards and steps >= _FEWEST_STEPS_TO_JUDGE:
            self._rewards.check(findings)
        findings.log()
        for name in self._missing:
            logger.warning(
                f"log_info names {name!r}, but no info has had a number of that name in {steps:,} steps."
            )
