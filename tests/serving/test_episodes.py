"""What the learner gets from the steps that clients report."""

import threading
from contextlib import closing

import numpy as np
import pytest

from tests.serving.harness import LINE, TEAMS, Caller, accounted, served, until


def summary(rollout):
    return [
        (each.agent, each.observations.ravel().tolist(), each.rewards.tolist(), each.ending)
        for each in rollout
    ]


def rows(rollout, policy="default"):
    experience = rollout._data.experiences[policy]
    return experience.rows[experience.decision_rows]


def test_rewards_land_on_the_decisions_that_earned_them():
    with served(batch=4) as (_, caller, spy):
        episode = caller.open()
        first = caller.ok(f"{episode}/step", {"observation": [0]})
        caller.ok(f"{episode}/reward", {"reward": 0.5})
        caller.ok(f"{episode}/reward", {"reward": 0.25})
        second = caller.ok(f"{episode}/step", {"observation": [1], "reward": 1})
        ended = caller.ok(f"{episode}/end", {"observation": [2], "reward": 2, "terminated": True})
        episode = caller.open()
        caller.ok(f"{episode}/step", {"observation": [5]})
        caller.ok(f"{episode}/step", {"observation": [6], "reward": 3})
        caller.ok(f"{episode}/end", {"observation": [7], "reward": 4, "terminated": False})
        rollout = spy.rollout()
        assert spy.update()["episode_return"] == (3.75 + 7) / 2
    assert ended == {"return": 3.75, "length": 2, "finished": True}
    assert summary(rollout) == [
        ("agent", [0, 1], [1.75, 2], "terminated"),
        ("agent", [5, 6], [3, 4], "truncated"),
    ]
    terminated, truncated = rollout
    assert terminated.actions.tolist() == [first["action"], second["action"]]
    assert truncated.final_observation.tolist() == [7]


def test_an_episode_that_outlasts_updates_is_trained_on_as_it_comes():
    with served(batch=8) as (_, caller, spy):
        episode, versions = caller.open(), []
        for step in range(49):
            versions.append(caller.ok(f"{episode}/step", {"observation": [step], "reward": 1})["version"])
        updates = [spy.update() for _ in range(6)]
        seen = [summary(spy.rollout()) for _ in range(6)]
    assert [(each["rows"], each["dropped_rows"]) for each in updates] == [(8, 0)] * 6
    assert seen == [[("agent", list(range(first, first + 8)), [1] * 8, "cut")] for first in range(0, 48, 8)]
    assert versions == sorted(versions)
    assert versions[-1] >= 3


@pytest.mark.parametrize("lag", [0, 2])
def test_a_fast_client_is_held_back_by_a_slow_learner(lag):
    with served(batch=8, config={"max_lag": lag}, max_wait=0.05) as (_, caller, spy):
        spy.gate.clear()
        episode, answered = caller.open(), 0
        while "action" in (reply := caller.post(f"{episode}/step", {"observation": [answered]})):
            answered += 1
        assert (caller.status, reply["code"], caller.headers["Retry-After"]) == (429, "learner_behind", "1")
        assert answered == 1 + 8 * (lag + 1) == accounted(caller.counters())
        assert caller.play(3, training=False)["length"] == 3

        spy.gate.set()
        updates = [spy.update() for _ in range(lag + 1)]
        until(caller, lambda counters: counters["version"] == lag + 1)
        caller.ok(f"{episode}/step", {"observation": [answered]})
    assert [(each["rows"], each["dropped_rows"], each["lag"]) for each in updates] == [
        (8, 0, waited) for waited in range(lag + 1)
    ]


def test_a_held_request_is_answered_when_the_learner_catches_up_and_does_not_expire():
    with (
        served(batch=2, config={"max_lag": 0}) as (server, caller, spy),
        closing(Caller(server.url)) as other,
    ):
        spy.gate.clear()
        caller.play(2)
        episode, replies = caller.open(id="held"), []
        held = threading.Thread(
            target=lambda: replies.append(other.ok(f"{episode}/step", {"observation": [0]}))
        )
        held.start()
        episodes = server._service.batcher.episodes
        until(caller, lambda _: episodes.open["held"].held)
        episodes.open["held"].heard_at -= 1000
        assert not episodes.silent()
        spy.gate.set()
        held.join()
    assert replies[0]["version"] == 1


def test_a_client_that_vanishes_holds_nobody_up_and_its_episode_is_cut():
    with served(batch=6, episode_timeout=1) as (server, caller, spy):
        with closing(Caller(server.url)) as doomed:
            episode = doomed.open()
            for step in range(3):
                doomed.ok(f"{episode}/step", {"observation": [100 + step], "reward": 5})
        assert caller.play(2)["length"] == 2
        counters = until(caller, lambda counters: counters["episodes_total:expired"])
        assert (counters["open_episodes"], counters["decisions_by_state:abandoned"], accounted(counters)) == (
            0,
            1,
            5,
        )
        assert caller.refusal(f"{episode}/step", {"observation": [0]}) == (410, "episode_expired", "episode")
        caller.play(2)
        rollout = spy.rollout()
    assert ("agent", [100, 101], [5, 5], "cut") in summary(rollout)
    assert [each.episode_return for each in rollout.episodes] == [2, 2]


