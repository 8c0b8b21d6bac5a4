"""A policy as one file, and as a pickle or a copy."""

import copy
import json
import pickle
import shutil
from contextlib import closing

import numpy as np
import pytest
import safetensors.numpy
import torch

import paceline
from paceline import serialization
from paceline.cli import main
from paceline.policy import network_of
from paceline.policy.format import snapshot_entries
from paceline.runs.folder import RunFolder
from paceline.serialization import encode
from tests.games import Crowd, Nim, bits, tiny, trained
from tests.serving.harness import Caller, until

OBSERVATION = np.float32([0.6, 0.8, -3])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    config = tiny(2, env_args={"g": 2.0}, horizon=9, frame_stack=2, test_seed=5)
    return trained("Pendulum-v1", config, tmp_path_factory.mktemp("run")).out


@pytest.fixture
def file(run, tmp_path):
    paceline.load(run).save(tmp_path / "new/policy#1.safetensors")
    return tmp_path / "new/policy#1.safetensors"


def evaluated(capsys, *arguments):
    capsys.readouterr()
    assert main(["eval", *map(str, arguments), "--episodes", "2", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_file_loads_evaluates_and_exports_as_its_run_does(run, file, tmp_path, capsys):
    for index, source in enumerate((run, file, RunFolder(run).checkpoint_file(2))):
        assert bits(paceline.load(source)) == bits(paceline.load(run))
        assert evaluated(capsys, source) == evaluated(capsys, run)
        assert main(["export", str(source), "--out", str(tmp_path / str(index) / "policy.onnx")]) == 0
    assert len({path.read_bytes() for path in tmp_path.glob("*/policy.onnx")}) == 1


def test_a_file_is_served_and_watched(run, file):
    with paceline.Server.load(file, port=0, watch=True) as server, paceline.Client(server.url) as client:
        action = client.episode(training=False).step(OBSERVATION)
        np.testing.assert_allclose(action, paceline.load(run).episode().act(OBSERVATION), rtol=1e-6)
        paceline.load(run, checkpoint=0).save(file)
        with closing(Caller(server.url)) as caller:
            until(caller, lambda counters: counters["version"] == 0)


def test_a_file_without_an_environment_asks_for_one(run, tmp_path, capsys):
    """A server's download is such a file."""
    file = tmp_path / "download"
    file.write_bytes(encode(snapshot_entries(paceline.load(run).snapshot)))
    assert main(["eval", str(file)]) == 2
    assert "Give one with --env" in capsys.readouterr().err
    flags = ["--env", "Pendulum-v1", "--env-arg", "g=2.0", "--horizon", "9", "--seed", "5"]
    assert evaluated(capsys, file, *flags) == evaluated(capsys, run)


def test_a_file_is_a_frozen_policy_and_an_opponent(tmp_path, capsys):
    run, file = tmp_path / "run", tmp_path / "nim#1.safetensors"
    trained("tests.games:Nim", tiny(1), run).policy().save(file)
    assert evaluated(capsys, file, "--opponent", file) == evaluated(capsys, run, "--opponent", run)
    trained(Nim, tiny(1, sharing="none", frozen={"player_1": file}), tmp_path / "second")
    assert bits(paceline.load(tmp_path / "second", "player_1")) == bits(paceline.load(run))


@pytest.mark.parametrize("settings", [{}, {"frozen": {"boss": "random"}}])
def test_one_of_several_policies_does_not_play_for_all_unasked(settings, tmp_path, capsys):
    file = tmp_path / "bot.safetensors"
    trained("tests.games:Crowd", tiny(1, **settings)).policy("bot").save(file)
    assert main(["eval", str(file)]) == 2
    assert "--env" in capsys.readouterr().err
    assert list(evaluated(capsys, file, "--env", "tests.games:Crowd")["policies"]) == ["default"]
    assert paceline.evaluate(paceline.load(file), Crowd, 1).episodes == 1


def test_only_a_policy_file_is_replaced(run, file, tmp_path):
    earlier = paceline.load(run, checkpoint=0)
    earlier.save(file)
    assert paceline.load(file).version == 0
    others = {
        "checkpoint": RunFolder(run).checkpoint_file(2).read_bytes(),
        "foreign": safetensors.numpy.save({"weight": np.ones(3)}),
        "cut": file.read_bytes()[:-1],
        "notes": b"mine",
    }
    for name, content in others.items():
        (path := tmp_path / f"{name}.safetensors").write_bytes(content)
        with pytest.raises(paceline.InputError, match="is not a policy file"):
            earlier.save(path)
        assert path.read_bytes() == content
    (link := tmp_path / "link.safetensors").symlink_to(file)
    for path, message in [(link, "Move it"), (file / "a.safetensors", "Cannot write"), ("a.onnx", "export")]:
        with pytest.raises(paceline.InputError, match=message):
            earlier.save(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content[:-1], "is damaged"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "checksum does not match"),
        (lambda content: b"", "not a policy file or a checkpoint"),
        (lambda content: pickle.dumps([1]), "not a policy file or a checkpoint"),
        (lambda content: safetensors.numpy.save({"weight": np.ones(3)}), "not a policy file or a checkpoint"),
        (lambda content: serialization.encode({"format": serialization.FORMAT + 1}), "Upgrade Paceline"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(change, message, file):
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(paceline.InputError, match=message):
        paceline.load(file)


def test_a_file_does_not_pass_for_a_run(run, file, tmp_path, capsys):
    for command in ("resume", "report"):
        assert main([command, str(file)]) == 2
        assert "is a file, and this needs a run folder" in capsys.readouterr().err
    with pytest.raises(paceline.InputError, match="is a file"):
        paceline.Trainer.resume(RunFolder(run).checkpoint_file(2))
    with pytest.raises(paceline.InputError, match="There is no file"):
        paceline.load(tmp_path / "missing.safetensors")
    folder = RunFolder(shutil.copytree(run, tmp_path / "run"))
    shutil.copy(file, folder.best_file)
    with pytest.raises(paceline.InputError, match="is a policy file, not a checkpoint"):
        paceline.load(folder.path, checkpoint="best")


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))]
)
@pytest.mark.parametrize(
    ("settings", "code"),
    [
        ({}, {}),
        ({"recurrent": "gru", "recurrent_size": 3}, {}),
        ({"backend": "torch"}, {}),
        ({}, {"actor": torch.nn.LazyLinear(1), "loss": lambda minibatch, outputs, terms: terms}),
    ],
)
def test_a_policy_that_has_acted_can_be_copied(settings, code, duplicate, tmp_path):
    def answers(policy):
        episode = policy.episode()
        return [(episode.act(OBSERVATION).item(), episode.value(OBSERVATION)) for _ in range(2)]

    policy = trained("Pendulum-v1", tiny(1, **settings), **code).policy()
    expected, twin = answers(policy), duplicate(policy)
    assert answers(twin) == expected
    assert network_of(twin).backend.name == network_of(policy).backend.name
    twin.save(file := tmp_path / "twin.safetensors")
    assert serialization.read(file)["env"] == "Pendulum-v1"
    assert answers(paceline.load(file, actor=code.get("actor")))[1] == pytest.approx(expected[1], abs=1e-4)
