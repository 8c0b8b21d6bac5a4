"""Whole searches, in real processes."""

import json
import os
import signal
import subprocess
import sys
import threading
import tomllib
from pathlib import Path

import gymnasium
import psutil
import pytest

import paceline
from paceline.cli import main
from paceline.reporting import load_scores
from paceline.reporting.search_report import importances
from paceline.runs.search import read_search
from paceline.tuning import tune
from paceline.tuning.folder import SearchFolder
from paceline.tuning.plan import plan_search
from tests.probes import Probe, Sign
from tests.tuning.test_decisions import scored

SIGN = "tests.probes:Sign"
ROOT = Path(__file__).parents[2]
QUICK = {"finalists": 1, "final_seeds": 2, "jobs": 1}
QUICK_FLAGS = ["--steps", "512", "--finalists", "1", "--final-seeds", "2"]
RATES = {"learning_rate": {"low": 1e-7, "high": 1e-1, "log": True}}


def by_number(folder):
    return sorted(load_scores(folder), key=lambda row: row["trial"])


class Mishaps(paceline.Callback):
    """Notes each run's process in a file, and has the nth run meet the nth mishap."""

    def __init__(self, file, *mishaps):
        self.file, self.mishaps = file, mishaps
        file.touch()

    def on_start(self, trainer):
        earlier = self.file.read_text().split()
        self.file.write_text(" ".join([*earlier, str(os.getpid())]))
        mishap = dict(enumerate(self.mishaps)).get(len(earlier))
        if mishap == "raise":
            raise ValueError("The simulator broke.")
        if mishap == "hang":
            threading.Event().wait()
        if mishap == "crash":
            os._exit(3)


@pytest.mark.learns
def test_a_search_gets_away_from_a_start_that_fails(tmp_path, capsys):
    (tmp_path / "start.toml").write_text("learning_rate = 0\nepochs = 9")
    (tmp_path / "space.toml").write_text(
        "learning_rate = { low = 1e-6, high = 1e-2, log = true }\nclip_range = [0.2, 0.3]\nepochs = [3, 4]"
    )
    out = tmp_path / "a search"
    files = ["--start", tmp_path / "start.toml", "--space", tmp_path / "space.toml", "--out", out]
    flags = ["--steps", "1024", "--epochs", "5", "--trials", "14", "--jobs", "1", "--finalists", "1"]
    assert main(["tune", "tests.tuning.test_tune:Aim", *map(str, files), *flags, "--json"]) == 0
    printed = capsys.readouterr()
    assert "Not searching epochs" in printed.err
    assert "no effect" not in printed.err
    result, trials, search = json.loads(printed.out), by_number(out), read_search(out)
    assert result["improved"]
    assert result["summary"].startswith(f"Trial {result['trial']} beat the starting settings.")
    assert (trials[0]["learning_rate"], trials[0]["state"]) == (0, "complete")
    pruned = [row for row in trials if row["state"] == "pruned"]
    assert {row["env_steps"] for row in pruned} in ({256}, {512}, {256, 512})
    assert importances(search)["learning_rate"] > 0.5
    assert {seed - paceline.Config().seed for trial in search.trials for seed in trial.reruns} == {1, 2, 3, 4}

    winner = trials[result["trial"]]
    searched = {name: winner[name] for name in ("learning_rate", "clip_range")}
    assert tomllib.loads((out / "best.toml").read_text()) == {"steps": 1024, "epochs": 5, **searched}
    run = str(tmp_path / "run")
    assert main(["train", "tests.tuning.test_tune:Aim", "--config", result["config"], "--out", run]) == 0
    again = paceline.evaluate(paceline.load(run), Aim, search.episodes, seed=paceline.Config().eval_seed)
    assert again.mean_return == pytest.approx(winner["score"])
    assert winner["final_score"] != pytest.approx(winner["score"])


class Aim(Sign):
    """The best action is half of the observation."""

    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def step(self, action):
        miss = abs(float(action[0]) - (self.side - 0.5)) + self.np_random.normal(0, 0.01)
        observation, _, *rest = super().step(0)
        return observation, -miss, *rest


def greedy():
    """Action 1 pays 1 and costs 1."""
    env = Probe(1, reward=lambda _, action: action)
    env.info = lambda _: {"cost": sum(env.actions[-1:])}
    return env


class Steer(paceline.Callback):
    """Stands in for settings that decide the policy: with 3 epochs, what is evaluated takes action 1."""

    def on_start(self, trainer):
        action = int(trainer.config.epochs == 3)
        trainer.policy = lambda name: lambda observation: action


