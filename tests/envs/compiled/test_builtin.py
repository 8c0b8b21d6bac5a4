"""The built-in environments, held to their originals."""

import copy
import pickle
import subprocess
import sys

import gymnasium
import mpe2  # noqa: F401 - registers its ids
import numpy as np
import pettingzoo
import pytest
from gymnasium.utils.env_checker import check_env
from pettingzoo.test import api_test, parallel_api_test, parallel_seed_test, seed_test

import paceline
from paceline.cli import main
from tests.envs.compiled.samples import Camera, Shop, Stones, Team, transitions
from tests.games import Watcher, tiny, trained

ORIGINALS = {
    "paceline/CartPole-v1": "CartPole-v1",
    "paceline/Pendulum-v1": "Pendulum-v1",
    "paceline/Spread-v0": "mpe/simple_spread-v4",
    "paceline/ConnectFour-v0": "classic/connect_four-v3",
}


def balance(observation):
    return int(observation[2] + 0.5 * observation[3] + 0.05 * observation[0] + 0.1 * observation[1] > 0)


@pytest.mark.parametrize(
    ("name", "choose", "ending"),
    [
        ("CartPole-v1", lambda _, rng: rng.integers(2), "terminated"),
        ("CartPole-v1", lambda seen, _: balance(seen + np.array([-9, 0, 0, 0])), "terminated"),  # The edge.
        ("CartPole-v1", lambda seen, _: balance(seen), "truncated"),
        ("Pendulum-v1", lambda _, rng: rng.uniform(-3, 3, 1).astype("f4"), "truncated"),
        ("Pendulum-v1", lambda seen, _: 2 * np.sign(seen[2:]), "truncated"),  # It reaches the top speed.
    ],
)
def test_one_agent_steps_as_the_original_does(name, choose, ending):
    ours, original = gymnasium.make(f"paceline/{name}"), gymnasium.make(name)
    assert (ours.observation_space, ours.action_space) == (original.observation_space, original.action_space)
    for seed in range(3):
        rng, terminated, truncated = np.random.default_rng(seed), False, False
        observation, _ = ours.reset(seed=seed)
        original.reset(seed=seed)
        while not (terminated or truncated):
            original.unwrapped.state = np.array(ours.unwrapped.current_state.tolist())
            action = choose(observation, rng)
            observation, reward, terminated, truncated, _ = ours.step(action)
            expected = original.step(action)
            np.testing.assert_allclose([*observation, reward], [*expected[0], expected[1]], 1e-6, 1e-6)
            assert (terminated, truncated) == expected[2:4]
        assert ending == ("terminated" if terminated else "truncated")


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_one_agent_starts_where_the_original_does(name):
    def spread(env):
        return np.quantile([env.reset(seed=seed)[0] for seed in range(1000)], [0, 0.25, 0.75, 1], axis=0)

    expected = spread(gymnasium.make(name))
    np.testing.assert_allclose(
        spread(gymnasium.make(f"paceline/{name}")), expected, atol=0.15 * expected.max()
    )


@pytest.mark.parametrize("arguments", [{}, {"N": 4, "local_ratio": 0.2, "max_cycles": 10}])
def test_spread_steps_as_the_original_does(arguments):
    ours = pettingzoo.make("parallel", "paceline/Spread-v0", **arguments)
    original = pettingzoo.make("parallel", "mpe/simple_spread-v4", **arguments)
    assert_same_agents(ours, original)
    assert ours.state_space == original.state_space
    rng, collisions = np.random.default_rng(0), 0
    for seed in range(6):
        ours.reset(seed=seed)
        original.reset(seed=seed)
        state, world = ours.unwrapped.current_state, original.unwrapped.world
        state["positions"] *= 0.3  # So that they collide.
        places = [*state["positions"], *state["landmarks"]]
        for entity, place in zip(world.agents + world.landmarks, places, strict=True):
            entity.state.p_pos = place.copy()
        while original.agents:
            actions = {agent: rng.integers(5) for agent in original.agents}
            result, expected = ours.step(actions), original.step(actions)
            for agent in actions:
                np.testing.assert_allclose(result[0][agent], expected[0][agent], atol=1e-5)
            assert result[1] == pytest.approx(dict(expected[1]))
            assert (result[2:4], ours.agents) == (expected[2:4], original.agents)
            np.testing.assert_allclose(ours.state(), original.state(), atol=1e-5)
            collisions += len(set(result[1].values())) > 1
    assert collisions > 3


DRAW = [int(column) for column in "010101101010232323323232454545545454666666"]


