"""An environment of another library gets one message that says what to pass."""

import gymnasium
import numpy as np
import pytest

import paceline
from tests.probes import LINE, TWO, Probe, collect, small


def stand_in(module="elsewhere", **attributes):
    """An object with `reset` and `step`, of a class that seems to come from `module`."""
    return type("Theirs", (), {"__module__": module, "reset": print, "step": print} | attributes)()


class Unfinished(gymnasium.vector.VectorEnv):
    num_envs, observation_space, action_space = 2, LINE, TWO


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (
            stand_in(observation_space=LINE, action_space=TWO, num_envs=4, step_wait=print),
            "vector environment.*Stable-Baselines3.*one Gymnasium environment, and set num_envs",
        ),
        (stand_in("torchrl.envs.common", action_spec=None, __call__=print), "TorchRL's interface"),
        (stand_in(action_spec=print), "dm_env.*DmControlCompatibilityV0"),
        (stand_in(action_space=stand_in("gym.spaces.box")), "old gym package.*GymV26CompatibilityV0"),
        (stand_in(action_space=TWO), "has no observation_space"),
        (Unfinished(), "has no single_observation_space and no single_action_space"),
    ],
)
def test_it_is_refused_whether_made_or_from_a_factory(env, message):
    with pytest.raises(paceline.InputError, match=message):
        paceline.Trainer(lambda: env, small())
    with pytest.raises(paceline.InputError, match=message):
        collect(env, steps=1)


def test_a_batch_that_passes_for_one_environment_is_named_once_it_fails():
    class Batch(Probe):
        num_envs = 4

    assert list(map(len, collect(Batch, episodes=1))) == [3]
    with pytest.raises(paceline.EnvError, match=r"reward must be one number.*as a batch has.*VectorEnv"):
        collect(Batch(reward=lambda *_: np.ones(4)), steps=1)