def test_a_retried_request_is_recorded_once():
    with served(batch=2) as (_, caller, spy):
        episode = caller.open()
        for route, body in [
            ("step", {"observation": [0], "seq": 0}),
            ("reward", {"reward": 10, "seq": 1}),
            ("step", {"observation": [1], "reward": 1, "seq": 2.0}),
        ]:
            assert caller.ok(f"{episode}/{route}", body) == caller.ok(f"{episode}/{route}", body)
        assert caller.refusal(f"{episode}/step", {"observation": [0], "seq": 0}) == (
            409,
            "out_of_order",
            "seq",
        )
        end = {"reward": 2, "terminated": True, "seq": 3}
        assert caller.ok(f"{episode}/end", end) == caller.ok(f"{episode}/end", end)
        assert caller.refusal(f"{episode}/end", end | {"seq": 4}) == (409, "episode_finished", "episode")
        assert summary(spy.rollout()) == [("agent", [0, 1], [11, 2], "terminated")]


def test_an_action_that_the_simulator_chose_is_recorded_with_its_own_observation():
    spaces = LINE | {"action": {"type": "Discrete", "n": 1000}}
    with served(spaces, batch=2) as (_, caller, spy):
        episode = caller.open()
        extras = [{"action": 7.0}, {}, {"action": 9, "log_prob": -0.5}, {"deterministic": True}, {}]
        actions = [caller.ok(f"{episode}/step", {"observation": [0], **each})["action"] for each in extras]
        rollouts = [spy.rollout(), spy.rollout()]
    assert (actions[0], actions[2]) == (7, 9)
    assert [action for each in rollouts for action in next(iter(each)).actions] == actions[:4]
    recorded = np.concatenate([rows(each) for each in rollouts])
    assert recorded["no_log_prob"].tolist() == [True, False, False, True]
    assert recorded["external_log_prob"].tolist() == [False, False, True, False]
    assert recorded["log_prob"][2] == -0.5


def test_masks_bind_the_action_and_reach_the_learner():
    with served(LINE | {"action": {"type": "Discrete", "n": 3, "start": 10}}) as (_, caller, spy):
        episode = caller.open()
        for step in range(9):
            mask = [step % 3 == choice for choice in range(3)]
            assert (
                caller.ok(f"{episode}/step", {"observation": 0, "action_mask": mask})["action"]
                == 10 + step % 3
            )
        assert rows(spy.rollout())["log_prob"].tolist() == [0] * 8


def test_evaluation_episodes_are_reported_and_not_trained_on():
    with served(batch=4) as (_, caller, spy):
        episode = caller.open(training=False)
        assert len({caller.ok(f"{episode}/step", {"observation": [1]})["action"] for _ in range(20)}) == 1
        caller.play(3, reward=10, training=False)
        caller.play(5, reward=10, training=False)
        caller.play(4)
        first = spy.update()
        caller.play(4)
        assert "eval_return" not in spy.update()
    assert [first[name] for name in ("eval_return", "eval_length", "episode_return", "env_steps")] == [
        40,
        4,
        4,
        4,
    ]


def test_an_episode_may_end_before_its_first_step():
    with served(batch=2) as (_, caller, spy):
        for body in ({}, {"observation": [0], "reward": 0, "terminated": True}):
            assert caller.ok(f"{caller.open()}/end", body) == {"return": 0, "length": 0, "finished": True}
        caller.play(2)
        assert len(spy.rollout().episodes) == 1


def tick(caller, **by_agent):
    replies = caller.ok(
        "/v1/steps", [{"episode": "e", "agent": name, **each} for name, each in by_agent.items()]
    )
    assert not any("code" in reply for reply in replies), replies
    return replies


def test_agents_come_go_and_respawn():
    with served(TEAMS, batch=4) as (_, caller, spy):
        caller.open(id="e")
        bot, _, boss = tick(
            caller, bot_0={"observation": [0]}, bot_1={"observation": [10]}, boss={"observation": [20]}
        )
        death, _ = tick(
            caller, bot_0={"reward": -1, "terminated": True}, bot_1={"observation": [11], "reward": 1}
        )
        tick(caller, bot_0={"observation": [2]}, boss={"reward": 7})
        tick(caller, bot_1={"observation": [13], "truncated": True}, boss={"observation": [23], "reward": 1})
        ended = caller.ok("/v1/episodes/e/end", {"reward": 100, "terminated": True})
        rollout, metrics = spy.rollout(), spy.update()
    assert (type(bot["action"]), len(boss["action"])) == (int, 2)
    assert death == {"return": -1, "length": 1, "finished": False}
    assert sorted(summary(rollout)) == [
        ("boss", [20, 23], [8, 100], "terminated"),
        ("bot_0", [0], [-1], "terminated"),
        ("bot_0", [2], [100], "terminated"),
        ("bot_1", [10, 11], [1, 0], "truncated"),
    ]
    assert ended == {"return": (108 + 99 + 1) / 3, "length": 4, "finished": True}
    assert (metrics["episode_return"], metrics["env_steps"]) == (ended["return"], 4)
    assert {name: each["rows"] for name, each in metrics["policies"].items()} == {"bot": 4, "boss": 2}


