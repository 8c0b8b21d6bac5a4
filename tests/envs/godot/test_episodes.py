"""What a game's messages become, and what the game is sent."""

import os
from contextlib import nullcontext

import numpy as np
import pytest
from gymnasium import spaces

import paceline
from tests.probes import collect, small


def told(segment):
    """The (episode, step) of each observation, the closing one last, and how the segment ended."""
    rows = [*segment.observations["obs"], segment.final_observation["obs"]]
    return [(int(row[1]), int(row[2])) for row in rows], segment.ending


def train(build, out=None, steps=24, **settings):
    with paceline.Trainer(
        build.name, small(num_envs=None, rollout_steps=6, steps=steps, **settings), out
    ) as trainer:
        trainer.train()
    return trainer


@pytest.mark.parametrize("flags", [{}, {"old": True}, {"frames": "split"}, {"frames": "joined"}], ids=str)
def test_each_agent_has_episodes_of_its_own_after_one_reset(build, flags):
    segments = collect(build.name, steps=6, env_args=flags)
    assert [(each.env, each.rewards.tolist(), each.ending) for each in segments] == [
        *[(0, [1, 1], "terminated")] * 3,
        *[(1, [1, 1, 1], "terminated")] * 2,
    ]
    assert [told(each)[0][0] for each in segments] == [(1, 0), (2, 0), (3, 0), (1, 0), (2, 0)]
    assert build.kinds() == ["handshake", "env_info", "reset", *["action"] * 6, "close"]
    assert build.logs()[0][1] == {"type": "handshake", "major_version": "0", "minor_version": "7"}


@pytest.mark.parametrize("autoreset", [True, False])
@pytest.mark.parametrize(
    ("tells", "last", "ending"),
    [
        ([], 1, "terminated"),
        (["final"], 2, "terminated"),
        (["truncated"], 1, "truncated"),
        (["truncated", "final"], 2, "truncated"),
    ],
)
def test_an_episode_never_closes_with_the_next_ones_observation(build, autoreset, tells, last, ending):
    first = collect(build.name, episodes=2, env_args={"tells": tells, "autoreset": autoreset})[0]
    assert told(first) == ([(1, 0), (1, 1), (1, last)], ending)


def test_a_stack_of_frames_begins_anew_after_done(build):
    policy = train(build, frame_stack=2).policy()
    second = collect(build.name, policy, steps=4)[1]
    assert second.observations["obs"][:, :, 1:].tolist() == [[[2, 0], [2, 0]], [[2, 0], [2, 1]]]


def test_without_autoreset_an_agent_that_is_done_gets_zeros_until_all_are(build):
    flags = {"autoreset": False, "waits": True, "lengths": [1, 3]}
    segments = collect(build.name, lambda _: {"turn": 2, "push": [0.5]}, episodes=2, env_args=flags)
    assert [(each.agent, len(each.rewards)) for each in segments] == [
        ("shared_policy_0", 1),
        ("shared_policy_1", 3),
    ] * 2
    assert build.kinds()[2:-1] == ["reset", "action", "action", "action"] * 2
    played, zeros = {"turn": 2, "push": [0.5]}, {"turn": 0, "push": [0.0]}
    assert [each["action"] for each in build.logs()[0][4:7]] == [[played, played], *[[zeros, played]] * 2]


def test_a_horizon_resets_the_game_or_is_refused(build):
    flags = {"lengths": [99, 99], "autoreset": False}
    assert told(collect(build.name, episodes=1, horizon=2, env_args=flags)[0]) == (
        [(1, 0), (1, 1), (1, 2)],
        "truncated",
    )
    with pytest.raises(paceline.InputError, match="autoreset=false"):
        collect(build.name, episodes=1, horizon=2)


def test_mixed_actions_keep_the_games_key_order_into_the_saved_policy(build, tmp_path):
    train(build, tmp_path / "run")
    assert list(paceline.load(tmp_path / "run").action_space.items()) == [
        ("turn", spaces.Discrete(3)),
        ("push", spaces.Box(-1, 1, (1,))),
    ]
    actions = [action for message in build.logs()[0][4:-1] for action in message["action"]]
    assert {tuple(action) for action in actions} == {("turn", "push")}
    assert {repr(action["turn"]) for action in actions} == {"0", "1", "2"}
    assert max(abs(push) for action in actions for push in action["push"]) == 1


def test_observations_of_every_kind_arrive_in_their_shapes(build):
    declared = {
        "weapon": {"size": 4.0, "space": "discrete"},
        "map": {"size": [2, 2], "space": "box", "low": 0, "high": 5},
        "camera_2d": {"size": [3, 16, 20], "space": "box"},
    }
    image = np.random.default_rng(0).integers(256, size=(16, 20, 3), dtype=np.uint8)
    seen = {"weapon": 3.0, "map": [1, 2, 3, 4], "camera_2d": image.tobytes().hex()}
    flags = {"also_declares": declared, "also_sees": seen}
    observations = collect(build.name, steps=1, env_args=flags)[0].observations
    assert list(observations) == ["obs", "weapon", "map", "camera_2d"]
    assert (observations["weapon"].tolist(), observations["map"].tolist()) == ([3], [[[1, 2], [3, 4]]])
    np.testing.assert_array_equal(observations["camera_2d"][0], image)


