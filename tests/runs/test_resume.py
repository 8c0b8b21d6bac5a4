"""A resumed run gives the same result as an uninterrupted one."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import ClassVar

import gymnasium
import numpy as np
import pytest

import paceline
from paceline.cli import main
from paceline.rollout import resume
from paceline.runs.folder import RunFolder
from tests.games import Crowd, Shifts, TurnCrowd, bits, tiny, trained
from tests.learning.constrained import Offers, Throttle
from tests.learning.test_privileged_critic import InInfo, Lotteries
from tests.probes import Probe, Sign
from tests.runs import killer

ROOT = Path(__file__).parents[2]
posix = pytest.mark.skipif(sys.platform == "win32", reason="It needs fork and signals.")


def record(folder):
    """The last checkpoint's bits, the best one's, and every metric that does not depend on the clock."""
    run = RunFolder(folder)
    saved = [run.read(), *([run.read("best")] if run.best_file.exists() else [])]
    for data in saved:
        for name in ("config", "given", "cursors", "elapsed_s"):
            del data[name]
    lines = [json.loads(line) for line in run.metrics_file.read_text().splitlines()]
    timeless = [
        {key: each for key, each in line.items() if not key.startswith("time_") and key[-2:] != "_s"}
        for line in lines
    ]
    return timeless, hashlib.sha256(json.dumps(saved, default=np.ndarray.tolist).encode()).hexdigest()


@posix
@pytest.mark.parametrize(
    ("case", "signal_name", "stops", "workers"),
    [
        *((case, "SIGKILL", 8, "0 0 2 3 0 4 1") for case in killer.CASES),
        ("one agent", "SIGKILL", 2, "2process 1process 0"),
        ("turns", "SIGKILL", 2, "1process 2process 0"),
        ("one agent", "SIGINT", 6, "0 2"),
        ("self-play", "SIGTERM", 6, "2 0"),
    ],
)
def test_a_run_stopped_at_random_moments_ends_like_one_left_alone(
    case, signal_name, stops, workers, tmp_path
):
    killer.train(case, tmp_path / "alone")
    command = [
        "-m",
        "tests.runs.killer",
        case,
        tmp_path / "stopped",
        signal_name,
        str(stops),
        *workers.split(),
    ]
    result = subprocess.run([sys.executable, *command], cwd=ROOT, capture_output=True, text=True, check=True)
    lives = [tuple(map(int, line.split())) for line in result.stdout.splitlines()]
    assert 1 not in dict(lives), result.stderr
    assert "fresh episodes" not in result.stderr
    assert (
        len({version for status, version in lives if status and 0 < version < killer.UPDATES}) >= stops // 2
    )
    assert record(tmp_path / "stopped") == record(tmp_path / "alone")
    assert not list(tmp_path.rglob("*.partial"))


class StopAfterEach(paceline.Callback):
    def on_update(self, trainer, metrics):
        trainer.stop()


def stepwise(env, config, folder, **arguments):
    """Train with a new trainer for each update."""
    trainer = trained(env, config, folder, callbacks=[StopAfterEach()], **arguments)
    while trainer.env_steps < config.steps:
        with paceline.Trainer.resume(folder, env, callbacks=[StopAfterEach()], **arguments) as trainer:
            trainer.train()


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (TurnCrowd, {"recurrent": "lstm", "recurrent_size": 2, "chunk_length": 3, "algo": "mappo"}),
        (
            Crowd,
            {"recurrent": "gru", "recurrent_size": 2, "self_play": True, "pool_size": 2, "pool_every": 1},
        ),
        (lambda: TurnCrowd(has_state=False), {"frame_stack": 3, "algo": "mappo", "horizon": 9}),
        (lambda: Crowd((0, 1, 2), roster=False), {"rollout_steps": 1}),
        (lambda: Shifts({"a": (0, 9, "truncated")}, every={"a": 4}), {"rollout_steps": 2}),
        ("mpe/simple_speaker_listener-v4", {"env_args": {"continuous_actions": True}, "num_envs": 2}),
        ("classic/tictactoe-v3", {"self_play": True, "rollout_steps": 3}),
        (Lotteries, {"critic_keys": "secret", "algo": "mappo", "frame_stack": 2}),
        (InInfo, {"algo": "mappo", "rollout_steps": 3, "schedules": {"clip_range": "0:0.3,100:0.1"}}),
        (Offers, {"cost_limit": 2, "recurrent": "gru", "recurrent_size": 2, "critic_warmup": 2}),
        (
            "paceline/ConnectFour-v0",
            {"self_play": True, "pool_size": 2, "pool_every": 1, "rollout_steps": 30, "grid": "flat"},
        ),
        ("mpe/simple_tag-v4", {"self_play": True, "team_reward": True, "pool_every": 1, "horizon": 5}),
        (Throttle, {"cost_limit": 2, "horizon": 7, "eval_every": 1}),
    ],
    ids=[
        *("lstm", "gru self-play", "frames", "no roster", "slow agent", "unlike agents", "tictactoe"),
        *("critic keys", "state and schedule", "cost and warm-up", "league", "two pools", "compiled cost"),
    ],
)
def test_a_resume_after_every_update_changes_nothing(env, settings, tmp_path, caplog):
    config = tiny(5, **settings)
    trained(env, config, tmp_path / "alone", callbacks=[paceline.Callback()])
    stepwise(env, config, tmp_path / "stopped")
    assert not [message for message in caplog.messages if not message.startswith("The cost limit")]
    assert record(tmp_path / "stopped") == record(tmp_path / "alone")


def test_an_episode_in_which_nobody_has_acted_yet_is_restored(tmp_path, caplog):
    class Countdown(Shifts):
        def _news(self):
            observations, *rest = super()._news()
            self.due = self.due if self.tick > 2 else set()
            return observations if self.tick > 2 else {}, *rest

    stepwise(lambda: Countdown({"a": (0, 4, "truncated")}), tiny(3, rollout_steps=2), tmp_path)
    assert not caplog.records


def test_train_may_be_called_again_after_a_stop():
    with paceline.Trainer(TurnCrowd, tiny(), callbacks=[StopAfterEach()]) as trainer:
        assert [trainer.train()["version"] for _ in range(4)] == [1, 2, 3, 3]
    assert bits(trainer.policy("bot")) == bits(trained(TurnCrowd, tiny()).policy("bot"))


class Unseeded(Crowd):
    def reset(self, seed=None, options=None):
        return super().reset()


class Fussy(Crowd):
    """It refuses the actions of its first episode."""

    episodes = 0

    def reset(self, seed=None, options=None):
        self.episodes += 1
        return super().reset(seed)

    def step(self, actions):
        assert self.episodes > 1
        return super().step(actions)


@pytest.mark.parametrize("problem", ["unseeded", "raises", "too long", "too slow", "batched"])
def test_episodes_that_cannot_be_replayed_start_afresh_and_say_so(problem, tmp_path, caplog, monkeypatch):
    env = {"unseeded": Unseeded, "raises": Crowd}.get(problem, "CartPole-v1")
    if problem == "too long":
        monkeypatch.setattr("paceline.training.sources.HISTORY_LENGTH", 2)
    if problem == "too slow":
        monkeypatch.setattr(resume, "_MOST_REPLAY_SECONDS", -1)
    trained(env, tiny(1, vector=problem == "batched"), tmp_path)
    with paceline.Trainer.resume(tmp_path, Fussy if problem == "raises" else env, steps=200) as trainer:
        trainer.train()
    assert "start fresh episodes" in caplog.text
    assert [line["version"] for line in RunFolder(tmp_path).metrics()] == list(range(1, trainer.version + 1))


def test_more_steps_extend_a_finished_run_on_the_line_for_the_new_total(tmp_path):
    trained("CartPole-v1", tiny(2, learning_rate=0.004), tmp_path)
    before = record(tmp_path)
    assert main(["resume", str(tmp_path)]) == 0
    assert record(tmp_path) == before
    assert main(["resume", str(tmp_path), "--steps", str(4 * 28)]) == 0
    assert [line["learning_rate"] for line in record(tmp_path)[0]] == [0.004, 0.002, 0.002, 0.001]
    assert "steps = 112" in (tmp_path / "config.toml").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "env, postprocess from Python"),
        ({"env": Crowd}, "postprocess from Python"),
        ({"env": Crowd, "postprocess": id, "gamma": 0.5}, "gamma cannot change"),
        ({"env": Crowd, "postprocess": id, "step": 5}, "Did you mean 'steps'"),
        ({"env": lambda: Crowd(["cat"]), "postprocess": id}, r"\['boss', 'bot'\].*\['cat'\]"),
        ({"env": type("Wide", (Crowd,), {"choices": 3}), "postprocess": id}, r"Discrete\(2\).*Discrete\(3\)"),
    ],
)
def test_a_resume_that_would_be_another_run_is_refused_and_writes_nothing(arguments, message, tmp_path):
    trained(Crowd, tiny(1), tmp_path, postprocess=id)
    files = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(paceline.InputError, match=message):
        paceline.Trainer.resume(tmp_path, **arguments)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == files


def test_a_resume_may_repeat_a_setting_that_it_cannot_change(tmp_path):
    trained("CartPole-v1", tiny(1), tmp_path)
    with paceline.Trainer.resume(tmp_path, hidden=[4], steps=56) as trainer:
        assert trainer.train()["version"] == 2


def signalling(number):
    """CartPole, which sends its process a signal in the middle of the third rollout."""
    steps = iter(range(10**6))

    def reward(value):
        if next(steps) == 17 and "PACELINE_TEST_SIGNAL" in os.environ:
            signal.raise_signal(number)
        return value

    return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), reward)


@posix
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda each: each.name)
def test_the_command_saves_on_a_signal_and_says_how_to_go_on(number, tmp_path):
    config = tiny(5, env_args={"number": int(number)})
    env = "tests.runs.test_resume:signalling"
    trained(env, config, tmp_path / "alone")
    command = ["train", env, "--config", tmp_path / "alone/config.toml", "--out", tmp_path / "stopped"]
    result = subprocess.run(
        [sys.executable, "-m", "paceline", *command],
        cwd=ROOT,
        env=os.environ | {"PACELINE_TEST_SIGNAL": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 128 + number
    assert f"paceline resume {tmp_path / 'stopped'}" in result.stderr
    assert "Traceback" not in result.stderr
    assert paceline.load(tmp_path / "stopped").version == 2
    assert main(["resume", str(tmp_path / "stopped")]) == 0
    assert record(tmp_path / "stopped") == record(tmp_path / "alone")


class SlowToSeed(Probe):
    seeds: ClassVar[list] = []

    def reset(self, *, seed=None, options=None):
        self.seeds.append(seed)
        time.sleep(0 if seed is None else 0.03)
        return super().reset(seed=seed)


def test_an_environment_that_is_slow_to_seed_is_seeded_once_also_after_a_resume(tmp_path, caplog):
    config = paceline.Config(
        steps=4096, num_envs=1, rollout_steps=2048, epochs=1, workers=0, final_eval=False
    )
    with paceline.Trainer(SlowToSeed, config, tmp_path) as trainer:
        SlowToSeed.seeds.clear()
        trainer.train()
    with paceline.Trainer.resume(tmp_path, SlowToSeed, steps=6144) as trainer:
        trainer.train()
    first, second = (seed for seed in SlowToSeed.seeds if seed is not None)
    assert (first != second, len(SlowToSeed.seeds) > 2000) == (True, True)
    assert "fresh episodes" in caplog.text
    assert paceline.Trainer(SlowToSeed, config.replace(seed_each_episode=True)).config.seed_each_episode
    assert paceline.Trainer(Probe, config).config.seed_each_episode


@pytest.mark.parametrize("fault", [ZeroDivisionError, KeyboardInterrupt])
def test_an_evaluation_that_fails_costs_no_update_and_is_made_up_for(fault, tmp_path):
    def broken(step, action):
        raise fault

    def lines(run):
        return [(line["version"], line.get("eval_return")) for line in RunFolder(tmp_path / run).metrics()]

    config = tiny(4, eval_every=56, eval_episodes=20)
    whole = trained(Sign, config, tmp_path / "whole", eval_env=Sign)
    with paceline.Trainer(Sign, config, tmp_path / "cut", eval_env=lambda: Probe(reward=broken)) as trainer:
        with pytest.raises(fault):
            trainer.train()
        assert trainer.version == trainer.policy().version == paceline.load(trainer.out).version == 2
    assert lines("cut") == [(1, None), (2, None)]
    with paceline.Trainer.resume(tmp_path / "cut", Sign, eval_env=Sign) as trainer:
        trainer.train()
    assert lines("cut") == lines("whole")
    assert bits(trainer.policy()) == bits(whole.policy())
