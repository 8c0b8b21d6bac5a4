"""Checks that need some thousands of training steps."""

from collections.abc import Collection, Sequence

from paceline.errors import logger
from paceline.experience import RolloutData
from paceline.sampling import CollectStats
from paceline.training.diagnostics.findings import Findings
from paceline.training.diagnostics.rewards import RewardWatch

_STEPS_BEFORE_INFO_CHECK = 10_000
# Exploration may need tens of thousands of steps to reach a goal once, as on Acrobot-v1.
_STEPS_BEFORE_REWARD_CHECK = 100_000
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

    def add(self, rollouts: Sequence[RolloutData], stats: Sequence[CollectStats]) -> None:
        if not self._missing and not self._judges_rewards:
            return
        for rollout in rollouts:
            self._rewards.add(rollout)
            self._episodes += len(rollout.episodes)
        self._missing = [name for name in self._missing if not any(name in s.info_counts for s in stats)]
        if self._episodes and self._rewards.steps >= _STEPS_BEFORE_INFO_CHECK:
            self._check_info()
        if self._episodes and self._rewards.steps >= _STEPS_BEFORE_REWARD_CHECK:
            self._check_rewards()

    def finish(self) -> None:
        if self._rewards.steps:
            self._check_rewards()
            self._check_info()

    def _check_rewards(self) -> None:
        if self._judges_rewards and self._rewards.steps >= _FEWEST_STEPS_TO_JUDGE:
            findings = Findings()
            self._rewards.check(findings)
            findings.log()
        self._judges_rewards = False

    def _check_info(self) -> None:
        steps = self._rewards.steps
        for name in self._missing:
            logger.warning(
                f"log_info names {name!r}, but no info has had a number of that name in {steps:,} steps."
            )
        self._missing = []
