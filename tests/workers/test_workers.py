"""Workers change nothing about the result, and leave nothing behind however they end."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.envs.registration import EnvSpec

import paceline
from paceline.policy.format import snapshot_entries
from tests.probes import Arrivals, Probe, Sign, small, trained


@pytest.fixture(autouse=True)
def nothing_is_left():
    before = {*psutil.Process().children(recursive=True), *threading.enumerate()}
    yield
    assert {*psutil.Process().children(recursive=True), *threading.enumerate()} <= before


def learned(env, **settings):
    trainer = trained(env, steps=600, num_envs=5, **settings)
    return snapshot_entries(trainer.policy().snapshot), trainer.metrics["episode_return"]


@pytest.mark.parametrize(
    ("env", "kind", "workers"),
    [
        *(("CartPole-v1", kind, workers) for kind in ("thread", "process") for workers in (1, 2, 3)),
        ("Pendulum-v1", "thread", 3),
        ([partial(Sign, 2), partial(Sign, 7)], "thread", 3),
    ],
)
def test_a_seed_gives_the_same_bits_with_any_workers(env, kind, workers):
    np.testing.assert_equal(learned(env, workers=workers, worker_kind=kind), learned(env))


def test_another_seed_gives_other_bits():
    first, second = (learned("CartPole-v1", seed=seed)[0]["weights"] for seed in (0, 1))
    assert not np.array_equal(first["actor.0.weight"], second["actor.0.weight"])


def test_a_local_id_and_a_lambda_that_prints_work_in_a_process(capfd, monkeypatch):
    spec = EnvSpec("Local-v0", lambda: Probe(info=lambda _: print("hello") or {}))
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert trained(spec.id, workers=1).metrics["episode_return"] == 3
    assert "hello" in capfd.readouterr().err


def test_a_process_prints_utf8_whatever_encoding_python_chose(capfd, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")  # As for a pipe on Windows.
    trained(lambda: Probe(info=lambda _: print("π → é") or {}), workers=1)
    assert "π → é" in capfd.readouterr().err


@pytest.mark.parametrize("env", ["Main-v0", lambda: gymnasium.make("Main-v0")], ids=["id", "factory"])
def test_an_id_that_points_into_the_script_works_in_a_process(env, monkeypatch):
    monkeypatch.setattr("__main__.make", lambda: Probe(4), raising=False)
    monkeypatch.setitem(gymnasium.registry, "Main-v0", EnvSpec("Main-v0", "__main__:make"))
    assert trained(env, workers=1).metrics["episode_return"] == 4


def test_a_factory_that_cannot_travel_is_refused():
    lock = threading.Lock()
    with pytest.raises(paceline.InputError, match="cannot be sent to another process"):
        trained(lambda: lock and Probe(), workers=1)


def test_more_workers_than_environments_are_refused():
    with pytest.raises(paceline.InputError, match="9 workers cannot share 8 environments"):
        paceline.Trainer(Probe, paceline.Config(workers=9))


def test_a_short_run_of_a_quick_environment_gets_no_workers():
    stepped_here = []
    trained(lambda: Probe(reward=lambda *_: stepped_here.append(1) or 0), steps=640, workers=None)
    assert len(stepped_here) >= 640


def failing(fault, marker=None):
    """Environments that call `fault` at step 20: always, or only once if there is a marker file."""

    def reward(step, action):
        if step == 20 and not (marker and marker.exists()):
            marker and marker.touch()
            fault()
        return 1.0

    return partial(Probe, 50, reward=reward)


@pytest.mark.parametrize(("kind", "workers"), [("thread", 0), ("thread", 2), ("process", 1)])
def test_an_environments_exception_arrives_with_its_traceback(kind, workers, tmp_path):
    def overheat():
        raise OverflowError("too hot")

    with pytest.raises(OverflowError, match="too hot") as caught:
        trained(failing(overheat), tmp_path, workers=workers, worker_kind=kind)
    assert "in overheat" in "".join(traceback.format_exception(caught.value))
    assert paceline.load(tmp_path).version == 1


@pytest.mark.parametrize(
    ("kind", "fault", "cause"),
    [
        ("process", partial(os._exit, 3), "exited with status 3"),
        ("process", partial(time.sleep, 1000), "made no progress"),
        ("thread", partial(sys.exit, 3), "exited with status 3"),
    ],
)
def test_a_lost_worker_is_restarted_with_a_warning(kind, fault, cause, tmp_path, caplog):
    trainer = trained(failing(fault, tmp_path / "once"), workers=1, worker_kind=kind, worker_timeout=1.5)
    assert trainer.env_steps == 64
    assert f"Worker 0 (environments 0 to 1) {cause}" in caplog.text


def test_past_the_limit_the_run_saves_and_stops_with_the_cause(tmp_path, capfd, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    env = failing(lambda: print("last words") or os._exit(3))
    with pytest.raises(paceline.WorkerError, match="exited with status 3, after 1 restarts"):
        trained(env, tmp_path, steps=1000, workers=1, max_restarts=1)
    assert paceline.load(tmp_path).version == 2
    assert "last words" in capfd.readouterr().err


def test_a_rollout_may_take_longer_than_the_timeout_while_steps_go_on():
    slow = partial(Probe, reward=lambda *_: time.sleep(0.25) or 1.0)
    trainer = trained(slow, steps=8, num_envs=8, rollout_steps=1, workers=1, worker_timeout=1, max_restarts=0)
    assert trainer.env_steps == 8


@pytest.mark.timeout(60)
@pytest.mark.parametrize("workers", [0, 2])
def test_training_ends_when_every_environment_has_retired(workers, caplog):
    def make(num_envs):
        return Arrivals([Probe() for _ in range(num_envs)], lives=7)

    with paceline.Trainer(make, small(steps=1000, workers=workers, worker_kind="thread")) as trainer:
        assert trainer.train()["env_steps"] == 42
    assert "retired" in caplog.text


SCRIPT = """
import json, os, subprocess, sys
import paceline
from tests.probes import Probe, small