@pytest.mark.learns
def test_a_trial_that_earns_more_by_breaking_the_cost_limit_does_not_win(tmp_path):
    options = {"space": {"epochs": [2, 3]}, "start": paceline.Config(epochs=3), "callbacks": [Steer()]}
    options |= {"trials": 4, **QUICK}
    result = tune(
        greedy, paceline.Config(steps=64, cost_limit=0.5, eval_episodes=3), out=tmp_path / "met", **options
    )
    assert (result.config.epochs, result.config.cost_limit, result.improved) == (2, 0.5, True)
    rows = load_scores(result.out)
    measured = [(row["epochs"], row["score"], row["cost"], row["over_limit"]) for row in rows]
    assert (measured[0], measured[-1]) == ((2, 0, 0, False), (3, 1, 1, True))
    assert [each.outcome.checks for each in read_search(result.out).trials] == [[]] * 4

    with pytest.raises(paceline.PacelineError, match="no finalist met the cost limit -1"):
        tune(
            greedy,
            paceline.Config(steps=64, cost_limit=-1, eval_episodes=3),
            out=tmp_path / "never",
            **options,
        )
    assert not (tmp_path / "never" / "best.toml").exists()
    assert read_search(tmp_path / "never").verdict.winner is None


def test_a_runs_config_file_stays_fixed_in_a_search(tmp_path, capsys):
    paceline.Trainer(Sign, out=tmp_path / "run").close()
    (tmp_path / "space.toml").write_text("clip_range = [0.1, 0.3]")
    files = ["--config", tmp_path / "run/config.toml", "--space", tmp_path / "space.toml", "--out", tmp_path]
    assert main(["tune", SIGN, *map(str, files)]) == 2
    assert "you have fixed clip_range" in capsys.readouterr().err


def test_a_search_that_loses_its_winner_leaves_no_best_file(tmp_path):
    with SearchFolder(tmp_path, scored(1, 2)) as folder:
        folder.write_best({"epochs": 3}, "The winner so far.")
        folder.remove_best()
    assert not (tmp_path / "best.toml").exists()
    assert read_search(tmp_path).best_toml is None


def test_a_search_goes_on_in_its_stored_ranges_where_the_default_ones_differ(tmp_path):
    config = paceline.Config(steps=512)
    space = {name: [0.3, 0.4] for name in plan_search(SIGN, config, None, None, {}).search.space}
    space |= {"rollout_steps": [8, 16], "minibatch_size": [32, 64], "epochs": [1, 2]}
    tune(SIGN, config, out=tmp_path, space=space, trials=2, **QUICK)
    tune(SIGN, config, out=tmp_path, trials=3, **QUICK)
    assert read_search(tmp_path).trials[2].values["gamma"] in (0.3, 0.4)


def test_the_first_trial_is_the_run_without_flags_and_a_search_goes_on(tmp_path):
    gymnasium.register("OnlyHere-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=200)
    config = paceline.Config(steps=1024, eval_episodes=2)
    try:
        assert plan_search("OnlyHere-v0", paceline.Config(steps=1024), None, None, {}).search.episodes == 10
        tune("OnlyHere-v0", config, out=tmp_path, trials=2, **QUICK)
        first = by_number(tmp_path)
        with paceline.Trainer("OnlyHere-v0", config) as trainer:
            metrics = trainer.train()
            assert first[0]["score"] == pytest.approx(trainer.evaluate(2).mean_return, rel=1e-12)
        assert first[0]["gamma"] == pytest.approx(metrics["gamma"], abs=1e-6)
        assert metrics["gamma"] > 0.99

        tune("OnlyHere-v0", config.replace(threads=1), out=tmp_path, trials=3, **QUICK)
    finally:
        del gymnasium.registry["OnlyHere-v0"]
    assert [row["elapsed_s"] for row in by_number(tmp_path)[:2]] == [row["elapsed_s"] for row in first]
    assert len(by_number(tmp_path)) == 3


def test_trials_that_raise_hang_or_crash_are_recorded_and_the_rest_go_on(tmp_path):
    mishaps = Mishaps(tmp_path / "runs", None, "raise", "hang", "crash")
    config, out = paceline.Config(steps=512, worker_timeout=3), tmp_path / "search"
    result = tune(Sign, config, out=out, space={"epochs": [9, 11]}, trials=5, callbacks=[mishaps], **QUICK)
    trials = by_number(out)
    assert [row["state"] for row in trials] == ["complete", "failed", "failed", "failed", "complete"]
    assert "The simulator broke" in trials[1]["error"]
    assert "made no progress for 3 s" in trials[2]["error"]
    assert "exited with status 3" in trials[3]["error"]
    processes = list(map(int, mishaps.file.read_text().split()))
    assert [processes.count(each) for each in dict.fromkeys(processes)] == [3, 1, 5]
    assert not any(map(psutil.pid_exists, processes))

    assert (result.trial, result.improved, result.config) == (0, False, config)
    assert result.summary.startswith("The defaults were not beaten.")


def test_a_search_in_which_all_fails_gives_up_and_can_start_anew(tmp_path):
    mishaps, out = Mishaps(tmp_path / "runs", *["raise"] * 10), tmp_path / "search"
    with pytest.raises(paceline.PacelineError, match=r"10 failed. Trial 0: .*The simulator broke"):
        tune(Sign, paceline.Config(steps=512), out=out, max_seconds=1e6, callbacks=[mishaps], **QUICK)
    with pytest.raises(paceline.PacelineError, match="Time ran out before any trial"):
        tune(Sign, paceline.Config(steps=256), out=out, max_seconds=1e-9)
    assert [row["state"] for row in load_scores(out)] == ["unfinished"]
    assert not (out / "best.toml").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="It sends POSIX signals.")
