"""The report's table and a run's metrics, as pandas reads them."""

import pandas as pd
import pytest

import paceline
from paceline.cli import main
from paceline.reporting import load_metrics, load_scores
from tests.games import Nim
from tests.probes import small
from tests.reporting.test_report import run_with


def test_the_table_is_the_same_from_python_and_as_csv(tmp_path):
    for seed, last in enumerate([10, 20, 60]):
        run_with(tmp_path / "seeds" / f"seed-{seed}", [0, last], seed=seed, learning_rate=0.01)
    run_with(tmp_path / "wide", [-7.125], learning_rate=0.5, label='=SUM(1, "é")')
    runs = [str(tmp_path / name) for name in ("seeds", "wide")]
    seeds, wide = load_scores(*runs)
    assert (seeds["seeds"], seeds["episode_return"], seeds["learning_rate"]) == (3, 30, 0.01)
    assert (seeds["episode_return_low"], seeds["episode_return_high"]) == pytest.approx(
        (-35.72, 95.72), abs=0.01
    )
    assert (seeds["env_steps"], seeds["elapsed_s"], seeds["steps_per_s"]) == (200, 1, 200)
    assert (wide["episode_return"], wide["episode_return_low"], wide["eval_return"]) == (-7.125, None, None)

    assert main(["report", *runs, "--out", str(tmp_path / "table.csv")]) == 0
    table = pd.read_csv(tmp_path / "table.csv")
    assert list(table) == list(seeds)
    assert table["name"].tolist() == ["CartPole-v1", f"'{wide['name']}"]
    assert table["episode_return"].tolist() == [30, -7.125]


def test_metrics_load_flat(tmp_path):
    with paceline.Trainer(Nim, small(sharing="none"), tmp_path / "nim") as trainer:
        last = trainer.train()
    frame = pd.DataFrame(load_metrics(tmp_path / "nim"))
    assert frame["version"].tolist() == list(range(1, last["version"] + 1))
    assert list(frame.select_dtypes(exclude="number")) == ["run"]
    for name, metrics in last["policies"].items():
        assert frame[f"policies/{name}/kl"].iloc[-1] == metrics["kl"]


def test_the_metrics_of_seeds_are_told_apart(tmp_path):
    for seed in (0, 1):
        run_with(tmp_path / f"seed-{seed}", [seed, None, 5], seed=seed)
    frame = pd.DataFrame(load_metrics(tmp_path))
    assert frame.groupby("run")["episode_return"].mean().to_dict() == {"seed-0": 2.5, "seed-1": 3}


@pytest.mark.parametrize("load", [load_metrics, load_scores])
def test_what_is_no_run_is_refused(load, tmp_path):
    with pytest.raises(paceline.InputError, match="at least one run"):
        load()
    with pytest.raises(paceline.InputError, match="is not a run folder"):
        load(tmp_path)