def test_connect_four_plays_as_the_original_does():
    ours = pettingzoo.make("aec", "paceline/ConnectFour-v0")
    original = pettingzoo.make("aec", "classic/connect_four-v3")
    assert_same_agents(ours, original)
    rng, outcomes = np.random.default_rng(0), set()
    for moves in [DRAW.copy(), *([] for _ in range(60))]:
        ours.reset()
        original.reset()
        for agent in original.agent_iter():
            assert ours.agent_selection == agent
            assert ours.last()[1:] == original.last()[1:]
            for each in original.agents:
                np.testing.assert_equal(
                    ours.observe(each)["observation"], original.observe(each)["observation"]
                )
            seen, reward, terminated, *_ = original.last()
            if terminated:
                action = None
                outcomes.add((agent, reward))
            else:
                np.testing.assert_equal(ours.observe(agent), seen)
                action = moves.pop(0) if moves else rng.choice(np.flatnonzero(seen["action_mask"]))
            ours.step(action)
            original.step(action)
        assert not ours.agents
    assert len(outcomes) == 6  # Each has won, drawn and lost.


def test_a_full_column_loses_as_in_the_original():
    rewards = []
    for name in ("paceline/ConnectFour-v0", "classic/connect_four-v3"):
        env = pettingzoo.make("aec", name)
        env.reset()
        for _ in range(7):
            env.step(0)
        assert all(env.terminations.values())
        rewards.append(env.rewards)
    assert rewards[0] == rewards[1] == {"player_0": -1, "player_1": 0}


def assert_same_agents(ours, original):
    assert ours.possible_agents == original.possible_agents
    for agent in original.possible_agents:
        assert ours.observation_space(agent) == original.observation_space(agent)
        assert ours.action_space(agent) == original.action_space(agent)


@pytest.mark.parametrize("name", ORIGINALS)
def test_compiled_steps_are_those_of_python(name):
    """The tests above hold the Python steps to the originals."""
    recorded = []
    for compile_env in (True, False):
        watcher = Watcher()
        trained(name, tiny(1, rollout_steps=30, compile_env=compile_env), callbacks=[watcher])
        recorded.append(transitions(watcher.segments))
    assert recorded[0].keys() == recorded[1].keys()
    for key, segment in recorded[0].items():
        for field in ("next_observations", "actions", "rewards"):
            value, expected = segment[field], recorded[1][key][field]
            assert value == expected if isinstance(value, dict) else np.allclose(value, expected, atol=1e-4)


@pytest.mark.parametrize(("ours", "original"), ORIGINALS.items())
def test_a_policy_of_either_plays_the_other(ours, original):
    for home, away in [(ours, original), (original, ours)]:
        assert len(paceline.evaluate(trained(home, tiny(1)).policy(), away, 2).returns) == 2


@pytest.mark.learns
def test_what_is_learned_on_the_compiled_cartpole_holds_on_the_original():
    policy = trained("paceline/CartPole-v1", paceline.Config(steps=100_000, threads=1)).policy()
    assert paceline.evaluate(policy, "CartPole-v1", 5).mean_return > 300


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_libraries_own_checks_pass():
    for name in ("paceline/CartPole-v1", "paceline/Pendulum-v1"):
        check_env(gymnasium.make(name).unwrapped)
    for kind in (Shop, Camera):
        check_env(kind())
    for make in (lambda: pettingzoo.make("parallel", "paceline/Spread-v0"), Team):
        parallel_api_test(make(), 60)
        parallel_seed_test(make)
        api_test(pettingzoo.utils.parallel_to_aec(make()), 60)
    for make in (lambda: pettingzoo.make("aec", "paceline/ConnectFour-v0"), Stones):
        api_test(make(), 60)
        seed_test(make)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_goes_its_own_way_from_the_same_state(duplicate):
    env = Shop()
    env.reset(seed=1)
    other = duplicate(env)
    np.testing.assert_equal([env.step(0) for _ in range(9)], [other.step(0) for _ in range(9)])


MAKE_ALL = """
for name in ("paceline/CartPole-v1", "paceline/Pendulum-v1"):
    gymnasium.make(name, render_mode=None)
pettingzoo.make("parallel", "paceline/Spread-v0", render_mode=None)
pettingzoo.make("aec", "paceline/ConnectFour-v0", render_mode=None)
"""


@pytest.mark.parametrize(
    "imports",
    [
        "import gymnasium, pettingzoo, paceline",
        "import paceline, sys; assert not {'gymnasium', 'pettingzoo', 'numpy'} & set(sys.modules); "
        "import pettingzoo, gymnasium",
    ],
)
def test_the_ids_are_registered_in_either_order_of_imports(imports):
    subprocess.run([sys.executable, "-c", imports + MAKE_ALL], check=True)


def test_a_video_of_what_cannot_render_is_refused_in_a_line(tmp_path, capsys):
    trained("paceline/CartPole-v1", tiny(1), tmp_path / "run")
    assert main(["eval", str(tmp_path / "run"), "--video", str(tmp_path / "play.gif")]) == 2
    assert "cannot render as rgb_array" in capsys.readouterr().err