@pytest.mark.parametrize("stop", ["SIGKILL", "SIGINT"])
def test_a_stopped_search_leaves_no_process_and_continues(stop, tmp_path, capsys):
    arguments = ["tune", SIGN, "--out", str(tmp_path), *QUICK_FLAGS, "--jobs", "2"]
    command = [sys.executable, "-m", "paceline", *arguments, "--trials", "100k"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stderr if line.startswith("Trial 0 "))
            children = psutil.Process(process.pid).children(recursive=True)
            assert main(arguments) == 2
            assert "is writing to" in capsys.readouterr().err
        finally:
            process.send_signal(getattr(signal, stop))
        rest = process.stderr.read()  # It ends once every child has closed it too.
    assert len(children) == 2
    left = psutil.wait_procs(children, timeout=1)[1]
    assert [child for child in left if child.status() != psutil.STATUS_ZOMBIE] == []
    assert ("the same command continues" in rest) == (stop == "SIGINT")
    assert "Traceback" not in rest

    before = by_number(tmp_path)
    assert main([*arguments, "--trials", str(len(before) + 1)]) == 0
    after = by_number(tmp_path)
    assert {row["state"] for row in after} <= {"complete", "pruned"}
    assert [row["epochs"] for row in after[:-1]] == [row["epochs"] for row in before]
    ended = [row for row in before if row["state"] != "unfinished"]
    assert [after[row["trial"]]["elapsed_s"] for row in ended] == [row["elapsed_s"] for row in ended]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("search")
    tune(SIGN, paceline.Config(steps=512, epochs=3), out=out, space=RATES, trials=2, **QUICK)
    return out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"env": "CartPole-v1"}, f"the environment {SIGN}, not CartPole-v1"),
        ({"config": paceline.Config(steps=512, epochs=4)}, "epochs was 3, and is now 4"),
        ({"config": paceline.Config(steps=512)}, "epochs was 3, and is now not given"),
        ({"start": paceline.Config(gamma=0.5)}, "starting value: gamma was not given, and is now 0.5"),
        ({"space": {"learning_rate": [0.1, 0.2]}}, "another space, which differs in learning_rate"),
        ({"postprocess": lambda segment: None}, "other arguments from Python: postprocess"),
    ],
)
def test_another_search_does_not_continue_one(finished, change, message):
    before = {file: file.read_bytes() for file in finished.glob("*.*") if file.suffix}
    same = {"env": SIGN, "config": paceline.Config(steps=512, epochs=3), "space": RATES}
    with pytest.raises(paceline.InputError, match=message):
        tune(**same | change, out=finished)
    assert len(before) == 2
    assert {file: file.read_bytes() for file in before} == before


def test_an_edited_best_file_is_kept_and_a_missing_one_is_written_again(finished):
    best = finished / "best.toml"
    written = best.read_text()
    same = {"config": paceline.Config(steps=512, epochs=3), "space": RATES, "trials": 2, **QUICK}
    best.write_text(f"{written}gamma = 0.5\n")
    with pytest.raises(paceline.InputError, match=r"best\.toml is not as a search here wrote it"):
        tune(SIGN, out=finished, **same)
    assert best.read_text().endswith("gamma = 0.5\n")
    best.unlink()
    tune(SIGN, out=finished, **same)
    assert best.read_text() == written


@pytest.mark.parametrize("name", ["best.toml", "search.json", "run.json"])
def test_files_of_others_are_left_alone(name, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(paceline.InputError, match="holds a run" if name == "run.json" else name):
        tune(SIGN, out=tmp_path)
    assert (tmp_path / name).read_text() == "{}"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"trials": 1}, "trials must be at least 2"),
        ({"final_seeds": 1}, "final_seeds must be at least 2"),
        ({"max_seconds": 0}, "max_seconds must be above 0"),
        ({"steps": 100}, "no argument 'steps'. A setting goes in config"),
        ({"start": {"gamma": 0.5}}, "start must be a paceline.Config"),
        (
            {"config": paceline.Config(cost_limit=1), "prune": True},
            "prune cannot be combined with cost_limit",
        ),
        ({"config": paceline.Config(ray="local")}, "Leave ray out"),
        ({"config": paceline.Config(learning_rate=0.1), "space": RATES}, "Nothing is left to search"),
        ({"env": "paceline/ConnectFour-v0"}, "one agent wins here another loses.*--self-play"),
    ],
)
def test_bad_input_leaves_no_folder(arguments, message, tmp_path):
    with pytest.raises(paceline.InputError, match=message):
        tune(**{"env": SIGN} | arguments, out=tmp_path / "search")
    assert not list(tmp_path.iterdir())
