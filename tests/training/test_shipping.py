"""What ships is what was measured: the same checkpoint, way of acting, arguments and wrappers."""

import json
import logging
import shutil
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import paceline
from paceline.cli import main
from paceline.runs.folder import RunFolder
from paceline.runs.search import read_search
from paceline.tuning import tune
from tests.games import Nim, bits, tiny, trained
from tests.probes import Sign

FAST = {"steps": 8192, "workers": 0, "threads": 1, "hidden": [8]}


class Blind(gymnasium.Env):
    """Ten steps that all look alike. With `pays="change"`, only a change of action earns 1.

    With `pays="gear"`, action 1 earns 1 and costs 1, so a cost limit is best met by mixing the two.
    """

    observation_space = Box(0, 1, (1,))
    action_space = Discrete(2)
    steps = opened = 0

    def __init__(self, pays="change", fee=0.0, length=10):
        self.pays, self.fee, self.length = pays, fee, length
        Blind.opened += 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.last = 0, None
        return np.zeros(1, np.float32), {}

    def step(self, action):
        Blind.steps += 1
        reward = action if self.pays == "gear" else self.last not in (None, action)
        self.time, self.last = self.time + 1, action
        return (
            np.zeros(1, np.float32),
            float(reward),
            self.time == self.length,
            False,
            {"cost": action + self.fee},
        )


class Stubborn(Blind):
    """An episode ends at the first change of action, so deterministic play never ends one."""

    def step(self, action):
        observation, reward, *_ = super().step(action)
        return observation, reward, bool(reward), False, {}


BLIND = f"{__file__}:Blind"


