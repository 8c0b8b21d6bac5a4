"""A run that ends below its parent says so."""

import json
import logging
import shutil

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, Sequence

import paceline
from paceline.cli import main
from tests.games import Nim, Shifts, tiny, trained
from tests.probes import Probe


class Lever(gymnasium.Env):
    """Action 1 earns `pay` and costs `cost`. Each episode's luck adds to its rewards, whatever is done.

    Training with a negative `pay` and evaluating with a positive one makes a run worse for certain.
    """

    observation_space = Box(0, 1, (1,))
    action_space = Discrete(2)
    steps = 0

    def __init__(self, pay=1.0, cost=0.0, luck=0.0):
        self.pay, self.cost, self.luck = pay, cost, luck

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.bonus = 0, self.luck * self.np_random.normal()
        return np.zeros(1, np.float32), {}

    def step(self, action):
        Lever.steps += 1
        self.time += 1
        reward = self.pay * action + self.bonus
        return np.zeros(1, np.float32), reward, self.time == 4, False, {"cost": self.cost * action}


class Levers(Shifts):
    """Two agents with a lever each, who always see the same."""

    def __init__(self, pay=1.0):
        super().__init__(dict.fromkeys(("left", "right"), (0, 4, "terminated")))
        self.pay = pay

    def step(self, actions):
        observations, _, *rest = super().step(actions)
        rewards = {agent: self.pay * action for agent, action in actions.items()}
        return dict.fromkeys(observations, (0.0,)), rewards, *rest


LEVER = f"{__file__}:Lever"
WORSE = {"env_args": {"pay": -1}, "eval_env_args": {"pay": 1}}


def config(**settings):
    usual = {"steps": 2048, "num_envs": 4, "rollout_steps": 32, "learning_rate": 0.03, "hidden": (4,)}
    return paceline.Config(**usual | {"workers": 0, "threads": 1} | settings)


def parent_of(env, out=None, **settings):
    """A run that prefers the action that pays, and has not yet stopped trying the other."""
    return trained(env, config(steps=512, learning_rate=0.003, **settings), out)


@pytest.fixture(scope="module")
def pulls(tmp_path_factory):
    return parent_of(LEVER, tmp_path_factory.mktemp("pulls")).out


@pytest.mark.learns
def test_the_closing_message_the_json_and_the_report_say_so(pulls, tmp_path, capsys):
    run = str(tmp_path / "run")
    flags = "--env-arg pay=-1 --eval-env-arg pay=1 --steps 2048 --num-envs 4 --rollout-steps 32 --workers 0"
    command = ["train", LEVER, "--init-from", str(pulls), "--learning-rate", "0.03", *flags.split()]
    assert main([*command, "--out", run, "--json"]) == 0
    output = capsys.readouterr()
    final = json.loads(output.out)["final_evaluation"]
    assert (final["parent"]["mean_return"], final["parent"]["better_by"]) == (4, "return")
    assert final["candidates"][final["parent"]["compared_with"]]["mean_return"] < 1
    assert "most likely actions of the parent: return 4 in" in output.err
    assert output.err.count("ended below its parent") == 1
    assert main(["report", run, "--out", str(tmp_path / "report.html")]) == 0
    assert "ended below its parent" in (tmp_path / "report.html").read_text()


@pytest.mark.learns
def test_paired_episodes_show_a_loss_under_much_luck_and_invent_none(pulls):
    worse = config(env_args={"pay": -1}, eval_env_args={"pay": 1, "luck": 100})
    assert "below_parent" in trained(LEVER, worse, init_from=pulls).findings
    same = trained(LEVER, config(eval_env_args={"luck": 100}), init_from=pulls)
    assert same.final_evaluation["parent"]["better_by"] is None
    assert "below_parent" not in same.findings


def test_the_parent_takes_few_steps_and_none_without_a_final_evaluation(pulls):
    for final_eval in (False, True):
        Lever.steps = 0
        trainer = trained(Lever, config(final_eval=final_eval), init_from=pulls)
        extra = Lever.steps - trainer.env_steps
        assert extra == (trainer.final_evaluation["env_steps"] if final_eval else 0)
    assert trainer.final_evaluation["parent"]["episodes"] >= 10
    assert extra <= 0.075 * trainer.env_steps


