"""Who gets which policy, what each critic sees, and self-play."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
from gymnasium.spaces import Discrete

import paceline
from paceline.cli import main
from tests.games import Crowd, Nim, Secret, Shifts, TurnCrowd, Watcher, bits, tiny, trained


class Unlike(Crowd):
    def action_space(self, agent):
        return Discrete(5 if agent == "bot_1" else 2)


def assignments(watcher):
    return {(agent, policy) for episode in watcher.episodes for agent, policy in episode.policies.items()}


@pytest.mark.parametrize(
    ("game", "settings", "policies"),
    [
        (Crowd, {}, ["bot", "bot", "boss"]),
        (Unlike, {}, ["bot_0", "bot_1", "boss"]),
        (Crowd, {"sharing": "none"}, ["bot_0", "bot_1", "boss"]),
        (Crowd, {"sharing": "all"}, ["shared"] * 3),
        (Crowd, {"policy_map": {"bot": "x", "bot_1": "y"}}, ["x", "y", "boss"]),
    ],
)
def test_settings_decide_who_shares_a_policy(game, settings, policies, tmp_path):
    watcher, expected = Watcher(), dict(zip(game().names, policies, strict=True))
    trainer = trained(game, tiny(**settings), tmp_path, callbacks=[watcher])
    assert assignments(watcher) == set(expected.items())
    assert trainer.metrics["policies"].keys() == set(policies)
    assert trainer.metrics["agents"].keys() == expected.keys()
    for agent, policy in expected.items():
        assert bits(paceline.load(tmp_path, agent)) == bits(trainer.policy(policy))


def test_a_mapping_is_asked_once_for_each_agent_of_an_episode_and_then_holds():
    asked, watcher, generator = [], Watcher(), np.random.default_rng(0)

    def mapping(agent, episode):
        asked.append(((*episode, agent), str(generator.choice(["x", "y"]))))
        return asked[-1][1]

    trained(Crowd, tiny(6), policy_map=mapping, policies={"x": None, "y": None}, callbacks=[watcher])
    assert len(asked) == len(dict(asked))
    assert all(dict(asked)[each.env, each.episode, each.agent] == each.policy for each in watcher.segments)


@pytest.mark.parametrize(
    ("game", "settings", "arguments", "message"),
    [
        (Crowd, {"algo": "ppo"}, {}, "ippo or mappo"),
        (Unlike, {"sharing": "all"}, {}, r"'bot_1' has .*Discrete\(5\).*'shared', which 'bot_0' has"),
        (Crowd, {"policy_map": {"bots": "x"}}, {}, "'bots'.*Did you mean"),
        (Crowd, {"frozen": {"bos": "random"}}, {}, "'bos'. Did you mean 'boss'"),
        (Crowd, {"frozen": {"boss": "no/such/run"}}, {}, "no run folder"),
        (Crowd, {"frozen": {"boss": "random", "bot": "random"}}, {}, "nothing to train"),
        (Crowd, {}, {"policy_map": lambda _: "z", "policies": {"x": None}}, r"'bot_0'.*'z'.*\['x'\]"),
        (Crowd, {}, {"policy_map": {"boss": "x"}, "policies": {"x": None}}, r"'bot_0'.*'bot'.*\['x'\]"),
        (Crowd, {}, {"policy_map": lambda _: None}, "'bot_0'.*None"),
        (Crowd, {"roster": ["bot_0", "boss"], "agent_identity": True}, {}, "'bot_1' is not in the roster"),
        ("CartPole-v1", {"self_play": True}, {}, "two agents"),
    ],
)
def test_a_lineup_that_cannot_work_is_refused_with_its_names(game, settings, arguments, message):
    with pytest.raises(paceline.InputError, match=message):
        trained(game, tiny(**settings), **arguments)


def test_a_policy_without_new_rows_skips_its_update():
    shifts = {"early": (0, 99, "truncated"), "late": (50, 99, "truncated")}
    with paceline.Trainer(lambda: Shifts(shifts), tiny()) as trainer:
        before = {name: trainer.policy(name).snapshot.weights["actor.0.weight"] for name in shifts}
        assert trainer.train()["policies"]["late"] == {"rows": 0}
    same = {
        name: (trainer.policy(name).snapshot.weights["actor.0.weight"] == before[name]).all()
        for name in shifts
    }
    assert same == {"early": False, "late": True}


def test_each_step_makes_one_call_for_each_policy():
    sizes = []

    class Counting:
        def decide(self, request):
            sizes.append(len(request))
            return paceline.Response(np.zeros(len(request)))

    shifts = dict.fromkeys(["bot_0", "bot_1", "boss"], (0, 3, "terminated"))
    trained(lambda: Shifts(shifts), tiny(1), policies={"bot": Counting()})
    assert sizes == [2 * 4] * 7


def test_a_scripted_policy_plays_its_script_and_is_not_trained():
    watcher = Watcher()
    arguments = {"policies": {"boss": lambda _: 1}, "postprocess": lambda _: None, "callbacks": [watcher]}
    trainer = trained(TurnCrowd, tiny(), **arguments)
    assert {action for each in watcher.segments if each.policy == "boss" for action in each.actions} == {1}
    assert trainer.metrics["policies"]["boss"].keys() == {"episode_return"}


def test_a_frozen_policy_stays_as_it_was_and_outlives_its_own_run(tmp_path):
    old = trained(Crowd, tiny(algo="mappo", agent_identity=True), tmp_path / "old").policy("bot")
    trained(Crowd, tiny(frozen={"bot": f"{tmp_path / 'old'}#bot"}), tmp_path / "new")
    shutil.rmtree(tmp_path / "old")
    with paceline.Trainer.resume(tmp_path / "new", Crowd, steps=200) as trainer:
        trainer.train()
    assert bits(paceline.load(tmp_path / "new", "bot")) == bits(old)
    assert paceline.load(tmp_path / "new").version == trainer.version


@pytest.mark.learns
@pytest.mark.parametrize("identity", [True, False])
def test_a_shared_policy_can_tell_its_agents_apart_only_with_identities(identity):
    class Roles(Secret):
        def step(self, actions):
            observations, _, *rest = super().step(actions)
            return observations, {agent: agent == f"spy_{action}" for agent, action in actions.items()}, *rest

    config = tiny(20, rollout_steps=16, agent_identity=identity, learning_rate=0.02, gamma=0)
    assert trained(Roles, config).evaluate(1).mean_return == (1 if identity else 0.5)


@pytest.mark.learns
def test_only_mappos_critic_explains_what_only_the_state_shows_and_it_bootstraps_from_the_final_state():
    config = tiny(40, rollout_steps=16, gamma=0.5, learning_rate=0.01)
    ippo, mappo = (trained(Secret, config.replace(algo=algo)) for algo in ("ippo", "mappo"))
    assert ippo.metrics["explained_variance"] < 0.05
    assert mappo.metrics["explained_variance"] > 0.95
    # V(1) = 1 + γ V(1) and V(0) = 0 + γ V(1). From the state before the step, V(0) would be 0.
    values = [mappo.policy().value([0.0], state=[coin], agent="spy_0") for coin in (0, 1)]
    assert values == pytest.approx([1, 2], abs=0.1)
    assert mappo.policy().act([0.0]) in (0, 1)


def test_postprocess_sees_the_other_agents_of_the_episode_as_they_were():
    def take_the_others_rewards(segment, others):
        (other,) = others
        assert (other.env, other.episode) == (segment.env, segment.episode)
        segment.rewards += 10 * other.rewards

    watcher, shifts = Watcher(), dict.fromkeys("ab", (0, 3, "terminated"))
    config = tiny(frozen={"b": "random"})
    trainer = trained(
        lambda: Shifts(shifts), config, postprocess=take_the_others_rewards, callbacks=[watcher]
    )
    assert {reward for each in watcher.segments for reward in each.rewards} == {11}
    assert trainer.metrics["episode_return"] == 3


@pytest.mark.learns
def test_self_play_meets_its_pool_and_learns_only_from_its_own_moves():
    watcher = Watcher()
    config = tiny(12, rollout_steps=20, self_play=True, pool_size=2, pool_every=4, pool_share=0.5)
    trainer = trained(Nim, config, callbacks=[watcher])
    pairings = Counter(tuple(episode.policies.values()) for episode in watcher.episodes)
    assert pairings.keys() == {("player", "player")} | {
        pair for past in ("past/0", "past/1", "past/2") for pair in [("player", past), (past, "player")]
    }
    assert pairings["player", "player"] / pairings.total() == pytest.approx(0.5, abs=0.1)
    assert {segment.policy for segment in watcher.segments} == {"player"}
    assert trainer.metrics["policies"].keys() == {"player", "past"}


def best_move(stones):
    return max(stones % 4 - 1, 0)


@pytest.mark.learns
def test_self_play_learns_nim():
    config = tiny(40, rollout_steps=64, minibatch_size=64, hidden=(16,), self_play=True, learning_rate=0.01)
    policy = trained(Nim, config).policy()
    for stones in (1, 2, 3, 5, 6, 7):
        assert policy.act(stones, action_mask=np.arange(3) < stones) == best_move(stones)


@pytest.mark.parametrize("episodes", [2, 10, 30])
def test_a_match_takes_each_side_equally_often(episodes):
    result = paceline.evaluate(best_move, Nim, episodes, opponent=best_move)  # Whoever begins wins.
    assert (result.wins, result.draws, result.losses) == (episodes / 2, 0, episodes / 2)
    assert result.agents["player_0"]["mean_return"] == 1


def test_a_match_counts_from_the_policys_side():
    result = paceline.evaluate(best_move, Nim, 4, opponent=lambda _: 0)
    assert (result.wins, result.mean_return, result.policies["opponent"]["mean_return"]) == (4, 1, -1)
    assert paceline.evaluate("random", Secret, 4, opponent="random").draws == 4


def evaluated(capsys, *arguments):
    assert main(["eval", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("settings", [{"self_play": True}, {"sharing": "none"}], ids=str)
def test_the_command_plays_a_run_against_random_play_or_another_run(settings, tmp_path, capsys):
    trained("tests.games:Nim", tiny(**settings), tmp_path)
    for opponent in ("random", tmp_path, f"{tmp_path}#player_1"):
        result = evaluated(capsys, tmp_path, "--opponent", opponent, "--episodes", 20)
        assert result["wins"] + result["losses"] == 20
        assert result["mean_return"] == pytest.approx((result["wins"] - result["losses"]) / 20)


def test_the_command_maps_agents_as_a_mapping_function_did(tmp_path, capsys):
    trainer = trained(
        "tests.games:Nim", tiny(), tmp_path, policy_map=lambda agent: ["red", "blue"][int(agent[-1])]
    )
    assert evaluated(capsys, tmp_path)["policies"] == trainer.evaluate(seed=trainer.config.test_seed).policies
    assert bits(paceline.load(tmp_path, "player_1")) == bits(trainer.policy("blue"))


def test_the_command_puts_no_other_policy_in_place_of_a_script(tmp_path, capsys):
    arguments = {"policy_map": lambda agent: agent, "policies": {"player_0": None, "player_1": best_move}}
    trained("tests.games:Nim", tiny(), tmp_path, **arguments)
    assert main(["eval", str(tmp_path)]) == 2
    assert "'player_1'" in capsys.readouterr().err
