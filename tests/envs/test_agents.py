"""The environments with several agents that people really have."""

import gymnasium
import numpy as np
import pettingzoo.utils
import pytest
from gymnasium.spaces import Discrete, Tuple

import paceline
from paceline.envs.adapter import RolloutOptions
from paceline.envs.factory import EnvFactory
from tests.games import Crowd, Nim, Relay, Secret, Shifts, TurnCrowd, TurnRelay, Watcher, bits, tiny, trained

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


class Edited(pettingzoo.utils.BaseParallelWrapper):
    """A Parallel environment whose results of these names go through a function."""

    def __init__(self, env, **edits):
        super().__init__(env)
        self.edits = edits

    def reset(self, **keywords):
        return self._edited(["observations", "infos"], self.env.reset(**keywords))

    def step(self, actions):
        return self._edited(
            ["observations", "rewards", "terminations", "truncations", "infos"], self.env.step(actions)
        )

    def _edited(self, names, result):
        return [
            self.edits.get(name, lambda same: same)(each) for name, each in zip(names, result, strict=True)
        ]


class TurnEdited(pettingzoo.utils.BaseWrapper):
    """The same for the attributes of an AEC environment."""

    def __init__(self, env, **edits):
        super().__init__(env)
        self.edits = edits

    def __getattr__(self, name):
        return self.edits.get(name, lambda same: same)(super().__getattr__(name))


def edited(api, **edits):
    return Edited(Relay(), **edits) if api == "parallel" else TurnEdited(TurnRelay(), **edits)


def series(entries):
    return pytest.importorskip("pandas").Series(entries)


def each_entry(edit):
    return lambda values: {agent: edit(value) for agent, value in values.items()}


FORMS = {
    "list": each_entry(lambda value: [value]),
    "array": each_entry(lambda value: np.array([value])),
    "float32": each_entry(np.float32),
    "series": series,
    "further key": lambda values: values | {"common": 0},
}


@pytest.mark.parametrize("api", ["parallel", "aec"])
@pytest.mark.parametrize("form", FORMS)
def test_rewards_and_flags_are_read_in_any_form(form, api):
    edits = dict.fromkeys(["rewards", "terminations", "truncations"], FORMS[form])
    assert outline(edited(api, **edits)) == outline(edited(api))


INFOS = {
    "none": lambda _: None,
    "empty list": lambda _: [],
    "none for each": each_entry(lambda _: None),
    "array for each": each_entry(lambda _: np.arange(3)),
    "series for each": each_entry(series),
    "one series": lambda _: series({"day": 1, "price": 2}),
}


@pytest.mark.parametrize("api", ["parallel", "aec"])
@pytest.mark.parametrize("form", INFOS)
def test_infos_of_any_kind_do_no_harm(form, api):
    assert outline(edited(api, infos=INFOS[form])) == outline(edited(api))


ONLY_LAST = np.arange(3) == 2
MASKS = {
    "series for each": each_entry(lambda _: series({"action_mask": ONLY_LAST, "day": 1})),
    "one for all": lambda _: {"action_mask": ONLY_LAST},
    "by agent in one info": lambda infos: {"action_mask": dict.fromkeys(infos, ONLY_LAST)},
}


@pytest.mark.parametrize("api", ["parallel", "aec"])
@pytest.mark.parametrize("form", MASKS)
def test_a_mask_is_found_wherever_infos_hold_it(form, api):
    with paceline.Sampler(edited(api, infos=MASKS[form]), "random") as sampler:
        assert {action for each in sampler.collect(episodes=3) for action in each.actions} == {2}


def test_one_info_may_turn_training_off_for_all_agents():
    with paceline.Sampler(
        edited("parallel", infos=lambda _: {"training_enabled": False}), "random"
    ) as sampler:
        assert {flag for each in sampler.collect(episodes=1) for flag in each.trainable} == {False}


def as_list(values):
    return list(values.values())


def by_number(values):
    return dict(enumerate(values.values()))


