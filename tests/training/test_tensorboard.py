"""TensorBoard's event files, read back."""

import struct
import subprocess
import sys
from collections import defaultdict
from functools import partial

import pytest
from tensorboardX.proto.event_pb2 import Event

import paceline
from paceline.runs.folder import RunFolder
from tests.games import Nim
from tests.probes import Probe, trained
from tests.training.test_trackers import ODD_NAMES, OddName


def read_scalars(run):
    """A record is its length, a checksum, the event and another checksum."""
    scalars = defaultdict(list)
    for file in sorted((run / "tensorboard").iterdir()):
        data = file.read_bytes()
        while data:
            (length,) = struct.unpack_from("<Q", data)
            event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
            for value in event.summary.value:
                scalars[value.tag].append((event.step, value.simple_value))
    return scalars


def test_events_hold_the_metrics(tmp_path):
    trained(Nim, tmp_path, tensorboard=True, sharing="none", log_info=("stones",))
    scalars, lines = read_scalars(tmp_path), RunFolder(tmp_path).metrics()
    for tag, expected in {
        "episode_length": [line["episode_length"] for line in lines],
        "policies/player_1/entropy": [line["policies"]["player_1"]["entropy"] for line in lines],
        "info/stones": [line["info"]["stones"] for line in lines],
    }.items():
        assert scalars[tag] == list(zip([32, 64], map(pytest.approx, expected), strict=True))


def test_odd_names_stay_apart(tmp_path):
    trained(Probe, tmp_path, [OddName()], tensorboard=True)
    scalars = read_scalars(tmp_path)
    assert [scalars[f"custom/{name}"][-1][1] for name in ODD_NAMES] == list(range(len(ODD_NAMES)))


def test_a_return_that_is_not_known_yet_is_left_out(tmp_path):
    trained(partial(Probe, length=20), tmp_path, tensorboard=True)
    assert read_scalars(tmp_path)["episode_return"] == [(64, 20)]


@pytest.mark.parametrize("from_the_start", [True, False])
def test_each_step_shows_once_after_a_resume(tmp_path, from_the_start):
    trained("CartPole-v1", tmp_path, steps=128, checkpoint_every=64, tensorboard=from_the_start)
    RunFolder(tmp_path).checkpoint_file(4).unlink()  # As if it was killed before that save.
    with paceline.Trainer.resume(tmp_path, steps=160, tensorboard=True) as trainer:
        trainer.train()
    assert [step for step, _ in read_scalars(tmp_path)["kl"]] == [32, 64, 96, 128, 160]


def test_a_finished_run_is_converted_without_torch(tmp_path):
    trained("CartPole-v1", tmp_path)
    program = "import sys; sys.modules['torch'] = None; from paceline.cli import main; sys.exit(main())"
    subprocess.run([sys.executable, "-c", program, "resume", tmp_path, "--tensorboard"], check=True)
    assert [step for step, _ in read_scalars(tmp_path)["kl"]] == [32, 64]


def test_it_works_beside_a_tracker_that_fails(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nothing://here")
    trained(Probe, tmp_path, tensorboard=True, track="mlflow")
    assert "mlflow failed" in caplog.text
    assert [step for step, _ in read_scalars(tmp_path)["kl"]] == [32, 64]


def test_a_file_in_the_place_of_the_events_folder_is_named_and_kept(tmp_path):
    (tmp_path / "tensorboard").write_text("mine")
    with pytest.raises(paceline.InputError, match="tensorboard is not a folder"):
        trained("CartPole-v1", tmp_path, tensorboard=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
