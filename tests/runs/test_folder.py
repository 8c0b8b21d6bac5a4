"""A run folder gives the right policy or a clear error."""

import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import paceline
from paceline import serialization
from paceline.cli import main
from paceline.runs.folder import RunFolder
from paceline.runs.settings_file import read_config, read_values
from tests.games import Crowd, bits, tiny, trained

CONFIG = tiny(4, checkpoint_every=28, eval_every=56, eval_episodes=1)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return trained("CartPole-v1", CONFIG, tmp_path_factory.mktemp("sound")).out


@pytest.fixture
def run(sound, tmp_path):
    return RunFolder(shutil.copytree(sound, tmp_path / "run"))


def flipped(content, index):
    return content[:index] + bytes([content[index] ^ 1]) + content[index:][1:]


DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "empty": lambda path: path.write_bytes(b""),
    "altered": lambda path: path.write_bytes(flipped(path.read_bytes(), -9)),
    "not text": lambda path: path.write_bytes(bytes(range(256))),
    "other JSON": lambda path: path.write_text("[1]"),
    "missing": lambda path: path.unlink(),
}
every_damage = pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)


def test_the_last_few_checkpoints_stay_and_each_can_be_loaded(run):
    assert [paceline.load(run.path, checkpoint=version).version for version in run.versions()] == [2, 3, 4]
    with pytest.raises(paceline.InputError, match=r"version 1.*\[2, 3, 4\]"):
        paceline.load(run.path, checkpoint=1)


@every_damage
def test_only_a_resume_falls_back_from_a_damaged_checkpoint(damage, run, sound, caplog, tmp_path):
    run.best_file.unlink()
    damage(run.checkpoint_file(4))
    with pytest.raises(paceline.InputError, match=r"00000004.safetensors.*run@3"):
        paceline.load(run.path)
    assert main(["export", str(run.path), "--out", str(tmp_path / "policy.h")]) == 2
    assert not (tmp_path / "policy.h").exists()
    with paceline.Trainer.resume(run.path) as trainer:
        assert trainer.version == 3
        trainer.train()
    assert str(run.checkpoint_file(4)) in caplog.text
    assert bits(paceline.load(run.path)) == bits(paceline.load(sound))
    assert [line["version"] for line in run.metrics()] == [1, 2, 3, 4]


@every_damage
def test_nothing_stands_in_for_a_checkpoint_that_was_asked_for_by_name(damage, run):
    for which, file in [("best", run.best_file), (3, run.checkpoint_file(3))]:
        damage(file)
        with pytest.raises(paceline.InputError, match=rf"{file.name}|has no (best )?checkpoint"):
            paceline.load(run.path, checkpoint=which)


@every_damage
@pytest.mark.parametrize("command", ["eval", "resume"])
def test_a_run_without_a_sound_checkpoint_gets_one_message(damage, command, run, capsys):
    for file in list(run.checkpoints.iterdir()):
        damage(file)
    assert main([command, str(run.path)]) == 2
    assert "no usable checkpoint" in capsys.readouterr().err


@every_damage
@pytest.mark.parametrize("name", ["run.json", "config.toml", "metrics.jsonl"])
def test_no_other_file_is_needed_to_load_or_to_resume(damage, name, run, sound):
    damage(run.path / name)
    assert bits(paceline.load(run.path)) == bits(paceline.load(sound))
    with paceline.Trainer.resume(run.path, steps=140) as trainer:
        assert trainer.train()["version"] == run.metrics()[-1]["version"] == run.about()["latest"] == 5


def test_a_checkpoint_can_be_named_after_the_run(run):
    *_, earlier, latest = run.versions()
    assert paceline.load(f"{run.path}@{earlier}").version == earlier
    assert paceline.load(f"{run.path}@latest").version == latest
    with paceline.Server.load(f"{run.path}@{earlier}", port=0) as server:
        assert server.version == earlier
    with pytest.raises(paceline.InputError, match="names a checkpoint already"):
        paceline.load(f"{run.path}@{earlier}", checkpoint=latest)


