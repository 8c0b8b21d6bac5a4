"""A mask is used wherever it is sent, and a policy that needs one does not act or learn without it."""

from contextlib import closing

import pytest

import paceline
from tests.serving.harness import LINE, TEAMS, Caller, served

POSITION = {"position": LINE["observation"]}
UNDECLARED = LINE | {"observation": {"type": "Dict", "spaces": POSITION}}
DECLARED = LINE | {
    "observation": {"type": "Dict", "spaces": POSITION | {"action_mask": {"type": "MultiBinary", "n": 2}}}
}
MASK = {"action_mask": [0, 1]}


def upload(observation, **fields):
    steps = {"observations": [observation] * 2, "actions": [1, 1], "log_probs": [0, 0], "rewards": [0, 0]}
    return steps | {"version": 0, "ending": "terminated"} | fields


def check_needs_masks(caller, observation):
    missing = 400, "missing_field", "action_mask"
    for training in (True, False):
        step = caller.open(training=training) + "/step"
        assert caller.refusal(step, {"observation": observation}) == missing
        assert caller.refusal(step, {"observation": observation, "action": 1, "log_prob": -1}) == missing
        assert caller.ok(step, {"observation": observation, "action": 0})["action"] == 0
    assert caller.refusal("/v1/act", {"observation": observation}) == missing
    batch = {"observations": [observation] * 2, "action_masks": [[0, 1], None]}
    assert caller.refusal("/v1/act", batch)[1:] == ("missing_field", "action_masks")


@pytest.mark.parametrize("told_by", ["space", "step", "upload"])
def test_once_training_has_masks_nothing_goes_without(told_by):
    observation = {"position": [0]}
    with served(DECLARED if told_by == "space" else UNDECLARED) as (_, caller, _):
        if told_by == "step":
            caller.ok(caller.open() + "/step", {"observation": observation} | MASK)
        if told_by == "upload":
            caller.ok("/v1/trajectories", upload(observation | MASK))
        check_needs_masks(caller, observation)
        for fields in ({}, {"action_masks": [[0, 1], None]}):
            refusal = caller.refusal("/v1/trajectories", upload(observation, **fields))
            assert refusal[1:] == ("missing_field", "action_masks")


def test_a_saved_policy_that_was_trained_with_masks_needs_them(tmp_path):
    with served(batch=2, out=tmp_path) as (_, caller, spy):
        caller.ok("/v1/trajectories", upload([0], action_masks=[[0, 1]] * 2))
        spy.update()
    with paceline.Server.load(tmp_path, port=0) as server, closing(Caller(server.url)) as caller:
        check_needs_masks(caller, [0])


def test_masks_outside_training_or_for_another_policy_stay_optional():
    with served(TEAMS | {"agents": {"bot": LINE, "boss": LINE}}) as (_, caller, _):
        bot, boss = ({"observation": [0], "agent": agent} for agent in ("bot", "boss"))
        caller.ok("/v1/act", bot | MASK)
        caller.ok(caller.open(training=False) + "/step", bot | MASK)
        caller.ok(caller.open() + "/step", boss | MASK)
        assert caller.ok(caller.open() + "/step", bot)["action"] in (0, 1)


@pytest.mark.parametrize("kind", ["episode", "local_episode"])
def test_the_client_uses_a_mask_that_the_space_does_not_declare(kind):
    with served(UNDECLARED, batch=64) as (server, _, _), paceline.Client(server.url) as client:
        episode = getattr(client, kind)()
        assert {episode.step({"position": [0]} | MASK) for _ in range(30)} == {1}
        with pytest.raises(paceline.InputError, match="action_mask is missing"):
            episode.step({"position": [0]})
