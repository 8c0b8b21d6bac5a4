"""`--target godot-rl`, read as the Godot RL Agents plugin reads a model."""

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import paceline
from paceline.exporting import godot_rl, write_policy
from paceline.spaces import Layout, ObservationOptions
from tests.backends.batches import VECTOR, image
from tests.exporting.policies import FOES, make_policy, samples

SENSORS = spaces.Dict([("obs", VECTOR), ("map", spaces.Box(-1, 1, (2, 3))), ("action", spaces.Discrete(4))])
STEER, JUMP = spaces.Box(-1, 1, (2,)), spaces.Discrete(3)


def session_of(policy, tmp_path):
    write_policy(policy, tmp_path / "policy.onnx", "godot-rl")
    return onnxruntime.InferenceSession(tmp_path / "policy.onnx")


def infer(session, observation, action_space):
    """The plugin's steps. Its older releases look for the largest logit among those above 0."""
    feed = {key: np.array(value, np.float32).reshape(1, -1) for key, value in observation.items()}
    (output,), _ = session.run(["output", "state_outs"], feed | {"state_ins": np.ones(1, np.float32)})
    sizes = {key: int(part.n) if part.shape == () else part.shape[0] for key, part in action_space.items()}
    width = session.get_outputs()[0].shape[1]
    means_only = all(part.shape for part in action_space.values()) and width == sum(sizes.values())
    action, index = {}, 0
    for key, size in sizes.items():
        own = output[index : index + size]
        is_discrete = action_space[key].shape == ()
        action[key] = np.argmax(np.maximum(own, 0)) if is_discrete else np.clip(own, -1, 1)
        index += size if is_discrete or means_only else 2 * size
    assert index == width
    return action


@pytest.mark.parametrize(
    "parts",
    [
        [("turn", STEER), ("aim", spaces.Box(0, 0.5, (1,)))],
        [("jump", JUMP), ("fire", spaces.Discrete(2))],
        [("turn", STEER), ("jump", JUMP), ("aim", spaces.Box(-1, 1, (1,))), ("fire", spaces.Discrete(2))],
    ],
    ids=["continuous", "discrete", "mixed"],
)
def test_the_plugin_gets_the_policys_actions(parts, tmp_path):
    policy = make_policy(SENSORS, spaces.Dict(parts))
    session = session_of(policy, tmp_path)
    for observation in samples(SENSORS, 40):
        found, expected = infer(session, observation, policy.action_space), policy.act(observation)
        for key, _ in parts:
            np.testing.assert_allclose(found[key], expected[key], atol=1e-5)


def test_a_plain_observation_is_the_key_obs(tmp_path):
    policy = make_policy(VECTOR, JUMP)
    session = session_of(policy, tmp_path)
    for observation in samples(VECTOR, 10):
        assert infer(session, {"obs": observation}, {"jump": JUMP}) == {"jump": policy.act(observation)}


def test_the_plugin_may_send_a_key_that_training_dropped(tmp_path, monkeypatch):
    layout = Layout.of(SENSORS, spaces.Dict(jump=JUMP), ObservationOptions(drop_keys=("map",)))
    monkeypatch.setattr(Layout, "of", lambda *_: layout)
    policy = make_policy()
    session = session_of(policy, tmp_path)
    for observation in samples(SENSORS, 10):
        assert infer(session, observation, policy.action_space) == policy.act(observation)


@pytest.mark.parametrize(
    ("observation", "action", "settings", "message"),
    [
        (VECTOR, JUMP, {"recurrent": "gru"}, "no recurrent state. Export it as .gd"),
        (VECTOR, JUMP, {"frame_stack": 5}, "does not stack frames"),
        (VECTOR, JUMP, {"masked": True}, "no action masks"),
        (VECTOR, JUMP, {"roster": ("a", "b"), "actor_identity": True}, "agent_identity"),
        (spaces.Dict(camera_2d=image(16, 16, 3)), JUMP, {"grid": "conv"}, "'camera_2d'. is an image"),
        (FOES, JUMP, {}, "is a Sequence"),
        (spaces.Tuple([VECTOR]), JUMP, {}, "one level of keys"),
        (spaces.Dict(output=VECTOR), JUMP, {}, "cannot have the name"),
        (VECTOR, spaces.Discrete(3, start=1), {}, "begin at 0"),
        (VECTOR, spaces.Box(-2, 2, (1,)), {}, "from -1 to 1"),
    ],
)
def test_what_the_plugin_cannot_run_is_refused_by_name(observation, action, settings, message, tmp_path):
    with pytest.raises(paceline.InputError, match=message):
        session_of(make_policy(observation, action, **settings), tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_wrong_graph_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(godot_rl, "box_means", lambda graph, distribution, outputs: outputs)
    with pytest.raises(paceline.PacelineError, match="output 'output' differs"):
        session_of(make_policy(VECTOR, spaces.Box(0, 1, (2,))), tmp_path)
    assert not list(tmp_path.iterdir())
