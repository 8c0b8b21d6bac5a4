"""The parts of the speed benchmark that need no peer."""

import argparse

import numpy as np
import pytest

from benchmarks import peak, race, speed
from benchmarks.roster import CONTESTANTS
from benchmarks.workloads import WORKLOADS


@pytest.mark.parametrize("name", [name for name, each in WORKLOADS.items() if not each.sac_hidden])
def test_minibatches_divide_the_batch(name):
    workload = WORKLOADS[name]
    agents = 3 if workload.multi_agent else 1
    assert workload.steps_per_update * agents % workload.minibatch_size == 0


def test_compiled_environments_train_with_the_same_algorithm():
    for name, setting in CONTESTANTS["paceline-compiled"].settings.items():
        assert setting == CONTESTANTS["paceline"].settings[name] | {"compiled": True}


def test_multiply_adds_of_a_cartpole_step():
    forward = (4 * 64 + 64 * 64 + 64 * 2) + (4 * 64 + 64 * 64 + 64)
    to_hidden_layers = (64 * 64 + 64 * 2) + (64 * 64 + 64)
    assert peak.multiply_adds_per_step(4, 4, 2) == forward + 4 * (2 * forward + to_hidden_layers)


def test_the_peak_loop_does_every_multiply_add():
    values = np.arange(6 * 16, dtype=np.float32).reshape(6, 16)
    expected = values + 100
    peak.compile_loop(6)(values, 1.0, 100)
    np.testing.assert_array_equal(values, expected)


def test_the_report_has_ratios_and_shares_despite_a_failed_run(monkeypatch, capsys):
    usage = {"peak_mb": 1, "versions": {}, "blas": []}
    runs = [
        {"workload": "massive", "contestant": "paceline", "error": "failed"},
        {"workload": "massive", "contestant": "paceline-compiled", "steps_per_s": 500, **usage},
        {"workload": "massive", "contestant": "rejax", "steps_per_s": 200, **usage},
    ]
    monkeypatch.setattr(race, "race", lambda *_: runs)
    monkeypatch.setattr(peak, "multiply_adds_per_s", lambda: 1000 * 35_072)
    speed.run(argparse.Namespace(workloads=[], contestants=[], repeats=1, seconds=1))
    printed = capsys.readouterr().out
    assert "| massive | - | 2.5x |" in printed
    assert "| massive | 35,072 | failed | 50.0% | 20.0% |" in printed
