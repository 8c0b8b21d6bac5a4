import json
import subprocess
import sys

import gymnasium
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import paceline
from paceline.cli import main
from paceline.exporting import onnx_model, to_onnx
from tests.backends.batches import image
from tests.exporting.policies import BOARD, FOES, MIXED, TILES, leaf, make_policy, masks_for, samples


class File:
    """An exported file, used as a program without Paceline would."""

    def __init__(self, content):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(content, options)
        self.inputs = [port.name for port in self.session.get_inputs()]
        self.outputs = [port.name for port in self.session.get_outputs()]
        metadata = self.session.get_modelmeta().custom_metadata_map
        self.metadata = {key: json.loads(text) for key, text in metadata.items()}

    def run(self, observations, **others):
        parts = self.metadata["observation_parts"]
        inputs = others | {name: [leaf(each, path) for each in observations] for name, path in parts.items()}
        for name in parts.keys() & {name.removesuffix("_mask") for name in self.inputs if "_mask" in name}:
            inputs[name], inputs[f"{name}_mask"] = self.padded(name, inputs[name])
        feed = {name: np.array(inputs[name], np.float32) for name in self.inputs}
        return dict(zip(self.outputs, self.session.run(None, feed), strict=True))

    def padded(self, name, lists):
        """The entities last, after padding that would spoil everything if it were read."""
        (shape,) = (port.shape[1:] for port in self.session.get_inputs() if port.name == name)
        entities, mask = np.full((len(lists), *shape), np.nan), np.zeros((len(lists), shape[0]))
        for row, each in enumerate(lists):
            first = shape[0] - len(each)
            entities[row, first:], mask[row, first:] = np.reshape(each, (-1, *shape[1:])), 1
        return entities, mask

    def assert_action(self, outputs, row, policy, expected):
        for name, path in self.metadata["action_parts"].items():
            found, space = outputs[name][row], leaf(policy.action_space, path)
            assert (found.shape, found.dtype) == (space.shape, "f4" if space.dtype.kind == "f" else "i8")
            np.testing.assert_allclose(found, leaf(expected, path), rtol=1e-4, atol=1e-4)
            if isinstance(space, spaces.Box):
                assert np.all((space.low <= found) & (found <= space.high))


def assert_same_episode(policy, agent=None, steps=6):
    """The file's actions and values are the policy's at every step, each carrying its own memory."""
    file, episode = File(to_onnx(policy, critic=True)), policy.episode(agent)
    states = np.random.default_rng(2).normal(size=(steps, policy.snapshot.architecture.state_size))
    outputs = dict.fromkeys(("state_out", "critic_state_out"), np.zeros((1, policy.memory_size)))
    observations, masks = samples(policy.observation_space, steps), masks_for(policy, steps)
    for observation, mask, state in zip(observations, masks, states, strict=True):
        outputs = file.run(
            [observation],
            action_mask=[mask],
            agent_index=[file.metadata["agents"].index(agent) if agent else 0],
            global_state=[state],
            state_in=outputs.get("state_out"),
            critic_state_in=outputs.get("critic_state_out"),
        )
        action = episode.act(observation, action_mask=mask if policy.snapshot.masked else None)
        file.assert_action(outputs, 0, policy, action)
        assert outputs["value"][0] == pytest.approx(episode.value(observation, state=state), abs=1e-3)


SHAPES = st.sampled_from([(), (1,), (3,), (2, 2)])
BOUNDS = st.sampled_from(
    [
        (-np.inf, np.inf, "f4"),
        (0, np.inf, "f4"),
        (-0.1, 0.1, "f8"),
        (2, 2, "f4"),
        (-5, 9, "i8"),
        (0, 255, "u1"),
    ]
)
SPACES = st.recursive(
    st.one_of(
        st.builds(lambda bounds, shape: spaces.Box(*bounds[:2], shape, np.dtype(bounds[2])), BOUNDS, SHAPES),
        st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-3, 10)),
        st.builds(spaces.MultiBinary, st.sampled_from([1, 3, (2, 2)])),
        st.builds(spaces.MultiDiscrete, st.just([[2, 3], [3, 4]]), start=st.just([[0, -2], [5, 1]])),
    ),
    lambda parts: st.one_of(
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple),
        st.dictionaries(
            st.sampled_from(["a", "a.a", "", "action", "observation", "value", "_Add1"]), parts, min_size=1
        ).map(spaces.Dict),
    ),
    max_leaves=4,
)


