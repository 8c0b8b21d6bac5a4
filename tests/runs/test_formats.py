"""Every release opens and resumes the runs of every earlier format."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import paceline
from paceline import serialization
from paceline.policy.format import read_snapshot
from paceline.runs import migrate
from paceline.runs.folder import RunFolder
from paceline.runs.format import read_checkpoint
from paceline.runs.search import read_search
from paceline.runs.settings_file import read_config, resumed_settings
from tests.runs import kept_runs

RELEASED_FORMAT = 2
RUNS = [
    f"format-{number}/{kind}"
    for kind in kept_runs.RUNS
    for number in range(kept_runs.FIRST_FORMATS.get(kind, 1), RELEASED_FORMAT + 1)
]


@pytest.fixture(params=RUNS)
def run(request, tmp_path):
    return shutil.copytree(Path(__file__).parent / request.param, tmp_path / request.param)


def test_a_kept_run_acts_as_it_did(run):
    expected, episode = (
        json.loads((run / "expected.json").read_text()),
        paceline.load(run).episode("player_1"),
    )
    actions = [episode.act(each, **expected["for_act"]) for each in expected["observations"]]
    values = [episode.value(each, **expected["for_value"]) for each in expected["observations"]]
    np.testing.assert_allclose(actions, expected["actions"], rtol=1e-6, atol=1e-4)
    np.testing.assert_allclose(values, expected["values"], atol=1e-3)


def test_a_kept_run_exports(run, tmp_path):
    """Export runs the file against the policy."""
    paceline.export(paceline.load(run), tmp_path / "policy.onnx", critic=True)
    assert (tmp_path / "policy.onnx").stat().st_size


def test_a_kept_run_resumes(run, caplog):
    before = RunFolder(run).read()
    if "serve" in before:
        kept_runs.train_served(paceline.Server.resume(run, steps=2 * before["env_steps"], port=0))
    else:
        with paceline.Trainer.resume(run, steps=2 * before["env_steps"], trust=True) as trainer:
            trainer.train()
    (old,), (new,) = before["policies"].values(), RunFolder(run).read()["policies"].values()
    assert read_snapshot(new["snapshot"]).architecture == read_snapshot(old["snapshot"]).architecture
    for network in ("actor", "critic"):
        assert new["optimizers"][network]["step"] > old["optimizers"][network]["step"] > 0
    assert (
        new["snapshot"]["observation_statistics"]["count"]
        > old["snapshot"]["observation_statistics"]["count"]
    )
    assert [line["version"] for line in RunFolder(run).metrics()] == [1, 2, 3, 4, 5, 6]
    # On another CPU, an environment with real numbers may not replay to the same bits.
    assert run.name not in ("multi-agent", "compiled") or not caplog.records


@pytest.mark.parametrize("number", range(2, RELEASED_FORMAT + 1))
def test_a_kept_clone_acts_as_its_teacher_and_starts_a_run(number):
    clone = Path(__file__).parent / f"format-{number}" / "clone"
    with paceline.Trainer("CartPole-v1", paceline.Config(steps=256), init_from=clone) as trainer:
        assert [trainer.policy().act([0, 0, 0, speed]) for speed in (-1, 1)] == [0, 1]
        assert trainer.train()["version"] == 1


@pytest.mark.parametrize("number", range(2, RELEASED_FORMAT + 1))
def test_a_kept_search_continues(number, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / f"format-{number}" / "search", tmp_path / "search")
    before = read_search(folder).trials
    kept_runs.search(folder, trials=3)
    *earlier, added = read_search(folder).trials
    assert earlier == before
    assert added.number == 2


def test_a_search_over_a_deleted_setting_continues_without_it(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "format-2" / "search", tmp_path / "search")
    data = json.loads((folder / "search.json").read_text())
    data["space"]["bounds_coef"] = {"options": [0.0, 0.1], "ordered": True}
    for trial in data["trials"]:
        trial["values"]["bounds_coef"] = 0.1
    (folder / "search.json").write_text(json.dumps(data))
    kept_runs.search(folder, trials=3)
    assert [list(trial.values) for trial in read_search(folder).trials] == [["learning_rate"]] * 3


def test_a_settings_file_with_a_deleted_setting_opens_with_a_warning(tmp_path, caplog):
    (tmp_path / "best.toml").write_text("bounds_coef = 0.1\nepochs = 3\n")
    assert read_config(tmp_path / "best.toml").overrides == {"epochs": 3}
    assert "bounds_coef no longer exists" in caplog.text


def test_a_released_run_gets_the_desired_kl_of_its_own_budget():
    config = read_checkpoint(Path(__file__).parent / "format-2" / "mlp").config
    assert config.desired_kl == pytest.approx(0.35 / (config.steps / config.batch_steps) ** 0.5, abs=1e-3)


def test_a_released_recurrent_run_acts_resumes_and_exports_without_torch(tmp_path):
    run = shutil.copytree(Path(__file__).parent / "format-1" / "recurrent", tmp_path / "run")
    program = "import sys; sys.modules['torch'] = None; from paceline.cli import main; sys.exit(main())"
    for command in (["eval"], ["resume", "--steps", "84"], ["export", "--out", tmp_path / "policy.onnx"]):
        subprocess.run([sys.executable, "-c", program, command[0], run, *command[1:]], check=True)
    assert paceline.load(run).version == 6


def test_the_formats_page_has_every_entry(run):
    page, data = (Path(__file__).parents[2] / "docs/runs.md").read_text("utf-8"), RunFolder(run).read()
    (policy,) = data["policies"].values()
    names = [
        *data,
        *policy,
        *policy["data"],
        *policy["snapshot"],
        *policy["snapshot"]["architecture"],
        *(name for cursors in data["cursors"] for name in (*cursors, *cursors["seats"])),
    ]
    assert [name for name in names if f"`{name}`" not in page and name[0] != "_"] == []


@pytest.mark.parametrize(("kind", "env"), [("image", kept_runs.board), ("wide-action", kept_runs.pressure)])
def test_a_network_of_format_1_keeps_its_scaling_in_a_new_run_and_in_onnx(kind, env, tmp_path):
    run, observation = Path(__file__).parent / "format-1" / kind, env().reset()[0]
    old = paceline.load(run)
    with paceline.Trainer(env, paceline.Config(hidden=[2]), tmp_path, init_from=run):
        new = paceline.load(tmp_path)
    assert (new.act(observation), new.value(observation)) == (old.act(observation), old.value(observation))
    for number in (1, 2):  # Export runs the file against the policy.
        paceline.export(paceline.load(run.parents[1] / f"format-{number}" / kind), tmp_path / "policy.onnx")


def test_a_kept_runs_config_file_starts_a_run_and_gives_nothing(run):
    config = read_config(run / "config.toml")
    assert config.overrides == {}
    assert config.learning_rate == read_checkpoint(run).config.learning_rate


@pytest.mark.parametrize("number", range(2, RELEASED_FORMAT + 1))
def test_a_kept_learner_resumes_at_a_constant_rate(number, tmp_path):
    run = shutil.copytree(Path(__file__).parent / f"format-{number}" / "learner", tmp_path / "run")
    with paceline.Learner.resume(run) as learner:
        assert kept_runs.learn_once(learner)["learning_rate"] == 0.03
        learner.save(run)
    assert paceline.load(run).version == 2


@pytest.mark.parametrize("number", range(2, RELEASED_FORMAT + 1))
def test_a_kept_policy_file_acts_as_its_run_did(number):
    home = Path(__file__).parent / f"format-{number}"
    expected = json.loads((home / "wide-action" / "expected.json").read_text())
    policy = paceline.load(home / "policy-file" / "policy.safetensors")
    np.testing.assert_allclose(
        [policy.act(each) for each in expected["observations"]], expected["actions"], rtol=1e-6
    )


@pytest.mark.parametrize("number", range(2, RELEASED_FORMAT + 1))
def test_a_kept_search_from_a_run_continues(number, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    folder = shutil.copytree(f"tests/runs/format-{number}/search-from-a-run", tmp_path / "search")
    kept_runs.search_from_a_run(folder, trials=3)
    assert [trial.number for trial in read_search(folder).trials] == [0, 1, 2]


def test_a_kept_cost_critic_goes_on_where_it_was(tmp_path):
    run = shutil.copytree(Path(__file__).parent / "format-2" / "constrained", tmp_path / "run")
    (old,) = RunFolder(run).read()["policies"].values()
    with paceline.Trainer.resume(run, steps=2 * RunFolder(run).read()["env_steps"], trust=True) as trainer:
        trainer.train()
    (new,) = RunFolder(run).read()["policies"].values()
    before, after = (policy["data"]["cost_critic"]["optimizer"] for policy in (old, new))
    assert after.keys() == before.keys()
    assert after["step"] == 2 * before["step"] > 0


def test_a_setting_that_migration_changes_does_not_look_edited(tmp_path):
    """Atari's vector environment clipped rewards by default in format 1."""
    run = RunFolder(shutil.copytree(Path(__file__).parent / "format-1" / "mlp", tmp_path / "run"))
    entries = serialization.read(run.checkpoint_file(3))
    entries["env"], entries["config"]["vector"] = "ALE/Pong-v5", True
    run.config_file.write_text(run.config_file.read_text().replace("vector = false", "vector = true"))
    settings, changes = resumed_settings(migrate.checkpoint(entries), run.config_file, {})
    assert (settings.env_args, changes) == ({"reward_clipping": True}, {})
