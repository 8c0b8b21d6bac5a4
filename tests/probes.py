"""Tiny single-agent environments whose right answers are known, and short ways to run them."""

import gymnasium
import numpy as np
from gymnasium import spaces

import paceline

LINE = spaces.Box(-np.inf, np.inf, (1,))
TWO = spaces.Discrete(2)


class Probe(gymnasium.Env):
    """Counts its steps, and pays 1 for each. Any part can be replaced by a function of the step's number."""

    def __init__(
        self,
        length=3,
        ending="terminated",
        observation_space=LINE,
        action_space=TWO,
        observe=lambda step: np.array([step], np.float32),
        reward=lambda step, action: 1.0,
        info=lambda step: {},
    ):
        self.observation_space, self.action_space = observation_space, action_space
        self.length, self.ending = length, ending
        self.observe, self.reward, self.info = observe, reward, info
        self.actions, self.closed = [], False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(0), self.info(0)

    def step(self, action):
        assert self.action_space.contains(action), action
        assert self.steps < self.length, "stepped after the end"
        self.actions.append(action)
        self.steps += 1
        over = self.steps == self.length
        flags = over and self.ending != "truncated", over and self.ending != "terminated"
        return self.observe(self.steps), self.reward(self.steps, action), *flags, self.info(self.steps)

    def close(self):
        self.closed = True


class Sign(gymnasium.Env):
    """Pays `reward_scale` for telling on which side of `offset` the observation is."""

    observation_space, action_space = LINE, TWO

    def __init__(self, length=4, scale=1.0, offset=0.0, reward_scale=1.0):
        self.length, self.scale, self.offset, self.reward_scale = length, scale, offset, reward_scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._next(), {}

    def step(self, action):
        reward, self.steps = self.reward_scale * (action == self.side), self.steps + 1
        return self._next(), reward, self.steps == self.length, False, {}

    def _next(self):
        self.side = self.np_random.integers(2)
        return np.array([self.offset + self.scale * (2 * self.side - 1)])


class Arrivals(paceline.Source):
    """Separate environments as a source that answers for a random few at a time.

    Where `override(step)` is true it takes action 0 itself. After `lives` episodes an environment retires.
    """

    def __init__(self, envs, seed=0, lives=np.inf, override=lambda step: False):
        super().__init__(len(envs), envs[0].observation_space, envs[0].action_space)
        self.envs, self.lives, self.override = envs, np.full(len(envs), lives), override
        self.generator, self.waiting = np.random.default_rng(seed), {}

    def reset(self, envs, seeds, options):
        self.waiting |= dict.fromkeys(envs.tolist())

    def send(self, envs, actions):
        self.waiting |= dict(zip(envs.tolist(), actions.tolist(), strict=True))

    def receive(self):
        ready = self.generator.permutation(list(self.waiting))[: self.generator.integers(len(self.envs)) + 1]
        results, taken, retired = [], {}, []
        for index in ready.tolist():
            env, action = self.envs[index], self.waiting.pop(index)
            if action is not None:
                if self.override(env.steps):
                    action = taken[index] = 0
                results.append((index, *env.step(action)[:4]))
            elif self.lives[index]:
                self.lives[index] -= 1
                results.append((index, env.reset()[0], 0.0, False, False))
            else:
                retired.append(index)
        columns = list(zip(*results, strict=True)) or [[]]
        return self.report(*columns, actions_taken=taken, retired=retired)


def small(**settings):
    """Settings for a run of two tiny updates."""
    defaults = {"steps": 64, "num_envs": 2, "rollout_steps": 16, "epochs": 2, "hidden": (8,), "workers": 0}
    return paceline.Config(**defaults | settings)


def trained(env, out=None, callbacks=(), **settings):
    """A closed trainer that has run with `small` settings."""
    with paceline.Trainer(env, small(**settings), out, callbacks=callbacks) as trainer:
        trainer.train()
    return trainer


def collect(env, policy="random", steps=None, episodes=None, **options):
    """The segments of one collection."""
    with paceline.Sampler(env, policy, **options) as sampler:
        return list(sampler.collect(steps, episodes))


def story(segment):
    """What happened in a segment of a Probe, as plain data."""
    seen = [*segment.observations[:, 0].tolist(), segment.final_observation[0]]
    return seen, segment.actions.tolist(), segment.rewards.tolist(), segment.ending


class Spot(gymnasium.Env):
    """Name the quarter of a noisy picture that holds a bright spot."""

    observation_space, action_space = spaces.Box(0, 255, (21, 26, 3), np.uint8), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.picture = self.np_random.integers(60, size=(21, 26, 3), dtype=np.uint8)
        self.quarter = self.np_random.integers(4)
        top, left = self.np_random.integers(7, size=2) + np.multiply(divmod(self.quarter, 2), (11, 14))
        self.picture[top : top + 4, left : left + 4] = 255
        return self.picture, {}

    def step(self, action):
        return self.picture, float(action == self.quarter), True, False, {}
