"""Paceline deletes and replaces only what it wrote, whatever the flags."""

import re

import numpy as np
import pytest
import safetensors.numpy

import paceline
from paceline.cli import main
from paceline.runs.folder import RunFolder
from tests.games import tiny, trained

WEIGHTS = safetensors.numpy.save({"weight": np.ones(3)}, {"author": "me"})
RUN_NAMES = [
    "run.json",
    "config.toml",
    "metrics.jsonl",
    ".lock",
    "checkpoints/best.safetensors",
    "checkpoints/00001000.safetensors",
]
OTHER_NAMES = ["notes.txt", "tensorboard/events.out.tfevents.1.laptop", "checkpoints/1000.safetensors"]
either_way = pytest.mark.parametrize("overwrite", [False, True])


def put(path, content=WEIGHTS):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@either_way
@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.parametrize("name", RUN_NAMES)
def test_a_users_file_under_one_of_a_runs_names_is_named_and_nothing_changes(
    name, linked, overwrite, tmp_path
):
    file = put(tmp_path / "out" / name)
    if linked:
        file.symlink_to(file.rename(tmp_path / "elsewhere"))
    before = contents(tmp_path)
    with pytest.raises(paceline.InputError, match=re.escape(str(file))):
        paceline.Trainer("CartPole-v1", tiny(), tmp_path / "out", overwrite=overwrite)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("linked", [False, True])
def test_other_files_outlast_a_run_its_resume_and_its_replacement(linked, tmp_path):
    out = tmp_path / "out"
    files = [put(out / name) for name in OTHER_NAMES]
    if linked:
        for folder in (out / "tensorboard", out / "checkpoints"):
            folder.symlink_to(folder.rename(tmp_path / folder.name))
    config = tiny(4, checkpoint_every=28, keep_checkpoints=1, eval_every=56, tensorboard=True)
    trained("CartPole-v1", config, out)
    with paceline.Trainer.resume(out, steps=168) as trainer:
        trainer.train()
    trained("Acrobot-v1", tiny(1), out, overwrite=True)
    run = RunFolder(out)
    assert [file.read_bytes() for file in files] == [WEIGHTS] * len(files)
    assert (run.versions(), len(run.metrics()), run.best_file.exists()) == ([0, 1], 1, False)
    assert not run.event_files()


def test_a_file_that_a_user_adds_to_a_run_is_not_taken_for_its_best_checkpoint(tmp_path):
    trained("CartPole-v1", tiny(1), tmp_path)
    put(tmp_path / "checkpoints/best.safetensors")
    before = contents(tmp_path)
    with pytest.raises(paceline.InputError, match=r"best\.safetensors"):
        paceline.Trainer.resume(tmp_path, steps=56, eval_every=28)
    with pytest.raises(paceline.InputError, match=r"best\.safetensors"):
        paceline.Trainer("CartPole-v1", tiny(), tmp_path, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["run.json", "checkpoints/00000001.safetensors"])
def test_a_damaged_run_can_be_replaced(name, tmp_path):
    trained("CartPole-v1", tiny(1), tmp_path)
    put(tmp_path / name, b"")
    assert trained("CartPole-v1", tiny(2), tmp_path, overwrite=True).version == 2


def test_a_report_replaces_only_an_earlier_report_unless_the_file_is_named(tmp_path, capsys):
    trained("CartPole-v1", tiny(1), tmp_path)
    assert [main(["report", str(tmp_path)]) for _ in range(2)] == [0, 0]
    page = put(tmp_path / "report.html", b"<title>My thesis</title>")
    assert main(["report", str(tmp_path)]) == 2
    assert "--out" in capsys.readouterr().err
    assert page.read_bytes() == b"<title>My thesis</title>"
