"""Where a run stands after an update."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from paceline.policy.snapshot import Snapshot
from paceline.sampling.replay import Cursors
from paceline.training.ppo import PolicyState


@dataclass(frozen=True)
class Standing:
    """It is replaced in one assignment, so it is fit to be saved whenever training is interrupted."""

    policies: Mapping[str, PolicyState]
    version: int = 0
    env_steps: int = 0
    episodes: int = 0
    elapsed_s: float = 0.0
    recent: list[list[float]] = field(default_factory=list)
    """The return and the length of the latest episodes."""
    best_return: float | None = None
    options: dict[str, Any] | None = None
    """What environments get at their next reset."""
    pool: tuple[Snapshot, ...] = ()
    cursors: list[Cursors] = field(default_factory=list)

    def replace(self, **changes: Any) -> "Standing":
        return dataclasses.replace(self, **changes)

    def passed(self, every: int, since: "Standing") -> bool:
        """Whether the steps have reached another multiple of `every`."""
        return self.env_steps // every > since.env_steps // every

    def to_data(self) -> dict[str, Any]:
        policies = {name: state.to_data() for name, state in self.policies.items()}
        return vars(self) | {"policies": policies, "pool": [snapshot._to_data() for snapshot in self.pool]}

    @staticmethod
    def from_data(data: Mapping[str, Any]) -> "Standing":
        plain = Standing(**{name: data[name] for name in Standing.__dataclass_fields__})
        policies = {name: PolicyState.from_data(state) for name, state in data["policies"].items()}
        return plain.replace(policies=policies, pool=tuple(map(Snapshot._from_data, data["pool"])))
