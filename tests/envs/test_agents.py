"""The environments with several agents that people really have."""

import gymnasium
import numpy as np
import pettingzoo.utils
import pytest
from gymnasium.spaces import Discrete, Tuple

import paceline
from tests.games import Crowd, Nim, Secret, Shifts, TurnCrowd, Watcher, bits, tiny, trained

SHIFTS = {"a": (0, 2, "terminated"), "b": (0, 4, "truncated")}


def outline(env):
    with paceline.Sampler(env, lambda _: 0) as sampler:
        rollout = sampler.collect(episodes=2)
    return [(each.agent, each.rewards.tolist(), each.ending) for each in rollout], rollout.episodes


class KeepsEntries(Shifts):
    """Those who have left stay in every dict."""

    def step(self, actions):
        observations, rewards, terminations, truncations, infos = super().step(actions)
        left = [agent for agent, (_, last, _) in self.shifts.items() if last < self.tick]
        observations |= dict.fromkeys(left, (0.0,))
        return (
            observations,
            rewards | dict.fromkeys(left, 0),
            terminations | dict.fromkeys(left, True),
            truncations,
            infos,
        )


class KeepsAgents(KeepsEntries):
    """They even stay in `agents`, and need an action."""

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.agents = [agent for agent, (_, last, _) in self.shifts.items() if self.tick < last]
        result = super().step({agent: actions[agent] for agent in self.agents})
        self.agents = list(self.shifts)
        return result


class NoFinalObservations(Shifts):
    def step(self, actions):
        observations, *rest = super().step(actions)
        return {agent: observations[agent] for agent in self.agents}, *rest


class NumpyValues(Shifts):
    def step(self, actions):
        observations, *columns, infos = super().step(actions)
        return (
            observations,
            *({key: np.array([each]) for key, each in column.items()} for column in columns),
            infos,
        )


@pytest.mark.parametrize("variant", [KeepsEntries, KeepsAgents, NoFinalObservations, NumpyValues])
def test_loose_parallel_environments_give_what_a_strict_one_does(variant):
    assert outline(variant(SHIFTS)) == outline(Shifts(SHIFTS))


class NeverRemoves(Nim):
    """Its `step(None)` does nothing, so PettingZoo's own loop would not end."""

    def step(self, action):
        if action is not None:
            super().step(action)


class RemovesAtOnce(Nim):
    def step(self, action):
        super().step(action)
        self.agents = self.agents if self.state else []


def wrapped(**arguments):
    return pettingzoo.utils.OrderEnforcingWrapper(pettingzoo.utils.AssertOutOfBoundsWrapper(Nim(**arguments)))


@pytest.mark.timeout(60)
@pytest.mark.parametrize("variant", [NeverRemoves, RemovesAtOnce, wrapped])
def test_loose_turn_based_environments_give_what_a_strict_one_does(variant):
    assert outline(variant(stones=[5])) == outline(Nim(stones=[5]))


def test_a_game_may_end_in_the_last_turn_of_a_finished_agent():
    class Game(Nim):
        def step(self, action):
            super().step(action)
            if action is not None:
                self.terminations["player_1"] = True
            elif self.agents:
                self.truncations["player_0"], self.agent_selection = True, "player_0"

    assert outline(Game())[0] == [("player_0", [0], "truncated")] * 2


@pytest.mark.timeout(60)
def test_a_finished_agent_that_keeps_the_turn_is_named():
    class Stuck(NeverRemoves):
        def step(self, action):
            super().step(action)
            self.terminations["player_1"] = True

    with pytest.raises(paceline.EnvError, match=r"step 1.*'player_1'.*step\(None\)"):
        outline(Stuck())


