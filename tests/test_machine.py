"""Cores and memory: a container's limits count, and what does not fit is refused before it is reserved."""

import os
import subprocess
import sys
import tracemalloc
from functools import partial

import pytest
from gymnasium import spaces

import paceline
from paceline import machine
from paceline.training import sources
from tests.probes import TWO, Probe

HUGE = spaces.Discrete(10**7)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/app",
            {"pod/cpu.max": "50000 100000", "pod/app/cpu.max": "max 100000", "memory.max": "1000"},
        ),
        (
            "3:cpu,cpuacct:/app\n2:memory:/app",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "100000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "cpu,cpuacct/app/cpu.cfs_quota_us": "-1",
                "cpu,cpuacct/app/cpu.cfs_period_us": "100000",
                "memory/app/memory.limit_in_bytes": "1000",
            },
        ),
    ],
)
def test_a_control_groups_limits_count(membership, files, tmp_path, monkeypatch):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    assert (machine.usable_cores(), machine.usable_memory()) == (1, 1000)


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        (Probe, {"hidden": [10**6, 10**6]}, "hidden"),
        (Probe, {"rollout_steps": 1e10}, "rollout_steps"),
        (Probe, {"num_envs": 1e9}, "num_envs"),
        (Probe, {"recurrent": "gru", "recurrent_size": 1e7}, "recurrent_size"),
        (Probe, {"frame_stack": 1e12}, "frame_stack"),
        ("classic/tictactoe-v3", {"self_play": True, "pool_size": 1e9}, "pool_size"),
        (partial(Probe, observation_space=HUGE), {"num_envs": 1000}, "spaces"),
        (partial(Probe, action_space=HUGE), {"num_envs": 1000}, "spaces"),
    ],
)
def test_a_run_that_cannot_fit_is_refused_with_the_figure_and_the_setting(env, settings, words, tmp_path):
    with pytest.raises(paceline.InputError, match=rf"about [\d,.]+ [GT]B of memory.*{words}"):
        paceline.Trainer(env, paceline.Config(**settings), tmp_path / "run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: paceline.Server(
            {"observation": {"type": "Box", "shape": [1e6, 1e6]}, "action": HUGE}, port=0
        ),
        lambda: paceline.Server({"observation": {"type": "MultiBinary", "n": 1e12}, "action": HUGE}, port=0),
        lambda: paceline.Learner(HUGE, HUGE, update_steps=10**6),
        lambda: paceline.Sampler(Probe, "random", num_envs=10**12),
        lambda: paceline.Sampler(Probe, "random").collect(steps=10**12),
        lambda: paceline.Normalizer(10**12),
    ],
)
def test_the_parts_refuse_such_sizes_too(attempt):
    with pytest.raises(paceline.InputError, match="TB of memory"):
        attempt()


def test_a_large_batch_that_fits_is_announced(caplog, monkeypatch):
    monkeypatch.setattr(machine, "usable_memory", lambda: 10**11)
    paceline.Trainer(Probe, paceline.Config(rollout_steps=4e6))
    assert "GB of memory" in caplog.text


def test_environments_that_would_fill_the_memory_are_refused_after_a_sample():
    def heavy():
        env = Probe()
        env.world = b"x" * 500_000
        return env

    with pytest.raises(paceline.InputError, match=r"5,000,000 copies .* [GT]B of memory.*num_envs"):
        paceline.Sampler(heavy, "random", num_envs=10**6 * 5)


LISTS = spaces.Sequence(spaces.Box(-1, 1, (4,)), stack=True)


@pytest.mark.parametrize(
    ("attempt", "setting"),
    [
        (partial(paceline.Trainer, "CartPole-v1"), {"frame_stack": 10**6}),
        (partial(paceline.Trainer, partial(Probe, observation_space=LISTS)), {"max_entities": 4 * 10**6}),
        (
            partial(paceline.Server, {"observation": LISTS, "action": TWO}, port=0),
            {"max_entities": 4 * 10**6},
        ),
        (partial(paceline.Learner, LISTS, TWO), {"max_entities": 4 * 10**6}),
    ],
)
def test_huge_observations_are_refused_before_they_are_described(attempt, setting, monkeypatch):
    monkeypatch.setattr(machine, "usable_memory", lambda: 3 * 10**10)
    tracemalloc.start()
    try:
        with pytest.raises(paceline.InputError, match=f"GB of memory.*Lower {next(iter(setting))}"):
            attempt(paceline.Config(**setting))
        assert tracemalloc.get_traced_memory()[1] < 2e7
    finally:
        tracemalloc.stop()


def test_large_observations_that_fit_still_train():
    with paceline.Trainer(Probe, paceline.Config(frame_stack=100, steps=64, num_envs=1)) as trainer:
        assert trainer.train()["env_steps"] >= 64


def test_a_large_pool_that_the_run_cannot_fill_is_refused():
    with pytest.raises(paceline.InputError, match=r"pool_size is 2,000, but .* add only \d+ snapshots"):
        paceline.Trainer("classic/tictactoe-v3", paceline.Config(self_play=True, pool_size=2000))


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces these limits.")
@pytest.mark.parametrize(
    ("limit", "flags"),
    [("-v 4000000", "--hidden 6000 6000"), ("-d 4000000", "--hidden 6000 6000"), ("-v 400000", "")],
)
def test_ulimit_counts(limit, flags, tmp_path):
    script = f'ulimit {limit}; exec "$0" -m paceline train CartPole-v1 {flags} --out "$1"'
    command = ["sh", "-c", script, sys.executable, tmp_path / "run"]
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # It reserves memory for each core.
    ended = subprocess.run(command, capture_output=True, text=True, env=env, check=False)
    assert ended.returncode == 2
    assert "of memory, and" in ended.stderr
    assert not list(tmp_path.iterdir())


def test_the_trainer_chooses_no_more_workers_than_fit(monkeypatch):
    chosen, open_workers = [], sources.open_workers

    def inline(spec, config, count, *rest):
        chosen.append(count)
        return open_workers(spec, config, 0, *rest)

    monkeypatch.setattr(sources, "default_worker_count", lambda *_: 8)
    monkeypatch.setattr(sources, "open_workers", inline)
    for memory in (10**11, 9 * 10**8, 5 * 10**8):
        monkeypatch.setattr("paceline.training.memory.usable_memory", lambda memory=memory: memory)
        paceline.Trainer(Probe, paceline.Config(steps=64)).train()
    assert chosen == [8, 3, 0]