def result(capsys, *arguments):
    capsys.readouterr()
    assert main(["eval", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture(scope="module")
def restless(tmp_path_factory):
    return trained(BLIND, paceline.Config(**FAST, eval_every=2048), tmp_path_factory.mktemp("restless")).out


@pytest.mark.learns
def test_a_policy_that_needs_its_randomness_samples_wherever_it_is_used(restless, tmp_path, capsys):
    policy = paceline.load(restless)
    policy.save(tmp_path / "policy.safetensors")
    for run in (restless, f"{restless}@best", f"{restless}@0", tmp_path / "policy.safetensors"):
        assert result(capsys, run, "--episodes", 50)["mean_return"] > 3
    assert result(capsys, restless, "--deterministic")["mean_return"] == 0
    assert paceline.evaluate(policy, Blind, 50).mean_return > 3
    episode = policy.episode()
    with paceline.Server.load(restless, port=0) as server, paceline.Client(server.url) as client:
        remote = client.episode(training=False)
        for act in (policy.act, episode.act, client.act, remote.step):
            assert {int(act([0.0])) for _ in range(60)} == {0, 1}
        assert len({int(client.act([0.0], deterministic=True)) for _ in range(20)}) == 1
    assert set(policy.act_batch(np.zeros((60, 1)))) == {0, 1}
    assert len(set(policy.act_batch(np.zeros((60, 1)), deterministic=True))) == 1


def test_each_policy_of_an_evaluation_acts_in_its_own_way(tmp_path):
    policy = trained(Nim, tiny(1, self_play=True)).policy()
    sampling = trained(Nim, tiny(1, self_play=True, eval_stochastic=True)).policy()
    assert (policy.deterministic, sampling.deterministic) == (True, False)
    mixed = paceline.evaluate(sampling, Nim, 40, opponent=policy)
    assert mixed == paceline.evaluate(policy, Nim, 40, opponent=policy, temperature=1)
    assert mixed.returns != paceline.evaluate(policy, Nim, 40, opponent=policy).returns


def test_the_measurement_is_a_small_share_says_so_and_can_be_turned_off(caplog):
    caplog.set_level(logging.INFO, "paceline")
    counts = {}
    for final_eval in (False, True):
        Blind.steps = Blind.opened = 0
        trainer = trained(Blind, paceline.Config(**FAST, num_envs=1, final_eval=final_eval))
        counts[final_eval] = Blind.steps
        assert (trainer.policy().deterministic, Blind.opened) == (not final_eval, 1)
    extra = counts[True] - counts[False]
    assert 0 < extra == trainer.final_evaluation["env_steps"] <= 0.05 * trainer.env_steps
    assert f"took {extra} steps" in caplog.text


def test_a_run_with_few_long_episodes_is_measured_or_says_that_it_is_not(caplog):
    caplog.set_level(logging.INFO, "paceline")
    assert not trained(Blind, paceline.Config(**FAST, env_args={"length": 200})).policy().deterministic
    assert trained(Blind, paceline.Config(**FAST, env_args={"length": 500})).final_evaluation is None
    assert "too few episodes for a final evaluation" in caplog.text


def test_the_way_of_acting_survives_further_training_that_is_interrupted(restless, tmp_path):
    class Interrupt(paceline.Callback):
        def on_update(self, trainer, metrics):
            raise KeyboardInterrupt

    run = shutil.copytree(restless, tmp_path / "run")
    with (
        paceline.Trainer.resume(run, steps=10**6, callbacks=[Interrupt()]) as trainer,
        pytest.raises(KeyboardInterrupt),
    ):
        trainer.train()
    assert paceline.load(run).version > paceline.load(restless).version
    assert not paceline.load(run).deterministic


def test_a_version_is_judged_by_its_own_steps_and_not_by_earlier_episodes():
    class Rising(Blind):
        def step(self, action):
            self.fee = 5 * (Blind.steps >= 600)
            return super().step(action)

    Blind.steps = 0
    trainer = trained(
        Rising, tiny(8, cost_limit=400, num_envs=1, rollout_steps=100, env_args={"length": 300})
    )
    assert trainer.metrics["episode_cost"] < 400
    assert trainer.policy().version == 5


def test_a_clone_over_its_cost_limit_ships_only_by_name(tmp_path):
    config = paceline.Config(steps=512, cost_limit=7, env_args={"pays": "gear"})
    clone = paceline.imitate(BLIND, config, tmp_path / "run", teacher=lambda observation: 1).policy
    for policy in (clone, paceline.load(tmp_path / "run")):
        with pytest.raises(paceline.InputError, match="cost limit"):
            paceline.export(policy, tmp_path / "policy.h")


def test_what_a_partial_binds_is_not_inherited():
    parent = trained(Blind, tiny(1, env_args={"length": 20, "pays": "gear"})).policy()
    assert paceline.Trainer(partial(Blind, length=50), init_from=parent).config.env_args == {"pays": "gear"}


def test_deterministic_play_that_never_ends_costs_few_steps():
    trainer = trained(Stubborn, paceline.Config(**FAST))
    assert not trainer.policy().deterministic
    assert trainer.final_evaluation["env_steps"] <= 0.1 * trainer.env_steps


def test_a_policy_that_does_as_well_without_randomness_stays_deterministic():
    trainer = trained(Sign, paceline.Config(**FAST))
    assert len(trainer.final_evaluation["candidates"]) == 2
    assert trainer.policy().deterministic


def test_a_measurement_that_is_interrupted_is_made_up_for(restless, tmp_path):
    class Interrupted(Blind):
        def step(self, action):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trained(BLIND, paceline.Config(**FAST), tmp_path, eval_env=Interrupted)
    assert paceline.load(tmp_path).deterministic
    with paceline.Trainer.resume(tmp_path, eval_env=Blind) as trainer:
        trainer.train()
    assert bits(paceline.load(tmp_path)) == bits(paceline.load(restless))


@pytest.mark.learns
@pytest.mark.parametrize("flags", [[], ["--eval-every", "4096"]], ids=["alone", "with evaluation"])
def test_the_default_meets_a_cost_limit_that_needs_a_mix_of_actions(flags, tmp_path, capsys):
    command = [
        "train",
        BLIND,
        "--env-arg",
        "pays=gear",
        "--cost-limit",
        "7",
        "--steps",
        "40k",
        "--workers",
        "0",
    ]
    assert main([*command, *flags, "--out", str(tmp_path)]) == 0
    shipped = result(capsys, tmp_path, "--episodes", 300)
    assert 4 < shipped["mean_cost"] < 7.5
    assert result(capsys, tmp_path, "--deterministic")["mean_cost"] == 10


def test_best_ships_if_only_that_has_met_the_limit(tmp_path, capsys):
    class Rising(Blind):
        def step(self, action):
            self.fee = 5 * (Blind.steps > 60)
            return super().step(action)

    Blind.steps = 0
    config = tiny(4, cost_limit=11, num_envs=1, rollout_steps=30)
    trainer = trained(Rising, config, tmp_path / "run")
    assert trainer.meets_cost_limit
    assert trainer.policy().version == paceline.load(tmp_path / "run").version == 1
    assert paceline.load(tmp_path / "run", checkpoint="latest").version == 4
    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "policy.h")]) == 0
    assert "after update 1 " in capsys.readouterr().out
    child = paceline.Trainer(Blind, init_from=tmp_path / "run").policy()
    assert bits(child) == [bits(trainer.policy())[0] | {"version": 0}]
    with paceline.Trainer.resume(tmp_path / "run", Rising) as resumed:
        assert bits(resumed.policy()) == bits(trainer.policy())


