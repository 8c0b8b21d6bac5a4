"""Under any stack of Gymnasium's or PettingZoo's wrappers, the sampler's rows are those of a plain loop."""

import zlib
from collections import defaultdict
from functools import partial

import gymnasium
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from gymnasium import wrappers as gym_wrappers
from hypothesis import assume, example, given, reject, settings
from hypothesis import strategies as st
from pettingzoo.utils import conversions
from pettingzoo.utils import wrappers as zoo_wrappers

import paceline
from tests.games import Relay, TurnRelay

EPISODES = 3


def numbers(observation):
    if isinstance(observation, dict):
        return [number for key in sorted(observation) for number in numbers(observation[key])]
    return np.float32(observation).ravel().tolist()


def choose(observation):
    """A policy whose action follows every bit of the observation."""
    return zlib.crc32(np.float32(numbers(observation)).tobytes()) % 3


class Rows:
    """Segments by episode and agent, as (observations and the final one, actions, rewards, ending)."""

    def __init__(self):
        self.segments, self.open, self.episode = defaultdict(list), {}, 0

    def decide(self, agent, observation):
        observations, actions, rewards = self.open.setdefault(agent, ([], [], []))
        observations.append(numbers(observation))
        actions.append(choose(observation))
        rewards.append(0.0)
        return actions[-1]

    def pay(self, agent, reward):
        if agent in self.open:
            self.open[agent][2][-1] += float(reward)

    def end(self, agent, observation, terminated):
        if agent in self.open:
            observations, actions, rewards = self.open.pop(agent)
            observations.append(observations[-1] if observation is None else numbers(observation))
            ending = "terminated" if terminated else "truncated"
            self.segments[self.episode, agent].append((observations, actions, rewards, ending))


def gymnasium_loop(env, seed, rows):
    (observation, _), terminated, truncated = env.reset(seed=seed), False, False
    while not (terminated or truncated):
        observation, reward, terminated, truncated, _ = env.step(rows.decide("agent", observation))
        rows.pay("agent", reward)
    rows.end("agent", observation, terminated)


def aec_loop(env, seed, rows, is_played=lambda agent: True):
    env.reset(seed=seed)
    actions = defaultdict(int)
    for agent in env.agent_iter():
        observation, reward, terminated, truncated, _ = env.last()
        rows.pay(agent, reward)
        if terminated or truncated:
            rows.end(agent, observation, terminated)
            env.step(None)
        else:
            if is_played(agent):
                actions[agent] = rows.decide(agent, observation)
            env.step(actions[agent])
        if rows.open.keys() - set(env.agents):
            raise ValueError("The stack removed an agent without its last turn, which breaks the API.")


def parallel_loop(env, seed, rows, is_played=lambda agent: True):
    (observations, _), actions = env.reset(seed=seed), defaultdict(int)
    while env.agents:
        for agent in env.agents:
            if agent in observations and is_played(agent):
                actions[agent] = rows.decide(agent, observations[agent])
        observations, rewards, terminated, truncated, _ = env.step(
            {each: actions[each] for each in env.agents}
        )
        for agent in list(rows.open):
            rows.pay(agent, rewards.get(agent, 0))
            if terminated.get(agent) or truncated.get(agent) or agent not in env.agents:
                rows.end(agent, observations.get(agent), terminated.get(agent) or not truncated.get(agent))


def looped(env, seeds, **options):
    if isinstance(env, gymnasium.Env):
        loop = gymnasium_loop
    else:
        loop = aec_loop if isinstance(env, pettingzoo.AECEnv) else parallel_loop
    rows = Rows()
    for rows.episode, seed in enumerate(seeds):
        loop(env, seed, rows, **options)
    return rows.segments


class Seeds(paceline.Source):
    """Notes the seeds that a sampler resets with. They depend on its seed alone."""

    def __init__(self):
        super().__init__(1, spaces.Discrete(1), spaces.Discrete(3))
        self.seeds = []

    def reset(self, envs, seeds, options):
        self.seeds, self.over = self.seeds + seeds.tolist(), False

    def send(self, envs, actions):
        self.over = True

    def receive(self):
        return self.report([0], [0], terminated=self.over)


def reset_seeds(seed):
    source = Seeds()
    with paceline.Sampler(source, "random", seed=seed) as sampler:
        sampler.collect(episodes=EPISODES)
    return source.seeds