@pytest.mark.parametrize("api", ["parallel", "aec"])
@pytest.mark.parametrize(
    ("name", "edit", "problem"),
    [
        ("rewards", as_list, "rewards must be a dict"),
        ("terminations", lambda _: False, "terminations must be a dict"),
        ("truncations", lambda _: None, "truncations must be a dict"),
        ("infos", as_list, "infos must be a dict"),
        ("rewards", by_number, r"rewards has the keys \[0, 1, 2\], but the agents are \['bot_0'"),
        ("rewards", lambda _: {"__all__": 5}, r"rewards has the keys \['__all__'\], but the agents are"),
        ("truncations", by_number, r"truncations has the keys \[0, 1, 2\], but the agents are \['bot_0'"),
        ("rewards", each_entry(lambda _: np.ones(2)), "'bot_0': reward must be one number"),
        ("rewards", each_entry(lambda _: None), "'bot_0': reward must be numbers, not None"),
        ("terminations", each_entry(lambda _: "False"), "terminated for 'bot_0' must be True or False"),
        ("truncations", each_entry(lambda _: np.zeros(2, bool)), "truncated for 'bot_0' must be True or"),
    ],
)
def test_a_result_that_cannot_be_read_is_named(name, edit, problem, api):
    with pytest.raises(paceline.EnvError, match=rf"Environment 0, episode 0, step \d: .*{problem}"):
        outline(edited(api, **{name: edit}))


def test_observations_in_a_list_and_a_missing_list_of_agents_are_named():
    with pytest.raises(paceline.EnvError, match="observations must be a dict"):
        outline(edited("parallel", observations=as_list))
    with pytest.raises(paceline.EnvError, match="agents must be a list of the agents' names, not None"):
        outline(edited("aec", agents=lambda _: None))


def test_a_flag_for_all_agents_ends_each():
    shifts = {"a": (0, 2, "truncated"), "b": (0, 2, "truncated")}
    env = Edited(Shifts(shifts), truncations=lambda flags: {"__all__": bool(flags)})
    assert outline(env) == outline(Shifts(shifts))


def test_an_agent_that_has_left_may_be_paid_in_an_array():
    env = Edited(Shifts(SHIFTS), rewards=lambda rewards: {"a": np.array([10.0])} | rewards)
    segments, episodes = outline(env)
    assert segments == outline(Shifts(SHIFTS))[0]
    assert episodes[0].returns == {"a": 22, "b": 4}


def test_agents_may_be_listed_in_an_array():
    env = Shifts(SHIFTS)
    env.possible_agents = np.array(env.possible_agents)
    assert outline(env) == outline(Shifts(SHIFTS))


def test_a_time_limit_that_leaves_the_agents_listed_ends_a_converted_game():
    converted = pettingzoo.utils.aec_to_parallel(TurnRelay(risk=0))
    segments, _ = outline(Edited(converted, truncations=each_entry(lambda _: True)))
    assert [(len(rewards), ending) for _, rewards, ending in segments] == [(1, "truncated")] * 6


@pytest.mark.parametrize("game", [Relay, TurnRelay])
def test_max_cycles_cuts_nothing(game):
    def limited():
        env = game()
        env.max_cycles = np.int64(1)
        return env

    assert outline(limited) == outline(game)


@pytest.mark.parametrize("game", [Relay, TurnRelay])
def test_an_environment_that_is_seeded_once_gets_no_later_seed(game):
    seeds = []

    class Noting(game):
        def reset(self, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed)

    adapter = EnvFactory.of(Noting, frame_stack=2).open(range(2), 0)
    adapter.configure(RolloutOptions(seed_once=True))
    for first in (10, 20):
        adapter.reset(np.arange(2), first + np.arange(2), None)
        adapter.receive()
    assert seeds == [10, 11, None, None]


class NeverRemoves(Nim):
    """Its `step(None)` does nothing, so PettingZoo's own loop would not end."""

    def step(self, action):
        if action is not None:
            super().step(action)


class RemovesAtOnce(Nim):
    def step(self, action):
        super().step(action)
        self.agents = self.agents if self.state else []


class AllLeaveTogether(Nim):
    """The first `step(None)` removes everybody."""

    def step(self, action):
        if action is None:
            self.agents, self.terminations = [], {}
        else:
            super().step(action)


class KeepsRewards(Nim):
    """Its `step(None)` leaves the last move's rewards in place."""

    def _clear_rewards(self):
        pass


def wrapped(**arguments):
    return pettingzoo.utils.OrderEnforcingWrapper(pettingzoo.utils.AssertOutOfBoundsWrapper(Nim(**arguments)))


@pytest.mark.timeout(60)
@pytest.mark.parametrize("variant", [NeverRemoves, RemovesAtOnce, AllLeaveTogether, KeepsRewards, wrapped])
def test_loose_turn_based_environments_give_what_a_strict_one_does(variant):
    assert outline(variant(stones=[5])) == outline(Nim(stones=[5]))


