"""Finished clones as an ordinary run: their policies, their validation returns and their folder."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from paceline.algorithms.interface import PolicyState, Start
from paceline.algorithms.registry import algorithm_of
from paceline.config import Settings
from paceline.config.defaults import resolve
from paceline.config.settings import declared_default, with_chosen
from paceline.envs import EnvFactory
from paceline.evaluation.episodes import EvalOptions, play
from paceline.evaluation.results import Evaluation
from paceline.imitation.exploration import Snapshots
from paceline.policy import Policy
from paceline.runs.format import RunInfo
from paceline.runs.writer import RunWriter
from paceline.training.checkpoints import checkpoint_entries
from paceline.training.environments import Environments
from paceline.training.request import PathLike, RunRequest
from paceline.training.setup import RunSetup, task_facts
from paceline.training.warm_start import WarmStart

_EVALUATED_SHARE, _FEWEST_STEPS, _FEWEST_EPISODES = 0.1, 2500, 2


@dataclass(frozen=True)
class CloneRun:
    request: RunRequest
    envs: Environments
    setup: RunSetup

    def policies(self, clones: Snapshots, is_over_limit: bool = False) -> dict[str, Policy]:
        metadata = replace(self._info.metadata(self.setup.config, clones), is_over_limit=is_over_limit)
        backends = self.setup.backends
        return {name: Policy(backends[name].network(each), metadata) for name, each in clones.items()}

    def first_evaluation(self, clones: Snapshots, transitions: int) -> Evaluation:
        """Evaluate the most likely actions, in as many episodes as the later evaluations may take too.

        Unless `eval_episodes` is given, their steps stay in proportion to the demonstrations.
        """
        most = self.setup.config.eval_episodes
        if "eval_episodes" in self.request.config.overrides or self.setup.env_info.compiled:
            return self.evaluate_clones(clones, most, deterministic=True)
        few = self.evaluate_clones(clones, _FEWEST_EPISODES, deterministic=True)
        episodes = min(int(max(_EVALUATED_SHARE * transitions, _FEWEST_STEPS) / few.mean_length), most)
        return (
            self.evaluate_clones(clones, episodes, deterministic=True)
            if episodes >= 2 * few.episodes
            else few
        )

    def evaluate_clones(self, clones: Snapshots, episodes: int, deterministic: bool = False) -> Evaluation:
        options = {"policy_map": self.setup.policies.rule, "deterministic": deterministic}
        return self._evaluate(self.policies(clones), self.envs.eval_factory, episodes=episodes, **options)

    def evaluate_teacher(self, teacher: Any, episodes: int) -> Evaluation:
        """A teacher sees single frames, with the critic's keys."""
        factory = replace(self.envs.factory, frame_stack=1, critic_keys=())
        return self._evaluate(teacher, factory, episodes=episodes)

    def save(
        self, clones: Snapshots, lines: Sequence[Mapping[str, Any]], out: PathLike, is_over_limit: bool
    ) -> None:
        """Write the run folder.

        A resume goes on with PPO, so the state and the settings are those that `init_from` would have.
        """
        counters = {name: lines[-1][name] for name in ("version", "env_steps", "elapsed_s")}
        config = self._ppo_config(clones, counters["version"])
        start = Start(has_trained_actor=True)
        data = algorithm_of(config).start(start, config)
        state = self.setup.first_state.replace(
            policies={name: PolicyState(clone, data=data) for name, clone in clones.items()},
            default_checkpoint=None if is_over_limit else "latest",
            **counters,
        )
        config = config.replace(steps=state.env_steps)
        with closing(RunWriter(out)) as writer:
            writer.make_room(self.request.overwrite)
            writer.begin(config, checkpoint_entries(config, self._info, state), lines)

    def _ppo_config(self, clones: Snapshots, version: int) -> Settings:
        """Return PPO's defaults for a clone and the usual budget, in place of what suited cloning."""
        parent = WarmStart(None, version, clones, dict.fromkeys(clones, self.setup.config))
        config = with_chosen(
            self.envs.config,
            steps=declared_default("steps"),
            learning_rate=None,
            epochs=None,
            minibatch_size=None,
        )
        return resolve(config, task_facts(config, self.setup.env_info, self.request.networks, parent))

    def _evaluate(self, policy: Any, factory: EnvFactory, **fields: Any) -> Evaluation:
        config = self.setup.config
        options = EvalOptions.for_run(config).replace(seed=config.eval_seed)
        return play(policy, factory, options.replace(**fields))

    @property
    def _info(self) -> RunInfo:
        env = self.envs.factory.name
        return RunInfo(env, self.request.required_on_resume(env), self.setup.agent_policies, {})
