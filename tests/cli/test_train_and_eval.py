"""The two commands that everyone starts with."""

import json
import math
import os
import shlex
import signal
import subprocess
import sys

import pytest

import paceline
from paceline.cli import main
from paceline.runs.settings_file import read_config

TINY = ["--steps", "64", "--num-envs", "2", "--rollout-steps", "16", "--workers", "0"]
NOISY = """
import os
from tests.probes import Probe

print("importing")

def make(length=3, reward=1.0, word="step"):
    return Probe(length, reward=lambda *_: print(word) or os.write(1, b"from C") and 1 / reward)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "noisy.py").write_text(NOISY)
    return tmp_path


def test_json_stays_clean_and_eval_finds_the_environment_from_another_folder(folder, capfd, monkeypatch):
    assert main(["train", "noisy.py:make", "--env-arg", "length=4", "--json", *TINY]) == 0
    printed = capfd.readouterr()
    result = json.loads(printed.out)
    assert (result["env_steps"], result["episode_return"]) == (64, 4)
    assert all(text in printed.err for text in ("64/64 steps", "step\n", "from C"))
    assert "\x1b" not in printed.err

    monkeypatch.chdir(folder / "runs")
    for flags, expected in [([], 4), (["--env-arg", "length=6"], 6), (["--env", "tests.probes:Probe"], 3)]:
        assert main(["eval", str(folder / result["run"]), "--episodes", "3", "--json", *flags]) == 0
        assert json.loads(capfd.readouterr().out)["returns"] == [expected] * 3


def test_every_update_reports_all_metrics(folder):
    main(["train", "tests.probes:Probe", "--out", "run", *TINY])
    lines = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    assert [(line["version"], line["env_steps"]) for line in lines] == [(1, 32), (2, 64)]
    assert lines[0]["learning_rate"] == 2 * lines[1]["learning_rate"]
    assert lines[1]["time_env"] + lines[1]["time_act"] + lines[1]["time_learn"] == pytest.approx(1)
    assert set(lines[1]) >= {
        *("elapsed_s", "episode_return", "episode_length", "lag", "policy_loss", "value_loss", "entropy"),
        *("kl", "clip_fraction", "explained_variance", "steps_per_s"),
    }


def test_flags_go_on_top_of_a_file_and_the_written_config_repeats_the_run(folder):
    (folder / "own.toml").write_text("seed = 5\ngamma = 0.5\n[env_args]\nlength = 2\nscale = 3")
    flags = ["--config", "own.toml", "--gamma", "0.25", "--env-arg", "scale=1e-2", "--hidden", "8", "4"]
    main(["train", "tests.probes:Sign", "--out", "first", *flags, *TINY])
    main(["train", "tests.probes:Sign", "--out", "second", "--config", "first/config.toml"])
    config = read_config("second/config.toml")
    assert (config.seed, config.gamma, config.hidden) == (5, 0.25, (8, 4))
    assert config.env_args == {"length": 2, "scale": 0.01}
    assert paceline.load("first").value([0.01]) == paceline.load("second").value([0.01])


def test_a_run_is_never_overwritten_unasked(folder, capsys):
    command = ["train", "tests.probes:Probe", *TINY]
    assert main(command) == main(command) == 0
    first, _ = sorted(map(str, (folder / "runs").iterdir()))
    assert main([*command, "--out", first, "--steps", "32"]) == 2
    assert "holds a run already" in capsys.readouterr().err
    assert paceline.load(first).version == 2
    assert main([*command, "--out", first, "--steps", "32", "--overwrite"]) == 0
    assert paceline.load(first).version == 1


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required"),
        ("trian", "Did you mean 'train'"),
        ("train", "required: ENV"),
        ("train CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("train CartPole-v1 --step 5", "Did you mean '--steps'"),
        ("train CartPole-v1 --num_envs=5", "Did you mean '--num-envs'"),
        ("train CartPole-v1 --steps many", "--steps must be a whole number"),
        ("train CartPole-v1 --gamma -1e-3", "--gamma must be from 0 to 1"),
        ("train CartPole-v1 --env-arg length", "takes KEY=VALUE"),
        ("train CartPole-v1 --config absent.toml", "Cannot read absent.toml"),
        ("train CartPole-v1 --out noisy.py", "Cannot write to noisy.py"),
        ("train CartPole-v1 --workers 9", "9 workers cannot share 8"),
        ("train CartPole-v1 --backend compiled --device cuda", "cannot run on the device cuda"),
        ("train Pendulum-v1 --vector", "no native vector form"),
        ("eval absent", "no run folder absent"),
        ("eval .", "not a run folder"),
    ],
)
def test_bad_input_gets_one_line_and_status_2_and_leaves_nothing(command, message, folder, capsys):
    assert main(command.split()) == 2
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert message in line
    assert not printed.out
    assert os.listdir(folder) == ["noisy.py"]  # noqa: PTH208


def test_a_failed_run_has_status_1_and_the_users_own_exception_passes(capfd):
    assert main(["train", "noisy.py:make", "--env-arg", "reward=NaN", *TINY]) == 1
    assert "step 1: reward is nan" in capfd.readouterr().err
    with pytest.raises(ZeroDivisionError):
        main(["train", "noisy.py:make", "--env-arg", "reward=0", *TINY])


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"]])
def test_help_imports_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "paceline", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "usage: paceline" in done.stdout
    assert "paceline.cli" in imported
    assert not imported & {"numba", "torch"}


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_ctrl_c_saves_and_exits():
    with subprocess.Popen(
        [sys.executable, "-m", "paceline", "train", "CartPole-v1", "--out", "run", *TINY, "--steps", "1G"],
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        next(line for line in process.stderr if "steps/s" in line)
        process.send_signal(signal.SIGINT)
        rest = process.stderr.read()
    assert process.returncode == 130
    assert "Traceback" not in rest
    assert f"saved at {32 * paceline.load('run').version:,} steps" in rest


def test_resume_says_why_it_does_not_train(capfd):
    assert main(["train", "CartPole-v1", "--out", "run", *TINY]) == 0
    assert main(["resume", "run"]) == 0
    assert "run has finished its 64 steps" in capfd.readouterr().out
    assert main(["resume", "run", "--gamma", "0.9"]) == 2
    assert "paceline resume cannot change" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("flag", "ours"),
    [("--lr", "--learning-rate"), ("--n_steps", "--rollout-steps"), ("--total-timesteps", "--steps")],
)
def test_another_librarys_flag_is_mapped_to_ours(flag, ours, capsys):
    assert main(["train", "CartPole-v1", flag, "1"]) == 2
    assert f"calls it {ours}." in capsys.readouterr().err


def test_hints_and_patterns_work_with_spaces_in_a_path(tmp_path, capfd):
    out = tmp_path / "my runs" / "first try"
    assert main(["train", "CartPole-v1", "--steps", "1", "--rollout-steps", "4", "--out", str(out)]) == 0
    hint = capfd.readouterr().out.partition("To try it: paceline ")[2]
    assert main(shlex.split(hint)) == 0
    assert main(["report", str(tmp_path / "my runs" / "*")]) == 0
    assert (out / "report.html").exists()


def test_a_flag_beside_a_runs_config_is_explicit_even_with_the_default_value():
    assert main(["train", "Pendulum-v1", "--initial-std", "0.1", "--out", "parent", *TINY]) == 0
    child = ["train", "Pendulum-v1", "--config", "parent/config.toml", "--init-from", "parent"]
    assert main([*child, "--initial-std", "0.6", "--out", "child"]) == 0
    (log_std,) = paceline.load("child", checkpoint=0).snapshot.weights["log_std"]
    assert math.exp(log_std) == pytest.approx(0.6)
