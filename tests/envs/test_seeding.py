"""Seeding once, and telling when that pays."""

from contextlib import closing
from functools import partial

import pytest
from gymnasium.vector import SyncVectorEnv

from paceline.envs import EnvInfo, seeding_is_slow
from paceline.envs.adapter import RolloutOptions
from paceline.envs.factory import EnvFactory
from paceline.rollout.collector import Collector
from paceline.rollout.policy_set import PolicySet
from tests.probes import Probe


class Timed(Probe):
    """Keeps its own clock, which a reset moves on by `cost(seed, number of the reset)`."""

    def __init__(self, cost=lambda seed, number: 0.0):
        super().__init__()
        self.cost, self.seeds, self.now = cost, [], 0.0

    def reset(self, *, seed=None, options=None):
        self.now += self.cost(seed, len(self.seeds))
        self.seeds.append(seed)
        return super().reset(seed=seed)


def seeds_of(seed_once):
    envs = [Timed(), Timed()]
    with closing(EnvFactory.of(envs).open(range(2), 0)) as adapter:
        policies = PolicySet.for_playing("random", None, EnvInfo.of(adapter))
        collector = Collector(adapter, policies, RolloutOptions(seed_once=seed_once))
        collector.run(episodes=3)
    return [env.seeds for env in envs]


def test_only_the_first_reset_of_each_environment_gets_its_seed():
    always = seeds_of(seed_once=False)
    assert len({*always[0], *always[1]} - {None}) == 6
    assert seeds_of(seed_once=True) == [[seeds[0], None, None] for seeds in always]


@pytest.mark.parametrize("frame_stack", [1, 2])
@pytest.mark.parametrize(
    ("cost", "slow", "resets"),
    [
        pytest.param(lambda seed, _: 0.005 if seed is None else 0.095, True, 6, id="slow seed"),
        pytest.param(lambda seed, n: 0.005 if seed is None and n != 1 else 0.095, True, 7, id="and a pause"),
        pytest.param(lambda seed, _: 1e-6 if seed is None else 1e-4, False, 1, id="ordinary"),
        pytest.param(lambda _, number: 1e-4 if number else 2.0, False, 3, id="slow start"),
        pytest.param(lambda *_: 0.5, False, 3, id="slow reset"),
    ],
)
def test_slow_seeding_is_told_from_other_delays(cost, slow, resets, frame_stack, monkeypatch):
    env = Timed(cost)
    monkeypatch.setattr("paceline.envs.adapter.perf_counter", lambda: env.now)
    with closing(EnvFactory.of(env, frame_stack=frame_stack).open(range(1), 0)) as adapter:
        assert seeding_is_slow(adapter) is slow
    assert len(env.seeds) == resets


def test_a_batch_is_left_alone():
    env = Timed()
    with closing(EnvFactory.of(partial(SyncVectorEnv, [lambda: env])).open(range(1), 0)) as adapter:
        assert not seeding_is_slow(adapter)
    assert env.seeds == []