def sampled(env, seed):
    with paceline.Sampler(env, choose, seed=seed) as sampler:
        rollout = sampler.collect(episodes=EPISODES)
    segments = defaultdict(list)
    for each in rollout:
        stacked = each.observations
        observations = [
            {key: leaf[step] for key, leaf in stacked.items()} if isinstance(stacked, dict) else stacked[step]
            for step in range(len(each))
        ]
        observations = list(map(numbers, [*observations, each.final_observation]))
        segment = observations, each.actions.tolist(), each.rewards.tolist(), each.ending
        segments[each.episode, each.agent].append(segment)
    return segments


def assert_same_rows(found, expected):
    assert expected
    assert found.keys() == expected.keys()
    for key, segments in expected.items():
        assert found[key] == [
            (observations, actions, pytest.approx(rewards, rel=1e-6), ending)
            for observations, actions, rewards, ending in segments
        ], key


class Walk(gymnasium.Env):
    observation_space, action_space = spaces.Box(-50, 50, (2,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.position.copy(), {}

    def step(self, action):
        self.position += self.np_random.uniform(-1, action, 2).astype(np.float32)
        return self.position.copy(), self.position[0], self.np_random.random() < 0.15, False, {}


gymnasium.register("paceline-tests/Walk-v0", Walk, max_episode_steps=9)


class Trials(gymnasium.Wrapper):
    """One episode is two of the environment's, and so outlasts the limit in its spec."""

    def reset(self, **keywords):
        self.retried = False
        return self.env.reset(**keywords)

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self.retried or not (terminated or truncated):
            return observation, reward, terminated, truncated, info
        self.retried = True
        return self.env.reset()[0], reward, False, False, info


GYMNASIUM = {
    "Autoreset": {},
    "ClipReward": {"min_reward": -0.5, "max_reward": 0.5},
    "DelayObservation": {"delay": 2},
    "DtypeObservation": {"dtype": np.float64},
    "FlattenObservation": {},
    "FrameStackObservation": {"stack_size": 2},
    "MaxAndSkipObservation": {"skip": 2},
    "NormalizeObservation": {},
    "NormalizeReward": {},
    "OrderEnforcing": {},
    "RecordEpisodeStatistics": {},
    "RescaleObservation": {"min_obs": np.float32(0), "max_obs": np.float32(1)},
    "StickyAction": {"repeat_action_probability": 0.4},
    "TimeAwareObservation": {},
    "TimeLimit": {"max_episode_steps": 4},
    "TransformReward": {"func": lambda reward: 2 * reward + 1},
}
GYMNASIUM_WRAPPERS = {
    name: partial(getattr(gym_wrappers, name), **each) for name, each in GYMNASIUM.items()
} | {
    "TimeAwareObservation as a dict": partial(gym_wrappers.TimeAwareObservation, flatten=False),
    "TimeLimit beyond the spec's": partial(gym_wrappers.TimeLimit, max_episode_steps=30),
    "Trials": Trials,
}


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=120)
@given(st.lists(st.sampled_from(list(GYMNASIUM_WRAPPERS)), max_size=5), st.integers(0, 99))
@example(["Trials"], 8)
def test_gymnasium_stacks_give_the_rows_of_a_plain_loop(stack, seed):
    def make():
        env = gymnasium.make("paceline-tests/Walk-v0")
        for name in stack:
            env = GYMNASIUM_WRAPPERS[name](env)
        return env

    try:
        expected = looped(make(), reset_seeds(seed))
    except (AssertionError, TypeError, ValueError):
        reject()  # Gymnasium itself cannot play this stack.
    assert_same_rows(sampled(make(), seed), expected)


def either(aec, parallel=None, *arguments):
    """A wrapper of PettingZoo's in its form for either API. One that it lacks is left out."""

    def wrap(env):
        name = aec if isinstance(env, pettingzoo.AECEnv) else parallel
        return getattr(zoo_wrappers, name)(env, *arguments) if name else env

    return wrap


def both(name, *arguments):
    return either(f"{name}V1", f"{name}ParallelV1", *arguments)


def convert(env):
    is_aec = isinstance(env, pettingzoo.AECEnv)
    return conversions.aec_to_parallel(env) if is_aec else conversions.parallel_to_aec(env)


def turn_based(env):
    return conversions.turn_based_aec_to_parallel(env) if isinstance(env, pettingzoo.AECEnv) else env


ZOO_WRAPPERS = {
    "convert": convert,
    "turn based": turn_based,
    "many episodes": either("MultiEpisodeEnv", "MultiEpisodeParallelEnv", 2),
    "frame stack": either("FrameStackV3", "FrameStackV3", 2),
    "delay": both("DelayObservation", 1),
    "frame skip": both("FrameSkip", 2),
    "max": both("MaxObservation", 2),
    "sticky": both("StickyAction", 0.4),
    "clip reward": both("ClipReward"),
    "black death": either(None, "BlackDeathParallelV4"),
    "indicator": both("AgentIndicator"),
    "dtype": both("DtypeObservation", np.float64),
    "flatten": both("FlattenObservation"),
    "pad": both("PadObservations"),
    "rescale": both("RescaleObservation"),
    "order": either("OrderEnforcingWrapper"),
    "bounds": either("AssertOutOfBoundsWrapper"),
}
GAMES = {"parallel": Relay, "aec": TurnRelay, "aec, in order": partial(TurnRelay, in_order=True)}
zoo_stacks = st.lists(
    st.sampled_from(list(ZOO_WRAPPERS)[:6]) | st.sampled_from(list(ZOO_WRAPPERS)), min_size=1, max_size=5
)


def stacked(game, stack, risk):
    """The environment, and a function that says whether an agent's action will be played."""
    env, turns = GAMES[game](risk), None
    for name in stack:
        inner, env = env, ZOO_WRAPPERS[name](env)
        if name == "turn based" and env is not inner:
            turns = inner
        elif name == "frame skip":
            turns = None
    return env, lambda agent: turns is None or agent == turns.agent_selection


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=150)
@given(st.sampled_from(list(GAMES)), zoo_stacks, st.sampled_from([0, 0.2]), st.integers(0, 99))
@example("aec", ["frame stack"], 0.2, 0)
@example("aec, in order", ["delay"], 0.2, 0)
@example("aec", ["frame skip"], 0.2, 0)
@example("aec", ["frame stack", "convert"], 0.2, 0)
@example("aec", ["many episodes", "convert"], 0, 0)
@example("aec", ["many episodes", "convert", "delay"], 0.2, 0)
@example("aec", ["turn based"], 0.2, 0)
@example("aec", ["turn based", "black death"], 0.2, 0)
@example("aec", ["turn based", "frame skip"], 0, 0)
@example("aec", ["turn based", "convert"], 0, 0)
@example("parallel", ["many episodes", "sticky"], 0.2, 0)
def test_pettingzoo_stacks_give_the_rows_of_a_plain_loop(game, stack, risk, seed):
    # Here the plain loop would itself decide for an agent that has finished and waits for its last turn.
    assume(not (game == "aec, in order" and {"turn based", "frame skip"} <= set(stack)))
    env, is_played = stacked(game, stack, risk)
    try:
        expected = looped(env, reset_seeds(seed), is_played=is_played)
    except (AssertionError, KeyError, TypeError, ValueError):
        reject()  # PettingZoo itself cannot play this stack.
    assert_same_rows(sampled(stacked(game, stack, risk)[0], seed), expected)


