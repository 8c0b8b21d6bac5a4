"""Rewards and advantages reach the right decisions, however agents come, go and take turns."""

from collections import defaultdict

import numpy as np
import pytest

import paceline
from tests.games import Crowd, Nim, Shifts, TurnCrowd, Watcher, tiny, trained

GAMMA, LAMBDA = 0.9, 0.7


def value(observations):
    return np.sin(np.asarray(observations, np.float64) @ [5, 1, 2])


def naive_targets(history, team=False):
    """Each closed decision's reward, advantage and return under its observation, by a loop per agent."""
    targets, deciding, chains = {}, {}, defaultdict(list)

    def close_decision(agent, next_value):
        if agent in deciding:
            chains[agent].append((*deciding.pop(agent), next_value))

    def close_chain(agent):
        advantage = 0.0
        for observation, reward, next_value in reversed(chains.pop(agent, [])):
            advantage = reward + GAMMA * next_value - value(observation) + GAMMA * LAMBDA * advantage
            targets[tuple(observation)] = reward, advantage, advantage + value(observation)

    for event in history:
        match event:
            case ("due", agent, observation):
                close_decision(agent, value(observation))
                deciding[agent] = [observation, 0]
            case ("paid", rewards):
                for agent, decision in deciding.items():
                    decision[1] += sum(rewards.values()) if team else rewards[agent]
            case ("ended", agent, observation, terminated):
                close_decision(agent, 0.0 if terminated else value(observation))
                close_chain(agent)
            case ("cut",):
                for agent in list(chains):
                    close_chain(agent)
    return targets


def drained_targets(segments, env):
    buffer = paceline.Buffer(env.observation_space(""), env.action_space(""), gamma=GAMMA, gae_lambda=LAMBDA)
    for segment in segments:
        buffer.insert(segment)
    batch = buffer.drain(value=value)
    targets = dict(
        zip(
            map(tuple, batch.observations),
            zip(batch.rewards, batch.advantages, batch.returns, strict=True),
            strict=True,
        )
    )
    assert len(targets) == len(batch), "a decision is there twice"
    return targets


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("game", [Crowd, TurnCrowd])
def test_targets_equal_a_naive_loop_under_random_joining_leaving_turns_and_cuts(game, seed):
    envs, segments = [game(roster=seed % 2) for _ in range(3)], []
    policies = {"bot": "random", "boss": "random"}
    with paceline.Sampler(envs, policies, seed=seed) as sampler:
        envs[0].history.clear()  # Without a roster, it was played to find the agents.
        for steps in np.random.default_rng(seed).integers(1, 12, 20):
            segments += sampler.collect(steps)
            for env in envs:
                env.history.append(("cut",))
    expected = {key: each for env in envs for key, each in naive_targets(env.history).items()}
    found = drained_targets(segments, envs[0])
    assert len(expected) > 200
    assert found.keys() == expected.keys()
    np.testing.assert_allclose([found[key] for key in expected], list(expected.values()), atol=1e-9)


@pytest.mark.parametrize("game", [Crowd, TurnCrowd])
def test_team_reward_pays_the_sum_to_those_present_and_leaves_the_returns_alone(game):
    envs, watcher = [], Watcher()

    def make():
        envs.append(game())
        return envs[-1]

    trained(make, tiny(1, num_envs=1, rollout_steps=200, team_reward=True), callbacks=[watcher])
    history = envs[-1].history
    expected = {key: each[0] for key, each in naive_targets([*history, ("cut",)], team=True).items()}
    assert {key: each[0] for key, each in drained_targets(watcher.segments, envs[0]).items()} == expected
    own = [sum(event[1].values()) for event in history if event[0] == "paid"]
    assert sum(watcher.episodes[0].returns.values()) == sum(own[: watcher.episodes[0].length])


def played(env, policy="random", **options):
    with paceline.Sampler(env, policy, **options) as sampler:
        return sampler.collect(episodes=1)


def test_a_move_that_ends_the_game_pays_the_other_players_last_decision_once():
    rollout = played(Nim(stones=[4]), lambda _: 0)
    assert {each.agent: (each.rewards.tolist(), each.ending) for each in rollout} == {
        "player_0": ([0, -1], "terminated"),
        "player_1": ([0, 1], "terminated"),
    }
    assert rollout.episodes[0].returns == {"player_0": -1, "player_1": 1}


def test_agents_that_leave_and_join_have_segments_of_their_true_lengths_and_no_padding():
    shifts = {"a": (0, 2, "terminated"), "b": (0, 5, "terminated"), "c": (3, 6, "truncated")}
    rollout = played(Shifts(shifts))
    assert {each.agent: each.ticks.tolist() for each in rollout} == {
        "a": [0, 1],
        "b": [0, 1, 2, 3, 4],
        "c": [3, 4, 5],
    }
    assert rollout.episodes[0].episode_return == pytest.approx(10 / 3)
    trainer = trained(lambda: Shifts(shifts), tiny(1, num_envs=1, rollout_steps=6, sharing="all"))
    assert trainer.metrics["rows"] == 10


def test_only_the_truncated_agent_bootstraps_when_both_end_on_one_step():
    env = Shifts({"a": (0, 1, "terminated"), "b": (0, 1, "truncated")})
    buffer = paceline.Buffer(env.observation_space("a"), env.action_space("a"), gamma=0.5)
    for segment in played(env):
        buffer.insert(segment)
    assert buffer.drain(value=lambda ticks: 10 * ticks).returns.tolist() == [1, 1 + 0.5 * 10]


@pytest.mark.parametrize("company", [{}, {"fast": (0, 35, "terminated")}], ids=["alone", "with another"])
def test_an_agent_slower_than_the_rollouts_loses_no_decision_and_no_reward(company):
    watcher, shifts = Watcher(), {"slow": (0, 35, "terminated")} | company
    config = tiny(7, num_envs=1, rollout_steps=5)
    trained(lambda: Shifts(shifts, every={"slow": 7}), config, callbacks=[watcher])
    slow = [each for each in watcher.segments if each.agent == "slow"]
    assert np.concatenate([each.ticks for each in slow]).tolist() == [0, 7, 14, 21, 28]
    assert np.concatenate([each.rewards for each in slow]).tolist() == [7] * 5
    assert sum(line["policies"]["slow"]["rows"] for line in watcher.lines) == 5
    assert {(line["lag"], line["dropped_rows"]) for line in watcher.lines} == {(0, 0)}


@pytest.mark.parametrize("game", [Crowd, TurnCrowd])
def test_the_horizon_truncates_every_agent_that_is_still_there(game):
    with paceline.Sampler(game, "random", num_envs=8, horizon=4) as sampler:
        rollout = sampler.collect(episodes=3)
    assert max(episode.length for episode in rollout.episodes) == 4
    assert {segment.ending for segment in rollout} == {"terminated", "truncated"}


def test_a_player_who_waits_at_the_horizon_bootstraps_from_what_it_would_see_then():
    rollout = played(Nim(stones=[7]), lambda _: 0, horizon=3)
    assert [(each.ending, each.final_observation) for each in rollout] == [("truncated", 4)] * 2
