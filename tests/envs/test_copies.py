"""An environment object serves one user at a time, and a simulator may allow only one copy."""

from functools import partial
from typing import ClassVar

import gymnasium
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import paceline
from tests.probes import TWO, Arrivals, Probe, collect, small, story, trained

TWICE = "same environment object was given twice"


@pytest.mark.parametrize(
    "settings", [{}, {"workers": 2, "worker_kind": "thread"}, {"num_envs": 1, "eval_every": 32}]
)
def test_a_run_never_uses_one_object_twice_at_once(settings):
    env = Probe()
    with pytest.raises(paceline.InputError, match=TWICE):
        trained(lambda: gymnasium.Wrapper(env), **settings)
    assert trained(lambda: env, num_envs=1).evaluate(2).returns == [3, 3]


def test_a_vector_environment_must_not_hold_one_object_twice():
    env = Probe()
    with pytest.raises(paceline.InputError, match=TWICE):
        collect(SyncVectorEnv([lambda: env] * 2), steps=1)


@pytest.mark.parametrize(
    "wrap",
    [lambda env: env, lambda env: SyncVectorEnv([lambda: env]), lambda env: Arrivals([env])],
    ids=["single", "vector", "source"],
)
def test_a_refused_factory_leaves_the_first_user_undisturbed(wrap):
    env = wrap(probe := Probe())

    def intrude(_):
        with pytest.raises(paceline.InputError, match=TWICE):
            paceline.evaluate("random", lambda: env)
        return 0

    with paceline.Sampler(lambda: env, intrude) as sampler:
        sampler.collect(1)
        assert not probe.closed
        assert [story(each)[0] for each in sampler.collect(episodes=1)] == [[1, 2, 3]]
    assert paceline.evaluate("random", lambda: env, 1).returns == [3]


def test_an_idle_sampler_gives_way_and_does_not_continue_a_disturbed_episode():
    env = Probe()

    def make():
        return env

    with paceline.Sampler(lambda: env, "random"), paceline.Sampler(make, "random") as first:
        first.collect(1)
        with paceline.Sampler(make, "random") as second:
            assert [story(each)[0] for each in second.collect(episodes=1)] == [[0, 1, 2, 3]]
            with pytest.raises(paceline.EnvError, match="used elsewhere in the middle of an episode"):
                first.collect(1)


def test_a_sampler_that_was_dropped_holds_nothing():
    env = Probe()
    for _ in range(2):
        assert paceline.Sampler(lambda: env, "random").collect(2).steps == 2


def test_a_made_environment_goes_from_one_user_to_the_next():
    env = Probe()
    with paceline.Sampler(env, "random") as sampler:
        sampler.collect(episodes=1)
        assert paceline.evaluate("random", env, 1).returns == [3]
        assert [story(each)[0] for each in sampler.collect(2)] == [[0, 1, 2]]
        assert paceline.evaluate("random", env, 1).returns == [3]
        sampler.reset()
        assert [story(each)[0] for each in sampler.collect(2)] == [[0, 1, 2]]
        assert paceline.evaluate("random", env, 1).returns == [3]
        with pytest.raises(paceline.EnvError, match="used elsewhere in the middle of an episode"):
            sampler.collect(1)


class Exclusive(Probe):
    """Holds a port from when it is made, or if `lazy` from its first reset."""

    ports: ClassVar[dict] = {}

    def __init__(self, port=0, error=OSError, lazy=False, **parts):
        super().__init__(**parts)
        self.port, self.error = port, error
        if not lazy:
            self.connect()

    def connect(self):
        if self.ports.setdefault(self.port, self) is not self:
            raise self.error("Address already in use.")

    def reset(self, **keywords):
        self.connect()
        return super().reset(**keywords)

    def close(self):
        if self.ports.get(self.port) is self:
            del self.ports[self.port]


@pytest.mark.parametrize(
    "settings",
    [{}, {"env_args": {"lazy": True}}, {"num_envs": 1, "eval_every": 32}],
    ids=["training", "at reset", "evaluation"],
)
def test_a_second_copy_that_fails_keeps_its_error_and_names_num_envs(settings):
    with pytest.raises(OSError, match=r"(?s)Address already in use.*num_envs=1") as caught:
        trained(Exclusive, **settings)
    assert caught.traceback[-1].name == "connect"
    assert not Exclusive.ports


def test_pacelines_own_error_names_num_envs_in_its_message():
    with pytest.raises(paceline.EnvError) as caught:
        collect(partial(Exclusive, error=paceline.EnvError), steps=1, num_envs=2)
    assert "num_envs=1" in str(caught.value)


def test_a_first_copy_that_fails_says_nothing_of_num_envs(monkeypatch):
    monkeypatch.setitem(Exclusive.ports, 0, "another program")
    with pytest.raises(OSError, match="Address") as caught:
        paceline.Trainer(Exclusive, small())
    assert not hasattr(caught.value, "__notes__")


def test_one_copy_or_a_port_for_each_trains():
    assert trained(Exclusive, num_envs=1).evaluate(1).returns == [3]
    assert trained([partial(Exclusive, port) for port in range(2)]).env_steps == 64


@pytest.mark.parametrize(("reward", "agents"), [(1.0, ["agent"]), ([1.0, 1.0], ["agent_0", "agent_1"])])
def test_tuple_spaces_are_told_apart_with_one_copy(reward, agents):
    pair = spaces.Tuple([TWO, TWO])
    make = partial(
        Exclusive,
        observation_space=pair,
        action_space=pair,
        observe=lambda _: (0, 0),
        reward=lambda *_: reward,
    )
    assert [each.agent for each in collect(make, episodes=1)] == agents
