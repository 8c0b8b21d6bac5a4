from collections import defaultdict
from functools import partial
from itertools import islice

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from pettingzoo import AECEnv, ParallelEnv

from paceline import InputError, Rollout, Sampler

# Every observation is the environment's step and a random number.
OBSERVATIONS, ACTIONS = spaces.Box(0, np.inf, (2,)), spaces.Discrete(3)


class Clock(gymnasium.Env):
    observation_space, action_space = OBSERVATIONS, ACTIONS

    def __init__(self, lengths=(1, 12)):
        self.lengths = lengths

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.tick, self.end = 0, self.np_random.integers(*self.lengths, endpoint=True)
        return self.look(), {}

    def look(self):
        return np.array([self.tick, self.np_random.random()], np.float32)

    def step(self, action):
        self.tick += 1
        over = bool(self.tick == self.end)
        return self.look(), action + self.tick / 8, over and self.end % 2 == 0, over, {}


class Table:
    possible_agents = ("a", "b", "c")

    def __init__(self):
        self.clock = Clock()

    def observation_space(self, agent):
        return OBSERVATIONS

    def action_space(self, agent):
        return ACTIONS


class ComingAndGoing(Table, ParallelEnv):
    """b leaves at step 3, and c joins at step 2."""

    def reset(self, seed=None, options=None):
        self.agents = ["a", "b"]
        return dict.fromkeys(self.agents, self.clock.reset(seed=seed)[0]), {}

    def step(self, actions):
        observation, reward, _, over, _ = self.clock.step(sum(actions.values()))
        heard = self.agents + ["c"] * (self.clock.tick == 2 and not over)
        left = {agent: agent == "b" and self.clock.tick == 3 for agent in heard}
        self.agents = [agent for agent in heard if not (over or left[agent])]
        return (
            dict.fromkeys(heard, observation),
            dict.fromkeys(heard, reward),
            left,
            dict.fromkeys(heard, over),
            {},
        )


class RandomTurns(Table, AECEnv):
    """A decision stays open for any number of steps, and many steps close none."""

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = list(self.possible_agents), "a"
        self.observation = self.clock.reset(seed=seed)[0]
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0.0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return self.observation

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self.observation, reward, _, over, _ = self.clock.step(action)
        self._cumulative_rewards[self.agent_selection] = 0
        self.rewards, self.terminations = dict.fromkeys(self.agents, reward), dict.fromkeys(self.agents, over)
        self.agent_selection = self.agents[self.clock.np_random.integers(3)]
        return self._accumulate_rewards()


def vector(mode):
    return SyncVectorEnv([Clock] * 2, autoreset_mode=mode)


ENVS = {"single": Clock, "parallel": ComingAndGoing, "turns": RandomTurns} | {
    mode.name: partial(vector, mode) for mode in AutoresetMode
}


def open_sampler(kind, seed):
    if kind in ("parallel", "turns"):
        policies = {"one": "random", "rest": "random"}
        return Sampler(
            ENVS[kind], policies, policy_map={"a": "one", "b": "rest", "c": "rest"}, num_envs=2, seed=seed
        )
    return Sampler(ENVS[kind], "random", num_envs=2, seed=seed)


def decisions(segments):
    """Each as (episode, the step that closed it, ...)."""
    return sorted(
        (
            segment.episode,
            int(segment.next_observations[step, 0]),
            (segment.policy, segment.agent, segment.start + step),
            (*segment.observations[step], *segment.next_observations[step]),
            (segment.actions[step], segment.rewards[step]),
            segment.ending if step == len(segment) - 1 else "cut",
        )
        for segment in segments
        for step in range(len(segment))
    )


def spans(lengths, length, pack, start):
    """The naive fragmenter: lists of (episode, step), one step at a time."""
    span = []
    for episode, steps in enumerate(lengths):
        for step in range(1, steps + 1):
            if start:
                start -= 1
                continue
            span.append((episode, step))
            if len(span) == length or (step == steps and not (pack and length)):
                yield span
                span = []


