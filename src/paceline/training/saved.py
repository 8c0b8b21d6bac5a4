"""A saved run's policies, seated in its environment as they were in training."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.backends import BackendChoice
from paceline.config import Config
from paceline.envs.recipe import Recipe
from paceline.errors import InputError, suggest
from paceline.runs.folder import RunFolder, Which
from paceline.runs.loading import saved_snapshots
from paceline.sampling.mapping import look_up, stem
from paceline.training.evaluation import Evaluation, evaluate
from paceline.training.lineup import load_named


@dataclass(frozen=True)
class SavedRun:
    path: str | os.PathLike[str]
    config: Config
    env: str | None
    policies: dict[str, Any]
    seats: dict[str, str]

    @staticmethod
    def open(path: str | os.PathLike[str], which: Which = "latest") -> "SavedRun":
        data = RunFolder(path).read(which)
        config, choice = Config(**data["config"]), BackendChoice(device="cpu")
        policies: dict[str, Any] = {name: choice.policy(each) for name, each in saved_snapshots(data).items()}
        policies |= {name: "random" for name, each in config.frozen.items() if each == "random"}
        return SavedRun(path, config, data["env"], policies, data["seats"])

    def policy_of(self, agent: str) -> str:
        name = look_up(self.seats, agent) or (
            stem(agent) if len(self.policies) > 1 else next(iter(self.policies))
        )
        if name not in self.policies and look_up(self.seats, agent) is None:
            raise InputError(f"The run has no policy for the agent {agent!r}.{suggest(agent, self.seats)}")
        if name not in self.policies:
            raise InputError(
                f"{self.path} seated {agent!r} with a mapping or a policy from Python, and a run folder "
                "holds no code. Call paceline.evaluate with them."
            )
        return name

    def recipe(self, env: str | None = None, env_args: Mapping[str, Any] | None = None) -> Recipe:
        """The run's environment as it was evaluated, or `env`, which gets none of the run's arguments."""
        config, own = self.config, env in (None, self.env)
        if own and self.env is None:
            raise InputError(f"{self.path} does not know its environment by name. Give one with --env.")
        arguments = {**config.env_args, **config.eval_env_args} if own else {}
        return Recipe.of(
            env or self.env, arguments | dict(env_args or {}), config.vector and own, config.frame_stack
        )

    def evaluate(
        self,
        env: str | Recipe | None = None,
        episodes: int = 10,
        *,
        env_args: Mapping[str, Any] | None = None,
        opponent: str | None = None,
        **options: Any,
    ) -> Evaluation:
        """`opponent` is "random", `RUN` or `RUN#POLICY`. `options` are those of `evaluate`."""
        recipe = env if isinstance(env, Recipe) else self.recipe(env, env_args)
        options = {"horizon": self.config.horizon, "opponent": _opponent(opponent), **options}
        return evaluate(self.policies, recipe, episodes, policy_map=self.policy_of, **options)


def _opponent(name: str | None) -> Any:
    if name is None or name == "random":
        return name
    if not Path(name).is_dir():
        return load_named(name)
    other = SavedRun.open(name)
    by_agent = {agent: other.policies[other.policy_of(agent)] for agent in other.seats}
    return by_agent if len(other.policies) > 1 and by_agent else other.policies
