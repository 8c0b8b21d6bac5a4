"""A CSV log is read as the episodes that it records, however it was saved."""

import numpy as np
import pytest
from gymnasium import spaces

import paceline
from paceline.cli import main
from paceline.envs import EnvInfo
from paceline.spaces import Layout
from paceline.training.csv_log import LoggedEpisodes
from tests.plants import Valve, half
from tests.probes import Probe

HEADER = "Time,Level,Clock,Valve (%),Bill,Wear,Batch"
ROWS = [
    "08:00,1.5,0,0.25,0.5,0,a",
    "08:15,1.25,0.1,0.5,0.75,0.125,a",
    "08:30,-1e-3,0.2,1,1234.5,0,a",
    "08:45,0.75,0.3,0,0.25,2,a",
    "09:00,0.5,0.4,0.75,0.5,0,a",
]
CLEAN = "\n".join([HEADER, *ROWS]) + "\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
COLUMNS = {
    "observation_columns": ["Level", "Clock"],
    "action_columns": ["Valve (%)"],
    "reward_column": "-Bill",
    "cost_column": "Wear",
}


def read(tmp_path, content, **columns):
    file = tmp_path / "log.csv"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    info = EnvInfo({"agent": Layout.of(Valve.observation_space, Valve.action_space)})
    return list(LoggedEpisodes(paceline.CsvLog(file, **COLUMNS | columns), info, False, True))


def levels(trajectories):
    return [[*each.observations[:, 0].tolist(), each.final_observation[0]] for each in trajectories]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        EUROPEAN,
        "sep=;\n" + EUROPEAN,
        EUROPEAN.replace(";", "\t"),
        '"' + EUROPEAN.replace(";", '","').replace("\n", '"\n"')[:-1],
        'Pump house; May, 2026\n\n"Exported\nby night",,\n' + CLEAN,
        CLEAN.replace("\n", "\n\n,,,,,,\n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace(",", " , "),
        CLEAN + "Total:,4,1,2.5,1236.5,2.125,\n",
        CLEAN.upper().replace("-1E", "−1E"),
        CLEAN.replace(" (", "\u00a0(").rstrip(),
    ],
)
def test_a_log_reads_the_same_however_it_was_saved(content, tmp_path, caplog):
    (episode,) = read(tmp_path, content)
    assert levels([episode]) == [pytest.approx([1.5, 1.25, -1e-3, 0.75, 0.5])]
    assert episode.actions[:, 0].tolist() == [0.25, 0.5, 1, 0]
    assert episode.rewards.tolist() == [-0.5, -0.75, -1234.5, -0.25]
    assert episode.costs.tolist() == [0, 0.125, 0, 2]
    assert episode.ending == "truncated"
    assert "missing" not in caplog.text


@pytest.mark.parametrize("gap", ["", "NaN", "#N/A", "#DIV/0!", "I/O Timeout", "-", "inf"])
@pytest.mark.parametrize("content", [CLEAN, EUROPEAN])
def test_a_missing_reading_breaks_the_trajectory_and_is_counted(gap, content, tmp_path, caplog):
    assert levels(read(tmp_path, content.replace("-1e-3", gap))) == [[1.5, 1.25], [0.75, 0.5]]
    assert "missing reading: 1. The first is row 4, and the column 'Level'" in caplog.text


