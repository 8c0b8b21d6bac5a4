"""The copies that are opened for inspection train, unless a run could tell them from new ones."""

import gc
import math
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from gymnasium.spaces import Tuple
from gymnasium.vector import SyncVectorEnv

import paceline
from paceline.training.check import check
from tests.envs.test_copies import Exclusive
from tests.probes import TWO, Arrivals, Probe, small, trained


class Diary(list):
    """Makes probes, and notes each opening and closing."""

    def single(self, **parts):
        env = Probe(**parts)
        self.append("open")
        env.close = partial(self.append, "close")
        return env

    def source(self):
        source = Arrivals([Probe(), Probe()])
        self.append("open")
        source.close = partial(self.append, "close")
        return source

    def sized(self, num_envs, seed):
        return SyncVectorEnv([self.single] * num_envs)


LONG = {"steps": 4096, "rollout_steps": 512, "epochs": 1}  # Long enough for the checks that step copies.


@pytest.mark.parametrize(
    ("kind", "settings", "copies"),
    [
        ("single", {"num_envs": 1}, 1),
        ("single", {"num_envs": 1, "workers": None, **LONG}, 1),
        ("single", {"num_envs": 3}, 3),
        ("source", {}, 1),
        ("sized", {"num_envs": None}, 8),
    ],
)
def test_a_run_opens_each_copy_once(kind, settings, copies):
    diary = Diary()
    make = getattr(diary, kind)
    trained(make, **settings)
    assert diary == ["open"] * copies + ["close"] * copies


def test_a_factory_for_each_copy_is_called_once():
    diary = Diary()
    trained([diary.single] * 2, **LONG)
    assert diary == ["open"] * 2 + ["close"] * 2


class Remembering(Probe):
    """Notes its calls, as a curriculum, a log or a generator that is seeded when it is made would."""

    def __init__(self, made, **parts):
        super().__init__(**parts)
        self.calls = []
        made.append(self)

    def reset(self, **arguments):
        self.calls.append("reset")
        return super().reset(**arguments)

    def step(self, action):
        self.calls.append("step")
        return super().step(action)


PAIR = Tuple([TWO, TWO])


@pytest.mark.parametrize(
    ("settings", "factories", "parts"),
    [
        (LONG, 1, {}),
        ({"workers": None}, 1, {}),
        ({"workers": None}, 2, {}),
        ({}, 1, {"observation_space": PAIR, "action_space": PAIR, "observe": lambda _: (0, 0)}),
    ],
    ids=["compared", "timed", "timed with a factory each", "asked for a reward"],
)
def test_a_copy_that_a_check_has_stepped_does_not_train(monkeypatch, settings, factories, parts):
    monkeypatch.setattr("paceline.workers.placing.usable_cores", lambda: 2)
    monkeypatch.setattr("paceline.workers.placing.pickled", lambda spec: None)
    monkeypatch.setattr("paceline.workers.placing._START_SECONDS", math.inf)
    made = []
    trainer = trained([partial(Remembering, made, **parts)] * factories, final_eval=False, **settings)
    *checked, first, second = sorted(made, key=lambda env: len(env.calls))
    steps = trainer.env_steps // 2
    assert [env.calls for env in (first, second)] == [episodes_of_three(steps)] * 2
    assert checked
    assert all(env.closed for env in made)


def episodes_of_three(steps):
    return ["reset", *["step", "step", "step", "reset"] * (steps // 3), *["step"] * (steps % 3)]


class InOneThread(Probe):
    """SQLite, like a graphics context, serves only the thread that opened it."""

    def __init__(self):
        super().__init__()
        self.database = sqlite3.connect(":memory:")

    def step(self, action):
        self.database.execute("select 1")
        return super().step(action)

    def close(self):
        self.database.close()


@pytest.mark.parametrize("settings", [{"workers": 2, "worker_kind": "thread"}, {"max_lag": 1}])
def test_a_worker_thread_steps_only_copies_that_it_opened(settings):
    assert trained(InOneThread, max_restarts=0, **settings).env_steps >= 64


def test_another_thread_can_train_and_evaluate():
    config = small(eval_every=64, eval_episodes=1)
    with ThreadPoolExecutor(1) as pool:
        with paceline.Trainer(InOneThread, config, eval_env=InOneThread) as trainer:
            assert pool.submit(trainer.train).result()["eval_return"] == 3
        with paceline.Trainer(InOneThread, config, eval_env=InOneThread) as trainer:
            assert pool.submit(trainer.evaluate).result().returns == [3]


def test_a_resume_opens_a_seeded_batch_once(tmp_path):
    diary = Diary()
    trained(diary.sized, tmp_path)
    diary.clear()
    with paceline.Trainer.resume(tmp_path, diary.sized, steps=128) as trainer:
        trainer.train()
    assert diary == ["open"] * 2 + ["close"] * 2


def test_the_copy_that_shows_that_evaluation_can_open_plays_the_first_one():
    diary = Diary()
    trainer = trained(diary.single, num_envs=1, eval_every=64, eval_env_args={"length": 5})
    assert trainer.metrics["eval_return"] == 5
    assert diary == ["open"] * 2 + ["close"] * 2


def test_an_evaluation_with_other_arguments_gets_another_copy():
    config = small(num_envs=1, eval_every=64, eval_env_args={"length": 5})
    with paceline.Trainer(Probe, config) as trainer:
        assert trainer.evaluate(1, env_args={"length": 7}).returns == [7]


def test_a_trainer_that_never_trains_closes_its_copy():
    diary = Diary()
    with paceline.Trainer(diary.single, small()):
        assert diary == ["open"]
    with pytest.raises(paceline.InputError, match="self_play") as still_referenced:
        paceline.Trainer(diary.single, small(self_play=True))
    assert diary == ["open", "close"] * 2, still_referenced
    paceline.Trainer(diary.single, small())
    gc.collect()
    assert diary == ["open", "close"] * 3


def test_a_trainer_that_has_not_begun_gives_up_a_simulator_that_opens_only_once():
    with paceline.Trainer(Exclusive, small(num_envs=1)) as trainer:
        assert paceline.evaluate("random", lambda: Exclusive(), 1).returns == [3]
        assert trainer.train()["env_steps"] == 64
    assert not Exclusive.ports


def test_the_trainers_copy_is_closed_before_a_process_opens_its_own(tmp_path):
    lock = tmp_path / "lock"

    def make():
        lock.touch(exist_ok=False)
        env = Probe()
        env.close = lock.unlink
        return env

    assert trained(make, num_envs=1, workers=1, max_restarts=0).env_steps == 64


def test_a_check_plays_the_batch_that_it_inspected_and_one_more():
    diary = Diary()
    assert check(diary.source, paceline.Config()).ok
    assert diary == ["open", "close"] * 2
