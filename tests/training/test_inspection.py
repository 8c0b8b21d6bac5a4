"""What training changes or refuses after playing a little: copies that interfere, and agents' identities."""

import json
from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

import paceline
from paceline.cli import main
from paceline.rollout.policy_set import Teams
from tests.checking.test_check import SharingASimulator
from tests.games import Nim, tiny, trained
from tests.probes import Sign


def chosen(env, **settings):
    with paceline.Trainer(env, paceline.Config(**{"steps": 20_000} | settings)) as trainer:
        return trainer.config


@pytest.mark.parametrize("workers", [None, 0, 1])
def test_copies_that_disturb_each_other_become_one(workers):
    assert chosen(SharingASimulator, workers=workers).num_envs == 1


def test_that_one_copy_learns():
    trainer = trained(SharingASimulator, paceline.Config(steps=4096))
    assert trainer.evaluate().mean_return == 4


@pytest.mark.parametrize("settings", [{"num_envs": 4}, {"workers": 2}, {"eval_every": 1000}], ids=str)
def test_settings_that_need_several_such_copies_are_refused(settings):
    with pytest.raises(paceline.InputError, match=f"played differently.*Leave {next(iter(settings))} out"):
        chosen(SharingASimulator, **settings)


def test_copies_that_only_share_a_global_generator_all_train():
    class Global(Sign):
        np_random = property(lambda self: self)

        def reset(self, *, seed=None, options=None):
            np.random.seed(seed)
            return super().reset()

        def integers(self, count):
            return np.random.randint(count)

    assert chosen(Global, num_envs=4).num_envs == 4


class Roles(ParallelEnv):
    """Each agent sees a cue of its own, and `pay(index, cue, action)` is its reward."""

    def __init__(self, pay=lambda index, cue, action: action == index, agents=3, shows=False, box=False):
        self.possible_agents = [f"bot_{index}" for index in range(agents)]
        self.pay, self.shows, self.box = pay, shows, box

    def observation_space(self, agent):
        return Box(0, 9, (2,))

    def action_space(self, agent):
        return Box(-1, 1, ()) if self.box else Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.generator, self.steps = list(self.possible_agents), np.random.default_rng(seed), 0
        return self.observations(), {}

    def step(self, actions):
        self.steps += 1
        rewards = {
            agent: float(self.pay(index, self.cues[index], actions[agent]))
            for index, agent in enumerate(self.possible_agents)
        }
        self.agents = self.agents if self.steps < 5 else []
        return self.observations(), rewards, dict.fromkeys(actions, self.steps == 5), {}, {}

    def observations(self):
        self.cues = self.generator.integers(2, size=len(self.possible_agents))
        return {agent: [self.cues[at], at * self.shows] for at, agent in enumerate(self.possible_agents)}


class Paddles(Roles):
    """Nothing is paid. Both agents see both paddles, and each moves one."""

    def step(self, actions):
        _, *results = super().step(actions)
        return dict.fromkeys(actions, tuple(actions.values())), *results

    def observations(self):
        super().observations()
        return dict.fromkeys(self.possible_agents, (0, 0))


def test_agents_that_cannot_tell_their_roles_apart_get_their_identities(tmp_path, capsys):
    config = paceline.Config(steps=3000, gamma=0, learning_rate=0.01, workers=0)
    trained(f"{__name__}:Roles", config, tmp_path)
    policy = paceline.load(tmp_path)
    assert [policy.act([0, 0], agent=f"bot_{index}") for index in range(3)] == [0, 1, 2]
    assert main(["eval", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean_return"] == 5
    assert main(["export", str(tmp_path), "--out", str(tmp_path / "bot.h")]) == 0
    assert "bot_2" in (tmp_path / "bot.h").read_text()
    with paceline.InferenceServer(policy) as server, server.client() as client:
        assert client.act([0, 0], agent="bot_2") == 2
    with paceline.Trainer.resume(tmp_path, steps=3500) as trainer:
        assert trainer.train()["env_steps"] >= 3500


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (partial(Roles, lambda index, cue, action: action == cue ^ index, 2), {"self_play": True}),
        (partial(Roles, lambda index, cue, action: -abs(action - 0.7 * index), 2, box=True), {}),
        (partial(Paddles, lambda *_: 0, 2), {}),
    ],
    ids=["opposite answers to a cue", "other aims", "one view for both"],
)
def test_roles_are_found_in_rewards_and_in_what_actions_change(env, settings):
    assert chosen(env, **settings).agent_identity


class Noisy(Roles):
    """The first agent is paid for the first action and the second for the second, with much noise."""

    def __init__(self, noise):
        super().__init__(lambda index, cue, action: (action == index) + noise * self.generator.normal(), 2)

    def action_space(self, agent):
        return Discrete(2)


def test_a_borderline_game_is_played_longer_if_the_budget_allows():
    assert not chosen(partial(Noisy, 6), steps=16 * 1024).agent_identity
    assert chosen(partial(Noisy, 6), steps=100_000).agent_identity


@pytest.mark.parametrize("game", [Sign, Roles])
def test_the_checks_play_alike_for_every_training_seed(game):
    def seeds_played(seed):
        seeds = []

        class Recording(game):
            def reset(self, seed=None, options=None):
                seeds.append(seed)
                return super().reset(seed=seed)

        chosen(Recording, steps=4096, seed=seed, seed_each_episode=True)
        return seeds

    first = seeds_played(1)
    assert len(first) > 5
    assert seeds_played(2) == first


class Sides(Roles):
    """Each agent sees whether it is one of the first two."""

    def observations(self):
        return {agent: [cue, at < 2] for at, (agent, (cue, _)) in enumerate(super().observations().items())}


def test_only_agents_whose_roles_differ_must_look_different():
    assert not chosen(partial(Sides, lambda index, cue, action: action == (index < 2), 4)).agent_identity
    assert chosen(partial(Sides, lambda index, cue, action: action == min(index, 2), 4)).agent_identity


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (partial(Roles, shows=True), {}),
        (partial(Roles, lambda index, cue, action: action == cue), {}),
        (partial(Roles, lambda index, cue, action: index * (action == cue)), {}),
        (Roles, {"sharing": "none"}),
        (Roles, {"agent_identity": False}),
        (Nim, {"self_play": True}),
        ("classic/tictactoe-v3", {"self_play": True}),
        ("paceline/ConnectFour-v0", {"self_play": True}),
        ("paceline/Spread-v0", {}),
    ],
)
def test_other_agents_get_none(env, settings):
    assert not chosen(env, **settings).agent_identity


def test_agents_that_cannot_get_their_identities_are_refused():
    class Unlisted:
        def __init__(self):
            game = Roles()
            self.game, self.reset, self.step = game, game.reset, game.step
            self.observation_space, self.action_space = game.observation_space, game.action_space

        agents = property(lambda self: self.game.agents)

    with pytest.raises(paceline.InputError, match=r"do not show which one is acting.*roster"):
        chosen(Unlisted)


def test_a_team_takes_agents_by_the_longest_prefix_that_splits_no_word():
    teams = Teams({"red": "red", "red_spy": "blue", "unit_1": "one"}, by_stem=False)
    agents = ["red_knight", "redKnight", "red2", "red_spy_0", "redwood", "unit_1_arm", "unit_10"]
    assert list(map(teams, agents)) == ["red", "red", "red", "blue", "redwood", "one", "unit_10"]
    game = partial(Nim, names=("red_knight", "blue_mage"))
    assert trained(game, tiny(teams={"red": "us", "blue": "them"})).metrics["teams"].keys() == {"us", "them"}
