"""What wrappers hide or change is used, or refused."""

from functools import partial

import gymnasium
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from pettingzoo.utils import wrappers as zoo_wrappers

import paceline
from tests.games import Secret
from tests.probes import LINE, TWO, Probe, Sign, collect, small, trained

MASK = np.array([0, 1], np.int8)


def masked(key="action_mask", **parts):
    space = spaces.Dict({"seen": LINE, key: spaces.Box(0, 1, (2,), np.int8)})
    return Probe(
        observation_space=space, observe=lambda step: {"seen": np.float32([step]), key: MASK}, **parts
    )


def flattened(**parts):
    return wrappers.FlattenObservation(masked(**parts))


def give_mask(step):
    return {"action_mask": MASK}


def tictactoe():
    return pettingzoo.make("aec", "classic/tictactoe-v3")


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (flattened, "FlattenObservation"),
        (lambda: wrappers.TimeLimit(wrappers.FilterObservation(masked(), ["seen"]), 9), "FilterObservation"),
        (lambda: wrappers.FrameStackObservation(masked(), 3), "FrameStackObservation"),
        (lambda: wrappers.DelayObservation(masked(), 1), "DelayObservation"),
        (lambda: SyncVectorEnv([flattened] * 2), "FlattenObservation"),
        (lambda: AsyncVectorEnv([lambda: wrappers.TimeLimit(flattened(), 9)] * 2), "FlattenObservation"),
        (lambda: AsyncVectorEnv([lambda: wrappers.StickyAction(masked(), 0.5)] * 2), "StickyAction"),
        (lambda: wrappers.StickyAction(masked(), 0.5), "StickyAction"),
        (
            lambda: wrappers.StickyAction(wrappers.FlattenObservation(masked(info=give_mask)), 0.5),
            "StickyAction",
        ),
        (lambda: wrappers.MaxAndSkipObservation(Probe(info=give_mask), 2), "MaxAndSkipObservation"),
        (lambda: wrappers.vector.FlattenObservation(SyncVectorEnv([masked] * 2)), "FlattenObservation"),
        (lambda: zoo_wrappers.FlattenObservationV1(tictactoe()), "FlattenObservationV1"),
        (lambda: zoo_wrappers.DelayObservationV1(tictactoe(), 1), "DelayObservationV1"),
    ],
)
def test_a_mask_that_a_wrapper_hides_or_shifts_is_refused(make, name):
    for play in (trained, partial(paceline.evaluate, "random")):
        with pytest.raises(paceline.PacelineError, match=f"The wrapper {name} .*'action_mask'"):
            play(make)


def actions_in(env):
    return {action for segment in collect(env, episodes=4) for action in segment.actions.ravel().tolist()}


def test_a_hidden_mask_may_also_come_in_another_way():
    assert actions_in(flattened(info=give_mask)) == {1}
    env = flattened()
    env.unwrapped.action_masks = lambda: MASK
    assert actions_in(env) == {1}


def test_a_flattened_observation_without_a_mask_plays_in_other_processes():
    assert actions_in(lambda: AsyncVectorEnv([lambda: wrappers.FlattenObservation(masked("other"))])) == {
        0,
        1,
    }


def test_a_wrapper_with_actions_of_its_own_needs_no_mask():
    assert actions_in(wrappers.TransformAction(flattened(), lambda _: 1, spaces.Discrete(3))) == {0, 1, 2}


def test_the_mask_method_of_a_vector_wrapper_is_found_beneath_another():
    inner = VectorWrapper(SyncVectorEnv([Probe] * 2))
    inner.action_masks = lambda: np.array([MASK, MASK])
    assert actions_in(VectorWrapper(inner)) == {1}


def test_the_mask_method_of_several_agents_is_used_or_refused():
    pair = spaces.Tuple([TWO, TWO])
    env = Probe(3, "terminated", pair, pair, lambda _: (0, 0), lambda *_: [1, 1])
    env.action_masks = lambda: [MASK, MASK]
    assert actions_in(env) == {1}
    game = Secret()
    game.action_masks = lambda: MASK
    with pytest.raises(paceline.EnvError, match=r"action_masks\(\) is not read with several agents"):
        actions_in(game)


