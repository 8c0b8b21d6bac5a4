"""A saved run's policies and environment, with agents mapped to policies as in training."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.backends import BackendChoice
from paceline.config import Config
from paceline.envs import EnvFactory
from paceline.errors import InputError, logger, suggest
from paceline.evaluation.episodes import Evaluation, RunEnv, evaluate
from paceline.runs.folder import Which
from paceline.runs.format import read_checkpoint
from paceline.runs.loading import load_named
from paceline.sampling import look_up, stem


@dataclass(frozen=True)
class SavedRun:
    path: str | os.PathLike[str]
    config: Config
    version: int
    env: str | None
    policies: dict[str, Any]
    agent_policies: dict[str, str]

    @staticmethod
    def open(path: str | os.PathLike[str], which: Which = "latest") -> "SavedRun":
        checkpoint, choice = read_checkpoint(path, which), BackendChoice(device="cpu")
        policies: dict[str, Any] = {name: choice.policy(each) for name, each in checkpoint.snapshots.items()}
        policies |= {name: "random" for name, each in checkpoint.config.frozen.items() if each == "random"}
        info = checkpoint.info
        return SavedRun(path, checkpoint.config, checkpoint.version, info.env, policies, info.agent_policies)

    def policy_of(self, agent: str) -> str:
        saved = look_up(self.agent_policies, agent)
        name = saved or (stem(agent) if len(self.policies) > 1 else next(iter(self.policies)))
        if name not in self.policies and saved is None:
            raise InputError(
                f"The run has no policy for the agent {agent!r}.{suggest(agent, self.agent_policies)}"
            )
        if name not in self.policies:
            raise InputError(
                f"{self.path} used a mapping or a policy from Python for {agent!r}, and a run folder "
                "holds no code. Call paceline.evaluate with them."
            )
        return name

    def env_factory(
        self,
        env: str | None = None,
        env_args: Mapping[str, Any] | None = None,
        wrappers: Sequence[str] | None = None,
    ) -> EnvFactory:
        """The run's environment as it was evaluated, or `env`, which gets none of its arguments or wrappers.

        `wrappers` take the place of the run's.
        """
        config, own = self.config, env in (None, self.env)
        if own and self.env is None:
            raise InputError(f"{self.path} does not know its environment by name. Give one with --env.")
        arguments = {**config.env_args, **config.eval_env_args} if own else {}
        if config.wrapper and not own and wrappers is None:
            names = " ".join(config.wrapper)
            logger.warning(f"The run's wrappers are not put around {env}. To use them, add --wrapper {names}")
        config = config if own else config.replace(vector=False, wrapper=())
        config = config if wrappers is None else config.replace(wrapper=wrappers)
        return EnvFactory.configured(env or self.env, config, arguments | dict(env_args or {}))

    def evaluate(
        self, env_factory: EnvFactory, episodes: int, *, opponent: str | None = None, **options: Any
    ) -> Evaluation:
        """`opponent` is "random", `RUN` or `RUN#POLICY`. `options` are those of `evaluate`."""
        options = {
            "seed": self.config.test_seed,
            "reset_options": self.config.eval_reset_options,
            "horizon": self.config.horizon,
            "opponent": _opponent(opponent),
            **options,
        }
        env = RunEnv(env_factory, self.config)
        return evaluate(self.policies, env, episodes, policy_map=self.policy_of, **options)


def _opponent(name: str | None) -> Any:
    if name is None or name == "random":
        return name
    if not Path(name).is_dir():
        return load_named(name)
    other = SavedRun.open(name)
    by_agent = {agent: other.policies[other.policy_of(agent)] for agent in other.agent_policies}
    return by_agent if len(other.policies) > 1 and by_agent else other.policies