@pytest.mark.parametrize("backend", ["compiled", "torch"])
@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(SPACES, SPACES, st.booleans(), st.sampled_from(["tanh", "relu", "elu"]))
def test_mlps_agree_over_generated_spaces(backend, observation, action, masked, activation):
    assert_same_episode(
        make_policy(observation, action, backend=backend, masked=masked, activation=activation)
    )


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(SPACES, SPACES, st.booleans(), st.sampled_from(["gru", "lstm"]))
def test_recurrent_policies_agree_over_whole_episodes(observation, action, masked, recurrent):
    assert_same_episode(make_policy(observation, action, masked=masked, recurrent=recurrent), steps=40)


@pytest.mark.parametrize("recurrent", [None, "lstm"])
@pytest.mark.parametrize("actor_identity", [False, True])
def test_identities_and_the_global_state(recurrent, actor_identity):
    team = {"roster": ("a", "b", "c"), "state_size": 4, "actor_identity": actor_identity}
    policy = make_policy(MIXED, MIXED, recurrent=recurrent, **team)
    assert_same_episode(policy, "b")
    assert ("agent_index" in File(to_onnx(policy)).inputs) == actor_identity


@pytest.mark.parametrize(
    ("space", "shape"),
    [
        (image(20, 20), {}),
        (image(2, 20, 24, 3), {"recurrent": "gru", "share_encoder": False}),
        (spaces.Dict(a=image(3, 50, 50), b=MIXED, c=image(16, 16, 1)), {}),
    ],
)
def test_images(space, shape):
    assert_same_episode(make_policy(space, MIXED, **shape))


@pytest.mark.parametrize(
    ("space", "shape"),
    [
        (MIXED, {"layer_norm": True, "activation": "elu", "critic_hidden": (5, 7)}),
        (BOARD, {}),
        (TILES, {"recurrent": "gru"}),
        (spaces.MultiDiscrete(np.full((3, 3), 4)), {}),
        (spaces.MultiBinary((3, 3, 2)), {}),
        (spaces.Box(0, 7, (17, 16), np.uint8), {}),
        (FOES, {}),
        (
            spaces.Dict(a=MIXED, b=FOES, c=TILES, d=BOARD),
            {"recurrent": "lstm", "roster": ("a",), "state_size": 2},
        ),
        (spaces.Dict(a=image(50, 50), b=FOES, c=image(16, 16, 2), d=BOARD), {}),
    ],
)
def test_grids_entities_and_the_other_layers(space, shape):
    policy = make_policy(space, MIXED, grid="conv", spread=0.2, **shape)
    assert_same_episode(policy, "a" if "roster" in shape else None, steps=12)


def test_stacked_frames_go_in_oldest_first():
    policy = make_policy(spaces.Box(-1, 1, (3, 2)), MIXED, frame_stack=3)
    file, episode, frames = File(to_onnx(policy)), policy.episode(), samples(spaces.Box(-1, 1, (2,)), 5)
    assert file.metadata["frame_stack"] == 3
    for step, frame in enumerate(frames):
        stack = [frames[max(0, step - age)] for age in (2, 1, 0)]
        file.assert_action(file.run([stack]), 0, policy, episode.act(frame))


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16 * 16 + 4 + 2, 8), nn.LayerNorm(8), nn.GELU())

    def forward(self, observation):
        return self.layers(torch.cat([each.flatten(1) for each in observation.values()], 1))


def test_own_modules():
    torch.manual_seed(0)
    space = spaces.Dict(picture=image(16, 16), bits=spaces.MultiBinary(2), grid=spaces.Box(-1, 1, (2, 2)))
    modules = {"encoder": Mixer(), "actor": nn.Linear(8, 3), "critic": nn.Linear(8, 1)}
    assert_same_episode(make_policy(space, modules=modules))


class Branching(nn.Module):
    def forward(self, observation):
        return observation if observation.abs().sum() == 0 else -observation


class Unwritable(nn.Module):
    def forward(self, observation):
        return torch.fft.fft(observation).real


@pytest.mark.parametrize(("encoder", "problem"), [(Branching, "encoder is traced"), (Unwritable, "fft")])
def test_a_module_that_cannot_be_traced_leaves_the_old_file(tmp_path, encoder, problem):
    (path := tmp_path / "policy.onnx").write_bytes(b"old")
    with pytest.raises(paceline.InputError, match=problem):
        paceline.export(make_policy(modules={"encoder": encoder()}), path)
    assert path.read_bytes() == b"old"


def test_a_wrong_graph_is_not_written(tmp_path, monkeypatch):
    other = make_policy(spaces.Discrete(2), spaces.Discrete(3, start=1))._network
    monkeypatch.setattr(
        onnx_model,
        "build",
        lambda _, *rest, build=onnx_model.build, **options: build(other, *rest, **options),
    )
    with pytest.raises(paceline.PacelineError, match="output 'action' differs"):
        paceline.export(make_policy(spaces.Discrete(2), spaces.Discrete(3)), tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())


