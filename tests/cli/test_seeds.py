"""`paceline train --seeds`, and the commands that take its folder."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

import paceline
from paceline.cli import main
from paceline.runs.folder import RunFolder
from tests.games import bits
from tests.probes import trained

TINY = ["--num-envs", "2", "--rollout-steps", "16", "--epochs", "2", "--hidden", "8", "--workers", "0"]
FRAGILE = """
import atexit, os, gymnasium

def make(num_envs, seed, die=False):
    '''Breaks in the first process that steps it.'''
    class Fragile(gymnasium.vector.SyncVectorEnv):
        def step(self, actions):
            try:
                os.mkdir("broken")
            except FileExistsError:
                os.write(1, b"stepped\\n")
                atexit.register(print, "exited")
                return super().step(actions)
            if die:
                os.kill(os.getpid(), 9)
            raise RuntimeError("the simulator broke")

    return Fragile([lambda: gymnasium.make("CartPole-v1")] * num_envs)
"""
SLOW_TO_CLOSE = """
import os, time
from gymnasium.envs.classic_control import CartPoleEnv

class Slow(CartPoleEnv):
    def close(self):
        if os.path.exists("hang"):
            print("closing", flush=True)
            time.sleep(50)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def steps_by_seed():
    return [run.read()["env_steps"] for run in RunFolder("out").runs()]


def test_each_seed_equals_a_run_of_its_own_and_eval_pools_them(capfd):
    assert main(["train", "CartPole-v1", "--seeds", "4", "11", "--steps", "64", "--out", "out", *TINY]) == 0
    assert "seed-11  64/64 steps" in capfd.readouterr().err
    for seed in (4, 11):
        assert bits(paceline.load(f"out/seed-{seed}")) == bits(trained("CartPole-v1", seed=seed).policy())

    assert main(["eval", "out", "--episodes", "3", "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    returns = [
        paceline.evaluate(paceline.load(f"out/seed-{seed}"), "CartPole-v1", 3).returns for seed in (4, 11)
    ]
    assert [result["runs"][name]["returns"] for name in ("seed-4", "seed-11")] == returns
    assert result["episodes"] == 6
    for pooled in (result, result["policies"]["default"]):
        assert pooled["mean_return"] == pytest.approx(np.mean(returns))
        assert pooled["std_return"] == pytest.approx(np.std(returns))


@pytest.mark.parametrize(("die", "words"), [(False, "RuntimeError: the simulator broke"), (True, "SIGKILL")])
def test_one_failure_spares_the_other_seeds(die, words, tmp_path, capfd):
    (tmp_path / "fragile.py").write_text(FRAGILE)
    flags = ["--env-arg", f"die={die}", "--seeds", "0", "1", "--steps", "64", "--out", "out", "--json", *TINY]
    assert main(["train", "fragile.py:make", *flags]) == 1
    printed = capfd.readouterr()
    (failed,) = [name for name, each in json.loads(printed.out)["runs"].items() if each["failed"]]
    assert any(line.startswith(f"{failed}: ") and words in line for line in printed.err.splitlines())
    assert f"{failed} failed, and 1 of 2 seeds finished" in printed.err
    spared = "seed-1" if failed == "seed-0" else "seed-0"
    assert {f"{spared}: stepped", f"{spared}: exited"} <= set(printed.err.splitlines())
    assert sorted(steps >= 64 for steps in steps_by_seed()) == [False, True]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_saves_all_and_leaves_no_process(number):
    """On one core, so that the second seed has not had its turn."""
    core = min(os.sched_getaffinity(0))
    flags = ["--seeds", "0", "1", "--steps", "1e9", "--checkpoint-every", "1e9", "--out", "out", *TINY]
    with subprocess.Popen(
        [sys.executable, "-m", "paceline", "train", "CartPole-v1", *flags],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: os.sched_setaffinity(0, [core]),
    ) as command:
        next(line for line in command.stderr if line.startswith("seed-0  "))
        children = psutil.Process(command.pid).children(recursive=True)
        command.send_signal(number)
        rest = command.stderr.read()
    assert len(children) == 1
    if number == signal.SIGKILL:
        psutil.wait_procs(children, timeout=60)
    else:
        assert command.returncode == 128 + number
        assert "paceline resume out" in rest
        assert not children[0].is_running()
    done, waiting = steps_by_seed()
    assert done == RunFolder("out/seed-0").metrics()[-1]["env_steps"] > 0
    assert waiting == 0
    if number == signal.SIGINT:
        assert main(["resume", "out", "--steps", str(done + 32)]) == 0
        assert steps_by_seed() == [done + 32] * 2


def test_a_second_ctrl_c_does_not_wait(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_TO_CLOSE)
    flags = ["--seeds", "0", "--steps", "1e9", "--out", "out", *TINY]
    with subprocess.Popen(
        [sys.executable, "-m", "paceline", "train", "slow.py:Slow", *flags], stderr=subprocess.PIPE, text=True
    ) as command:
        next(line for line in command.stderr if line.startswith("seed-0  "))
        (child,) = psutil.Process(command.pid).children()
        (tmp_path / "hang").touch()
        command.send_signal(signal.SIGINT)
        next(line for line in command.stderr if line == "seed-0: closing\n")
        command.send_signal(signal.SIGINT)
        assert command.wait(30) == 130
    assert not child.is_running()


def test_resume_refuses_a_bad_change_once_for_all_seeds(capfd):
    for seed in (0, 1):
        trained("CartPole-v1", f"out/seed-{seed}", seed=seed)
    assert main(["resume", "out", "--workers", "3"]) == 2
    assert capfd.readouterr().err.count("cannot share 2 environments") == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--seeds", "1", "1"], "twice"),
        (["--seeds", "x"], "--seeds must be a whole number"),
        (["--seeds", "1", "--seed", "2"], "not both"),
        (["--seeds", "1", "0"], "seed-0 holds a run already"),
        (["--seeds", "1", "--env-arg", "nonsense=1"], "no argument 'nonsense'"),
        (["--seeds", "1", "--out", "out/seed-0"], "holds a single run"),
        ([], "holds runs of several seeds"),
    ],
)
def test_bad_input_starts_nothing(flags, words, capfd):
    trained("CartPole-v1", "out/seed-0")
    assert main(["train", "CartPole-v1", "--steps", "64", "--out", "out", *flags]) == 2
    assert words in capfd.readouterr().err
    assert steps_by_seed() == [64]
