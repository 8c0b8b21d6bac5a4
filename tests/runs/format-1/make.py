"""How the runs in this folder were made: `PYTHONPATH=. python tests/runs/format-1/make.py`.

They stand for users' runs, so they are never made again. A new format gets a new folder.
"""

import json
from pathlib import Path

import numpy as np

import paceline
from tests.games import tiny, trained

RUNS = {
    "mlp": ("CartPole-v1", {}, [[0.1, -0.5, 0.02, 0.3], [-0.1, 0.4, -0.05, -0.6]], {}, {}),
    "recurrent": (
        "Pendulum-v1",
        {"recurrent": "lstm", "recurrent_size": 2},
        [[1, 0, 0.5], [0, 1, -2]],
        {},
        {},
    ),
    "multi-agent": (
        "tests.games:Nim",
        {"algo": "mappo", "agent_identity": True, "self_play": True, "pool_size": 1, "pool_every": 2},
        [6, 2],
        {"action_mask": [1, 1, 0]},
        {"state": [6, 1, 6, 1]},
    ),
}

for name, (env, settings, observations, for_act, for_value) in RUNS.items():
    folder = Path(__file__).parent / name
    trained(env, tiny(num_envs=2, hidden=[2], keep_checkpoints=1, learning_rate=0.03, **settings), folder)
    (folder / ".lock").unlink(missing_ok=True)
    episode = paceline.load(folder).episode("player_1")
    expected = {
        "observations": observations,
        "for_act": for_act,
        "for_value": for_value,
        "actions": np.array([episode.act(each, **for_act) for each in observations]).tolist(),
        "values": [episode.value(each, **for_value) for each in observations],
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