@pytest.mark.parametrize("algo", ["ippo", "mappo"])
@pytest.mark.parametrize("game", [Crowd, TurnCrowd])
@pytest.mark.parametrize("names", [(0, 1, 2), (("red", 0), ("red", 1)), ("only",)], ids=str)
def test_agents_may_have_any_names(names, game, algo):
    config = tiny(algo=algo, sharing="all", agent_identity=True, eval_every=50, eval_episodes=2)
    trainer = trained(lambda: game(names, has_state=False), config)
    assert set(trainer.evaluate(8).agents) == set(map(str, names))


def test_a_table_may_name_agents_by_the_environments_own_keys():
    trainer = trained(lambda: Nim(names=(0, 1)), tiny(), policy_map={0: "first", 1: "second"})
    assert set(trainer.metrics["policies"]) == {"first", "second"}


@pytest.mark.parametrize("game", [Crowd, TurnCrowd])
def test_a_declared_roster_stands_in_for_possible_agents(game):
    config = tiny(algo="mappo", agent_identity=True)
    listed = trained(lambda: game(has_state=False), config)
    declared = trained(lambda: game(has_state=False, roster=False), config.replace(roster=game().names))
    assert bits(declared.policy("bot")) == bits(listed.policy("bot"))
    assert set(declared.evaluate(8).policies) == {"bot", "boss"}


@pytest.mark.parametrize("settings", [{"algo": "mappo"}, {"agent_identity": True}], ids=str)
def test_what_needs_a_roster_says_so(settings):
    with pytest.raises(paceline.InputError, match="possible_agents, or the setting roster"):
        paceline.Trainer(lambda: Crowd(roster=False, has_state=False), tiny(**settings))


@pytest.mark.parametrize("algo", ["ippo", "mappo"])
def test_agents_whose_names_are_never_used_twice_share_a_policy(algo):
    class Newcomers(Crowd):
        def reset(self, seed=None, options=None):
            self.names = [f"bot_{seed + number}" for number in range(3)]
            return super().reset(seed)

    trainer = trained(lambda: Newcomers(roster=False), tiny(algo=algo))
    assert list(trainer.metrics["policies"]) == ["bot"]


def test_an_unlisted_agent_that_comes_late_needs_its_policy_declared():
    def late():
        env = Shifts({"early": (0, 260, "truncated"), "late": (250, 260, "truncated")})
        del env.possible_agents
        return env

    config = tiny(1, num_envs=1, rollout_steps=260, minibatch_size=256)
    with pytest.raises(paceline.InputError, match=r"'late'.*policies="):
        trained(late, config)
    trainer = trained(late, config, policies={"early": None, "late": None})
    assert trainer.metrics["policies"]["late"]["rows"] == 10


@pytest.mark.timeout(60)
def test_an_environment_that_never_asks_for_an_action_does_not_hang():
    class Silent(Shifts):
        def _news(self):
            _, *rest = super()._news()
            self.due = set()
            return {}, *rest

    with pytest.raises(paceline.EnvError, match="none of its agents has been given an observation"):
        trained(lambda: Silent({"a": (0, 500, "truncated")}), tiny(num_envs=1))


def states_of(env, **settings):
    watcher = Watcher()
    trained(env, tiny(1, algo="mappo", num_envs=1, **settings), callbacks=[watcher])
    experience = watcher.segments[-1]._experience
    return experience.states[experience.rows["state"]].tolist()


def test_without_state_the_critic_sees_all_observations_with_the_absent_marked():
    assert states_of(lambda: Shifts(SHIFTS), rollout_steps=4) == [
        [0, 1, 0, 1],
        [1, 1, 1, 1],
        [2, 1, 2, 1],
        [0, 0, 3, 1],
        [0, 0, 4, 1],
    ]


@pytest.mark.parametrize("game", [Nim, wrapped])
def test_an_attribute_named_state_is_not_taken_for_the_method(game):
    assert all(state[0] == state[2] and state[1] == state[3] == 1 for state in states_of(game))


