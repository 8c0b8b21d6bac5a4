"""The runs that are kept of each format, and how they are made: `python -m tests.runs.kept_runs`.

They stand for users' runs, so each is made once, by a release of its format, and never again.
"""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

import paceline
from paceline.serialization import FORMAT
from paceline.tuning import tune
from tests.games import tiny, trained
from tests.probes import Probe
from tests.serving.harness import LINE, Caller

SMALL = {"num_envs": 2, "hidden": [2], "keep_checkpoints": 1, "learning_rate": 0.03}
LAYERS = {"grid": "conv", "activation": "elu", "layer_norm": True, "hidden": [4], "critic_hidden": [3, 3]}


def stripes(step):
    return (np.arange(256).reshape(16, 16) % (step + 2) == 0).astype(np.uint8)


def board():
    """An image whose bounds are not 0 and 255."""
    space = spaces.Box(0, 1, (16, 16), np.uint8)
    return Probe(observation_space=space, observe=stripes, reward=lambda step, action: step * action)


def pressure():
    """An action in large units."""
    return Probe(action_space=spaces.Box(0, 5e7, (1,)), reward=lambda step, action: action[0] / 5e7)


def with_mask(step):
    return {"place": step % 3, "speed": [step / 2], "action_mask": [1, step % 2, 1]}


def masked():
    parts = {
        "place": spaces.Discrete(3),
        "speed": spaces.Box(0, 9, (1,)),
        "action_mask": spaces.MultiBinary(3),
    }
    return Probe(4, "truncated", spaces.Dict(parts), spaces.Discrete(3), with_mask, lambda _, action: action)


def scene_at(step):
    return {
        "foes": [[step, index] for index in range(step % 3)],
        "heights": [[step, 1.5], [0, -step]],
        "tiles": [[[step % 4, 0], [1, 2]], [[3, 1], [0, step % 2]]],
    }


def scene():
    parts = {
        "foes": spaces.Sequence(spaces.Box(0, 9, (2,))),
        "heights": spaces.Box(-9, 9, (2, 2)),
        "tiles": spaces.Box(0, 3, (2, 2, 2), np.int8),
    }
    return Probe(4, observation_space=spaces.Dict(parts), observe=scene_at, reward=lambda _, action: action)


def on(env, **settings):
    return lambda folder: trained(env, tiny(**SMALL | settings), folder)


def train_with_frozen(folder):
    with tempfile.TemporaryDirectory() as teacher:
        trained("tests.games:Nim", tiny(**SMALL), teacher)
        Path("opponent").symlink_to(teacher)  # So that the run holds no path of this machine.
        try:
            on("tests.games:Nim", policy_map={"player_0": "old"}, frozen={"old": "opponent"})(folder)
        finally:
            Path("opponent").unlink()


def train_in_league(folder):
    opponents = {"pool_opponent": PERFECT, "eval_opponent": "random", "eval_every": 20, "eval_episodes": 2}
    teams = {"teams": {"player_0": "red", "player_1": "blue"}, "team_reward": True}
    on("tests.games:Nim", self_play=True, pool_every=1, **opponents, **teams)(folder)


def clone(folder=None):
    config = paceline.Config(steps=400, hidden=[2], eval_episodes=1)
    return paceline.imitate(
        "CartPole-v1", config, folder, teacher=lambda observation: int(observation[3] > 0)
    )


def train_from_clone(folder):
    trained("CartPole-v1", tiny(**SMALL, critic_warmup=1), folder, init_from=clone().policy)


def search(folder, trials=2):
    space, sizes = {"learning_rate": [0.01, 0.03, 0.1]}, {"finalists": 1, "final_seeds": 2, "jobs": 1}
    return tune(
        "tests.probes:Sign", paceline.Config(steps=512), out=folder, space=space, trials=trials, **sizes
    )


def learn_once(learner):
    with paceline.Sampler("CartPole-v1", learner.policy(), num_envs=2, seed=learner.version) as sampler:
        for segment in sampler.collect(steps=8):
            learner.receive(segment)
    (metrics,) = learner.apply(learner.update()).values()
    return metrics