def test_a_folder_with_an_at_sign_in_its_name_loads_from_the_home_folder(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copytree(run.path, tmp_path / "copy@2")
    assert paceline.load("~/copy@2").version == run.versions()[-1]


def test_no_flipped_bit_gives_another_policy(run):
    content, file = run.checkpoint_file(4).read_bytes(), run.checkpoint_file(4)
    header = 8 + int.from_bytes(content[:8], "little")
    for index in [*range(8), *range(8, header, 23), *range(header, len(content), 41)]:
        file.write_bytes(flipped(content, index))
        with pytest.raises(paceline.InputError, match="damaged"):
            paceline.load(run.path, checkpoint=4)


def test_a_checkpoint_under_another_versions_name_is_not_taken_for_it(run):
    shutil.copy(run.checkpoint_file(2), run.checkpoint_file(9))
    with pytest.raises(paceline.InputError, match="misnamed"):
        paceline.load(run.path)


def edit(run, old, new):
    text = run.config_file.read_text()
    assert old in text
    run.config_file.write_text(text.replace(old, new))


def test_a_resume_applies_the_edits_of_its_config_that_it_can(run):
    edit(run, "steps = 112", "steps = 140")
    edit(run, "eval_every = 56  # given\n", "")
    edit(run, "keep_checkpoints = 3", "keep_checkpoints = 9")
    with paceline.Trainer.resume(run.path, keep_checkpoints=5) as trainer:
        assert (trainer.train()["version"], trainer.config.eval_every) == (5, None)
    assert trainer.config.keep_checkpoints == read_values(run.config_file)["keep_checkpoints"] == 5


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("clip_range = 0.2", "clip_range = 0.1", r"clip_range has been edited.*back to 0\.2"),
        ("steps = 112", "steps = 1M", "need quotes"),
        ("steps = 112", "step = 140", "Did you mean 'steps'"),
        ("steps = 112", 'steps = 112\ntrack = "mlflow"', "names track mlflow.*--trust"),
    ],
)
def test_any_other_edit_is_refused_and_stays(old, new, message, run):
    edit(run, old, new)
    with pytest.raises(paceline.InputError, match=message):
        paceline.Trainer.resume(run.path)
    assert new in run.config_file.read_text()


@pytest.mark.parametrize("where", ["run.json", "checkpoint"])
@pytest.mark.parametrize("opening", [paceline.load, paceline.Trainer.resume])
def test_a_newer_format_is_refused_and_nothing_older_is_used_instead(where, opening, run):
    newer = {"format": serialization.FORMAT + 1}
    if where == "run.json":
        run.about_file.write_text(json.dumps(newer))
    else:
        run.checkpoint_file(4).write_bytes(serialization.encode(newer))
    with pytest.raises(paceline.InputError, match=rf"format {newer['format']}.*Upgrade"):
        opening(run.path)


def test_two_trainers_cannot_write_one_folder(run):
    with paceline.Trainer.resume(run.path):
        for second in (
            paceline.Trainer.resume,
            lambda out: paceline.Trainer(Crowd, tiny(), out, overwrite=True),
        ):
            with pytest.raises(paceline.InputError, match="Another trainer"):
                second(run.path)
        other = subprocess.run(
            [sys.executable, "-m", "paceline", "resume", run.path], capture_output=True, text=True
        )
        assert (other.returncode, "Another trainer" in other.stderr) == (2, True)
        assert paceline.load(run.path).version == 4
    paceline.Trainer.resume(run.path).close()


@pytest.mark.skipif(sys.platform != "linux", reason="It needs /dev/full.")
@pytest.mark.parametrize("name", ["checkpoints/.00000003.safetensors.partial", "metrics.jsonl"])
def test_a_full_disk_stops_the_run_clearly_and_it_can_go_on_later(name, tmp_path, sound, monkeypatch):
    real_open = type(tmp_path).open

    class Fill(paceline.Callback):
        def on_update(self, trainer, metrics):
            if trainer.version == 2:
                monkeypatch.setattr(
                    type(tmp_path),
                    "open",
                    lambda path, *mode: real_open(
                        type(path)("/dev/full") if path == tmp_path / name else path, *mode
                    ),
                )

    with pytest.raises(paceline.PacelineError, match="No space left on device"):
        trained("CartPole-v1", CONFIG, tmp_path, callbacks=[Fill()])
    monkeypatch.undo()
    assert bits(paceline.load(tmp_path)) == bits(paceline.load(sound, checkpoint=2))
    with paceline.Trainer.resume(tmp_path, callbacks=[]) as trainer:
        trainer.train()
    assert bits(trainer.policy()) == bits(paceline.load(sound))


def far_away():
    env = gymnasium.make("Pendulum-v1")
    return gymnasium.wrappers.TransformObservation(
        env, lambda each: each + 1000, gymnasium.spaces.Box(0, 2000, (3,))
    )


def test_observations_near_1000_give_the_same_actions_and_values_after_loading(tmp_path):
    policies = trained(far_away, tiny(), tmp_path).policy(), paceline.load(tmp_path)
    observations = np.random.default_rng(0).normal(1000, 1, (20, 3))
    answers = [
        [(policy.act(each).item(), policy.value(each)) for each in observations] for policy in policies
    ]
    assert answers[0] == answers[1]
    assert len(set(answers[0])) == 20