@pytest.mark.learns
def test_a_resume_with_workers_needs_no_file_of_the_parents(pulls, tmp_path):
    parent = shutil.copytree(pulls, tmp_path / "parent")
    trained(LEVER, config(steps=1024, schedule="constant", **WORSE), tmp_path / "run", init_from=parent)
    shutil.rmtree(parent)
    with paceline.Trainer.resume(tmp_path / "run", steps=2048, workers=1) as trainer:
        trainer.train()
    assert trainer.final_evaluation["parent"]["mean_return"] == 4
    with paceline.Trainer.resume(tmp_path / "run") as again:
        assert again.findings["below_parent"] == trainer.findings["below_parent"]


@pytest.mark.learns
def test_a_measurement_that_is_made_up_for_warns_too(pulls, tmp_path, caplog):
    trained(LEVER, config(final_eval=False, **WORSE), tmp_path, init_from=pulls)
    with paceline.Trainer.resume(tmp_path, final_eval=True) as trainer:
        trainer.train()
    assert trainer.findings["below_parent"] in caplog.messages


@pytest.mark.learns
def test_a_parent_over_the_cost_limit_is_not_better_for_its_return(pulls, caplog):
    caplog.set_level(logging.INFO, "paceline")
    settings = config(cost_limit=2, env_args={"pay": -1, "cost": 1}, eval_env_args={"pay": 1, "cost": 1})
    trainer = trained(LEVER, settings, init_from=pulls)
    assert trainer.final_evaluation["parent"]["mean_return"] == 4
    assert "below_parent" not in trainer.findings
    assert "It is over the cost limit" in caplog.text


@pytest.mark.learns
def test_a_run_over_a_limit_that_its_parent_meets_is_below_it_despite_its_return():
    parent = parent_of(Lever, env_args={"pay": -1}).policy()
    settings = config(cost_limit=1, env_args={"pay": 1, "cost": 0.01}, eval_env_args={"cost": 100})
    trainer = trained(Lever, settings, init_from=parent)
    assert trainer.final_evaluation["parent"]["better_by"] == "cost"
    assert "over a cost limit that its parent meets" in trainer.findings["below_parent"]


@pytest.mark.learns
def test_the_parent_keeps_its_way_of_acting_when_the_run_samples(pulls):
    parent = trained(LEVER, config(eval_stochastic=True), init_from=pulls).final_evaluation["parent"]
    assert (parent["stochastic"], parent["mean_return"]) == (False, 4)


def test_a_parent_that_samples_keeps_its_own_noise():
    def env():
        return Probe(4, action_space=Box(-1, 1, (1,)), reward=lambda step, action: -abs(action[0]))

    parent = trained(env, tiny(1, initial_std=0.01, eval_stochastic=True)).policy()
    played = trained(env, config(initial_std=1), init_from=parent).final_evaluation["parent"]
    assert played["stochastic"]
    assert played["mean_return"] > -0.5


@pytest.mark.learns
def test_a_run_that_ends_its_episodes_early_does_not_cut_its_parent_short(pulls):
    class Patience(Lever):
        """Pays after ten steps of action 1, and ends at action 0."""

        def step(self, action):
            self.time += 1
            is_paid = self.time == 10
            reward = self.pay * is_paid - 0.05 * action
            return np.zeros(1, np.float32), reward, is_paid or not action, False, {}

    trainer = trained(Patience, config(steps=4096, entropy_coef=0, **WORSE), init_from=pulls)
    assert trainer.final_evaluation["parent"]["mean_return"] == pytest.approx(0.5)


@pytest.mark.learns
@pytest.mark.parametrize("sharing", ["all", "none"])
def test_each_of_several_policies_has_its_parent(sharing, tmp_path):
    parent_of(Levers, tmp_path, sharing=sharing)
    trainer = trained(Levers, config(sharing="none", **WORSE), init_from=tmp_path)
    assert trainer.final_evaluation["parent"]["mean_return"] == 4
    assert "below_parent" in trainer.findings


@pytest.mark.parametrize("opponent", [None, "random"])
def test_self_play_is_compared_only_against_a_fixed_opponent(opponent):
    parent = trained(Nim, tiny(1, self_play=True)).policy()
    trainer = trained(Nim, config(self_play=True, eval_opponent=opponent), init_from=parent)
    assert ("parent" in trainer.final_evaluation) == bool(opponent)


def test_a_parent_with_shorter_lists_is_not_played():
    def env():
        space = Sequence(Box(0, 1, (1,)), stack=True)
        return Probe(observation_space=space, observe=lambda step: np.zeros((2, 1), np.float32))

    parent = trained(env, tiny(1, max_entities=2)).policy()
    assert "parent" not in trained(env, config(max_entities=3), init_from=parent).final_evaluation
