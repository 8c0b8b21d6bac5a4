"""With several agents too, a seed fixes the weights whatever the workers are."""

import os
import time

import pytest

import paceline
from paceline.machine import usable_cores
from tests.games import Crowd, Nim, TurnCrowd, bits, tiny, trained
from tests.probes import Probe

RUNS = {
    "ippo": (Crowd, {"team_reward": True}),
    "mappo": (TurnCrowd, {"algo": "mappo", "agent_identity": True}),
    "mappo without state": (lambda: Crowd(has_state=False), {"algo": "mappo", "sharing": "all"}),
    "no roster": (lambda: TurnCrowd(roster=False), {"frozen": {"boss": "random"}}),
    "self-play": (Nim, {"self_play": True, "pool_size": 2, "pool_every": 2}),
}


def outcome(name, **workers):
    game, settings = RUNS[name]
    trainer = trained(game, tiny(6, num_envs=5, **settings | workers))
    learning = [name for name, metrics in trainer.metrics["policies"].items() if "rows" in metrics]
    return bits(*map(trainer.policy, learning)), trainer.metrics["policies"], trainer.metrics["agents"]


@pytest.mark.parametrize("name", RUNS)
def test_any_number_of_workers_gives_the_same_bits(name):
    inline = outcome(name)
    for workers in (2, 5):
        assert outcome(name, workers=workers, worker_kind="thread") == inline
    assert outcome(name, seed=1)[0] != inline[0]


@pytest.mark.parametrize("name", ["mappo", "self-play"])
def test_processes_give_the_same_bits(name):
    assert outcome(name, workers=2) == outcome(name)


@pytest.mark.parametrize(
    ("settings", "separate"), [({}, True), ({"recurrent": "gru"}, True), ({"backend": "torch"}, False)]
)
def test_a_timing_chooses_workers_only_where_their_number_cannot_change_the_result(settings, separate):
    """The environment is so slow that workers would pay."""
    if usable_cores() < 2:
        pytest.skip("Workers cannot pay on one core.")

    class Stop(paceline.Callback):
        def on_update(self, trainer, metrics):
            trainer.stop()

    def make():
        return Probe(info=lambda step: time.sleep(0.002) or {"process": os.getpid()})

    config = paceline.Config(num_envs=2, rollout_steps=2, log_info=["process"], **settings)
    metrics = paceline.Trainer(make, config, callbacks=[Stop()]).train()
    assert (metrics["info"]["process"] != os.getpid()) == separate
