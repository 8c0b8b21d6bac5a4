"""A new run from a parent: where it may come from, what it takes, and what is recorded."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

import paceline
from paceline.backends import BackendChoice
from paceline.cli import main
from paceline.reporting import load_scores
from paceline.runs.folder import RunFolder
from paceline.runs.format import read_checkpoint
from paceline.runs.settings_file import read_config
from paceline.tuning import tune
from tests.games import TINY, Crowd, bits, tiny, trained
from tests.probes import LINE, TWO, Probe, Sign

SIGN = "tests.probes:Sign"
QUICK = ["--steps", "28", "--num-envs", "4", "--rollout-steps", "7", "--workers", "0"]


def open_network(**settings):
    """A config for one small update that says nothing of the network."""
    return paceline.Config(**{key: TINY[key] for key in TINY.keys() - {"hidden"}}, steps=28, **settings)


def start_of(policy):
    return [bits(policy)[0] | {"version": 0}]


def parent_of(run):
    return RunFolder(run).about().get("parent")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its best checkpoint is not its latest."""
    out = tmp_path_factory.mktemp("runs") / "base"
    trained(SIGN, tiny(2, checkpoint_every=28, eval_every=56, eval_episodes=1, keep_checkpoints=9), out)
    with paceline.Trainer.resume(out, steps=84, eval_every=None) as trainer:
        trainer.train()
    return out


@pytest.mark.parametrize(("which", "version"), [("latest", 3), ("best", 2), (1, 1), ("1", 1)])
def test_every_form_of_a_parent_gives_the_same_start_and_the_same_hash(run, which, version, tmp_path):
    policy = paceline.load(run, checkpoint=version)
    policy.save(tmp_path / "policy.safetensors")
    files = [RunFolder(run).checkpoint_file(version), tmp_path / "policy.safetensors"]
    records = []
    for source, checkpoint in [(run, which), *((each, "latest") for each in (*files, policy))]:
        options = {"init_from": source, "init_checkpoint": checkpoint, "overwrite": True}
        with paceline.Trainer(Sign, open_network(), tmp_path / "child", **options) as trainer:
            assert bits(trainer.policy()) == start_of(policy)
        records.append(parent_of(tmp_path / "child"))
    assert [each["path"] for each in records] == [*(each.as_posix() for each in (run, *files)), None]
    assert {(each["version"], each["sha256"]) for each in records} == {(version, records[0]["sha256"])}


def test_the_parent_survives_a_resume_and_keeps_runs_apart_in_a_report(run, tmp_path):
    flags = {"scratch": ["--hidden", "4"], "latest": ["--init-from", str(run)]}
    flags["best"] = [*flags["latest"], "--init-checkpoint", "best"]
    outs = [str(tmp_path / name) for name in flags]
    for seed, (out, each) in enumerate(zip(outs, flags.values(), strict=True)):
        assert main(["train", SIGN, *QUICK, *each, "--seed", str(seed), "--out", out]) == 0
    before = parent_of(tmp_path / "best")
    assert main(["resume", outs[2], "--steps", "56"]) == 0
    assert parent_of(tmp_path / "best") == read_checkpoint(tmp_path / "best").info.parent == before
    assert before["sha256"] != parent_of(tmp_path / "latest")["sha256"]
    assert parent_of(tmp_path / "scratch") is None
    names = [None, "***/base at version 3", "***/base at version 2"]
    assert [row["init_from"] for row in load_scores(*outs)] == names
    assert main(["report", outs[2]]) == 0
    assert names[2] in (tmp_path / "best/report.html").read_text("utf-8").partition(">Parent<")[2]


def test_children_of_the_seeds_of_one_experiment_are_seeds_too(tmp_path):
    for seed in (0, 1):
        parent = trained(SIGN, tiny(1, seed=seed), tmp_path / f"base/seed-{seed}").out
        trained(SIGN, tiny(1, seed=seed), tmp_path / f"child/seed-{seed}", init_from=parent)
    assert [row["seeds"] for row in load_scores(tmp_path / "child")] == [2]


def named(**extra):
    space = spaces.Dict(place=LINE, **extra)
    return Probe(observation_space=space, observe=lambda step: {"place": [step / 9], "name": "orc"})


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Sign, {"hidden": (3, 2), "critic_hidden": (5,), "activation": "relu", "layer_norm": True}),
        (Sign, {"recurrent": "gru", "recurrent_size": 3}),
        (Sign, {"frame_stack": 3, "normalize_observations": False}),
        (partial(named, name=spaces.Text(9)), {"drop_keys": ("name",)}),
        (Crowd, {"algo": "mappo", "agent_identity": True}),
    ],
)
def test_the_settings_that_are_left_out_follow_the_parent(env, settings, tmp_path, caplog):
    parent = trained(env, tiny(1, sharing="all" if env is Crowd else "auto", **settings), tmp_path / "base")
    bare = paceline.load(parent.out).snapshot
    for source in (parent.out, parent.policy(), BackendChoice().policy(bare)):
        config = open_network(sharing=parent.config.sharing)
        with paceline.Trainer(env, config, tmp_path / "child", init_from=source, overwrite=True) as trainer:
            assert bits(trainer.policy()) == start_of(parent.policy())
            trainer.train()
        written = read_config(tmp_path / "child/config.toml")
        assert {name: getattr(written, name) for name in settings} == settings
    assert not [each for each in caplog.records if each.levelname == "WARNING"]