@pytest.mark.parametrize(
    ("final", "problem"),
    [([1, 1], r"state\(\) has 2 numbers.* 1"), ([np.nan], r"state\(\) is nan")],
    ids=["size", "nan"],
)
def test_a_bad_state_is_named_with_its_place(final, problem):
    class Game(Secret):
        def state(self):
            return super().state() if self.agents else np.array(final)

    with pytest.raises(paceline.EnvError, match=rf"Environment 0, episode 0, step 1: {problem}"):
        trained(Game, tiny(algo="mappo"))


def test_masks_in_info_are_obeyed_and_remembered():
    watcher = Watcher()
    policy = trained(Nim, tiny(), callbacks=[watcher]).policy()
    assert all((each.masks == (np.arange(3) < each.observations[:, None])).all() for each in watcher.segments)
    with pytest.raises(paceline.InputError, match="action_mask"):
        policy.act(5)


def test_an_environment_may_use_up_its_options():
    class Pops(Crowd):
        def reset(self, seed=None, options=None):
            return super().reset(seed, {"bonus": options.pop("bonus")})

    with paceline.Trainer(Pops, tiny()) as trainer:
        trainer.set_reset_options({"bonus": 100})
        assert trainer.train()["episode_return"] > 100


@pytest.mark.parametrize("algo", ["ippo", "mappo"])
@pytest.mark.parametrize(
    ("name", "policies"),
    [
        ("Foraging-5x5-2p-1f-v3", {"agent"}),
        ("mpe/simple_speaker_listener-v4", {"speaker", "listener"}),
        ("classic/tictactoe-v3", {"player"}),
        ("classic/rps-v2", {"player"}),
    ],
)
def test_published_environments_train_and_evaluate(name, policies, algo):
    trainer = trained(name, tiny(2, algo=algo, num_envs=2, rollout_steps=30))
    assert trainer.metrics["rows"] > 0
    assert set(trainer.evaluate(2).policies) == policies


def test_foraging_pays_each_agent_its_own_entry():
    pytest.importorskip("lbforaging")
    paid = []

    class Ledger(gymnasium.RewardWrapper):
        def reward(self, reward):
            paid.append(list(reward))
            return reward

    with paceline.Sampler(
        lambda: Ledger(gymnasium.make("Foraging-5x5-2p-1f-v3", disable_env_checker=True)), "random"
    ) as sampler:
        paid.clear()
        rollout = sampler.collect(episodes=8)
    found = [
        np.concatenate([each.rewards for each in rollout if each.agent == f"agent_{index}"])
        for index in range(2)
    ]
    assert np.any(paid)
    np.testing.assert_array_equal(np.transpose(found), paid)


def test_a_tuple_of_agents_may_end_one_by_one_and_bring_masks():
    class Pair(gymnasium.Env):
        observation_space = action_space = Tuple([Discrete(4), Discrete(5)])

        def reset(self, seed=None, options=None):
            self.tick = 0
            return (0, 0), {"action_mask": [np.arange(4) == 3, np.arange(5) == 4]}

        def step(self, actions):
            assert self.tick or actions == (3, 4)
            self.tick += 1
            return (self.tick,) * 2, [self.tick == 1, 2], [True, False], self.tick == 3, {}

    with paceline.Sampler(Pair, "random") as sampler:
        found = [(each.agent, each.rewards.tolist(), each.ending) for each in sampler.collect(episodes=1)]
    assert found == [("agent_0", [1], "terminated"), ("agent_1", [2, 2, 2], "truncated")]


def test_knights_and_archers_who_die_train_with_mappo():
    watcher = Watcher()
    config = tiny(2, algo="mappo", num_envs=1, rollout_steps=130, env_args={"spawn_delay": 2})
    trainer = trained("butterfly/knights_archers_zombies-v11", config, callbacks=[watcher])
    assert set(trainer.metrics["policies"]) == {"archer", "knight"}
    first = watcher.episodes[0]
    assert (
        min(
            each.ticks[-1] + 1
            for each in watcher.segments
            if each.ending == "terminated" and each.episode == 0
        )
        < first.length
    )