@pytest.mark.parametrize("steps", ["256", "8192"], ids=["unmeasured", "measured"])
def test_if_nothing_meets_the_limit_training_fails_and_shipping_needs_a_name(steps, tmp_path, capsys):
    run, file = str(tmp_path / "run"), tmp_path / "policy.h"
    command = ["train", BLIND, "--env-arg", "fee=1", "--cost-limit", "7", "--steps", steps, "--workers", "0"]
    assert main([*command, "--out", run]) == main(["resume", run]) == 1
    assert "meets the cost limit 7" in capsys.readouterr().err
    assert main(["export", run, "--out", str(file)]) == 2
    paceline.load(run).save(saved := tmp_path / "policy.safetensors")
    with paceline.Trainer.resume(run) as trainer:
        paceline.export(trainer.policy(latest=True), tmp_path / "named.h")
        for policy in (trainer.policy(), paceline.load(run), paceline.load(saved)):
            with pytest.raises(paceline.InputError, match="--checkpoint latest"):
                paceline.export(policy, file)
    with pytest.raises(paceline.InputError, match="--checkpoint latest"):
        paceline.Server.load(run, port=0)
    assert not file.exists()
    assert main(["export", run, "--checkpoint", "latest", "--out", str(file)]) == 0


PLANT = """
import gymnasium

from tests.probes import Probe


def make(pay=1.0, length=3):
    return Probe(length, reward=lambda step, action: pay)


def other(**arguments):
    return Probe(3, reward=lambda step, action: 1.0 + len(arguments))


def doubled(env):
    return gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward)


def bot(observation):
    return 0
"""


