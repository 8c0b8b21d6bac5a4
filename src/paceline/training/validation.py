"""Evaluating a trainer's policies on the validation episodes: during training, on request, and at its end."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from paceline.algorithms.interface import TrainState
from paceline.errors import InputError
from paceline.evaluation.episodes import EvalOptions, at_temperature, evaluate, play
from paceline.evaluation.matches import for_every_side
from paceline.evaluation.results import Evaluation
from paceline.policy import Policy
from paceline.rollout.actors import architecture_of
from paceline.runs.loading import load_opponent, load_players
from paceline.training.environments import Environments
from paceline.training.request import RunRequest
from paceline.training.setup import RunSetup

_LONGEST_EPISODE = 4  # In the final evaluation, as a multiple of the longest recent one of training.
_EPISODES_IN_BUDGET = 10  # With a parent, an episode may also take a round's steps divided by this.


class Validation:
    """`policy_in` gives a state's policy of that name."""

    def __init__(
        self,
        request: RunRequest,
        run: RunSetup,
        envs: Environments,
        policy_in: Callable[[TrainState, str], Policy],
    ) -> None:
        self._run, self._config, self._envs, self._policy_in = run, run.config, envs, policy_in
        self._opponent = _eval_opponent(run, request)

    def evaluate(
        self, policies: Mapping[str, Policy], episodes: int, arguments: Mapping[str, Any], **fields: Any
    ) -> Evaluation:
        """`arguments` are those of `paceline.evaluate`, and `fields` are further ones of `EvalOptions`."""
        config, factory = self._config, self._envs.eval_factory
        players, seats = self._players(policies)
        inspect.signature(evaluate).bind(players, factory, episodes, **arguments)  # Refuses any others.
        options = EvalOptions.for_run(config).replace(
            episodes=episodes,
            seed=config.eval_seed,
            deterministic=False if config.eval_stochastic else None,
            reset_options=config.eval_reset_options,
            frozen=self._run.policies.actors.keys(),
            **seats,
        )
        options = options.replace(**arguments, **fields)
        factory = dataclasses.replace(factory, arguments={**factory.arguments, **(options.env_args or {})})
        self._envs.close_if_from_another_thread()
        self._envs.factory.cache.close()  # Before training, since the simulator may allow only one copy.
        return play(players, factory, options)

    def metrics(self, state: TrainState) -> dict[str, Any]:
        """Return the metrics of an evaluation that `eval_every` has scheduled."""
        config = self._config
        result = self.evaluate(
            self._policies(self._run.extensions.as_validated(state)), config.eval_episodes, {}
        )
        # Against frozen opponents, only the learners' own returns say which checkpoint is best.
        own = [result.policies[name]["mean_return"] for name in state.policies if name in result.policies]
        score = sum(own) / len(own) if own and self._run.policies.actors else result.mean_return
        metrics: dict[str, Any] = {"eval_return": score, "eval_length": result.mean_length}
        if config.cost_limit is not None:
            metrics["eval_cost"] = result.mean_cost or 0.0
            metrics["eval_cost_high"] = (
                result.cost_interval[1] if result.cost_interval else metrics["eval_cost"]
            )
        if result.wins is not None:
            metrics["eval_win_rate"] = result.wins / result.episodes
        if result.success_rate is not None:
            metrics["eval_success_rate"] = result.success_rate
        if info := {name: each["mean"] for name, each in result.info.items() if name in config.log_info}:
            metrics["eval_info"] = info
        return metrics

    def play_final(
        self, latest: TrainState, state: TrainState, episodes: int, steps: int, round_number: int
    ) -> Evaluation:
        """Play one round of the final evaluation with a candidate's or the parent's `state`.

        Each round has episodes of its own.
        """
        config, run = self._config, self._run
        options: dict[str, Any] = {"seed": config.eval_seed + 1 + round_number}
        # Deterministic play may go round in a circle for ever.
        cut_off = _LONGEST_EPISODE * int(max(length for _, length in latest.recent_episodes))
        if run.parent_policies:  # A run that has learned to fail early must not cut its parent short.
            cut_off = max(cut_off, steps // _EPISODES_IN_BUDGET)
        if run.env_info.restartable and not 0 < run.env_info.episode_limit(config.horizon) <= cut_off:
            options["horizon"] = cut_off
        if config.self_play and not self._opponent:  # Random play would not punish a habit.
            sampling = self._policies(latest.acting(stochastic=True))
            options["opponent"] = {agent: sampling[name] for agent, name in run.agent_policies.items()}
        has_frozen = run.policies.actors and not run.env_info.agents_apart
        scored = list(state.policies) if has_frozen else None
        policies = self._policies(state)
        if config.eval_stochastic:  # All others then sample, but the parent keeps its own way.
            policies = {
                name: policy if policy.snapshot.stochastic else at_temperature(policy, 0)
                for name, policy in policies.items()
            }
        fields = {"borrows": True, "step_budget": steps, "scored": scored, "purpose": "the final evaluation"}
        return self.evaluate(policies, episodes, options, **fields)

    def _policies(self, state: TrainState) -> dict[str, Policy]:
        return {name: self._policy_in(state, name) for name in state.policies}

    def _players(self, learning: Mapping[str, Policy]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the policies of an evaluation, and the options that seat them.

        An opponent replaces frozen ones.
        """
        policies: dict[str, Any] = dict(learning)
        run, opponent = self._run, self._opponent
        if self._config.self_play:
            seats = {"policy_map": run.agent_policies} if len(policies) > 1 else {}
            return policies, seats | {"opponent": opponent or "random"}
        if opponent is None or not run.policies.actors:
            return policies | run.policies.actors, {"policy_map": run.policies.rule, "opponent": opponent}
        return policies | _in_place_of_frozen(opponent, run), {"policy_map": run.policies.rule}


def _eval_opponent(run: RunSetup, request: RunRequest) -> Any:
    """Load the opponent. One that does not fit is refused now, and not at the first evaluation."""
    config = run.config
    opponent = load_players(run.opponent) if run.opponent else load_opponent(config.eval_opponent)
    if opponent is None:
        return None
    if not run.env_info.multi_agent:
        raise InputError("eval_opponent needs an environment with at least two agents.")
    if config.eval_env_args or request.code["eval_env"] is not None:  # It may have other agents.
        return opponent
    try:
        if config.self_play or not run.policies.actors:
            for_every_side(opponent, None, run.env_info, "opponent")
        else:
            for name, policy in _in_place_of_frozen(opponent, run).items():
                needed, architecture = run.policies.specs[name].layout, architecture_of(policy)
                if architecture and not architecture.layout.fits(needed):
                    raise InputError(f"It is for {architecture.layout}, but {name!r} needs {needed}.")
    except InputError as error:
        raise InputError(f"eval_opponent is {config.eval_opponent}. {error}") from None
    return opponent


def _in_place_of_frozen(opponent: Any, run: RunSetup) -> dict[str, Any]:
    """Return, for each frozen policy, the opponent's policy for the same agent."""
    if not isinstance(opponent, dict):
        return dict.fromkeys(run.policies.actors, opponent)
    first = next(iter(opponent.values()))
    return {name: opponent.get(run.policies.members[name][0], first) for name in run.policies.actors}
