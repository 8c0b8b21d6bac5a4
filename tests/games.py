"""Tiny environments with several agents, and short ways to train on them."""

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv, ParallelEnv

import paceline
from paceline.policy.format import snapshot_entries

TINY = {"num_envs": 4, "rollout_steps": 7, "hidden": (4,), "epochs": 2, "minibatch_size": 16, "workers": 0}


def tiny(updates=3, **settings):
    """A config for that many very small updates."""
    settings = TINY | settings
    return paceline.Config(**{"steps": updates * settings["num_envs"] * settings["rollout_steps"]} | settings)


def trained(env, config, out=None, **arguments):
    with paceline.Trainer(env, config, out, **arguments) as trainer:
        trainer.train()
    return trainer


def bits(*policies):
    """All that these policies have learned, in a form that is equal only if every bit is."""

    def exact(value):
        if isinstance(value, dict):
            return {key: exact(each) for key, each in value.items()}
        return value.tobytes() if isinstance(value, np.ndarray) else value

    return [exact(snapshot_entries(policy.snapshot)) for policy in policies]


class Watcher(paceline.Callback):
    """Keeps what training shows to a callback."""

    def __init__(self):
        self.segments, self.episodes, self.lines = [], [], []

    def on_rollout(self, trainer, rollout):
        self.segments += rollout
        self.episodes += rollout.episodes

    def on_update(self, trainer, metrics):
        self.lines.append(metrics)


class Spaces:
    width, choices, render_mode = 1, 2, None

    def observation_space(self, agent):
        return Box(-np.inf, np.inf, (self.width,), np.float64)

    def action_space(self, agent):
        return Discrete(self.choices)


class Shifts(Spaces, ParallelEnv):
    """Each agent is present from one tick to another, sees the tick and is paid 1 a tick.

    `shifts` gives (first tick, last tick, ending) by agent, and `every` the ticks between its decisions.
    """

    def __init__(self, shifts, every=None):
        self.shifts, self.every, self.possible_agents = shifts, every or {}, list(shifts)

    def reset(self, seed=None, options=None):
        self.tick, self.agents = 0, []
        return self._news()[0], {}

    def step(self, actions):
        assert set(actions) == self.due
        self.tick += 1
        return self._news()

    def _news(self):
        rewards = dict.fromkeys(self.agents, 1)
        endings = {agent: ending for agent, (_, last, ending) in self.shifts.items() if last == self.tick}
        self.agents = [agent for agent, (first, last, _) in self.shifts.items() if first <= self.tick < last]
        self.due = {agent for agent in self.agents if self.tick % self.every.get(agent, 1) == 0}
        flags = [{agent: True for agent in endings if endings[agent] == each} for each in ENDINGS]
        return {agent: [self.tick] for agent in sorted({*self.due, *endings})}, rewards, *flags, {}


ENDINGS = ("terminated", "truncated")


class _Crowd(Spaces):
    """Agents join, leave, come back and are paid at random. No two observations are alike.

    `history` tells what happened: ("due", agent, observation), ("paid", rewards) and
    ("ended", agent, observation, terminated). The option `bonus` is added to every reward of an episode.
    """

    width = 3

    def __init__(self, names=("bot_0", "bot_1", "boss"), roster=True, has_state=True):
        self.names, self.has_state, self.history = list(names), has_state, []
        if roster:
            self.possible_agents = list(names)

    def observe(self, agent):
        return np.float32([self.noise + self.names.index(agent), self.tick, self.score])

    def state(self):
        return np.array([self.noise, len(self.agents)]) if self.has_state else super().state()

    def _begin(self, seed, options):
        self.random, self.bonus = np.random.default_rng(seed), (options or {}).get("bonus", 0)
        self.tick, self.score, self.noise, self.limit = (
            0,
            0,
            self.random.random(),
            self.random.integers(1, 25),
        )
        self.agents = [self.names[0], *(name for name in self.names[1:] if self.random.random() < 0.6)]

    def _play(self, actions):
        """The rewards, terminations and truncations of those who were present, and who joins."""
        self.tick, self.noise, self.score = self.tick + 1, self.random.random(), self.score + sum(actions)
        over, draw = self.tick == self.limit, self.random.random
        rewards = {
            agent: int(self.random.integers(-2, 3)) + self.score % 2 + self.bonus for agent in self.agents
        }
        terminations = {agent: draw() < 0.08 for agent in self.agents}
        truncations = {agent: over or draw() < 0.04 for agent in self.agents}
        self.history.append(("paid", dict(rewards)))
        for agent in self.agents:
            if terminations[agent] or truncations[agent]:
                self.history.append(("ended", agent, self.observe(agent), terminations[agent]))
        joining = [name for name in self.names if name not in self.agents and draw() < 0.25 and not over]
        return rewards, terminations, truncations, joining

    def _due(self, agent):
        self.history.append(("due", agent, self.observe(agent)))
        return agent


class Crowd(_Crowd, ParallelEnv):
    """An agent also sits out steps at random."""

    def reset(self, seed=None, options=None):
        self._begin(seed, options)
        return self._observations(), {}

    def step(self, actions):
        rewards, terminations, truncations, joining = self._play(actions.values())
        ended = {
            agent: self.observe(agent) for agent in self.agents if terminations[agent] or truncations[agent]
        }
        self.agents = [agent for agent in self.agents if agent not in ended] + joining
        return self._observations() | ended, rewards, terminations, truncations, {}

    def _observations(self):
        return {self._due(agent): self.observe(agent) for agent in self.agents if self.random.random() < 0.7}


