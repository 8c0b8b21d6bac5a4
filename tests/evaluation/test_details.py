"""What an evaluation tells besides the return: numbers from `info`, CSV files, progress and warnings."""

import csv
import logging
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import paceline
from paceline.cli import main
from paceline.evaluation import log
from tests.games import Nim, Relay
from tests.probes import LINE, Probe, trained


def report(step):
    arm = {"reach": np.float32(2 * step), "joints": np.zeros(3)}
    return {"step": step, "arm": arm, "name": "text", "gap": float("nan"), "is_success": step == 3}


def read(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


TWO_LENGTHS = [partial(Probe, 3, info=report), partial(Probe, 205, info=report)]


@pytest.mark.parametrize(
    "env", [TWO_LENGTHS, lambda: gymnasium.vector.SyncVectorEnv(TWO_LENGTHS)], ids=["list", "vector"]
)
def test_numbers_from_info_have_a_mean_and_a_final_value_and_success_is_the_last_word(env):
    result = paceline.evaluate("random", env, 4)
    assert result.info.keys() == {"step", "arm.reach", "is_success"}
    assert result.info["step"] == {"mean": (2 + 103) / 2, "final": (3 + 205) / 2}
    assert result.info["arm.reach"]["final"] == 208
    assert result.success_rate == 0.5


def test_an_episode_that_never_mentions_success_has_failed():
    envs = [
        partial(Probe, length, info=lambda step: {"is_success": True} if step == 3 else {})
        for length in (2, 3)
    ]
    assert paceline.evaluate("random", envs, 4).success_rate == 0.5
    assert paceline.evaluate("random", Probe).success_rate is None


class Scored(Nim):
    def step(self, action):
        super().step(action)
        if action is not None:
            for agent, info in self.infos.items():
                info["is_success"] = self.rewards[agent] > 0


def test_against_an_opponent_only_the_policys_own_infos_count():
    result = paceline.evaluate("random", Scored, 40, opponent=lambda _: 0)
    assert 0 < result.success_rate == result.wins / 40 != 0.5


class Countdown(paceline.CompiledEnv):
    observation_space, action_space, time_limit = LINE, spaces.Discrete(2), 4
    state_dtype = [("steps", "i4")]  # noqa: RUF012
    info_names = ("steps", "is_success")

    @staticmethod
    def start(state, params, rng):
        state["steps"] = 0

    @staticmethod
    def advance(state, params, action, rng):
        state["steps"] += 1
        return 1.0, False

    @staticmethod
    def observe(state, params, out):
        out[0] = state["steps"]

    @staticmethod
    def info(state, params, out):
        out[0], out[1] = state["steps"], state["steps"] == 4


def test_scheduled_evaluation_logs_a_compiled_environments_success_and_named_numbers():
    metrics = trained(Countdown, eval_every=64, log_info=["steps"]).metrics
    assert (metrics["eval_success_rate"], metrics["eval_info"]) == (1, {"steps": 2.5})


def test_log_info_takes_nested_names_too():
    metrics = trained(partial(Probe, 1, info=report), eval_every=64, log_info=["arm.reach"]).metrics
    assert metrics["eval_info"].keys() == metrics["info"].keys() == {"arm.reach"}


def test_the_files_hold_each_episode_and_each_step(tmp_path):
    files = {"episodes_csv": tmp_path / "new/episodes.csv", "steps_csv": tmp_path / "steps.csv"}
    result = paceline.evaluate(lambda _: 1, TWO_LENGTHS, 3, **files)
    episodes, steps = map(read, files.values())
    assert [float(row["return"]) for row in episodes] == result.returns == [3, 3, 205]
    assert [row["info.arm.reach.final"] for row in episodes] == ["6.0", "6.0", "410.0"]
    assert [(int(row["episode"]), int(row["step"])) for row in steps] == [
        (episode, step) for episode, length in enumerate([3, 3, 205]) for step in range(length)
    ]
    assert steps[2] == {
        "episode": "0",
        "step": "2",
        "observation.0": "2.0",
        "action": "1",
        "reward": "1.0",
        "terminated": "True",
        "truncated": "False",
        "info.step": "3.0",
        "info.arm.reach": "6.0",
        "info.is_success": "1.0",
    }
    assert sum(row["terminated"] == "True" for row in steps) == 3


def test_a_step_has_the_environments_units_and_no_images(tmp_path):
    parts = {
        "at": spaces.Box(-9, 9, (1, 2)),
        "foes": spaces.Sequence(LINE),
        "view": spaces.Box(0, 255, (36, 36, 3), np.uint8),
    }
    seen = {"at": [[-0.1, 2]], "foes": [[0.5], [1]], "view": np.zeros((36, 36, 3), np.uint8)}
    env = Probe(1, "truncated", spaces.Dict(parts), spaces.Box(0, 5, (1,)), lambda _: seen)
    paceline.evaluate(lambda _: [7.0], env, 1, steps_csv=tmp_path / "steps.csv")
    (row,) = read(tmp_path / "steps.csv")
    assert list(row.items())[2:] == [
        *[
            ("observation.at.0.0", "-0.1"),
            ("observation.at.0.1", "2.0"),
            ("observation.foes", "[[0.5], [1.0]]"),
        ],
        *[("action.0", "5.0"), ("reward", "1.0"), ("terminated", "False"), ("truncated", "True")],
    ]


@pytest.mark.parametrize("env", [Relay, Nim, "paceline/ConnectFour-v0"])
def test_each_agents_steps_add_up_to_its_return(env, tmp_path):
    files = {"episodes_csv": tmp_path / "episodes.csv", "steps_csv": tmp_path / "steps.csv"}
    result = paceline.evaluate("random", env, 60, **files)
    assert result == paceline.evaluate("random", env, 60)
    episodes, steps = map(read, files.values())
    for agent in result.agents:
        totals = np.zeros(60)
        for row in (each for each in steps if each["agent"] == agent):
            totals[int(row["episode"])] += float(row["reward"])
        assert totals == pytest.approx([float(row[f"return.{agent}"] or 0) for row in episodes])


def odd_names():
    return Probe(info=lambda step: {"\x1b[2J\nkey": -step, "is_success": True})


def test_names_stay_text_in_files_and_on_the_terminal(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    trained(f"{__file__}:odd_names", "=1+1/seed-0")
    assert main(["eval", "=1+1", "--baseline", "random", "--episodes", "2", "--episodes-csv", "e.csv"]) == 0
    rows = read("e.csv")
    assert [(row["contestant"], row["run"]) for row in rows[1:3]] == [("'=1+1", "seed-0"), ("random", "")]
    assert rows[0][r"info.\x1b[2J\nkey.final"] == "-3.0"
    assert main(["eval", "=1+1"]) == 0
    printed = capsys.readouterr().out
    assert r"info \x1b[2J\nkey: mean -2, final -3" in printed
    assert "Success rate 100.0%" in printed


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"steps_csv": "config.toml"}, "must end in .csv"),
        ({"steps_csv": "old.csv/steps.csv"}, "Cannot write"),
        ({"steps_csv": "old.csv", "episodes_csv": "./old.csv"}, "a CSV file each"),
        ({"steps_csv": "old.csv", "opponent": "random"}, "at least two agents"),
    ],
)
def test_a_refusal_leaves_the_files_as_they_were(files, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("old.csv").write_text("mine")
    with pytest.raises(paceline.InputError, match=message):
        paceline.evaluate("random", Probe, **files, overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_progress_counts_the_episodes_of_all_contestants(monkeypatch, caplog):
    monkeypatch.setattr(log, "_SECONDS_BETWEEN_PROGRESS", 0)
    caplog.set_level(logging.INFO, "paceline")
    paceline.compare({"a": "random", "b": "random"}, partial(Probe, 100), 2)
    assert caplog.messages == [f"Evaluating: {done} of 4 episodes, {done}00 steps" for done in (1, 2, 3, 4)]
