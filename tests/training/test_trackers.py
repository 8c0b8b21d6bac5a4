"""Weights & Biases offline, and MLflow on a local store."""

import json
import os
import socket
import subprocess
import sys
import threading

import pytest

import paceline
from paceline.training import trackers
from tests.games import tiny, trained
from tests.probes import Probe

TINY = ["--num-envs", "2", "--rollout-steps", "16", "--workers", "0"]


def command(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, "-m", "paceline", *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


def logged(out, name):
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [(line["env_steps"], line[name]) for line in lines]


def offline_records(data):
    """The file is a LevelDB log. Within its first block, each record is whole, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    assert len(data) < 32_768
    offset = 7
    while offset < len(data):
        end = offset + 7 + int.from_bytes(data[offset + 4 : offset + 6], "little")
        yield Record.FromString(data[offset + 7 : end])
        offset = end


def secretive(api_key):
    return Probe()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Making its tables takes seconds, so the tests share it."""
    return tmp_path_factory.mktemp("store") / "mlflow.db"


@pytest.mark.parametrize("tracker", ["wandb", "mlflow"])
def test_a_tracker_gets_no_secret_and_no_path_of_the_environment(tracker, store, tmp_path):
    folder = store.parent if tracker == "mlflow" else tmp_path / "store"
    folder.mkdir(exist_ok=True)
    flags = ["--env-arg", "api_key=hunter2", "--steps", 64, "--track", tracker, "--out", tmp_path / "run"]
    places = {"WANDB_DIR": str(folder), "MLFLOW_TRACKING_URI": f"sqlite:///{store}"}
    command("train", f"{__file__}:secretive", *TINY, *flags, **places)
    sent = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
    assert b"test_trackers.py:secretive" in sent
    assert b"hunter2" not in sent
    assert __file__.encode() not in sent


ODD_NAMES = ["arm.reach", "arm_reach", "arm%reach", "arm$reach", "/lead", "lead", "../gain (%)", "end/", ""]
ODD_NAMES += ["a//b", "a/./b", "x" * 300, "x" * 301]


class OddName(paceline.Callback):
    def on_metrics(self, trainer, metrics):
        return {name: number for number, name in enumerate(ODD_NAMES)}


class Raise(paceline.Callback):
    def __init__(self, error):
        self.error = error

    def on_update(self, trainer, metrics):
        raise self.error


@pytest.fixture
def mlflow_run(store, tmp_path, monkeypatch):
    """A function that returns a client, and the one run of this test."""
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{store}")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", tmp_path.name)
    monkeypatch.chdir(tmp_path)
    client = MlflowClient()

    def read():
        (run,) = client.search_runs([client.get_experiment_by_name(tmp_path.name).experiment_id])
        return client, run

    return read


def test_mlflow_gets_one_run_across_a_resume(mlflow_run, tmp_path, caplog):
    out, config = tmp_path / "run", tiny(2, track="mlflow", label="mine")
    trained("CartPole-v1", config, out, callbacks=[OddName()])
    with paceline.Trainer.resume(out, steps=2 * config.steps, callbacks=[OddName()]) as trainer:
        trainer.train()
    assert "failed" not in caplog.text

    client, run = mlflow_run()
    assert (run.info.status, run.data.tags["label"]) == ("FINISHED", "mine")
    assert (run.data.params["env"], run.data.params["steps"]) == ("CartPole-v1", str(config.steps))
    assert run.data.tags["resumed.steps"] == str(2 * config.steps)
    custom = {name: value for name, value in run.data.metrics.items() if name.startswith("custom")}
    assert sorted(custom.values()) == list(range(len(ODD_NAMES)))
    assert (custom["custom/arm.reach"], custom["custom/arm_reach"]) == (0, 1)
    history = client.get_metric_history(run.info.run_id, "kl")
    assert sorted((each.step, each.value) for each in history) == logged(out, "kl")