@pytest.mark.parametrize(
    ("pixel", "show_window", "stops"),
    [("000000ff", False, True), ("000100ff", False, False), ("000000ff", True, False)],
)
def test_a_headless_game_whose_image_stays_black_is_stopped(build, pixel, show_window, stops):
    flags = {
        "also_declares": {"camera_2d": {"size": [4, 16, 16], "space": "box"}},
        "also_sees": {"camera_2d": pixel * 256},
        "show_window": show_window,
    }
    with pytest.raises(paceline.EnvError, match=r"black.*show_window=true") if stops else nullcontext():
        assert collect(build.name, steps=210, env_args=flags)


def test_a_bool_is_observed_as_a_number(build):
    flags = {"also_declares": {"on": {"size": [2], "space": "box"}}, "also_sees": {"on": [True, 0.5]}}
    assert collect(build.name, steps=1, env_args=flags)[0].observations["on"].tolist() == [[1, 0.5]]


def test_a_key_for_the_critic_and_a_cost_in_info_reach_training(build):
    secret = {"also_declares": {"secret": {"size": [1], "space": "box"}}, "also_sees": {"secret": [1]}}
    flags = secret | {"info": {"cost": 2}, "lengths": [3, 3], "tells": ["truncated"]}
    trainer = train(build, env_args=flags, critic_keys=["secret"], cost_limit=1)
    assert list(trainer.policy().observation_space) == ["obs"]
    assert trainer.metrics["episode_cost"] == 6


def test_a_mask_in_info_also_holds_for_the_first_step_after_done(build):
    segments = collect(build.name, steps=30, env_args={"info": {"action_mask": [0, 0, 1]}})
    later = [each for each in segments if told(each)[0][0] > (1, 0)]
    assert {turn for each in later for turn in each.actions["turn"].tolist()} == {2}


@pytest.mark.learns
@pytest.mark.parametrize(("flags", "envs", "resets"), [({}, 1, 8), ({"autoreset": True}, 3, 1)], ids=str)
def test_the_games_policy_names_choose_the_policies(build, flags, envs, resets):
    flags = {"policies": ["team1", "wide", "team1"], "lengths": [2, 3, 2], **flags}
    trainer = train(build, steps=23, env_args=flags)
    assert trainer.config.num_envs == envs
    assert {name: each["episode_return"] for name, each in trainer.metrics["policies"].items()} == {
        "team1": 2,
        "wide": 3,
    }
    assert trainer.policy("wide").observation_space["obs"].shape == (4,)
    assert build.kinds().count("reset") == resets + (envs == 1)  # The last update ends with an episode.
    assert {name: each["mean_return"] for name, each in trainer.evaluate(3).policies.items()} == {
        "team1": 2,
        "wide": 3,
    }


@pytest.mark.parametrize("setting", [{"algo": "mappo"}, {"self_play": True}, {"team_reward": True}], ids=str)
def test_settings_that_need_a_shared_episode_train_or_say_so(build, setting):
    trainer = train(build, env_args={"autoreset": False, "games": 2}, **setting)
    assert trainer.metrics["episode_length"] == 3
    with pytest.raises(paceline.InputError, match=r"needs agents that share an episode.*autoreset=false"):
        train(build, **setting)


def test_an_opponent_needs_a_shared_episode(build):
    flags = {"policies": ["a", "b"]}
    result = paceline.evaluate("random", build.name, 2, opponent="random", env_args=flags)
    assert (result.wins, result.losses) == (1, 1)
    with pytest.raises(paceline.InputError, match="An opponent needs agents that share an episode"):
        paceline.evaluate("random", build.name, opponent="random", env_args=flags | {"autoreset": True})


def test_an_agent_that_was_idle_joins_at_the_start_of_an_episode(build):
    with paceline.Sampler(build.name, "random", env_args={"lengths": [3, 5]}) as sampler:
        sampler.collect(episodes=2)
        starts = [told(each)[0][0] for each in sampler.collect(12)]
    assert len(starts) > 4
    assert {step for _, step in starts} == {0}


def test_a_sampler_can_reset_in_the_middle_of_episodes(build):
    with paceline.Sampler(build.name, "random", env_args={"lengths": [9, 9]}) as sampler:
        sampler.collect(2)
        sampler.reset()
        assert [told(each)[0] for each in sampler.collect(1)] == [[(2, 0), (2, 1)]] * 2


def test_several_games_step_at_the_same_time(build, port, tmp_path):
    os.mkfifo(tmp_path / "meeting")
    flags = {"games": 2, "port": port, "meeting": str(tmp_path / "meeting")}
    assert [each.env for each in collect(build.name, steps=1, env_args=flags)] == [0, 1, 2, 3]


def test_reset_options_are_refused(build):
    with pytest.raises(paceline.InputError, match="takes no reset options"):
        paceline.evaluate("random", build.name, 2, reset_options={"level": 2})