def test_init_from_takes_weights_and_statistics_and_starts_the_counters_anew(run, tmp_path):
    with paceline.Trainer("CartPole-v1", tiny(1, seed=5), tmp_path / "new", init_from=run.path) as trainer:
        assert bits(trainer.policy()) == [bits(paceline.load(run.path))[0] | {"version": 0}]
        assert (trainer.train()["version"], trainer.env_steps) == (1, 28)


def test_init_from_gives_each_policy_its_namesake_or_the_only_one(tmp_path):
    for old in ("auto", "all"):
        trained(Crowd, tiny(1, sharing=old), tmp_path / old)
        with paceline.Trainer(Crowd, tiny(), init_from=tmp_path / old) as trainer:
            for name, agent in [("bot", "bot_0"), ("boss", "boss")]:
                assert bits(trainer.policy(name)) == [
                    bits(paceline.load(tmp_path / old, agent))[0] | {"version": 0}
                ]


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("Acrobot-v1", {}, r"Discrete\(2\).*Discrete\(3\)"),
        ("CartPole-v1", {"hidden": [5]}, r"\(4,\).*\(5,\)"),
    ],
)
def test_init_from_another_network_is_refused_before_anything_is_overwritten(env, settings, message, run):
    with pytest.raises(paceline.InputError, match=message):
        paceline.Trainer(env, tiny(**settings), run.path, init_from=run.path, overwrite=True)
    assert paceline.load(run.path).version == 4


def test_a_notebooks_cell_can_run_again_while_its_last_trainer_is_idle(tmp_path):
    first = paceline.Trainer("CartPole-v1", tiny(1), tmp_path, overwrite=True)
    first.train()
    second = paceline.Trainer("CartPole-v1", tiny(2), tmp_path, overwrite=True)
    assert second.train()["version"] == 2
    with pytest.raises(paceline.ClosedError, match="taken over"):
        first.train()
    first.close()
    with paceline.Trainer.resume(tmp_path, steps=84) as third:
        assert third.train()["version"] == 3


def test_a_trainer_that_is_training_keeps_its_folder(tmp_path):
    class Intruder(paceline.Callback):
        def on_update(self, trainer, metrics):
            paceline.Trainer("CartPole-v1", tiny(), tmp_path, overwrite=True)

    with pytest.raises(paceline.InputError, match="Another trainer"):
        paceline.Trainer("CartPole-v1", tiny(), tmp_path, callbacks=[Intruder()]).train()
    assert paceline.load(tmp_path).version == 1


def test_files_that_another_program_holds_open_do_not_stop_a_run(tmp_path, sound, monkeypatch):
    """Linux cannot refuse as Windows does, so every other rename and all pruning are made to."""
    replace, unlink, calls = Path.replace, Path.unlink, itertools.count()

    def refuse():
        raise PermissionError(13, "The file is used by another process")

    monkeypatch.setattr(Path, "replace", lambda *paths: replace(*paths) if next(calls) % 2 else refuse())
    monkeypatch.setattr(
        Path, "unlink", lambda path, **options: refuse() if path.stem.isdecimal() else unlink(path, **options)
    )
    trained("CartPole-v1", CONFIG, tmp_path)
    monkeypatch.undo()
    assert bits(paceline.load(tmp_path)) == bits(paceline.load(sound))
    paceline.Trainer.resume(tmp_path).close()
    assert RunFolder(tmp_path).versions() == [2, 3, 4]


def test_init_from_takes_a_policy_and_refuses_what_is_none(run):
    policy = paceline.load(run.path)
    assert bits(paceline.Trainer("CartPole-v1", tiny(), init_from=policy).policy()) == [
        bits(policy)[0] | {"version": 0}
    ]
    with pytest.raises(paceline.InputError, match="init_from must be"):
        paceline.Trainer("CartPole-v1", tiny(), init_from=policy.snapshot)


def test_initial_std_replaces_an_inherited_deviation_only_when_it_is_asked_for(tmp_path):
    parent = trained("Pendulum-v1", tiny(initial_std=0.1), tmp_path)

    def std(config):
        policy = paceline.Trainer("Pendulum-v1", config, init_from=tmp_path).policy()
        return np.exp(policy.snapshot.weights["log_std"].item())

    learned = np.exp(parent.policy().snapshot.weights["log_std"].item())
    assert learned != pytest.approx(0.1)
    assert std(tiny()) == std(read_config(tmp_path / "config.toml")) == learned
    assert [std(tiny(initial_std=each)) for each in (0.1, 0.6, 2)] == pytest.approx([0.1, 0.6, 2])