@pytest.mark.parametrize(
    ("error", "status"), [(ValueError, "FAILED"), (KeyboardInterrupt, "KILLED"), (SystemExit, "KILLED")]
)
def test_mlflow_shows_how_training_ended(mlflow_run, tmp_path, error, status):
    try:
        trained(Probe, tiny(2, track="mlflow"), "run", callbacks=[Raise(error)])
    except error:
        assert mlflow_run()[1].info.status == status
        with paceline.Trainer.resume("run", Probe, callbacks=[paceline.Callback()]) as trainer:
            trainer.train()
    assert (mlflow_run()[1].info.status, trainer.version) == ("FINISHED", 2)


def test_a_run_whose_last_save_fails_has_failed(mlflow_run, tmp_path):
    class Obstruct(paceline.Callback):
        def on_update(self, trainer, metrics):
            (tmp_path / "run/checkpoints/00000001.safetensors/taken").mkdir(parents=True)

    with pytest.raises((paceline.PacelineError, OSError)):
        trained(Probe, tiny(1, track="mlflow"), "run", callbacks=[Obstruct()])
    assert mlflow_run()[1].info.status == "FAILED"


def test_mlflow_gets_a_fast_run_thinned_but_with_every_evaluation(mlflow_run, tmp_path, monkeypatch):
    monkeypatch.setattr(trackers, "_SECONDS_BETWEEN_BATCHES", None)
    config = tiny(120, track="mlflow", eval_episodes=1)
    trained(Probe, config.replace(eval_every=config.steps // 120 * 7), "run")
    client, run = mlflow_run()
    kl, evaluations = (client.get_metric_history(run.info.run_id, name) for name in ("kl", "eval_return"))
    assert sorted((each.step, each.value) for each in kl) == logged(tmp_path / "run", "kl")[2::3]
    assert len(evaluations) == 18


@pytest.fixture(scope="module")
def stopped_wandb_runs(tmp_path_factory):
    """The records of runs that an error ended, by its name. They share a process, which is slow to start."""
    folder = tmp_path_factory.mktemp("wandb")
    program = (
        "from tests.training.test_trackers import *\n"
        "for error in (ValueError, KeyboardInterrupt):\n"
        "    config = tiny(track='wandb', label=error.__name__)\n"
        "    with pytest.raises(error): trained(Probe, config, callbacks=[OddName(), Raise(error)])"
    )
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"WANDB_DIR": str(folder)}, check=True)
    runs = [list(offline_records(path.read_bytes())) for path in folder.glob("wandb/offline-run-*/*.wandb")]
    assert len(runs) == 2
    return {record.run.run_group: records for records in runs for record in records if record.HasField("run")}


@pytest.mark.parametrize(("error", "exit_code"), [(ValueError, 1), (KeyboardInterrupt, 255)])
def test_wandb_shows_how_training_ended_and_keeps_names_apart(stopped_wandb_runs, error, exit_code):
    records = stopped_wandb_runs[error.__name__]
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [exit_code]
    names = {"/".join(item.nested_key) or item.key for record in records for item in record.history.item}
    assert names >= {f"custom/{name}" for name in ODD_NAMES}


def test_wandb_gets_the_settings_and_every_line(tmp_path):
    out = tmp_path / "run"
    arguments = ["train", "CartPole-v1", "--steps", 96, *TINY, "--out", out, "--track", "wandb"]
    assert "failed" not in command(*arguments, WANDB_MODE="offline", WANDB_DIR=str(tmp_path))

    (path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    records = list(offline_records(path.read_bytes()))
    settings = {
        each.key: json.loads(each.value_json) for record in records for each in record.run.config.update
    }
    assert (settings["env"], settings["steps"]) == ("CartPole-v1", 96)
    lines = [
        {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    assert [(line["env_steps"], line["kl"]) for line in lines] == logged(out, "kl")


def test_a_tracker_that_fails_gets_one_warning(monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nothing://here")
    assert trained(Probe, tiny(5, track="mlflow")).version == 5
    assert caplog.text.count("mlflow failed, and training goes on") == 1


def test_a_tracker_that_hangs_does_not_hold_the_run(monkeypatch, caplog):
    monkeypatch.setattr(trackers, "_SECONDS_TO_FINISH", 0.1)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert trained(Probe, tiny(5, track="mlflow")).version == 5
        assert "mlflow did not finish" in caplog.text
    for thread in threading.enumerate():
        if thread.name == "mlflow":
            thread.join()
