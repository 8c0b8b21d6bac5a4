"""Detecting a budget that leaves too few updates to learn from."""

from paceline.config import Config
from paceline.learning.batch_sizes import batch_shape
from paceline.training.diagnostics.findings import Findings

_FEW_UPDATES = 8
_SHORTEST_JUDGED_RUN = 20_000  # A shorter one only tries whether things work.


def check_budget(config: Config, findings: Findings) -> None:
    num_envs, rollout_steps = batch_shape(config)
    updates = -(-config.steps // (num_envs * rollout_steps))
    if updates < _FEW_UPDATES and config.steps >= _SHORTEST_JUDGED_RUN:
        findings.warn(
            "few_updates",
            f"With {num_envs:,} environments and rollouts of {rollout_steps:,} steps, {config.steps:,} steps "
            f"end at update {updates}, and PPO needs dozens. "
            "Lower num_envs or rollout_steps, or raise steps.",
        )