def naming(**info):
    return partial(Probe, info=lambda _: info)


@pytest.mark.parametrize(
    "make",
    [
        naming(legal_moves=[1]),
        naming(available_actions={0}),
        naming(legal_action_mask=MASK),
        naming(valid_action_mask=[True, False]),
        partial(masked, "avail_actions"),
        lambda: SyncVectorEnv([naming(action_masks=MASK)] * 2),
    ],
)
def test_a_mask_under_another_name_is_refused(make):
    with pytest.raises(paceline.EnvError, match="looks like an action mask"):
        trained(make)


@pytest.mark.parametrize(
    "make",
    [
        naming(legal_moves=[1], action_mask=MASK),
        naming(legal_moves=1),
        naming(legal_moves=["e2e4"], valid_actions=[5], available_actions=[], legal_actions=None),
        naming(mask=np.ones(7), masks=np.eye(2), action_masks={"a": 1}, available_force=MASK),
    ],
)
def test_a_second_form_of_the_mask_or_another_entry_is_no_fault(make):
    assert trained(make).version == 2


def test_a_stored_run_with_a_mask_under_another_name_resumes_and_is_evaluated(tmp_path):
    trained(Probe, tmp_path)
    assert paceline.evaluate(paceline.load(tmp_path), naming(legal_moves=[1]), 2).mean_return == 3
    with paceline.Trainer.resume(tmp_path, naming(legal_moves=[1]), steps=128) as trainer:
        assert trainer.train()["env_steps"] == 128


@pytest.mark.parametrize("make", [naming(legal_moves=[1]), flattened])
def test_resuming_does_not_get_past_a_refusal(make, tmp_path):
    with pytest.raises(paceline.EnvError, match="action_mask"):
        trained(make, tmp_path)
    with (
        pytest.raises(paceline.EnvError, match="action_mask"),
        paceline.Trainer.resume(tmp_path, make) as again,
    ):
        again.train()


NORMALISED = {
    "observations": lambda: wrappers.NormalizeObservation(Sign()),
    "rewards": lambda: wrappers.NormalizeReward(Sign()),
    "a batch's observations": lambda: wrappers.vector.NormalizeObservation(SyncVectorEnv([Sign] * 2)),
    "a batch's rewards": lambda: wrappers.vector.NormalizeReward(SyncVectorEnv([Sign] * 2)),
}


@pytest.mark.parametrize("make", NORMALISED.values(), ids=NORMALISED)
def test_running_statistics_are_refused_unless_frozen(make):
    def frozen():
        env = make()
        env.update_running_mean = False
        return env

    with pytest.raises(paceline.InputError, match=r"The wrapper Normalize\w+ keeps statistics"):
        trained(make)
    assert trained(frozen).version == 2


class Scaling(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.moments = wrappers.utils.RunningMeanStd()


@pytest.mark.parametrize(
    ("env", "settings", "arguments"),
    [
        (Sign, {"wrapper": "gymnasium.wrappers:NormalizeReward"}, {}),
        (Sign, {"eval_every": 32}, {"eval_env": NORMALISED["observations"]}),
        (lambda: AsyncVectorEnv([NORMALISED["rewards"]] * 2), {}, {}),
        (lambda: Scaling(Sign()), {}, {}),
    ],
)
def test_running_statistics_are_found_wherever_they_are(env, settings, arguments):
    with pytest.raises(paceline.InputError, match="keeps statistics"):
        paceline.Trainer(env, small(**settings), **arguments)


def test_a_stored_run_goes_on_with_the_wrappers_that_it_had(tmp_path):
    trained(lambda: wrappers.FlattenObservation(masked("other")), tmp_path)
    with paceline.Trainer.resume(
        tmp_path, lambda: wrappers.NormalizeReward(flattened()), steps=128
    ) as trainer:
        assert trainer.train()["env_steps"] == 128
