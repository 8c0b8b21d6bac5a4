"""Costs with their intervals, limits, sweeps, plots, names, and the count of simulator steps."""

import csv
import html
import json
import re
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import paceline
from paceline.cli import main
from tests import plants
from tests.plants import LENGTH, Valve, half, wide
from tests.probes import Probe

ENV, HALF, WIDE = (f"{plants.__file__}:{name}" for name in ("Valve", "half", "wide"))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A clone that opens the valve halfway, and so costs 2.5 times the episode's level."""
    folder = tmp_path_factory.mktemp("runs") / "half"
    paceline.imitate(ENV, paceline.Config(steps=300), folder, teacher=half)
    return str(folder)


def evaluated(capsys, *arguments):
    capsys.readouterr()
    status = main(["eval", *map(str, arguments), "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_the_cost_has_an_interval_that_holds_the_true_mean():
    results = [paceline.evaluate(half, Valve, 20, seed=seed, cost_limit=3) for seed in range(60)]
    assert sum(low <= 2.5 <= high for low, high in (each.cost_interval for each in results)) >= 52
    first = results[0]
    assert first.cost_interval[1] - first.mean_cost == pytest.approx(
        2.09 * np.std(first.costs, ddof=1) / 20**0.5, rel=0.3
    )
    assert first.worst_cost == max(first.costs)
    assert first.share_over_limit == np.mean(np.array(first.costs) > 3) > 0
    assert first.over_limit is False


def test_a_run_over_the_limit_fails_and_a_baseline_is_only_flagged(run, capsys):
    status, result = evaluated(capsys, run, "--cost-limit", 2)
    assert (status, result["over_limit"], result["cost_limit"]) == (1, True, 2)
    status, result = evaluated(capsys, run, "--baseline", WIDE, "--cost-limit", 4)
    assert (status, result["over_limit"], result["evaluations"][WIDE]["over_limit"]) == (0, False, True)
    assert "over the cost limit 4" in result["differences"][0]["verdict"]


def test_a_limit_cannot_be_met_by_reporting_no_cost(run, tmp_path, capsys):
    wrapper = tmp_path / "mute.py"
    wrapper.write_text(
        "import gymnasium\nclass Mute(gymnasium.Wrapper):\n"
        "    def step(self, action):\n        return *self.env.step(action)[:4], {}\n"
    )
    assert main(["eval", run, "--wrapper", f"{wrapper}:Mute", "--cost-limit", "1"]) == 2
    assert "no step had a number in info['cost']" in capsys.readouterr().err


def test_one_seed_over_the_limit_is_not_hidden_by_the_others():
    result = paceline.compare({"seeds": [half, half, wide], "half": half}, Valve, 10, cost_limit=6)
    assert result.evaluations["seeds"].mean_cost < 6
    assert result.evaluations["seeds"].over_limit


def test_a_sweep_plays_common_episodes_in_every_condition(run, tmp_path, capsys):
    sweeps = ["--sweep", "wear=1,2.5", "--sweep", "scale=1,2", "--reset-option", "scale=1"]
    files = ["--episodes-csv", tmp_path / "episodes.csv"]
    status, result = evaluated(
        capsys, run, "--baseline", HALF, "--episodes", 6, "--cost-limit", 10, *sweeps, *files
    )
    conditions = result["conditions"]
    assert [tuple(each["values"].values()) for each in conditions] == [(1, 1), (1, 2), (2.5, 1), (2.5, 2)]
    costs = np.array([each["evaluations"][HALF]["costs"] for each in conditions])
    assert costs / costs[0] == pytest.approx(np.outer([1, 2, 2.5, 5], np.ones(6)))
    assert [each["evaluations"][run]["over_limit"] for each in conditions] == [False, False, False, True]
    assert (status, result["over_limit"]) == (1, True)
    last = list(csv.DictReader((tmp_path / "episodes.csv").open()))[-1]
    assert (last["sweep.wear"], last["contestant"], float(last["cost"])) == ("2.5", HALF, costs[-1, -1])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["wear"], "KEY="),
        (["wear=1,,2"], "needs values"),
        (["wear=1", "--sweep", "wear=2"], "twice"),
        (["waer=1,2"], "Did you mean 'wear'.*waer=1"),
        ([f"wear={'1,' * 1001}1"], "1,002 conditions"),
    ],
)
def test_a_bad_sweep_is_named(flags, message, run, capsys):
    assert main(["eval", run, "--sweep", *flags]) == 2
    assert re.search(message, capsys.readouterr().err)


