"""An export of a policy that samples its actions samples them too, from the same distribution."""

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import paceline
from paceline.exporting import write_policy
from paceline.policy.policy import acting
from tests.exporting.engines import ENGINES, Call, answers
from tests.exporting.policies import make_policy

DRAWS = 2000
OBSERVATION = [0.3, -0.2]
ACTIONS = spaces.Dict(gear=spaces.Discrete(3), steer=spaces.Box(-1, 1, (1,)))


@pytest.fixture(scope="module")
def policy():
    return acting(make_policy(spaces.Box(-1, 1, (2,)), ACTIONS, spread=0.2), deterministic=False)


def assert_sampled_like(policy, gears, steering):
    """The engines seed themselves, so the margins are six standard errors."""
    expected = policy.act_batch(np.tile(OBSERVATION, (50 * DRAWS, 1)))
    shares = [np.bincount(each, minlength=3) / len(each) for each in (np.int64(gears), expected["gear"])]
    assert 0.1 < shares[1].max() < 0.9
    np.testing.assert_allclose(*shares, atol=3 / DRAWS**0.5)
    moments = [[np.mean(each), np.std(each)] for each in (steering, expected["steer"])]
    np.testing.assert_allclose(*moments, atol=6 * moments[1][1] / DRAWS**0.5)


def outputs(file, **inputs):
    session = onnxruntime.InferenceSession(file)
    found = session.run(None, {name: np.float32([value] * DRAWS) for name, value in inputs.items()})
    return {port.name: each for port, each in zip(session.get_outputs(), found, strict=True)}


@pytest.mark.parametrize("engine", ENGINES)
def test_act_samples_in_source_code(engine, policy, tmp_path):
    (actions,) = answers(engine, tmp_path, [(policy, [Call(OBSERVATION)] * DRAWS)])
    assert_sampled_like(policy, *np.array(actions, float).T)


def test_onnx_samples_unless_it_is_told_not_to(policy, tmp_path):
    paceline.export(policy, file := tmp_path / "policy.onnx")
    found = outputs(file, observation=OBSERVATION)
    assert_sampled_like(policy, found["gear"], found["steer"])
    paceline.export(policy, file, deterministic=True)
    assert set(outputs(file, observation=OBSERVATION)["gear"]) == {policy.act(OBSERVATION, True)["gear"]}


def test_godots_plugin_samples_by_taking_the_largest_logit(policy, tmp_path):
    write_policy(policy, file := tmp_path / "policy.onnx", "godot-rl")
    output = outputs(file, obs=OBSERVATION, state_ins=1)["output"]
    assert_sampled_like(policy, output[:, :3].argmax(axis=1), output[:, 3])
