"""Vector environments give the rows that single ones give."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import paceline
from tests.envs.trials import ThreeTrials
from tests.probes import Probe, collect, small, story, trained

ENVS = [
    partial(
        Probe, length, ending, reward=lambda step, action: step + action / 2, info=lambda step: {"at": step}
    )
    for length, ending in [(3, "terminated"), (1, "truncated"), (5, "both"), (2, "truncated")]
]
in_every_mode = pytest.mark.parametrize("mode", AutoresetMode)


def stories(rollout):
    return {(each.env, each.episode): (*story(each), each.infos) for each in rollout}


@in_every_mode
@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize(
    "bounds",
    [[(None, 3)], [(1, None)] * 12, [(4, None), (None, 1), (7, None), (None, 2), (2, 1)]],
    ids=["episodes", "steps", "mixed"],
)
def test_whole_episodes_are_those_of_single_environments(mode, copy, bounds):
    vector = SyncVectorEnv(ENVS, copy=copy, autoreset_mode=mode)
    with paceline.Sampler(vector, "random", record_infos=True) as sampler:
        parts = [sampler.collect(*bound) for bound in [*bounds, (None, 1)]]
    found = stories(paceline.Rollout.join(parts))
    single = stories(collect(ENVS, episodes=40, record_infos=True))
    assert found == {key: single[key] for key in found}
    for (steps, episodes), part in zip(bounds, parts, strict=False):
        if steps is None:
            assert [each.env for each in part.episodes] == sorted([0, 1, 2, 3] * episodes)
        elif episodes is None:
            assert 4 * steps <= part.steps < 4 * (steps + 1)


@in_every_mode
def test_reset_restarts_every_environment(mode):
    with paceline.Sampler(SyncVectorEnv(ENVS, autoreset_mode=mode), "random") as sampler:
        for steps in range(1, 5):
            sampler.collect(steps)
            sampler.reset()
            assert [each.length for each in sampler.collect(episodes=1).episodes] == [3, 1, 5, 2]


def test_environments_in_processes_of_their_own():
    segments = collect(AsyncVectorEnv(ENVS[:2]), episodes=2)
    assert list(map(story, segments)) == list(map(story, collect(ENVS[:2], episodes=2)))


def test_horizon_needs_resets_on_demand():
    segments = collect(SyncVectorEnv(ENVS, autoreset_mode=AutoresetMode.DISABLED), episodes=2, horizon=2)
    assert list(map(story, segments)) == list(map(story, collect(ENVS, episodes=2, horizon=2)))
    with pytest.raises(paceline.InputError, match="horizon needs environments that can be reset"):
        collect(SyncVectorEnv(ENVS), steps=1, horizon=2)


class Columns(gymnasium.vector.VectorWrapper):
    def __init__(self, env, change):
        super().__init__(env)
        self.change = change

    def step(self, actions):
        observations, *columns, info = self.env.step(actions)
        return observations, *map(self.change, columns), info


@pytest.mark.parametrize("change", [list, lambda column: column[:, np.newaxis], np.float32])
def test_rewards_and_flags_may_be_lists_columns_or_floats(change):
    segments = collect(Columns(SyncVectorEnv(ENVS), change), episodes=2)
    assert list(map(story, segments)) == list(map(story, collect(ENVS, episodes=2)))


@in_every_mode
def test_infos_may_be_a_list_of_dicts(mode):
    envs = [
        partial(Probe, length, info=lambda step: {"action_mask": [0, 1], "at": step}) for length in (2, 3)
    ]
    listed = gymnasium.wrappers.vector.DictInfoToList(SyncVectorEnv(envs, autoreset_mode=mode))
    found, single = (stories(collect(env, episodes=3, record_infos=True)) for env in (listed, envs))
    assert found == single


def test_too_few_rewards_are_refused():
    with pytest.raises(paceline.EnvError, match=r"step 1: reward has the shape \(3,\)"):
        collect(Columns(SyncVectorEnv(ENVS), lambda column: column[1:]), steps=1)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize("name", ["CartPole-v1", "envpool/CartPole-v1"])
def test_native_batches_have_no_row_across_a_reset(name):
    if native := name == "CartPole-v1":
        env = gymnasium.make_vec(name, 4)
    else:
        env = pytest.importorskip("envpool") and name
    for segment in collect(env, steps=200, num_envs=4):
        before, after = segment.observations, segment.next_observations
        assert after[:, 0] == pytest.approx(before[:, 0] + 0.02 * before[:, 1], abs=1e-6)
        assert (segment.rewards == 1).all()
        assert (segment.ending == "terminated") == (abs(after[-1, 2]) > 0.2094)
    first, second = (trained(name, vector=native, num_envs=4) for _ in range(2))
    np.testing.assert_equal(dict(first.policy().snapshot.weights), dict(second.policy().snapshot.weights))
    assert first.evaluate(11).episodes == 11


def test_a_batch_of_a_fixed_size_decides_num_envs():
    make = partial(SyncVectorEnv, ENVS)
    assert trained(make, num_envs=None, workers=2, worker_kind="thread").config.num_envs == 8
    with pytest.raises(paceline.InputError, match="num_envs is 2, but the factory gives each worker 4"):
        paceline.Trainer(make, small())


def test_flags_that_are_neither_true_nor_false_are_refused():
    with pytest.raises(paceline.EnvError, match=r"step 1: terminated must be True or False, not 0\.5"):
        collect(Columns(SyncVectorEnv(ENVS), lambda column: column + 0.5), steps=1)


@in_every_mode
def test_a_wrapper_may_outlast_the_time_limit_beneath_it(mode):
    make = partial(SyncVectorEnv, [ThreeTrials] * 2, autoreset_mode=mode)
    assert list(map(len, collect(make, episodes=2))) == [12] * 4
    assert list(map(len, collect(make, episodes=2, horizon=12))) == [12] * 4
    if mode == AutoresetMode.DISABLED:
        assert list(map(len, collect(make, episodes=2, horizon=7))) == [7] * 4
    else:
        with pytest.raises(paceline.EnvError, match="step 8: the episode has outlasted horizon=7"):
            collect(make, episodes=2, horizon=7)


class Homemade(gymnasium.vector.VectorEnv):
    """Resets in the mode `real`, says `declared`, and gives final observations under `key`."""

    def __init__(self, real, declared=None, key="final_obs"):
        self.batch, self.key, self.num_envs = SyncVectorEnv(ENVS, autoreset_mode=real), key, len(ENVS)
        self.metadata = {"autoreset_mode": declared} if declared else {}
        for name in ("action_space", "single_action_space", "single_observation_space"):
            setattr(self, name, getattr(self.batch, name))
        self.reset = self.batch.reset

    def step(self, actions):
        observations, *columns, info = self.batch.step(actions)
        return observations, *columns, {self.key: info.get("final_obs", observations)} if self.key else {}


@pytest.mark.parametrize("real", ["NextStep", "SameStep"])
def test_an_undeclared_mode_is_refused(real):
    with pytest.raises(paceline.InputError, match=r"Homemade declares no autoreset mode.*'NextStep'"):
        trained(partial(Homemade, real, key=None), num_envs=4)


def test_another_base_class_from_gymnasium_declares_no_mode():
    class Pickled(Homemade, gymnasium.utils.EzPickle):
        pass

    with pytest.raises(paceline.InputError, match="Pickled declares no autoreset mode"):
        trained(partial(Pickled, "SameStep", key=None), num_envs=4)


def test_gymnasiums_own_batches_need_no_mode_since_its_first_version_has_none():
    class Batch(CartPoleVectorEnv):
        metadata = {}  # noqa: RUF012

    declared = collect(CartPoleVectorEnv(2), episodes=2)
    assert list(map(story, collect(Batch(2), episodes=2))) == list(map(story, declared))


def test_copies_that_reset_themselves_inside_a_batch_are_refused():
    def resetting():
        return Probe(info=lambda step: {"terminal_observation": np.float32([9])} if step == 3 else {})

    with pytest.raises(paceline.EnvError, match="must not reset themselves"):
        collect(SyncVectorEnv([resetting]), steps=4)


@pytest.mark.parametrize("key", ["final_obs", "final_observation", "terminal_observation"])
def test_same_step_autoreset_must_be_declared(key):
    with pytest.raises(paceline.EnvError, match=r"reset in the same step.*autoreset_mode"):
        collect(Homemade("SameStep", "NextStep", key), steps=4)
    single = list(map(story, collect(ENVS, episodes=2)))
    for mode in ("SameStep", "NextStep"):
        assert list(map(story, collect(Homemade(mode, mode, key), episodes=2))) == single
    wrapper = gymnasium.vector.VectorWrapper(Homemade("SameStep", "NextStep", key))
    wrapper.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    assert list(map(story, collect(wrapper, episodes=2))) == single


def test_an_unknown_autoreset_mode_is_refused():
    with pytest.raises(paceline.InputError, match=r"unknown autoreset mode 'same'.*'SameStep'"):
        collect(Homemade("SameStep", "same"), steps=1)


class Levels(Probe):
    """Pays the level that its reset was given."""

    def reset(self, *, seed=None, options=None):
        self.reward = lambda *_: (options or {}).get("level", 0)
        return super().reset(seed=seed)


@in_every_mode
def test_reset_options_reach_every_episode_or_are_refused(mode):
    def returns(lengths, episodes):
        make = partial(SyncVectorEnv, [partial(Levels, each) for each in lengths], autoreset_mode=mode)
        return paceline.evaluate("random", make, episodes, reset_options={"level": 2}).returns

    assert returns([1, 3], 2) == [2, 6]
    assert returns([3, 3], 6) == [6] * 6
    if mode == AutoresetMode.DISABLED:
        assert returns([1, 3], 4) == [2, 2, 6, 6]
    else:
        with pytest.raises(paceline.InputError, match="Reset options cannot reach"):
            returns([1, 3], 4)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_envpool_refuses_reset_options():
    pytest.importorskip("envpool")
    with pytest.raises(paceline.InputError, match="EnvPool takes no reset options"):
        paceline.evaluate("random", "envpool/CartPole-v1", 1, reset_options={"level": 2})


@pytest.mark.parametrize(
    "info", [{"action_mask": [1, 2]}, {"action_mask": np.array([1, 2])}, {"training_enabled": 0.5}], ids=str
)
def test_the_environment_with_the_invalid_info_is_named(info):
    with pytest.raises(paceline.EnvError, match="Environment 2, episode 0"):
        collect(SyncVectorEnv([Probe, Probe, partial(Probe, info=lambda _: info)]), steps=1)


def test_the_environment_with_the_invalid_flag_is_named():
    with pytest.raises(paceline.EnvError, match="Environment 2, episode 0, step 1: terminated"):
        collect(Columns(SyncVectorEnv(ENVS), lambda column: column + np.array([0, 0, 0.5, 0])), steps=1)