@pytest.mark.parametrize("stack", [["turn based"], ["turn based", "clip reward"], ["turn based", "convert"]])
def test_a_turn_based_conversion_has_a_row_for_each_move_and_no_other(stack):
    env, _ = stacked("aec", stack, 0)
    with paceline.Sampler(env, "random") as sampler:
        rollout = sampler.collect(episodes=1)
    rows = [
        (tick, each.agent, action)
        for each in rollout
        for tick, action in zip(each.ticks, each.actions, strict=True)
    ]
    assert [row[1:] for row in sorted(rows)] == env.unwrapped.moves


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("mpe/simple_spread-v4", {"max_cycles": 4}),
        ("mpe/simple_tag-v4", {"max_cycles": 4}),
        ("butterfly/knights_archers_zombies-v11", {"spawn_delay": 2, "max_cycles": 120}),
    ],
)
def test_published_conversions_are_observed_once_a_step_and_give_the_same_rows(name, arguments, monkeypatch):
    pytest.importorskip("mpe2")
    make = partial(pettingzoo.make, "parallel", name, **arguments)
    expected = looped(make(), reset_seeds(0))
    monkeypatch.delattr(pettingzoo.AECEnv, "last")  # The conversion's second observation.
    assert_same_rows(sampled(make(), 0), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["many episodes", "frame stack", "clip reward", "frame skip"])
def test_a_published_environment_under_a_wrapper_is_stepped_by_its_conversion(name):
    pytest.importorskip("mpe2")

    def make():
        return convert(ZOO_WRAPPERS[name](pettingzoo.make("aec", "mpe/simple_spread-v4", max_cycles=4)))

    assert_same_rows(sampled(make(), 0), looped(make(), reset_seeds(0)))
