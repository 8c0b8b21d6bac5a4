"""The table of features sets each case beside its plain path."""

import argparse

from benchmarks import features


def test_a_case_is_timed_with_its_plain_path(capsys, caplog):
    caplog.set_level("INFO", "paceline")  # Which restores the level that the benchmark changes.
    runs = features.run(argparse.Namespace(cases="^act, (GRU|DQN)$", seconds=0.001, parts=["small"]))
    assert [run["case"] for run in runs if run["us"] > 0] == ["act", "act, GRU", "act, DQN"]
    assert capsys.readouterr().out.count("%)") == 2