@pytest.mark.parametrize("kind", ENVS)
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 99),
    length=st.none() | st.integers(1, 15),
    pack=st.booleans(),
    start=st.integers(0, 6),
)
def test_fragments_are_one_plain_collection_cut_up(kind, seed, length, pack, start):
    start *= kind.islower()  # Environments in lockstep meet a bound only on average.
    with open_sampler(kind, seed) as sampler:
        earlier = [sampler.collect(steps=start)] if start else []
        fragments = list(islice(sampler.fragments(length, pack=pack), 16))
    with open_sampler(kind, seed) as sampler:
        whole = sampler.collect(steps=start + sum(fragment.env_steps for fragment in fragments) + 30)

    # A fragment in which no decision closed does not say whose it is, so those are left out on both sides.
    expected = defaultdict(list)
    for env, segments in whole.by_env().items():
        episodes, rows = [episode for episode in whole.episodes if episode.env == env], decisions(segments)
        for span in spans([episode.length for episode in episodes], length, pack, start):
            ended = [episode for episode in episodes if (episode.number, episode.length) in span]
            if closed := [row for row in rows if row[:2] in span]:
                expected[env].append((len(span), closed, ended))
    for fragment in fragments:
        if fragment.steps:
            (env,) = fragment.by_env()
            assert (fragment.env_steps, decisions(fragment), fragment.episodes) == expected[env].pop(0)
        else:
            assert (kind, fragment.episodes) == ("turns", [])

    joined, plain = Rollout.join(earlier + fragments), whole.by_episode()
    for episode in joined.episodes:
        key = episode.env, episode.number
        assert list(map(repr, joined.by_episode()[key])) == list(map(repr, plain[key]))
        assert decisions(joined.by_episode()[key]) == decisions(plain[key])


def test_a_long_episode_is_whole_and_is_postprocessed_once():
    seen = []

    def double(segment):
        seen.append(len(segment))
        segment.rewards *= 2

    with Sampler(partial(Clock, (300, 300)), lambda _: 0, postprocess=double) as sampler:
        (segment,) = next(iter(sampler))
    assert seen == [300]
    np.testing.assert_equal(segment.rewards, np.arange(1, 301) / 4)


def test_a_reset_drops_the_steps_that_wait():
    with Sampler(partial(Clock, (40, 40)), "random") as sampler:
        fragments = sampler.fragments()
        next(fragments)
        sampler.reset()
        fragment = next(fragments)
    assert (fragment.env_steps, [segment.start for segment in fragment], fragment.steps) == (40, [0], 40)


def test_a_collection_in_between_leaves_a_gap_but_not_a_short_fragment():
    with Sampler(partial(Clock, (50, 50)), "random") as sampler:
        fragments = sampler.fragments(4)
        next(fragments)
        sampler.collect(steps=3)
        (segment,) = next(fragments)
    assert segment.ticks.tolist() == [7, 8, 9, 10]


def test_fragments_start_afresh_after_an_error():
    def stumble(observation):
        if next(calls) == 6:
            raise RuntimeError("stumbled")
        return 0

    calls = iter(range(99))
    with Sampler(partial(Clock, (50, 50)), stumble) as sampler:
        with pytest.raises(RuntimeError, match="stumbled"):
            next(sampler.fragments(10))
        (segment,) = next(sampler.fragments(10))
    assert (segment.episode, segment.ticks.tolist()) == (1, list(range(10)))


@pytest.mark.parametrize("arguments", [{"length": 0}, {"length": 2.5}, {"pack": "no"}])
def test_bad_arguments_are_refused_at_the_call(arguments):
    with Sampler(Clock, "random") as sampler, pytest.raises(InputError, match=next(iter(arguments))):
        sampler.fragments(**arguments)
