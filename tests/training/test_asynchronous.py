"""Training with `max_lag`, where workers go on acting while the learner learns."""

import statistics
import threading
from collections import deque

import gymnasium
import pytest

import paceline
from paceline.runs.folder import RunFolder
from tests.games import Nim, TurnCrowd, Watcher, tiny, trained


@pytest.mark.parametrize("inference", ["local", "server"])
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {"max_lag": 1, "workers": 0}),
        ("CartPole-v1", {"max_lag": 2, "workers": 2, "worker_kind": "process"}),
        ("CartPole-v1", {"max_lag": 1, "workers": 2, "recurrent": "gru", "recurrent_size": 2}),
        (TurnCrowd, {"max_lag": 2, "workers": 3, "algo": "mappo"}),
        (Nim, {"max_lag": 3, "workers": 4, "self_play": True, "pool_every": 2}),
    ],
    ids=["no workers", "processes", "recurrent", "mappo", "self-play"],
)
def test_lag_is_bounded_and_every_row_is_trained_on_or_counted(env, settings, inference):
    watcher, threads = Watcher(), set(threading.enumerate())
    trainer = trained(
        env, tiny(20, inference=inference, **{"worker_kind": "thread"} | settings), callbacks=[watcher]
    )
    assert 0 < max(line["lag"] for line in watcher.lines) <= settings["max_lag"]
    assert max(line["queue_depth"] for line in watcher.lines) <= 28 * (settings["max_lag"] + 2)
    rows = sum(line["rows"] for line in watcher.lines) + trainer.metrics["dropped_rows"]
    assert rows == sum(map(len, watcher.segments))
    assert set(threading.enumerate()) <= threads


def test_the_server_without_lag_trains_on_fresh_rows():
    watcher = Watcher()
    trained(TurnCrowd, tiny(4, inference="server", workers=2, worker_kind="thread"), callbacks=[watcher])
    assert [(line["env_steps"], line["lag"]) for line in watcher.lines] == [(28 * n, 0) for n in (1, 2, 3, 4)]


def test_a_worker_that_stands_still_holds_nobody_up_and_its_stale_rows_are_counted():
    released = threading.Event()

    def stuck():
        return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda _: released.wait(60))

    class Release(Watcher):
        def on_update(self, trainer, metrics):
            super().on_update(trainer, metrics)
            if trainer.version == 10:
                assert 3 not in {segment.env for segment in self.segments}
                released.set()
            if metrics["dropped_rows"] and 3 in {segment.env for segment in self.segments}:
                trainer.stop()

    config = tiny(10**4, max_lag=1, workers=4, worker_kind="thread")
    assert 10 < trained(["CartPole-v1"] * 3 + [stuck], config, callbacks=[Release()]).version < 10**4


def test_an_asynchronous_run_resumes_its_episodes_and_its_counts(tmp_path, caplog):
    trained(TurnCrowd, tiny(6, max_lag=2, workers=3, worker_kind="thread"), tmp_path)
    with paceline.Trainer.resume(tmp_path, TurnCrowd, steps=12 * 28, workers=2) as trainer:
        trainer.train()
    assert not caplog.records
    assert [line["version"] for line in RunFolder(tmp_path).metrics()] == list(range(1, trainer.version + 1))


def return_at_lag_2(seed):
    """A Trainer's lag depends on the threads' timing, so here the weights are held back by hand."""
    name, config = "paceline/CartPole-v1", paceline.Config(steps=100_000, max_lag=2, seed=seed)
    env, lags = gymnasium.make("CartPole-v1"), []
    with (
        paceline.Learner(env.observation_space, env.action_space, config) as learner,
        paceline.Sampler(name, learner.policy(), num_envs=learner.config.num_envs, seed=seed) as sampler,
    ):
        recent, steps = deque(maxlen=3), 0
        while steps < config.steps:
            recent.append(learner.policy())
            sampler.set_policy(recent[0])
            rollout = sampler.collect(learner.config.rollout_steps)
            for segment in rollout:
                learner.receive(segment)
            lags.append(learner.apply(learner.update())["default"]["lag"])
            steps += rollout.steps
        assert set(lags[2:]) == {2}
        return paceline.evaluate(learner.policy(), name, 20).mean_return


@pytest.mark.learns
def test_cartpole_is_solved_at_lag_2():
    """A solved policy sometimes drifts again, and which seed's does depends on the CPU's rounding."""
    assert statistics.median(map(return_at_lag_2, range(3))) >= 475
