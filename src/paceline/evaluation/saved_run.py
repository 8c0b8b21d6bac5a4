"""A saved run's policies and environment, with agents mapped to policies as in training."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from paceline.backends import BackendChoice
from paceline.config import Settings
from paceline.config.settings import Tag, declared_default, tagged
from paceline.envs import EnvFactory
from paceline.errors import InputError, suggest
from paceline.evaluation.episodes import EvalSpec
from paceline.policy import PolicyMetadata
from paceline.rollout.policy_set import look_up, stem
from paceline.runs.folder import Which
from paceline.runs.format import Checkpoint, read_checkpoint
from paceline.runs.loading import PlayerName, check_scripts, load_opponent, load_players, scripts_of


@dataclass(frozen=True)
class SavedRun:
    path: str | os.PathLike[str]
    checkpoint: Checkpoint
    which: Which
    """How the checkpoint was named."""
    policies: dict[str, Any]

    @staticmethod
    def open(
        path: str | os.PathLike[str], which: Which = None, with_scripts: bool = True, trust: bool = False
    ) -> "SavedRun":
        """`with_scripts` imports the functions that the setting `frozen` names."""
        checkpoint, choice = read_checkpoint(path, which, trust), BackendChoice(device="cpu")
        policies: dict[str, Any] = {name: choice.policy(each) for name, each in checkpoint.snapshots.items()}
        unweighted = {name: None for name in checkpoint.config.frozen if name not in policies}
        policies |= load_players(scripts_of(checkpoint, path)) if with_scripts else unweighted
        return SavedRun(path, checkpoint, which, policies)

    @property
    def config(self) -> Settings:
        return self.checkpoint.config

    @property
    def metadata(self) -> PolicyMetadata:
        return self.checkpoint.run_metadata

    @property
    def version(self) -> int:
        return self.checkpoint.version

    @property
    def learning(self) -> tuple[str, ...]:
        """The names of the policies that were not frozen."""
        return tuple(self.checkpoint.learning)

    @property
    def _has_roles(self) -> bool:
        """Whether agents had different policies. In self-play, the frozen ones are the pool's."""
        return len(self.learning if self.config.self_play else self.policies) > 1

    def policy_of(self, agent: str) -> str:
        seats = self.checkpoint.info.agent_policies
        saved = look_up(seats, agent)
        name = saved or (stem(agent) if self._has_roles else self.learning[0])
        if name not in self.policies and saved is None:
            raise InputError(f"The run has no policy for the agent {agent!r}.{suggest(agent, seats)}")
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
        """Return the run's environment as it was evaluated, or `env`. `wrappers` replace the run's."""
        metadata, config = self.metadata, self.config
        is_own = env is None or metadata.is_env(env)
        env = metadata.named_env(self.path) if env is None else env
        if is_own:
            metadata.check_arguments(self.path, env, env_args or {})
            if wrappers is None:
                metadata.check_wrappers(self.path)
        else:
            replaced = ["wrapper"] if wrappers is not None else []
            metadata.warn_of_left_out(
                self.path, env, [name for name in tagged(Tag.ENV) if name not in replaced]
            )
            config = config.replace(**{name: declared_default(name) for name in tagged(Tag.ENV)})
        config = config if wrappers is None else config.replace(wrapper=wrappers)
        arguments = {
            **(metadata.arguments_for(env) if is_own else {}),
            **config.eval_env_args,
            **(env_args or {}),
        }
        return EnvFactory.configured(env, config, arguments).for_acting()

    def usual_opponent(self) -> Any:
        """Return whom a run of self-play is measured against: its `eval_opponent`, or else random play."""
        players = self.checkpoint.info.opponent or {}
        name = self.config.eval_opponent or "random"
        if players or not PlayerName.parse(name):
            check_scripts(self.checkpoint, self.path, players.values() or [name])
        return load_players(players) if players else load_opponent(name)

    def spec(self, env_factory: EnvFactory, env: Any = None) -> EvalSpec:
        """The run's test episodes. An `env` other than its own gets none of its reset options."""
        return EvalSpec(
            self.policies,
            env_factory,
            seed=self.config.test_seed,
            policy_map=self.policy_of,
            horizon=self.config.horizon,
            teams=self.config.teams,
            frozen=self.policies.keys() - self.learning,
            reset_options=self.config.eval_reset_options
            if env is None or self.metadata.is_env(env)
            else None,
            seed_once=self.config.seed_each_episode is False,
        )