def test_a_plain_file_has_the_promised_form():
    content = to_onnx(make_policy(masked=True, recurrent="gru"))
    model, file = onnx.load_from_string(content), File(content)
    onnx.checker.check_model(model, full_check=True)
    assert [(each.domain, each.version) for each in model.opset_import] == [("", 15)]
    assert onnx.TensorProto.DOUBLE not in {each.data_type for each in model.graph.initializer}
    assert file.inputs == ["observation", "action_mask", "state_in"]
    assert file.outputs == ["action", "state_out", "action_log_probs"]
    assert file.metadata["version"] == 7
    assert file.metadata["action_space"] == {"type": "Discrete", "n": 3, "start": 0, "dtype": "int64"}


def test_parts_have_their_own_names_and_a_mask_is_applied():
    space = spaces.Dict(
        action_mask=spaces.MultiBinary(7), gear=spaces.Discrete(3), observation=MIXED["steer"]
    )
    policy = make_policy(space, MIXED)
    file, masks = File(to_onnx(policy)), masks_for(policy, 50)
    assert file.inputs == ["gear", "observation", "action_mask"]
    assert file.outputs[:4] == ["action.gear", "steer", "tools.0", "tools.1"]
    observations = [
        each | {"action_mask": mask} for each, mask in zip(samples(space, 50), masks, strict=True)
    ]
    outputs = file.run(observations, action_mask=masks)
    for row, observation in enumerate(observations):
        file.assert_action(outputs, row, policy, policy.act(observation))


def test_a_saturated_action_stays_within_float64_bounds():
    policy = make_policy(spaces.Box(-3, 3, (5,)), spaces.Box(-0.1, 0.1, (4,), np.float64), spread=5)
    actions = File(to_onnx(policy)).run(samples(policy.observation_space, 20))["action"].astype(float)
    assert 0.0999999 < abs(actions).max() <= 0.1


def test_the_documented_recipe_gives_the_log_probabilities_of_training():
    policy, rows = make_policy(spaces.Box(-3, 3, (5,)), MIXED, masked=True), 30
    file, masks, observations = (
        File(to_onnx(policy)),
        masks_for(policy, rows),
        samples(policy.observation_space, rows),
    )
    outputs = file.run(observations, action_mask=masks)
    for row, observation in enumerate(observations):
        request = policy.request(observation, deterministic=False, action_mask=masks[row])
        request.keys[0] = row
        response = policy.decide(request)
        gear, *steer, first_bit, second_bit, count = response.actions[0]
        chosen = np.array([gear + 1, 3 + first_bit, 5 + second_bit], int)
        mean, std = outputs["action_mean"][row], outputs["action_std"][row]
        noise = (np.array([*steer, count]) - mean) / std
        log_prob = outputs["action_log_probs"][row, chosen].sum()
        log_prob -= np.sum(noise**2 / 2 + np.log(std) + np.log(2 * np.pi) / 2)
        assert log_prob == pytest.approx(response.log_probs[0], abs=1e-3)
    assert (np.isneginf(outputs["action_log_probs"]) == ~masks).all()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "run"
    with paceline.Trainer("Pendulum-v1", paceline.Config(steps=4096, workers=0), folder) as trainer:
        trainer.train()
    return folder


def test_the_command_exports_an_mlp_without_torch(run, tmp_path):
    path = tmp_path / "new" / "policy.onnx"
    program = "import sys; sys.modules['torch'] = None; from paceline.cli import main; sys.exit(main())"
    subprocess.run([sys.executable, "-c", program, "export", run, "--out", path, "--critic"], check=True)
    policy, file = paceline.load(run), File(path.read_bytes())
    observation, _ = gymnasium.make("Pendulum-v1").reset(seed=0)
    outputs = file.run([observation])
    file.assert_action(outputs, 0, policy, policy.act(observation))
    assert outputs["value"][0] == pytest.approx(policy.value(observation), rel=1e-4)
    assert file.metadata["version"] == policy.version > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--out", "."], "is a folder"),
        (["--out", "file/policy.onnx"], "Cannot write"),
        (["--out", "policy.onnx", "--policy", "other"], "no policy 'other'"),
        (["--out", "policy.onnx", "--checkpoint", "999"], "no checkpoint of version 999"),
    ],
)
def test_the_command_refuses_bad_input(run, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    assert main(["export", str(run), *flags]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_name_that_promises_another_format_is_refused(tmp_path, caplog):
    policy = paceline.Trainer("CartPole-v1").policy()
    with pytest.raises(paceline.InputError, match=r"cannot write \.TFLite"):
        paceline.export(policy, tmp_path / "policy.TFLite")
    paceline.export(policy, tmp_path / "policy.bytes")
    assert [path.name for path in tmp_path.iterdir()] == ["policy.bytes"]
    assert "will hold ONNX" in caplog.text
