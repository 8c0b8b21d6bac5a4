"""A saved run's policies and environment, with agents mapped to policies as in training."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from paceline.backends import BackendChoice
from paceline.config import Config
from paceline.envs import EnvFactory
from paceline.errors import InputError, logger, suggest
from paceline.evaluation.episodes import EvalSpec
from paceline.policy import Origin
from paceline.runs.folder import Which
from paceline.runs.format import read_checkpoint
from paceline.runs.loading import load_players, scripts_of
from paceline.sampling import look_up, stem


@dataclass(frozen=True)
class SavedRun:
    path: str | os.PathLike[str]
    origin: Origin
    which: Which
    """How the checkpoint was named."""
    version: int
    description: str
    """Which checkpoint it is, in words."""
    policies: dict[str, Any]
    agent_policies: dict[str, str]
    learning: tuple[str, ...]
    """The names of the policies that were not frozen."""
    training_return: float | None
    """The mean return of the last training episodes before the checkpoint."""

    @staticmethod
    def open(
        path: str | os.PathLike[str], which: Which = "latest", with_scripts: bool = True, trust: bool = False
    ) -> "SavedRun":
        """`with_scripts` imports the functions that the setting `frozen` names."""
        checkpoint, choice = read_checkpoint(path, which, trust), BackendChoice(device="cpu")
        policies: dict[str, Any] = {name: choice.policy(each) for name, each in checkpoint.snapshots.items()}
        unweighted = {name: None for name in checkpoint.config.frozen if name not in policies}
        policies |= load_players(scripts_of(checkpoint, path)) if with_scripts else unweighted
        info, recent = checkpoint.info, checkpoint.recent_returns
        return SavedRun(
            path,
            checkpoint.run_origin,
            which,
            checkpoint.version,
            f"{path}, {checkpoint.description}",
            policies,
            info.agent_policies,
            tuple(checkpoint.learning),
            fmean(recent) if recent else None,
        )

    @property
    def config(self) -> Config:
        return self.origin.config

    @property
    def _has_roles(self) -> bool:
        """Whether agents had different policies. In self-play, the frozen ones are the pool's."""
        return len(self.learning if self.config.self_play else self.policies) > 1

    def policy_of(self, agent: str) -> str:
        saved = look_up(self.agent_policies, agent)
        name = saved or (stem(agent) if self._has_roles else self.learning[0])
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
        env: Any = None,
        env_args: Mapping[str, Any] | None = None,
        wrappers: Sequence[str] | None = None,
    ) -> EnvFactory:
        """The run's environment as it was evaluated, or `env`, which gets none of its arguments or wrappers.

        `wrappers` take the place of the run's.
        """
        config, own = self.config, env in (None, self.origin.env)
        env = self.origin.named_env(self.path) if env is None else env
        if own:
            self.origin.check_arguments(self.path, env, env_args or {})
        if own and wrappers is None:
            self.origin.check_wrappers(self.path)
        arguments = {**config.env_args, **config.eval_env_args} if own else {}
        if config.wrapper and not own and wrappers is None:
            names = " ".join(config.wrapper)
            logger.warning(f"The run's wrappers are not put around {env}. To use them, add --wrapper {names}")
        config = config if own else config.replace(vector=False, wrapper=())
        config = config if wrappers is None else config.replace(wrapper=wrappers)
        factory = EnvFactory.configured(env, config, arguments | dict(env_args or {}))
        return factory.for_acting()

    def spec(self, env_factory: EnvFactory) -> EvalSpec:
        """The run's test episodes. Another environment than its own gets none of its reset options."""
        return EvalSpec(
            self.policies,
            env_factory,
            seed=self.config.test_seed,
            policy_map=self.policy_of,
            horizon=self.config.horizon,
            teams=self.config.teams,
            frozen=self.policies.keys() - self.learning,
            reset_options=self.config.eval_reset_options if env_factory.name == self.origin.env else None,
            seed_once=self.config.seed_each_episode is False,
        )