class TurnCrowd(_Crowd, AECEnv):
    """The next to move is drawn at random, and so is often the one that has just moved."""

    def reset(self, seed=None, options=None):
        self._begin(seed, options)
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations, self.infos = (
            {},
            {},
            {},
            {},
            {},
        )
        self._seat(self.agents)

    def step(self, action):
        if self.terminations[self.agent_selection] or self.truncations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self.rewards, self.terminations, self.truncations, joining = self._play([action])
        self.agents += joining
        self._seat(joining)
        self._deads_step_first()

    def _seat(self, joining):
        for agent in joining:
            self.rewards[agent] = self._cumulative_rewards[agent] = 0
            self.terminations[agent] = self.truncations[agent] = False
            self.infos[agent] = {}
        self._skip_agent_selection = None
        if alive := [
            agent for agent in self.agents if not (self.terminations[agent] or self.truncations[agent])
        ]:
            self.agent_selection = self._due(alive[self.random.integers(len(alive))])


class Nim(Spaces, AECEnv):
    """Take 1 to 3 stones in turn. Taking the last one wins. The mask is in `info`.

    Like PettingZoo's tutorial, it hides the method `state` behind an attribute.
    """

    choices = 3

    def __init__(self, stones=(5, 6, 7), names=("player_0", "player_1")):
        self.stones, self.possible_agents = stones, list(names)

    def observation_space(self, agent):
        return Discrete(max(self.stones) + 1)

    def observe(self, agent):
        return self.state

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.truncations = dict.fromkeys(self.agents, False)
        self._hand_over(self.agents[0], np.random.default_rng(seed).choice(self.stones))

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            self._was_dead_step(action)
            return
        assert action < self.state
        self._hand_over(self.agents[1 - self.agents.index(mover)], self.state - action - 1)
        self.rewards = {agent: (self.state == 0) * (1 if agent == mover else -1) for agent in self.agents}

    def _hand_over(self, agent, stones):
        self.agent_selection, self.state = agent, int(stones)
        self.terminations = dict.fromkeys(self.agents, self.state == 0)
        self.infos = {each: {"action_mask": np.arange(3) < stones, "stones": stones} for each in self.agents}


class _Relay(Spaces):
    """A game that keeps PettingZoo's API to the letter, so that any of its wrappers fits.

    After each round an agent may be terminated, and the last round truncates the rest. `observe` draws noise,
    so one call too many shows. `moves` lists the agents and actions that were played.
    """

    width, choices, possible_agents = 3, 3, ["bot_0", "bot_1", "boss"]

    def __init__(self, risk=0.2):
        self.risk, self.moves, self.metadata = risk, [], {"is_parallelizable": True}

    def observation_space(self, agent):
        return Box(0, 9, (3,), np.float32)

    def observe(self, agent):
        return np.float32([self.round, self.score % 9, self.noise.random()])

    def _begin(self, seed):
        self.random, self.noise = np.random.default_rng(seed).spawn(2)
        self.agents, self.round, self.score = list(self.possible_agents), 0, 0
        self.rounds = self.random.integers(2, 7)

    def _play(self, actions):
        self.moves += actions.items()
        self.score += int(sum(actions.values()))
        return {agent: float(self.random.integers(-2, 3) + self.score % 2) for agent in self.agents}

    def _end_round(self, agents):
        self.round += 1
        terminations = {agent: self.random.random() < self.risk for agent in agents}
        return terminations, dict.fromkeys(agents, self.round == self.rounds)

    def _infos(self):
        return {agent: {"round": self.round} for agent in self.agents}


class Relay(_Relay, ParallelEnv):
    def reset(self, seed=None, options=None):
        self._begin(seed)
        return {agent: self.observe(agent) for agent in self.agents}, self._infos()

    def step(self, actions):
        rewards = self._play({agent: actions[agent] for agent in self.agents})
        terminations, truncations = self._end_round(self.agents)
        observations, infos = {agent: self.observe(agent) for agent in self.agents}, self._infos()
        self.agents = [agent for agent in self.agents if not (terminations[agent] or truncations[agent])]
        return observations, rewards, terminations, truncations, infos


class TurnRelay(_Relay, AECEnv):
    """Finished agents take their last turns at once or, if `in_order`, when the next round comes to them."""

    def __init__(self, risk=0.2, in_order=False):
        _Relay.__init__(self, risk)
        self.in_order = in_order

    def reset(self, seed=None, options=None):
        self._begin(seed)
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos, self.waiting = self._infos(), list(self.agents)
        self.agent_selection = self.waiting[0]

    def step(self, action):
        mover = self.waiting.pop(self.waiting.index(self.agent_selection))
        if self.terminations[mover] or self.truncations[mover]:
            self._was_dead_step(action)
        else:
            self.rewards, self._cumulative_rewards[mover] = self._play({mover: int(action)}), 0
            self._accumulate_rewards()
        if not self.waiting:
            self.terminations, self.truncations = self._end_round(self.agents)
            self.infos, self.waiting = self._infos(), list(self.agents)
        finished = [agent for agent in self.waiting if self.terminations[agent] or self.truncations[agent]]
        if self.agents:
            self.agent_selection = finished[0] if finished and not self.in_order else self.waiting[0]


class Secret(Spaces, ParallelEnv):
    """One step pays a coin that only `state()` shows. Then the coin shows 1, and the episode is truncated."""

    possible_agents = ("spy_0", "spy_1")

    def reset(self, seed=None, options=None):
        self.agents, self.coin = list(self.possible_agents), np.random.default_rng(seed).integers(2)
        return dict.fromkeys(self.agents, (0.0,)), {}

    def step(self, actions):
        rewards, self.agents, self.coin = dict.fromkeys(actions, self.coin), [], 1
        return dict.fromkeys(actions, (0.0,)), rewards, {}, dict.fromkeys(actions, True), {}

    def state(self):
        return np.array([self.coin])
