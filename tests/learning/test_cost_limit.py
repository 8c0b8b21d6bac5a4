"""Training under a limit on an episode's cost."""

from functools import partial

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from pettingzoo import ParallelEnv

import paceline
from paceline.cli import main
from paceline.runs.folder import RunFolder
from tests import games
from tests.learning.constrained import Offers, Throttle
from tests.probes import LINE, TWO, Probe, trained
from tests.reporting.test_report import report


@pytest.mark.learns
@pytest.mark.parametrize("unit", [1, 1000])
def test_every_seed_ends_near_the_limit_and_the_best_return(unit):
    for seed in range(5):
        config = paceline.Config(
            steps=60_000, seed=seed, cost_limit=8 * unit, env_args={"unit": unit}, threads=1
        )
        with paceline.Trainer(Throttle, config) as trainer:
            trainer.train()
            result = trainer.evaluate(100)
        assert result.mean_cost < 1.05 * 8 * unit
        assert result.mean_return > 0.95 * Throttle.best_return(8)
        assert not trainer.findings


@pytest.mark.learns
def test_a_limit_that_does_not_bind_changes_nothing_for_the_multiplier():
    with paceline.Trainer(Throttle, paceline.Config(steps=20_000, cost_limit=100)) as trainer:
        metrics = trainer.train()
    assert metrics["cost_multiplier"] == 0
    assert metrics["episode_cost"] > 35


@pytest.mark.learns
@pytest.mark.parametrize("settings", [{"backend": "torch"}, {"recurrent": "gru", "minibatch_size": 64}])
def test_other_networks_lower_their_cost_too(settings):
    with paceline.Trainer(Offers, paceline.Config(steps=3000, cost_limit=1, epochs=4, **settings)) as trainer:
        assert trainer.train()["episode_cost"] < 5


class Pair(ParallelEnv):
    """In each of three steps, one agent has a cost of 1 and the other of 3."""

    possible_agents = ("bot_0", "bot_1")

    def observation_space(self, agent):
        return LINE

    def action_space(self, agent):
        return TWO

    def reset(self, seed=None, options=None):
        self.agents, self.left = list(self.possible_agents), 3
        return dict.fromkeys(self.agents, np.zeros(1)), {agent: {"cost": 99} for agent in self.agents}

    def step(self, actions):
        self.left -= 1
        self.agents = self.agents if self.left else []
        columns = np.zeros(1), 0.0, not self.left, False
        return *(dict.fromkeys(actions, each) for each in columns), {
            "bot_0": {"cost": 1},
            "bot_1": {"cost": 3},
        }


costly = partial(Probe, info=lambda step: {"cost": np.float32(2)})


@pytest.mark.parametrize("env", [costly, lambda num_envs: SyncVectorEnv([costly] * num_envs), Pair])
def test_the_cost_is_an_episodes_sum_and_the_mean_of_its_agents(env):
    metrics = trained(env, cost_limit=1, eval_every=1).metrics
    assert metrics["episode_cost"] == metrics["eval_cost"] == 6
    assert metrics["cost_multiplier"] > 0


def test_the_cost_of_a_frozen_agent_counts_nowhere(tmp_path, capsys):
    frozen = {"policy_map": {Pair.possible_agents[0]: "fixed"}, "frozen": {"fixed": "random"}}
    metrics = games.trained(
        f"{__name__}:Pair", games.tiny(cost_limit=1, eval_every=1, **frozen), tmp_path
    ).metrics
    assert metrics["eval_cost"] == metrics["episode_cost"] == 9
    assert main(["eval", str(tmp_path)]) == 0
    assert "Mean cost 9 (95% interval 9 to 9)" in capsys.readouterr().out


@pytest.mark.parametrize("team_reward", [False, True])
def test_the_multiplier_follows_the_mean_cost_of_a_team(team_reward):
    above, below = (trained(Pair, cost_limit=limit, team_reward=team_reward).metrics for limit in (5.5, 6.5))
    assert above["cost_multiplier"] > below["cost_multiplier"] == 0


@pytest.mark.learns
def test_a_compiled_environment_has_the_costs_of_its_python_form():
    costs = [trained(Throttle, cost_limit=1, steps=256, compile_env=each).metrics for each in (True, False)]
    assert costs[0]["episode_cost"] == pytest.approx(costs[1]["episode_cost"], rel=1e-4)
    assert costs[0]["episode_cost"] > 5


@pytest.mark.learns
def test_best_is_the_best_checkpoint_that_meets_the_limit(tmp_path):
    config = paceline.Config(steps=12_000, cost_limit=8, eval_every=1)
    with paceline.Trainer(Throttle, config, tmp_path) as trainer:
        trainer.train()
    lines = RunFolder(tmp_path).metrics()
    assert max(lines, key=lambda line: line["eval_return"])["eval_cost"] > 8
    best = max((line for line in lines if line["eval_cost_high"] <= 8), key=lambda line: line["eval_return"])
    assert paceline.load(tmp_path, checkpoint="best").version == best["version"]
    text = report(tmp_path, out=tmp_path / "report.html")
    for words in ("Final cost", "the limit is 8.", "Lagrange multiplier"):
        assert words in text


@pytest.mark.learns
def test_a_run_that_never_met_the_limit_says_so(tmp_path, capsys):
    flags = ["--cost-limit", "-1", "--steps", "500", "--eval-every", "250", "--target-return", "0"]
    assert main(["train", "tests.learning.constrained:Offers", "--out", str(tmp_path), *flags]) == 1
    printed = capsys.readouterr().err
    assert "The cost limit -1 was never met, so there is no best checkpoint" in printed
    assert "  multiplier " in printed
    assert RunFolder(tmp_path).metrics()[-1]["env_steps"] >= 500
    assert main(["eval", str(tmp_path), "--checkpoint", "best"]) == 2
    assert main(["eval", str(tmp_path)]) == 0
    assert "Mean cost" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("info", "error", "words"),
    [
        (lambda _: {"costs": 1}, paceline.InputError, r"had a number in info\['cost'\]"),
        (lambda _: {"cost": "high"}, paceline.EnvError, r"info\['cost'\] must be numbers, not 'high'"),
        (
            lambda step: {"cost": np.nan if step == 2 else 0},
            paceline.EnvError,
            r"step 2: info\['cost'\] is nan",
        ),
    ],
)
def test_missing_and_bad_costs(info, error, words):
    with pytest.raises(error, match=words):
        trained(partial(Probe, info=info), cost_limit=1)


def test_a_cost_that_is_always_0_is_no_error():
    assert trained(partial(Probe, info=lambda _: {"cost": 0}), cost_limit=0).metrics["cost_multiplier"] == 0


def test_a_learner_takes_costs_from_trajectories():
    config = paceline.Config(cost_limit=0.1, schedule="constant")
    with paceline.Learner(LINE, TWO, config, update_steps=64) as learner:
        for version in range(5):
            for action in (0, 1) * 32:  # The action 1 pays better, and has a cost.
                fields = {"actions": [action], "rewards": [action], "costs": [action], "log_probs": [-0.7]}
                learner.receive(paceline.Trajectory(observations=[[0]], version=version, **fields))
            learner.apply(learner.update())
        assert learner.policy().act([0]) == 0
