"""Exporting for the plugin of the game that trained a policy."""

import pytest

import paceline
from paceline import serialization
from paceline.cli import main
from paceline.runs.folder import RunFolder
from tests.envs.godot.test_episodes import train
from tests.probes import small


@pytest.fixture
def export(tmp_path, capsys):
    """Exports for the plugin, and returns the error's message, or "" if the file was written."""

    def export(source, target="godot-rl"):
        file = tmp_path / "policy.onnx"
        file.unlink(missing_ok=True)
        status = main(["export", str(source), "--out", str(file), "--target", target])
        assert (status, file.exists()) in [(0, True), (2, False)]
        return capsys.readouterr().err if status else ""

    return export


def test_discrete_actions_are_not_exported_for_a_plugin_that_would_misread_them(build, tmp_path, export):
    run, file = tmp_path / "run", tmp_path / "saved.safetensors"
    train(build, run, env_args={"old": True}).policy().save(file)
    policy = paceline.load(file)
    spaces = {"observation": policy.observation_space, "action": policy.action_space}
    paceline.Server(spaces, out=tmp_path / "child", init_from=file, port=0).close()
    for source in (run, file, tmp_path / "child"):
        assert "has such a plugin" in export(source)
    assert not export(run, "godot-rl-logits")

    config = small(num_envs=None, env_args={"old": False})
    paceline.Trainer(build.name, config, tmp_path / "updated", init_from=file).close()
    assert not export(tmp_path / "updated")


def test_continuous_actions_are_exported_for_any_plugin(build, tmp_path, export):
    actions = {"push": {"size": 2, "action_type": "continuous"}}
    trainer = train(build, tmp_path / "run", env_args={"env_info": {"action_space": actions}})
    assert trainer.policy().snapshot.godot_logits is False
    assert not export(tmp_path / "run")


def test_a_run_without_the_record_is_refused_until_it_has_met_its_game_again(build, tmp_path, export):
    run = RunFolder(tmp_path / "run")
    version = train(build, run.path).version
    entries = run.read()
    for policy in entries["policies"].values():
        policy["snapshot"]["godot_logits"] = None  # As a migrated run has it.
    run.checkpoint_file(version).write_bytes(serialization.encode(entries))
    assert "does not record" in export(run.path)
    assert not export(run.path, "godot-rl-logits")
    assert main(["resume", str(run.path), "--steps", "36"]) == 0
    assert not export(run.path)


@pytest.mark.parametrize(("algo", "kind"), [("sac", "continuous"), ("dqn", "discrete")])
def test_sac_and_dqn_train_a_game_and_are_exported_for_its_plugin(build, tmp_path, export, algo, kind):
    game = {"env_info": {"action_space": {"act": {"size": 2, "action_type": kind}}}}
    trainer = train(build, tmp_path / "run", env_args=game, algo=algo, learning_starts=4, epochs=None)
    assert trainer.metrics["gradient_steps"] == trainer.env_steps - 4
    assert not export(tmp_path / "run", "godot-rl-logits")