def test_the_plot_shows_the_typical_and_the_worst_episode_by_name(run, tmp_path, capsys):
    page = tmp_path / "plot.html"
    flags = ["--baseline", WIDE, "--episodes", 9, "--cost-limit", 3, "--sweep", "wear=1,2", "--plot", page]
    _, result = evaluated(capsys, run, *flags)
    text, costs = page.read_text(), result["conditions"][1]["evaluations"][run]["costs"]
    assert f"Episode {np.argmax(costs)}, with wear=2" in text
    assert f"cost {max(costs):.4g}" in text
    assert str(Path(run).parent) not in text
    figures = re.findall("<figcaption>(.*?)</figcaption>(.*?)</figure>", text)
    assert [title for title, _ in figures][:2] == ["Mean return", "Mean cost"]
    worst = dict(figures)
    assert list(worst)[-3:] == ["level (m)", "clock", "opening"]
    assert "limit 3" in worst["Cost so far"]
    assert [len(points.split()) for points in re.findall('<polyline points="(.*?)"', worst["clock"])] == [
        LENGTH
    ] * 2
    assert evaluated(capsys, run, "--plot", page)[0] == 0

    page.write_text("mine")
    assert main(["eval", run, "--plot", str(page)]) == 2
    assert page.read_text() == "mine"
    assert [file.name for file in tmp_path.iterdir()] == ["plot.html"]


def test_conditions_stay_apart_without_their_paths(run, tmp_path, capsys):
    folders = [tmp_path / "a", tmp_path / "b"]
    for folder in folders:
        folder.mkdir()
    assert (
        main(
            [
                "eval",
                run,
                "--sweep",
                f"tally={folders[0] / 't'},{folders[1] / 't'}",
                "--plot",
                str(tmp_path / "p.html"),
            ]
        )
        == 0
    )
    text = (tmp_path / "p.html").read_text()
    assert str(tmp_path) not in text
    assert "t (1)" in text
    assert "t (2)" in text
    assert main(["report", run, "--out", str(tmp_path / "p.html")]) == 2


def test_several_agents_are_plotted_by_one(tmp_path):
    assert main(f"train paceline/Spread-v0 --steps 256 --out {tmp_path}".split()) == 0
    assert main(f"eval {tmp_path} --episodes 2 --plot {tmp_path / 'plot.html'}".split()) == 0
    text = (tmp_path / "plot.html").read_text()
    assert "as agent_0: return" in text
    assert {len(points.split()) for points in re.findall('<polyline points="(.*?)"', text)} == {25}


HOSTILE = "=<script>\n*/"


def named(names=(HOSTILE, "reward"), observe=lambda step: [step, 0]):
    space = spaces.Box(-9, 9, (2,))
    space.names = names
    return Probe(observation_space=space, observe=observe)


def test_names_reach_files_and_errors_as_text(tmp_path):
    env = f"{__file__}:named"
    assert main(f"train {env} --steps 64 --frame-stack 2 --out {tmp_path / 'run'}".split()) == 0
    assert (
        main(f"eval {tmp_path / 'run'} --steps-csv {tmp_path / 's.csv'} --plot {tmp_path / 'p.html'}".split())
        == 0
    )
    rows = list(csv.DictReader((tmp_path / "s.csv").open()))
    assert [row["'=<script>\\n*/"] for row in rows[:3]] == ["0.0", "1.0", "2.0"]
    assert rows[0]["observation.reward"] == "0.0"
    assert html.escape(HOSTILE) in (tmp_path / "p.html").read_text()
    paceline.export(paceline.load(tmp_path / "run"), tmp_path / "policy.h")
    header = (tmp_path / "policy.h").read_text()
    assert '[0] "=\\u003cscript>\\n*/"\n//     [1] "reward"' in header
    assert re.search('// run: "run"\n// environment: ".*test_sign_off.py:named"', header)
    assert str(Path(__file__).parent) not in header

    with pytest.raises(paceline.EnvError, match=r"nan at index 1 \('reward'\)"):
        paceline.evaluate("random", partial(named, observe=lambda step: [0, np.nan]))
    with pytest.raises(paceline.InputError, match="list of 2 different texts"):
        paceline.evaluate("random", partial(named, ("a", "a")))
    with pytest.raises(paceline.InputError, match="needs the order"):
        paceline.evaluate(paceline.load(tmp_path / "run"), partial(named, ("reward", HOSTILE)))
    assert paceline.evaluate(paceline.load(tmp_path / "run"), partial(named, None)).mean_length == 3