def test_an_episode_ends_where_its_label_changes_and_not_at_a_merged_cell(tmp_path):
    rows = [row[:-1] + label for row, label in zip(ROWS, ["a", "", "b", "", "b"], strict=True)]
    found = levels(read(tmp_path, "\n".join([HEADER, *rows]), episode_column="batch"))
    assert found == [[1.5, 1.25], pytest.approx([-1e-3, 0.75, 0.5])]


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        (CLEAN.replace("Time", "°C").encode("cp1252"), {}, "not UTF-8"),
        (CLEAN.encode("utf-16"), {}, "not UTF-8"),
        ("", {}, "is empty"),
        (HEADER, {}, "no row"),
        (CLEAN.replace("1234.5", '"1,234"'), {}, "row 4: 'Bill' is '1,234'"),
        (EUROPEAN.replace("1234,5", "1.234"), {}, "row 4: 'Bill' is '1.234'"),
        (CLEAN.replace("0.25,0.5", "25%,0.5"), {}, "row 2: 'Valve .*'25%'"),
        (HEADER.replace(",", ";") + "\n8;987;0;1;1.234;0;a", {}, "thousands or decimals"),
        (CLEAN.replace("0,a", "0,a,,9", 1), {}, "row 2: there are more cells"),
        (CLEAN.replace("1.25", "1,25"), {}, "row 3: there are more cells"),
        (CLEAN.replace("Time", "level").replace("Level", "LEVEL"), {}, "2 columns named 'Level'"),
        (CLEAN, {"action_columns": ["Valve"]}, "no column 'Valve'. Did you mean 'Valve"),
        (CLEAN, {"action_columns": ["Batch"]}, "'Batch' has no number in 5 of 5"),
        (CLEAN, {"observation_columns": ["Level"]}, "has 2 numbers, but 1"),
        (CLEAN, {"observation_columns": ["clock", "level (m)"]}, "in the order level"),
        (CLEAN, {"observation_columns": None}, "no column 'level .m.'.*--observation-columns"),
        (CLEAN, {"reward_column": None}, "--reward-column"),
        (CLEAN, {"cost_column": None}, "--cost-column"),
        (CLEAN, {"episode_column": "Time"}, "no step with a next observation"),
    ],
)
def test_what_cannot_be_read_is_named(content, columns, message, tmp_path):
    with pytest.raises(paceline.InputError, match=message):
        read(tmp_path, content, **columns)


def train_with(tmp_path, content, **columns):
    (tmp_path / "log.csv").write_text(content)
    log = paceline.CsvLog(tmp_path / "log.csv", **COLUMNS | columns)
    paceline.Trainer(Valve, paceline.Config(algo="sac", cost_limit=1), tmp_path / "run", dataset=log).close()


def test_a_reward_with_the_wrong_sign_is_refused_until_its_sign_is_given(tmp_path):
    content = CLEAN.replace(",0.5,0,a", ",0,0,a").replace(",0.75,0.125", ",0,0").replace("1234.5", "-1")
    content = content.replace(",0.25,2", ",-2,2")
    with pytest.raises(paceline.InputError, match=r"opposite signs.*--reward-column=-Bill"):
        train_with(tmp_path, content, reward_column="Bill")
    assert not (tmp_path / "run").exists()
    train_with(tmp_path, content, reward_column="+Bill")


def test_other_units_are_named_with_their_row_or_their_range(tmp_path, caplog):
    with pytest.raises(paceline.InputError, match=r"log.csv, row 3: action is 50 at index 0 \('opening'\)"):
        train_with(tmp_path, CLEAN.replace("0.1,0.5", "0.1,50"))
    train_with(tmp_path, "\n".join([HEADER, *(f"8,{100 + n},0.{n},1,-1,0,a" for n in range(9))]))
    assert "level (m) is 100 to 108 in the log, but about" in caplog.text


NESTED = spaces.Dict(
    foes=spaces.Sequence(spaces.Box(-9, 9, (2,))), kind=spaces.Discrete(9), grid=spaces.Box(0, 9, (2, 2))
)


def nested():
    return Probe(
        observation_space=NESTED,
        action_space=spaces.Discrete(3),
        observe=lambda step: {"foes": [[step, 1]] * step, "kind": step, "grid": np.eye(2) * step / 3},
        reward=lambda step, action: step + action / 10,
        info=lambda step: {"action_mask": np.arange(3) != step, "cost": step},
    )