def test_a_default_that_is_given_is_not_overruled(run):
    with pytest.raises(paceline.InputError, match=r"hidden \(4,\), but this run has \(64, 64\)"):
        paceline.Trainer(Sign, open_network(hidden=[64, 64]), init_from=run)


def test_a_key_that_the_parent_dropped_may_be_gone():
    parent = trained(partial(named, name=spaces.Text(9)), tiny(1, drop_keys="name")).policy()
    assert trained(named, open_network(), init_from=parent).config.drop_keys == ()
    with paceline.Learner(named().observation_space, TWO, init_from=parent) as learner:
        assert learner.config.drop_keys == ()


def test_the_network_follows_the_policies_that_are_to_learn(tmp_path):
    boss = trained(Crowd, tiny(1, hidden=[3], sharing="all"), tmp_path / "boss").out
    base = trained(Crowd, tiny(1, frozen={"boss": boss}), tmp_path / "base").out
    for frozen, hidden in (("boss", (4,)), ("bot", (3,))):
        with paceline.Trainer(Crowd, open_network(frozen={frozen: "random"}), init_from=base) as trainer:
            assert trainer.config.hidden == hidden


def test_a_policy_brings_its_own_modules_and_a_folder_asks_for_them(tmp_path):
    parent = trained(Sign, tiny(1), tmp_path / "base", critic=torch.nn.Linear(1, 1)).policy()
    with paceline.Trainer(SIGN, open_network(), tmp_path / "child", init_from=parent) as trainer:
        assert bits(trainer.policy()) == start_of(parent)
    with pytest.raises(paceline.InputError, match="trained with critic from Python"):
        paceline.Trainer.resume(tmp_path / "child")
    with pytest.raises(paceline.InputError, match="same shape as critic="):
        paceline.Trainer(Sign, open_network(), init_from=tmp_path / "base")


@pytest.mark.learns
def test_initial_std_reopens_the_exploration_of_a_policy_file(tmp_path):
    file = tmp_path / "policy.safetensors"
    trained("Pendulum-v1", tiny(1, initial_std=0.05)).policy().save(file)
    for out, flags, std in (("kept", [], 0.05), ("opened", ["--initial-std", "0.6"], 0.6)):
        command = ["train", "Pendulum-v1", *QUICK, "--init-from", str(file), "--out", str(tmp_path / out)]
        assert main([*command, *flags]) == 0
        log_std = paceline.load(tmp_path / out).snapshot.weights["log_std"]
        assert np.exp(log_std.item()) == pytest.approx(std, rel=0.05)


def test_init_checkpoint_is_never_ignored(run, tmp_path, capsys):
    for source in (None, paceline.load(run), RunFolder(run).checkpoint_file(3)):
        with pytest.raises(paceline.InputError, match="run folder"):
            paceline.Trainer(Sign, tiny(), tmp_path / "child", init_from=source, init_checkpoint="best")
    assert not (tmp_path / "child").exists()
    assert main(["serve", str(run), "--init-checkpoint", "best"]) == 2
    assert "--init-checkpoint is for training" in capsys.readouterr().err


def test_a_server_starts_from_a_chosen_checkpoint(run, tmp_path):
    described = {"observation": Sign().observation_space, "action": Sign().action_space}
    with paceline.Server(described, None, tmp_path, init_from=run, init_checkpoint=1, port=0) as server:
        assert bits(server.policy()) == start_of(paceline.load(run, checkpoint=1))
    assert parent_of(tmp_path)["version"] == 1


def test_a_search_starts_each_trial_from_its_parent_and_continues_with_no_other(tmp_path, capsys):
    run = trained(
        "Pendulum-v1", tiny(2, checkpoint_every=28, normalize_observations=False), tmp_path / "base"
    ).out
    (tmp_path / "space.toml").write_text("learning_rate = [0.0, 1e-12]")
    command = [
        "tune",
        "Pendulum-v1",
        *QUICK,
        "--space",
        str(tmp_path / "space.toml"),
        "--out",
        str(tmp_path / "out"),
    ]
    command += ["--trials", "2", "--finalists", "1", "--final-seeds", "2", "--jobs", "1"]
    command += ["--eval-episodes", "2", "--horizon", "50", "--init-from", str(run)]
    assert main([*command, "--init-checkpoint", "1"]) == 0
    assert f"best.toml --init-from {run} --init-checkpoint 1\n" in capsys.readouterr().out
    assert json.loads((tmp_path / "out/search.json").read_text())["parent"]["version"] == 1
    (score,) = [row["score"] for row in load_scores(tmp_path / "out") if row["trial"] == 1]
    parent = paceline.load(run, checkpoint=1)
    expected = paceline.evaluate(parent, "Pendulum-v1", 2, seed=1_000_000, horizon=50).mean_return
    assert score == pytest.approx(expected, rel=1e-7)
    assert main(command) == 2
    assert "at version 1, and is now" in capsys.readouterr().err
    with pytest.raises(paceline.InputError, match="activation cannot be searched"):
        tune("Pendulum-v1", out=tmp_path / "other", space={"activation": ["tanh", "relu"]}, init_from=run)