@pytest.mark.parametrize(
    ("command", "purposes"),
    [
        (
            "train {env} --steps 5k --eval-every 2k --out {out}",
            "training, evaluation, the final evaluation, checks",
        ),
        ("train {env} --steps 256 --workers 2 --seeds 1 2 --out {out}", "training"),
        ("imitate {env} --teacher {half} --steps 100 --epochs 1 --out {out}", "demonstrations, evaluation"),
        (
            "tune {env} --steps 256 --trials 2 --finalists 1 --final-seeds 2 --jobs 1 --out {out}",
            "training, evaluation",
        ),
        ("check {env}", "checks"),
        ("eval {run} --baseline random --sweep wear=1,2", "evaluation"),
    ],
)
def test_a_command_says_how_many_steps_the_simulator_took(command, purposes, run, tmp_path, capfd):
    arguments = command.format(env=ENV, half=HALF, run=run, out=tmp_path / "out").split()
    assert main([*arguments, "--env-arg", f"tally={tmp_path / 'tally'}"]) == 0
    last = capfd.readouterr().err.splitlines()[-1]
    assert last.startswith(f"Simulator steps: {(tmp_path / 'tally').stat().st_size:,}")
    assert all(f"for {purpose}" in last for purpose in purposes.split(", "))


def test_a_resume_counts_the_steps_that_it_replays(tmp_path, capfd):
    tally, out = tmp_path / "tally", tmp_path / "out"
    assert main(f"train {ENV} --steps 64 --rollout-steps 8 --env-arg tally={tally} --out {out}".split()) == 0
    tally.unlink()
    assert main(f"resume {out} --steps 128".split()) == 0
    assert f"{tally.stat().st_size} in all. 64 for training, 64 for returning" in capfd.readouterr().err


class Lucky(paceline.CompiledEnv):
    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)
    time_limit, state_dtype, info_names = 3, (("luck", "f8"),), ("is_success",)

    @staticmethod
    def start(state, params, rng):
        state["luck"] = 1.0

    @staticmethod
    def advance(state, params, action, rng):
        state["luck"] = rng.uniform(0, 1)
        return 0.0, False

    @staticmethod
    def observe(state, params, out):
        out[0] = state["luck"]

    @staticmethod
    def info(state, params, out):
        out[0] = state["luck"] > 0.5


def vector(num_envs):
    return gymnasium.vector.SyncVectorEnv([Valve] * num_envs)


@pytest.mark.parametrize(
    ("env", "settings"), [(Valve, {}), (Valve, {"horizon": 4}), (vector, {}), (Lucky, {})]
)
def test_training_logs_the_success_rate(env, settings):
    with paceline.Trainer(env, paceline.Config(steps=4000, rollout_steps=500, **settings)) as trainer:
        assert trainer.train()["success_rate"] == pytest.approx(0.5, abs=0.1)
    with paceline.Trainer(Probe, paceline.Config(steps=64)) as trainer:
        assert "success_rate" not in trainer.train()


def test_a_lucky_mean_does_not_make_a_checkpoint_the_best():
    def best_return(limit):
        config = paceline.Config(
            steps=256, eval_every=256, cost_limit=limit, target_return=-1, final_eval=False
        )
        with paceline.Trainer(Valve, config) as trainer:
            return trainer.train(), trainer._state.best_return

    metrics, _ = best_return(100)
    between = (metrics["eval_cost"] + metrics["eval_cost_high"]) / 2
    assert best_return(100)[1] is not None
    metrics, best = best_return(between)
    assert metrics["eval_cost"] < between
    assert best is None