def test_paceline_reads_its_own_steps_back(tmp_path):
    file = tmp_path / "steps.csv"
    played = paceline.compare({"a": "random", "b": "random"}, nested, 2, steps_csv=file).evaluations
    info = EnvInfo({"agent": Layout.of(NESTED, spaces.Discrete(3))})
    episodes = list(LoggedEpisodes(paceline.CsvLog(file), info, False, True))
    assert [each.rewards.sum() for each in episodes] == pytest.approx(
        played["a"].returns + played["b"].returns
    )
    last = episodes[-1]
    assert last.ending == "terminated"
    assert last.observations["foes"].tolist() == [[], [[1, 1]], [[2, 1], [2, 1]]]
    assert last.observations["grid"][:, 1, 1].tolist() == pytest.approx([0, 1 / 3, 2 / 3])
    assert last.masks.tolist() == (~np.eye(3, dtype=bool)).tolist()
    assert last.costs.tolist() == [1, 2, 3]
    with paceline.Trainer(nested, paceline.Config(algo="dqn", steps=32), dataset=file) as trainer:
        assert trainer.train()["replay_rows"] > 32 + 12


@pytest.mark.learns
@pytest.mark.parametrize("env", ["paceline/CartPole-v1 --frame-stack 2", "paceline/Spread-v0"])
def test_a_run_is_cloned_from_its_own_steps(env, tmp_path, capsys):
    run, steps = tmp_path / "run", tmp_path / "steps.csv"
    assert main(f"train {env} --steps 2k --out {run}".split()) == 0
    assert main(f"eval {run} --episodes 20 --steps-csv {steps}".split()) == 0
    rows = len(steps.read_text().splitlines()) - 1
    capsys.readouterr()
    assert main(f"imitate {env} --dataset {steps} --out {tmp_path / 'clone'}".split()) == 0
    assert f"from {rows:,} transitions" in capsys.readouterr().out
    teacher, clone = (paceline.load(folder) for folder in (run, tmp_path / "clone"))
    returns = [
        paceline.evaluate(each, env.split()[0], 20, deterministic=True).mean_return
        for each in (teacher, clone)
    ]
    assert returns[1] == pytest.approx(returns[0], rel=0.3)


@pytest.mark.learns
def test_a_log_is_cloned_without_a_step_of_the_simulator(tmp_path):
    paceline.evaluate(half, Valve, 20, steps_csv=tmp_path / "steps.csv")
    config = paceline.Config(final_eval=False, env_args={"tally": str(tmp_path / "tally")})
    result = paceline.imitate(Valve, config, tmp_path / "clone", dataset=tmp_path / "steps.csv")
    assert not (tmp_path / "tally").exists()
    assert (result.clone_return, result.teacher_return) == (None, pytest.approx(5))
    assert result.policy.act([1, 0]) == pytest.approx([0.5], abs=0.02)


def test_a_row_with_no_reading_at_all_breaks_a_log_without_times(tmp_path):
    rows = ["Level,Clock,Valve (%),Bill,Wear", "1,0,0,0,0", "2,0,0,0,0", "NaN," * 5, "7,0,0,0,0", "8,0,0,0,0"]
    assert levels(read(tmp_path, "\n".join(rows))) == [[1, 2], [7, 8]]


def test_a_plants_own_words_are_no_totals_and_no_episodes(tmp_path):
    rows = [f"{mode},{level},0,0,0,0,{level % 2}" for level, mode in enumerate(["Min", "Max", "Eco", "Max"])]
    assert levels(read(tmp_path, "\n".join([HEADER.replace("Batch", "Run"), *rows]))) == [[0, 1, 2, 3]]


def test_only_an_empty_cost_of_our_own_counts_as_none(tmp_path):
    content = CLEAN.replace("Wear", "info.cost").replace("0.5,0,a", "0.5,,a").replace("1234.5,0", "1,Bad")
    assert [each.costs.tolist() for each in read(tmp_path, content, cost_column=None)] == [[0], [2]]
