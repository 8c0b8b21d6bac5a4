"""A saved run's policies and environment, with agents mapped to policies as in training."""

import os
from dataclasses import dataclass
from typing import Any

from paceline.backends import BackendChoice
from paceline.config import Settings
from paceline.config.settings import Tag, declared_default, tagged
from paceline.envs import EnvFactory
from paceline.errors import InputError, suggest
from paceline.evaluation.episodes import EvalOptions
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
        """Load a run's checkpoint. `with_scripts` imports the functions that the setting `frozen` names."""
        checkpoint = read_checkpoint(path, which, trust)
        choice = BackendChoice(device="cpu")
        policies: dict[str, Any] = {
            name: choice.policy(snapshot) for name, snapshot in checkpoint.snapshots.items()
        }
        unweighted = {name: None for name in checkpoint.config.frozen if name not in policies}
        policies |= load_players(scripts_of(checkpoint, path)) if with_scripts else unweighted
        return SavedRun(path, checkpoint, which, policies)

    @property
    def settings(self) -> Settings:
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
        return len(self.learning if self.settings.self_play else self.policies) > 1

    def policy_of(self, agent: str) -> str:
        """Return the name of the policy that plays this agent."""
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

    def env_factory(self, given: EvalOptions) -> EnvFactory:
        """Return the run's evaluation environment, or `given.env`, with the given arguments and wrappers."""
        metadata = self.metadata
        settings = self.settings
        env = metadata.named_env(self.path) if given.env is None else given.env
        env_args = given.env_args or {}
        if self._is_own_env(given.env):
            metadata.check_arguments(self.path, env, env_args)
            if given.wrapper is None:
                metadata.check_wrappers(self.path)
            arguments = {**metadata.arguments_for(env), **settings.eval_env_args, **env_args}
        else:
            left_out = [name for name in tagged(Tag.ENV) if name != "wrapper" or given.wrapper is None]
            metadata.warn_of_left_out(self.path, env, left_out)
            settings = settings.replace(**{name: declared_default(name) for name in tagged(Tag.ENV)})
            arguments = dict(env_args)
        if given.wrapper is not None:
            settings = settings.replace(wrapper=given.wrapper)
        return EnvFactory.configured(env, settings, arguments).for_acting()

    def usual_opponent(self) -> Any:
        """Return the opponent of a self-play run: its `eval_opponent`, or else random play."""
        players = self.checkpoint.info.opponent or {}
        name = self.settings.eval_opponent or "random"
        if players or not PlayerName.parse(name):
            check_scripts(self.checkpoint, self.path, players.values() or [name])
        return load_players(players) if players else load_opponent(name)

    def options(self, given: EvalOptions) -> EvalOptions:
        """Return `given`, filled in for the run's test episodes. Its reset options suit only its own env."""
        settings = self.settings
        reset_options = given.reset_options or {}
        if settings.eval_reset_options and self._is_own_env(given.env):
            reset_options = {**settings.eval_reset_options, **reset_options}
        return given.replace(
            seed=settings.test_seed if given.seed is None else given.seed,
            horizon=given.horizon or settings.horizon,
            reset_options=reset_options,
            seed_once=not settings.seed_each_episode,
            policy_map=self.policy_of,
            teams=given.teams or settings.teams,
            frozen=self.policies.keys() - self.learning,
        )

    def check_reset_options(self, given: EvalOptions) -> None:
        """Raise InputError if a policy file has withheld a reset option that `given` does not supply."""
        if self.settings.eval_reset_options and self._is_own_env(given.env):
            self.metadata.check_reset_options(self.path, given.reset_options or {}, "--reset-option")

    def _is_own_env(self, env: Any) -> bool:
        return env is None or self.metadata.is_env(env)