def test_agents_that_are_removed_together_keep_their_endings_and_final_observations():
    class Game(AllLeaveTogether):
        def step(self, action):
            super().step(action)
            self.truncations = dict.fromkeys(self.agents, self.state == 3)

    with paceline.Sampler(Game(stones=[5]), lambda _: 0) as sampler:
        rollout = sampler.collect(episodes=1)
    assert [(each.ending, each.final_observation) for each in rollout] == [("truncated", 3)] * 2


def test_the_horizon_keeps_the_ending_of_an_agent_that_waits_for_its_last_turn():
    class Game(TurnRelay):
        def _end_round(self, agents):
            return {agent: agent == "boss" for agent in agents}, dict.fromkeys(agents, False)

    with paceline.Sampler(Game(in_order=True), "random", horizon=4) as sampler:
        endings = {each.agent: each.ending for each in sampler.collect(episodes=1)}
    assert endings == {"bot_0": "truncated", "bot_1": "truncated", "boss": "terminated"}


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


def test_the_final_state_is_taken_while_the_agents_are_all_there():
    class Game(TurnRelay):
        def state(self):
            return np.array([len(self.agents), self.round == self.rounds])

    states = states_of(lambda: Game(risk=0), rollout_steps=20)
    assert {tuple(state) for state in states} == {(3, 0), (3, 1)}


@pytest.mark.parametrize("mistake", [lambda game: game.cion, lambda game: game.agents.state])
def test_a_mistake_in_state_is_refused(mistake):
    class Game(Secret):
        state = mistake

    with pytest.raises(paceline.InputError, match=r"state\(\) raised AttributeError.*'(cion|state)'"):
        trained(Game, tiny(1, algo="mappo"))
    assert trained(Game, tiny(1, algo="ippo")).version == 1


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


class Duo(gymnasium.Env):
    """Two agents play three steps. `flag` and `info` give their values another form."""

    observation_space = action_space = Tuple([Discrete(4), Discrete(4)])

    def __init__(self, flag=bool, info=None):
        self.flag, self.info = flag, info

    def reset(self, seed=None, options=None):
        self.tick = 0
        return (0, 0), self.info

    def step(self, actions):
        self.tick += 1
        return (self.tick,) * 2, [1, 2], self.flag(self.tick == 3), self.flag(False), self.info


DUO = [("agent_0", [1] * 3, "terminated"), ("agent_1", [2] * 3, "terminated")] * 2


def duo(**arguments):
    env = Duo(**arguments)
    env.n_agents = 2
    return env


@pytest.mark.parametrize("flag", [int, lambda flag: [[flag]] * 2, lambda flag: np.full((2, 1), flag)])
@pytest.mark.parametrize("info", [lambda _: None, str, series], ids=["none", "text", "series"])
def test_a_tuple_of_agents_may_give_flags_and_infos_in_any_form(flag, info):
    assert outline(duo(flag=flag, info=info({"day": 1, "price": 2})))[0] == DUO


def test_a_tuple_of_agents_may_give_an_info_for_each():
    infos = [{"action_mask": np.arange(4) == choice} for choice in (1, 3)]
    with paceline.Sampler(duo(info=infos), "random") as sampler:
        assert [each.actions.tolist() for each in sampler.collect(episodes=1)] == [[1] * 3, [3] * 3]


@pytest.mark.parametrize(
    ("flag", "problem"),
    [(lambda flag: {"a": flag}, "terminated for 'agent_0' must be"), (lambda flag: [flag] * 3, "3 entries")],
)
def test_a_tuple_of_agents_with_unreadable_flags_is_named(flag, problem):
    with pytest.raises(paceline.EnvError, match=problem):
        outline(duo(flag=flag))


def test_the_limit_in_a_tuples_spec_cuts_nothing():
    env = duo()
    env.spec = gymnasium.envs.registration.EnvSpec("Duo-v0", max_episode_steps=2)
    assert outline(env)[0] == DUO


@pytest.mark.learns
def test_knights_and_archers_who_die_train_with_mappo():
    watcher = Watcher()
    config = tiny(2, algo="mappo", num_envs=8, rollout_steps=130, env_args={"spawn_delay": 2})
    trainer = trained("butterfly/knights_archers_zombies-v11", config, callbacks=[watcher])
    assert set(trainer.metrics["policies"]) == {"archer", "knight"}
    lengths = {(episode.env, episode.number): episode.length for episode in watcher.episodes}
    assert any(
        segment.ticks[-1] + 1 < lengths.get((segment.env, segment.episode), 0)
        for segment in watcher.segments
        if segment.ending == "terminated"
    )