TRAINER = os.getpid()

class WithChild(Probe):
    child = None

    def step(self, action):
        self.child = self.child or subprocess.Popen(["sleep", "300"])
        return super().step(action)

    def close(self):
        if self.child and os.getpid() == TRAINER:  # A check before training has stepped this copy.
            self.child.kill()
            self.child.wait()

class Announce(paceline.Callback):
    def on_update(self, trainer, metrics):
        if metrics["version"] == 1:
            print(json.dumps(metrics), flush=True)

config = small(steps=10**9, workers=1)
paceline.Trainer(WithChild, config, sys.argv[1], callbacks=[Announce()]).train()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_workers_and_their_children_go_with_a_script_that_is_ended(name, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    (script := tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, script, tmp_path / "run"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as trainer:
        try:
            assert json.loads(trainer.stdout.readline())["env_steps"] == 32
            assert len(psutil.Process(trainer.pid).children(recursive=True)) == 3
            trainer.send_signal(signal.Signals[name])
            # All of them hold this pipe, so it ends only when the last has gone.
            trainer.communicate(timeout=30)
        finally:
            trainer.kill()
    assert (paceline.load(tmp_path / "run").version > 0) == (name == "SIGINT")


@pytest.mark.skipif(not hasattr(signal, "SIGRTMIN"), reason="There are no real-time signals.")
def test_a_signal_without_a_name_is_given_by_its_number():
    unnamed = signal.SIGRTMIN + 1
    with pytest.raises(paceline.WorkerError, match=f"killed by signal {unnamed}"):
        trained(
            lambda: Probe(reward=lambda *_: signal.raise_signal(unnamed)), steps=32, workers=1, max_restarts=0
        )
