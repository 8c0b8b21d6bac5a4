"""The report of a search, as a page and as a table."""

import re

import numpy as np
import pandas as pd
import pytest

from paceline.cli import main
from paceline.runs.search import (
    COMPLETE,
    FAILED,
    PRUNED,
    Finalist,
    Outcome,
    Verdict,
    encode_search,
)
from tests.reporting.test_report import HOSTILE, report, run_with
from tests.tuning.test_decisions import scored, search_of, verdict_of, with_costs, with_reruns


def saved(search, folder):
    (folder / "search.json").write_bytes(encode_search(search))
    return folder


@pytest.fixture
def search():
    complete = [Outcome(COMPLETE, score) for score in (1.23456789, 30, 20)]
    pruned = Outcome(PRUNED, 99, checks=[99], env_steps=250)
    search = search_of(*complete, pruned, Outcome(FAILED, error=f"={HOSTILE}"), Outcome())
    search.fixed = {"label": HOSTILE}
    return search


def test_trials_are_sorted_and_rounded_with_pruned_and_failed_ones_apart(search, tmp_path):
    finalists = [Finalist(2, [21, 23], [20.5, 11, 30]), Finalist(0, [1, 2]), Finalist(1, [])]
    search.verdict = Verdict(2, True, "Trial 2 beat the defaults.", finalists)
    text = report(saved(search, tmp_path), out=tmp_path / "page.html")
    assert "Trial 2 winner 22 20.5 [11, 30] 21 · 23 20 Trial 0 defaults 1.5" in text
    assert "Trial 1 failed" in text
    assert "It takes 12 trials to say" in text
    tables = re.split("Complete trials|Pruned trials|Failed trials", text)[1:]
    assert [re.findall(r"Trial (\d)", each) for each in tables] == [["1", "2", "0"], ["3"], ["4"]]
    assert "Trial 0 defaults 1.235 " in tables[0]
    assert text.count(HOSTILE) == 2
    assert not re.search("<(script|img)", (tmp_path / "page.html").read_text("utf-8"))

    assert main(["report", str(tmp_path), "--out", str(tmp_path / "trials.csv")]) == 0
    table = pd.read_csv(tmp_path / "trials.csv", index_col="trial")
    assert table.index.tolist() == [1, 2, 0, 3, 4, 5]
    assert (table["score"][0], table["final_score"][2], table["winner"].idxmax()) == (1.23456789, 22, 2)
    assert table["gamma"][3] == search.trials[3].values["gamma"]
    assert table["error"][4] == f"'={HOSTILE}"


def test_costs_and_the_opponent_are_shown_and_there_may_be_no_winner(tmp_path):
    search = with_costs(with_reruns(scored(0, 9), [0, 9], np.random.default_rng(0)), [11, 12.5])
    search.fixed["self_play"] = True
    search.verdict = verdict_of(search)
    text = report(saved(search, tmp_path), out=tmp_path / "page.html")
    assert "There is no winner" in text
    assert "winner's settings" not in text
    assert text.count("over the limit 12.5") == 2
    assert "10 episodes against the opponent random" in text


@pytest.mark.parametrize("kept", [slice(None), slice(5, None)])
def test_a_search_in_progress_names_no_winner(search, kept, tmp_path):
    search.trials = search.trials[kept]
    text = report(saved(search, tmp_path), out=tmp_path / "page.html")
    assert "This search has not finished" in text
    assert "Finalists" not in text


def test_the_setting_that_mattered_comes_first(tmp_path):
    search = search_of(*(Outcome(COMPLETE) for _ in range(30)))
    for trial in search.trials:
        trial.outcome.score = trial.values["epochs"]
    text = report(saved(search, tmp_path), out=tmp_path / "page.html")
    assert re.search(r"complete epochs (9\d|100)% .* gamma no clear effect", text)


def test_a_search_is_not_mixed_with_runs_and_damage_is_named(search, tmp_path, capsys):
    run = run_with(tmp_path / "run", [1])
    assert main(["report", str(saved(search, tmp_path)), str(run), "--out", str(tmp_path / "a.html")]) == 0
    printed = capsys.readouterr()
    assert "name a search alone" in printed.err
    assert "with 1 run" in printed.out
    assert main(["eval", str(tmp_path)]) == 2
    assert "It holds a search" in capsys.readouterr().err
    assert main(["train", "CartPole-v1", "--steps", "64", "--out", str(tmp_path), "--overwrite"]) == 2
    assert "holds a search, which a run would hide" in capsys.readouterr().err
    for text, message in [("{", "is damaged"), ('{"format": 99}', "Upgrade Paceline")]:
        (tmp_path / "search.json").write_text(text)
        assert main(["report", str(tmp_path)]) == 2
        assert message in capsys.readouterr().err
    (tmp_path / "search.json").write_text('{"of": "another program"}')
    run_with(tmp_path, [1])
