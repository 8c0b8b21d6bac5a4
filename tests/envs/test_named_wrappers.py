"""The setting `wrapper`."""

import json

import pytest
from PIL import Image

import paceline
from paceline.cli import main
from tests.games import Watcher, tiny, trained

CODE = """
import gymnasium
from pettingzoo.utils import BaseParallelWrapper

class Double(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 2 * reward

def add_one(env):
    return gymnasium.wrappers.TransformReward(env, lambda reward: reward + 1)

class DoubleAll(gymnasium.vector.VectorRewardWrapper):
    def rewards(self, rewards):
        return 2 * rewards

class PayTwo(BaseParallelWrapper):
    def step(self, actions):
        observations, rewards, *rest = self.env.step(actions)
        return observations, dict.fromkeys(rewards, 2), *rest

class Red(gymnasium.Wrapper):
    def render(self):
        return (self.env.render() * 0 + [255, 0, 0]).astype("uint8")

def forgetful(env):
    Double(env)
"""
PROBE = "tests.probes:Probe"


@pytest.fixture(autouse=True)
def wrappers_file(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(CODE)
    monkeypatch.chdir(tmp_path)


def rewards_of(watcher):
    return {reward for segment in watcher.segments for reward in segment.rewards.tolist()}


def evaluated(capsys, *arguments):
    assert main(["eval", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)["mean_return"]


def test_wrappers_apply_in_order_wherever_the_run_goes(tmp_path, monkeypatch, capsys):
    run, watcher = tmp_path / "run", Watcher()
    config = tiny(1, wrapper=["mine.py:Double", "mine.py:add_one"], eval_every=28, eval_episodes=1)
    metrics = trained(PROBE, config, run).metrics
    assert metrics["eval_return"] == 9
    monkeypatch.chdir(run)
    changes = {"steps": 56, "workers": 1, "worker_kind": "process", "callbacks": [watcher]}
    with paceline.Trainer.resume(run, **changes) as trainer:
        trainer.train()
    assert rewards_of(watcher) == {3}
    assert evaluated(capsys, run) == 9


def test_only_what_makes_the_runs_environment_imports_its_wrappers(tmp_path, capsys, caplog):
    trained(PROBE, tiny(1, wrapper="mine.py:Double"), "run")
    (tmp_path / "mine.py").rename("moved.py")
    assert paceline.load("run").act([0]) in (0, 1)
    paceline.Server.load("run", port=0).close()
    assert "its clients must apply them" in caplog.text
    assert evaluated(capsys, "run", "--wrapper", "moved.py:Double") == 6
    assert main(["eval", "run", "--env", "tests.probes:Sign"]) == 0
    assert "does not get its wrapper ['mine.py:Double']" in capsys.readouterr().err + caplog.text
    assert main(["eval", "run"]) == 2
    assert "mine.py" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {"wrapper": "mine.py:DoubleAll", "vector": True}),
        ("tests.games:Relay", {"wrapper": "mine.py:PayTwo"}),
        ("paceline/CartPole-v1", {"wrapper": "mine.py:Double"}),
    ],
)
def test_each_kind_of_environment_is_wrapped(env, settings):
    watcher = Watcher()
    trained(env, tiny(1, **settings), callbacks=[watcher])
    assert rewards_of(watcher) == {2}


def test_check_and_video_see_the_wrapper(capsys):
    assert main(["check", PROBE, "--wrapper", "mine.py:Double", "--wrapper", "mine.py:Double"]) == 0
    assert "return 12 on average" in capsys.readouterr().out
    trained("CartPole-v1", tiny(1, wrapper="mine.py:Red", horizon=2), "run")
    assert main(["eval", "run", "--episodes", "1", "--video", "red.gif"]) == 0
    with Image.open("red.gif") as gif:
        assert gif.convert("RGB").getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize(
    ("env", "flags", "message"),
    [
        (PROBE, "Double", "A wrapper is module:Class or file.py:Class"),
        (PROBE, "mine.py", "A wrapper is module:Class or file.py:Class"),
        (PROBE, "no_such_module:Double", "There is no module 'no_such_module'"),
        (PROBE, "absent.py:Double", "Cannot read absent.py"),
        (PROBE, "mine.py:Duble", "Did you mean 'Double'?"),
        (PROBE, "gymnasium.wrappers:ClipActoin", "Did you mean 'ClipAction'?"),
        (PROBE, "gymnasium.wrappers:TimeLimit", "missing a required argument: 'max_episode_steps'"),
        (PROBE, "mine.py:forgetful", "forgetful must return an environment, but returned None"),
        (PROBE, "mine.py:DoubleAll", "takes a vector environment, but this is a single"),
        ("CartPole-v1", "mine.py:Double --vector", "Use one from gymnasium.wrappers.vector"),
        ("tests.games:Relay", "mine.py:Double", "but this is a PettingZoo Parallel environment"),
        ("tests.games:Nim", "mine.py:PayTwo", "but this is a PettingZoo AEC environment"),
    ],
)
def test_a_wrong_wrapper_is_refused(env, flags, message, capsys):
    assert main(["train", env, "--out", "run", "--wrapper", *flags.split()]) == 2
    assert message in capsys.readouterr().err