def learner(folder):
    env = gymnasium.make("CartPole-v1")
    config = paceline.Config(hidden=[2], learning_rate=0.03)
    with paceline.Learner(env.observation_space, env.action_space, config, update_steps=16) as learning:
        learn_once(learning)
        learning.save(folder)


def policy_file(folder):
    folder.mkdir()
    paceline.load(folder.parent / "wide-action").save(folder / "policy.safetensors")


def search_from_a_run(folder, trials=2):
    space, sizes = {"learning_rate": [0.01, 0.03, 0.1]}, {"finalists": 1, "final_seeds": 2, "jobs": 1}
    parent, config = "tests/runs/format-2/mlp", paceline.Config(steps=512)
    return tune("CartPole-v1", config, out=folder, space=space, trials=trials, init_from=parent, **sizes)


def train_served(server, updates=3):
    with server, ThreadPoolExecutor(1) as executor, closing(Caller(server.url)) as caller:
        training = executor.submit(server.train)
        for update in range(updates):
            caller.play(14, reward=update)
        training.result(60)


def serve(folder):
    config = paceline.Config(steps=42, rollout_steps=7, max_lag=0, **SMALL)
    train_served(paceline.Server(LINE, config, folder, port=0))


PERFECT = "tests.training.test_many_agents:best_move"
POLES = [[0.1, -0.5, 0.02, 0.3], [-0.1, 0.4, -0.05, -0.6]]
NIM = [6, 2], {"action_mask": [1, 1, 0]}
# How each is trained, some observations, and the further arguments of `act` and of `value`.
RUNS = {
    "mlp": (on("CartPole-v1"), POLES, {}, {}),
    "recurrent": (on("Pendulum-v1", recurrent="lstm", recurrent_size=2), [[1, 0, 0.5], [0, 1, -2]], {}, {}),
    "multi-agent": (
        on("tests.games:Nim", algo="mappo", agent_identity=True, self_play=True, pool_size=1, pool_every=2),
        *NIM,
        {"state": [6, 1, 6, 1]},
    ),
    "image": (on("tests.runs.kept_runs:board", learning_rate=1e-3), [stripes(1).tolist()], {}, {}),
    "wide-action": (on("tests.runs.kept_runs:pressure"), [[0], [2]], {}, {}),
    "masked-dict": (on("tests.runs.kept_runs:masked"), [with_mask(1), with_mask(2)], {}, {}),
    "frozen": (train_with_frozen, *NIM, {}),
    "served": (serve, [[0], [9]], {}, {}),
    "compiled": (on("paceline/Pendulum-v1"), [[1, 0, 0.5], [0, 1, -2]], {}, {}),
    "layers": (
        on("tests.runs.kept_runs:scene", learning_rate=1e-3, max_entities=2, **LAYERS),
        [scene_at(2), scene_at(3)],
        {},
        {},
    ),
    "constrained": (
        on("tests.learning.constrained:Offers", cost_limit=1, schedules={"clip_range": "0:0.3,99:0.1"}),
        [[0.2], [0.9]],
        {},
        {},
    ),
    "privileged": (
        on("tests.learning.lottery:Lottery", critic_keys="secret"),
        [{"seen": [0.5], "secret": {"luck": [1], "kind": kind}} for kind in (1, 2)],
        {},
        {},
    ),
    "league": (train_in_league, *NIM, {}),
    "from-clone": (train_from_clone, POLES, {}, {}),
}
# These are not resumed as runs are.
OTHERS = {
    "clone": clone,
    "search": search,
    "search-from-a-run": search_from_a_run,
    "learner": learner,
    "policy-file": policy_file,
}
FIRST_FORMATS = dict.fromkeys(("compiled", "layers", "constrained", "privileged", "league", "from-clone"), 2)


def make(folder, train, observations, for_act, for_value):
    train(folder)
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


if __name__ == "__main__":
    home = Path(__file__).parent / f"format-{FORMAT}"
    for name, arguments in RUNS.items():
        if not (home / name).exists():
            make(home / name, *arguments)
    for name, write in OTHERS.items():
        if not (home / name).exists():
            write(home / name)
            (home / name / ".lock").unlink(missing_ok=True)
