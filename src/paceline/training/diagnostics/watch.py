"""What shows only once a run has been going for a while."""

import logging
from collections.abc import Collection, Sequence

from paceline.experience.rollout import Rollout
from paceline.sampling.collector import Tally
from paceline.training.diagnostics.findings import Findings
from paceline.training.diagnostics.rewards import RewardWatch

_PATIENCE_STEPS = 10_000
_FEWEST_STEPS_TO_JUDGE = 2_000


class RunWatch:
    """Says once whether rewards never varied, and which names of `log_info` never came.

    Rewards are judged only in a run `from_scratch`: a policy that has mastered its task may earn the same
    at every step.
    """

    def __init__(self, log_info: Collection[str], from_scratch: bool) -> None:
        self._missing = list(log_info)
        self._rewards, self._judges_rewards = RewardWatch(), from_scratch
        self._episodes = 0
        self._done = False

    def add(self, rollouts: Sequence[Rollout], tallies: Sequence[Tally]) -> None:
        if self._done:
            return
        for rollout in rollouts:
            self._rewards.add(rollout)
            self._episodes += len(rollout._finished)
        self._missing = [name for name in self._missing if not any(name in t.info_counts for t in tallies)]
        if self._rewards.steps >= _PATIENCE_STEPS and self._episodes:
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
            logging.getLogger("paceline").warning(
                f"log_info names {name!r}, but no info has had a number of that name in {steps:,} steps."
            )
