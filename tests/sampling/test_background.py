import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from paceline import AsyncSampler, ClosedError, InputError, Sampler, Source, WaitTimeoutError

PATIENCE = 60


class Endless(gymnasium.Env):
    """Counts its steps. At step `pause` it tells the test, and waits to be let go on."""

    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(2)

    def __init__(self, pause=None, error=None):
        self.pause, self.error, self.steps = pause, error, 0
        self.paused, self.proceed, self.closed = threading.Event(), threading.Event(), threading.Event()

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        if self.steps == self.pause:
            self.paused.set()
            if self.error:
                raise self.error
            assert self.proceed.wait(PATIENCE)
        return np.array([self.steps], np.float32), 1.0, False, False, {}

    def close(self):
        self.closed.set()


class OneStep(Source):
    restartable = False

    def __init__(self):
        super().__init__(1, Endless.observation_space, Endless.action_space)
        self._script = iter([([0], [[0]]), ([0], [[1]], 1.0, True)])

    def reset(self, envs, seeds, options):
        pass

    def send(self, envs, actions):
        pass

    def receive(self):
        news = next(self._script, None)
        return self.report(*news) if news else self.report([], retired=[0])


def background(env, length=None, **settings):
    return AsyncSampler(Sampler(env, lambda _: 0), length, **settings)


@pytest.mark.parametrize(("length", "pack"), [(25, True), (10, False), (None, True)])
def test_it_gives_what_the_sampler_would(length, pack):
    def summary(fragments):
        return [[(repr(each), each.observations.tolist()) for each in fragment] for fragment in fragments]

    with Sampler("CartPole-v1", "random", num_envs=3) as sampler:
        expected = list(islice(sampler.fragments(length, pack=pack), 20))
    with AsyncSampler(Sampler("CartPole-v1", "random", num_envs=3), length, pack=pack, capacity=2) as sampler:
        assert summary(islice(sampler, 20)) == summary(expected)
        drained = sampler.drain_episodes()
    episodes = [episode for fragment in expected for episode in fragment.episodes]
    assert episodes
    assert all(episode in drained for episode in episodes)


def test_waiting_fragments_are_joined_and_a_timeout_loses_nothing():
    env = Endless(pause=16)
    with background(env, 5) as sampler:
        assert env.paused.wait(PATIENCE)
        assert sampler.waiting == 3
        (segment,) = sampler.get(0, join=True)
        assert segment.ticks.tolist() == list(range(15))
        with pytest.raises(WaitTimeoutError):
            sampler.get(0.01)
        sampler.set_policy(lambda _: 1)
        env.proceed.set()
        (under_way,), (later,) = sampler.get(PATIENCE), sampler.get(PATIENCE)
    assert (under_way.start, under_way.actions.tolist(), later.actions.tolist()) == (15, [0] * 5, [1] * 5)


def test_a_full_queue_stops_the_sampler_but_not_closing():
    env, before = Endless(pause=15), set(threading.enumerate())
    env.proceed.set()
    with background(env, 5, capacity=3) as sampler:
        assert env.paused.wait(PATIENCE)
        assert not env.closed.wait(0.1)  # Time in which a sampler without a bound would run on.
    assert (env.steps, env.closed.is_set()) == (15, True)
    assert set(threading.enumerate()) <= before
    with pytest.raises(ClosedError, match="closed"):
        sampler.get()


def test_closing_wakes_consumers_of_an_episode_that_never_ends():
    env = Endless(pause=200)
    env.proceed.set()
    with ThreadPoolExecutor(2) as executor:
        with background(env) as sampler:
            getting, iterating = executor.submit(sampler.get), executor.submit(list, sampler)
            assert env.paused.wait(PATIENCE)
        assert env.closed.is_set()
        assert isinstance(getting.exception(PATIENCE), ClosedError)
        assert iterating.result(PATIENCE) == []


def test_a_stuck_environment_does_not_hold_up_closing(caplog):
    env = Endless(pause=1)
    sampler = background(env, 5)
    assert env.paused.wait(PATIENCE)
    sampler.close(timeout=0.01)
    assert "still stepping" in caplog.text
    assert not env.closed.is_set()
    env.proceed.set()
    assert env.closed.wait(PATIENCE)


def test_the_samplers_own_exception_follows_its_fragments():
    env = Endless(pause=12, error=KeyError("no such level"))
    with background(env, 5) as sampler:
        assert env.closed.wait(PATIENCE)
        assert sampler.get(join=True).env_steps == 10
        for consume in (sampler.get, lambda: list(sampler)):
            with pytest.raises(KeyError) as caught:
                consume()
            assert caught.value is env.error


def test_iteration_ends_when_the_environments_retire():
    with background(OneStep) as sampler:
        assert [fragment.env_steps for fragment in sampler] == [1]
        with pytest.raises(ClosedError, match="retired"):
            sampler.get()


@pytest.mark.parametrize("setting", [{"length": 0}, {"capacity": 0}])
def test_bad_settings_are_refused_at_once(setting):
    with Sampler(Endless, "random") as sampler, pytest.raises(InputError, match=next(iter(setting))):
        AsyncSampler(sampler, **setting)
