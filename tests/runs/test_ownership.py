"""Paceline deletes and replaces only what it wrote, whatever the flags."""

import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import paceline
from paceline.cli import main
from paceline.runs.folder import RunFolder
from paceline.runs.ownership import foreign_files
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
USERS_TEXT = {
    "run.json": b'{"latest": 7}',
    "config.toml": b"steps = 1000\n",
    "metrics.jsonl": b'{"version": 1, "accuracy": 0.9}',
}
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


def test_a_report_replaces_only_an_earlier_report(tmp_path, capsys):
    trained("CartPole-v1", tiny(1), tmp_path)
    assert [main(["report", str(tmp_path)]) for _ in range(2)] == [0, 0]
    page = put(tmp_path / "report.html", b"<title>My thesis</title>")
    assert main(["report", str(tmp_path)]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert page.read_bytes() == b"<title>My thesis</title>"

    assert main(["report", str(tmp_path), "--overwrite"]) == 0
    annotated = page.read_bytes().replace(b"</h1>", b"</h1><p>My conclusions</p>")
    page.write_bytes(annotated)
    assert main(["report", str(tmp_path)]) == 2
    assert page.read_bytes() == annotated

    page.write_text("<!doctype html>\n<title>A report of 0.2.0 · Paceline</title>", "utf-8")
    assert main(["report", str(tmp_path)]) == 0


@pytest.fixture(scope="module")
def donor(tmp_path_factory):
    config = tiny(1, eval_every=28, eval_episodes=1)
    return trained("CartPole-v1", config, tmp_path_factory.mktemp("donor")).out


def copy_checkpoint(donor, folder, name="00000001"):
    name = f"checkpoints/{name}.safetensors"
    put(folder / name, (donor / name).read_bytes())


@either_way
@pytest.mark.parametrize("copied", ["best", "00000001"])
@pytest.mark.parametrize("name", [*USERS_TEXT, ".lock"])
def test_a_copied_checkpoint_does_not_make_a_users_files_part_of_a_run(
    name, copied, overwrite, donor, tmp_path
):
    copy_checkpoint(donor, tmp_path, copied)
    file = put(tmp_path / name, USERS_TEXT.get(name, b"mine"))
    before = contents(tmp_path)
    with pytest.raises(paceline.InputError, match=re.escape(str(file))):
        paceline.Trainer("CartPole-v1", tiny(), tmp_path, overwrite=overwrite)
    assert contents(tmp_path) == before


def test_a_lone_best_checkpoint_is_replaced_only_on_request(donor, tmp_path):
    copy_checkpoint(donor, tmp_path, "best")
    with pytest.raises(paceline.InputError, match=r"best\.safetensors.*--overwrite"):
        paceline.Trainer("CartPole-v1", tiny(), tmp_path)
    assert trained("CartPole-v1", tiny(1), tmp_path, overwrite=True).version == 1


@pytest.mark.parametrize("name", [*USERS_TEXT, "checkpoints/best.safetensors"])
def test_a_resume_keeps_a_copy_of_a_users_file_that_is_in_its_way(name, donor, tmp_path, caplog):
    copy_checkpoint(donor, tmp_path)
    content = USERS_TEXT.get(name, WEIGHTS)
    put(tmp_path / name, content)
    earlier = put(tmp_path / f"{name}.kept", b"earlier")
    with paceline.Trainer.resume(tmp_path, steps=560) as trainer:
        trainer.train()
    assert ((tmp_path / f"{name}.kept1").read_bytes(), earlier.read_bytes()) == (content, b"earlier")
    assert f"{name}.kept1" in caplog.text
    assert RunFolder(tmp_path).metrics()[0]["version"] == 2


def test_a_resume_does_not_empty_a_users_lock_file(donor, tmp_path):
    copy_checkpoint(donor, tmp_path)
    lock = put(tmp_path / ".lock", b"mine")
    with pytest.raises(paceline.InputError, match=r"\.lock"):
        paceline.Trainer.resume(tmp_path)
    assert lock.read_bytes() == b"mine"


def test_a_resume_neither_renames_nor_counts_nor_loses_a_users_numbered_files(tmp_path):
    trained("CartPole-v1", tiny(1, keep_checkpoints=1, checkpoint_every=28), tmp_path)
    run = RunFolder(tmp_path)
    dated, in_the_way = put(run.checkpoint_file(20250101)), put(run.checkpoint_file(2))
    with paceline.Trainer.resume(tmp_path, steps=84) as trainer:
        trainer.train()
    assert run.versions() == [3, 20250101]
    assert dated.read_bytes() == in_the_way.with_suffix(".safetensors.kept").read_bytes() == WEIGHTS


def test_a_users_file_with_a_number_that_the_run_has_passed_is_not_deleted(tmp_path):
    trained("CartPole-v1", tiny(3, keep_checkpoints=1), tmp_path)
    file = put(RunFolder(tmp_path).checkpoint_file(2))
    with pytest.raises(paceline.InputError, match=file.name):
        paceline.Trainer("CartPole-v1", tiny(), tmp_path, overwrite=True)
    paceline.Trainer.resume(tmp_path).close()
    assert file.read_bytes() == WEIGHTS


def test_replacing_a_run_keeps_a_copy_of_its_annotated_config(tmp_path):
    trained("CartPole-v1", tiny(1), tmp_path)
    annotated = b"# My notes\n" + (tmp_path / "config.toml").read_bytes()
    put(tmp_path / "config.toml", annotated)
    trained("CartPole-v1", tiny(1), tmp_path, overwrite=True)
    assert (tmp_path / "config.toml.kept").read_bytes() == annotated


@pytest.mark.parametrize("cut", [0, 3, 20, 100])
def test_a_line_that_a_crash_cut_short_is_still_the_runs_own(cut, tmp_path, caplog):
    trained("CartPole-v1", tiny(1), tmp_path)
    line = (tmp_path / "metrics.jsonl").read_bytes()
    put(tmp_path / "metrics.jsonl", line + line[:cut])
    paceline.Trainer.resume(tmp_path).close()
    assert not caplog.records


def test_the_files_of_earlier_releases_are_recognised():
    runs = [RunFolder(file.parent) for file in Path(__file__).parent.glob("format-*/*/run.json")]
    assert runs
    assert [file for run in runs for file in foreign_files(run)] == []