@pytest.mark.parametrize("keep_open", [False, True])
def test_an_episode_ends_with_its_last_agent_unless_it_is_kept_open(keep_open):
    with served(TEAMS) as (_, caller, _):
        caller.open(id="e", keep_open=keep_open)
        tick(caller, bot_0={"observation": [0]})
        assert tick(caller, bot_0={"terminated": True})[0]["finished"] != keep_open
        reply = caller.post("/v1/episodes/e/step", {"agent": "bot_0", "observation": [0]})
        assert ("action" in reply) if keep_open else reply["code"] == "episode_finished"


def test_a_bad_item_spoils_no_other():
    with served(TEAMS, batch=1) as (_, caller, spy):
        caller.open(id="e")
        items = [
            {"episode": "e", "agent": "bot_0", "observation": [0]},
            {"episode": "e", "agent": "bot_0", "observation": [1]},
            {"episode": "e", "agent": "bot_1", "observation": [1, 2]},
            {"episode": "e", "agent": "ghost", "observation": [1]},
            {"episode": "e", "observation": [1]},
            {"episode": "e", "agent": "bot_2"},
            {"episode": "other", "agent": "bot_0", "observation": [1]},
            7,
        ]
        assert [(reply.get("code"), reply.get("field")) for reply in caller.ok("/v1/steps", items)] == [
            (None, None),
            ("duplicate_agent", "agent"),
            ("invalid_value", "observation"),
            ("unknown_agent", "agent"),
            ("missing_field", "agent"),
            ("missing_field", "observation"),
            ("unknown_episode", "episode"),
            ("malformed", None),
        ]
        tick(caller, bot_0={"reward": 3, "terminated": True})
        assert summary(spy.rollout()) == [("bot_0", [0], [3], "terminated")]


def states_of(rollout):
    return rollout._data.experiences["bot"].states[rows(rollout, "bot")["state"]].tolist()


def test_mappo_gets_the_state_of_each_tick():
    spaces = {"bot": LINE, "state": {"type": "Box", "shape": [2]}}
    with served(spaces, batch=2, config={"algo": "mappo"}) as (_, caller, spy):
        episode = caller.open(id="e")
        assert caller.refusal(f"{episode}/step", {"agent": "bot_0", "observation": [0]})[1:] == (
            "missing_field",
            "state",
        )
        for step in range(5):
            tick(caller, bot_0={"observation": [0]}, bot_1={"observation": [0], "state": [step, 1]})
        assert states_of(spy.rollout()) == [[0, 1], [1, 1]] * 2
        assert states_of(spy.rollout()) == [[2, 1], [3, 1]] * 2
        assert spy.update()["rows"] == 4


def test_mappo_joins_the_rosters_observations_where_there_is_no_state():
    config = {"algo": "mappo", "roster": ["bot_0", "bot_1"], "agent_identity": True}
    with served({"bot": LINE}, batch=2, config=config) as (_, caller, spy):
        episode = caller.open(id="e")
        tick(caller, bot_0={"observation": [3]})
        tick(caller, bot_0={"observation": [4]}, bot_1={"observation": [5]})
        assert caller.refusal(f"{episode}/step", {"agent": "bot_2", "observation": [0]})[1] == "unknown_agent"
        caller.ok(f"{episode}/end", {"terminated": True})
        assert states_of(spy.rollout()) == [[3, 1, 0, 0], [4, 1, 5, 1], [4, 1, 5, 1]]


@pytest.mark.parametrize(
    ("spaces", "config", "trained"),
    [
        (TEAMS, {"frozen": {"boss": "random"}}, {"bot"}),
        ({"bot": LINE, "boss": LINE}, {"self_play": True, "pool_share": 1, "pool_every": 1}, {"shared"}),
    ],
)
def test_an_opponent_that_does_not_learn_acts_and_is_not_recorded(spaces, config, trained):
    with served(spaces, batch=4, config=config) as (_, caller, spy):
        caller.open(id="e")
        for _ in range(13):
            tick(caller, bot={"observation": [0]}, boss={"observation": [1]})
        assert [spy.update()["rows"] for _ in range(3)] == [4] * 3
        assert {segment.policy for segment in spy.rollout()} == trained


def test_a_reward_among_named_agents_must_name_one():
    with served() as (_, caller, _):
        episode = caller.open()
        caller.ok(f"{episode}/step", {"agent": "bot_0", "observation": [0]})
        assert caller.refusal(f"{episode}/reward", {"reward": 5}) == (400, "missing_field", "agent")
        assert caller.ok(f"{episode}/end", {"reward": 1, "terminated": True})["return"] == 1


def test_a_name_that_is_no_text_changes_nothing():
    with served() as (_, caller, _):
        step = f"{caller.open()}/step"
        assert caller.refusal(step, {"agent": "bot\ud83d", "observation": [0]})[:2] == (400, "malformed")
        caller.ok(step, {"agent": "bot🙂", "observation": [0]})