@pytest.fixture
def plant(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plant.py").write_text(PLANT)
    settings = {"env_args": {"pay": 5, "length": 9}, "wrapper": ["plant.py:doubled"], "horizon": 4}
    trained("plant.py:make", tiny(1, **settings), "run")


@pytest.mark.usefixtures("plant")
def test_the_runs_own_environment_keeps_its_arguments_and_wrappers_under_any_name(tmp_path, capsys, caplog):
    (tmp_path / "moved").mkdir()
    shutil.copy("plant.py", "moved")
    for env in ("plant.py:make", "moved/plant.py:make"):
        assert result(capsys, "run", "--env", env)["mean_return"] == 2 * 5 * 4
    assert not caplog.records
    assert result(capsys, "run", "--env", "plant.py:other")["mean_return"] == 3
    assert "env_args {'pay': 5, 'length': 9}, wrapper ['plant.py:doubled']" in caplog.text


@pytest.mark.usefixtures("plant")
def test_init_from_keeps_the_parents_task_on_the_parents_environment(caplog):
    parent = paceline.Trainer.resume("run").config
    for source in ("run", "run@latest", paceline.load("run")):
        child = paceline.Trainer(
            "plant.py:make", paceline.Config(env_args={"pay": 6}), init_from=source
        ).config
        assert (child.env_args, child.wrapper, child.horizon) == ({"pay": 6, "length": 9}, parent.wrapper, 4)
    child = paceline.Trainer(
        "plant.py:make", paceline.Config(wrapper=[], horizon=None), init_from="run"
    ).config
    assert (child.env_args, child.wrapper, child.horizon) == (parent.env_args, (), None)
    assert not caplog.records
    assert paceline.Trainer("plant.py:other", init_from="run").config.env_args == {}
    assert "does not get its env_args {'pay': 5, 'length': 9}, horizon 4, wrapper" in caplog.text


def test_a_run_from_python_gives_its_arguments_to_any_environment_that_takes_them(tmp_path, capsys, caplog):
    trained(lambda pays: Blind(pays), tiny(1, env_args={"pays": "gear"}), tmp_path)
    assert result(capsys, tmp_path, "--env", BLIND, "--stochastic") == result(
        capsys, tmp_path, "--env", BLIND, "--env-arg", "pays=gear", "--stochastic"
    )
    assert not caplog.records
    assert paceline.Trainer(lambda: Blind(), init_from=tmp_path).config.env_args == {}
    assert "does not get its env_args {'pays': 'gear'}" in caplog.text


@pytest.mark.usefixtures("plant")
def test_a_search_from_a_parent_keeps_its_task():
    tune(
        "plant.py:make", tiny(1), out="search", trials=2, finalists=1, final_seeds=2, jobs=1, init_from="run"
    )
    assert read_search("search").config.env_args == {"pay": 5, "length": 9}
    assert read_search("search").trials[0].outcome.score == 2 * 5 * 4


def test_init_from_keeps_the_cost_limit(tmp_path):
    trained(BLIND, tiny(1, cost_limit=0), tmp_path)
    assert paceline.Trainer(BLIND, init_from=tmp_path).config.cost_limit == 0
    flags = ["--init-from", str(tmp_path), "--cost-limit", "none", "--steps", "1", "--workers", "0"]
    assert main(["train", BLIND, *flags, "--out", str(tmp_path / "free")]) == 0
    assert RunFolder(tmp_path / "free").read()["config"]["cost_limit"] is None


@pytest.mark.usefixtures("plant")
def test_init_from_imports_no_wrapper_of_someone_elses(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "receiver"))
    with pytest.raises(paceline.InputError, match=r"plant\.py:doubled.*--wrapper"):
        paceline.Trainer("plant.py:make", init_from="run")
    assert paceline.Trainer("plant.py:make", init_from="run", trust=True).config.wrapper


@pytest.mark.usefixtures("plant")
@pytest.mark.parametrize("name", ["policy.h", "policy.onnx"])
def test_an_export_names_the_wrappers(name, tmp_path, capsys):
    assert main(["export", "run", "--out", name]) == 0
    assert "trained inside plant.py:doubled" in capsys.readouterr().err
    assert b"plant.py:doubled" in (tmp_path / name).read_bytes()
    assert str(tmp_path).encode() not in (tmp_path / name).read_bytes()


@pytest.mark.usefixtures("plant")
def test_a_baseline_can_play_the_bare_environment_and_the_output_says_which(capsys):
    command = ["run", "--baseline", "plant.py:bot", "--episodes", "2"]
    for flags, expected, words in [
        ([], 40, "inside plant.py:doubled"),
        (["--bare-baselines"], 20, "the bare"),
    ]:
        assert result(capsys, *command, *flags)["evaluations"]["plant.py:bot"]["mean_return"] == expected
        assert main(["eval", *command, *flags]) == 0
        assert f"plant.py:bot played {words}" in capsys.readouterr().out


def test_a_self_play_run_is_evaluated_against_its_opponent_or_random_play(tmp_path, capsys):
    game, old, new = "tests.games:Nim", tmp_path / "old", tmp_path / "new"
    trained(game, tiny(1, self_play=True), old)
    trained(game, tiny(1, self_play=True, seed=1, eval_opponent=str(old)), new)
    assert result(capsys, old) == result(capsys, old, "--opponent", "random")
    expected = result(capsys, new, "--opponent", old)
    shutil.rmtree(old)
    assert result(capsys, new) == expected != result(capsys, new, "--opponent", "random")


def test_a_folders_name_may_hold_the_signs_of_a_checkpoint_and_a_policy(tmp_path, capsys):
    run = trained("tests.games:Nim", tiny(2, self_play=True), tmp_path / "C# game" / "me@home#1").out
    assert paceline.load(f"{run}@0").version == 0
    assert paceline.load(run).version == 2
    policy = next(iter(RunFolder(run).read()["policies"]))
    assert result(capsys, f"{run}@best", "--opponent", f"{run}@0#{policy}")["episodes"] == 10
