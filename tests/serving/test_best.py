"""Which version plays an evaluation episode, and which becomes the best checkpoint."""

from contextlib import closing

import pytest

import paceline
from paceline.runs.folder import RunFolder
from tests.games import bits
from tests.serving.harness import LINE, Caller, Spy, served, training, until

STEERING = LINE | {"action": {"type": "Box", "shape": [1], "low": -9, "high": 9}}


def update(caller):
    """Train on one batch, and wait until the new version is served."""
    version = caller.counters()["version"]
    caller.play(4)
    until(caller, lambda counters: counters["version"] > version)


def step(caller, episode, **fields):
    """The version that acts."""
    return caller.ok(f"{episode}/step", {"observation": [0], **fields})["version"]


def end(caller, episode, reward, **fields):
    caller.ok(f"{episode}/end", {"reward": reward, "terminated": True, **fields})


def evaluate(caller, *returns, cost=0, **fields):
    """Play an episode for each return. Returns the versions that acted."""
    versions = []
    for reward in returns:
        episode = caller.open(training=False)
        versions.append(step(caller, episode, **fields))
        end(caller, episode, reward, info={"cost": cost})
    return versions


def test_the_best_is_the_version_that_played_several_good_episodes(tmp_path):
    with served(batch=4, out=tmp_path) as (server, caller, _):
        for version, returns in enumerate([(1, 1, 1), (4, 5, 6), (100,), (100, 100), (9, 2, 2)]):
            assert set(evaluate(caller, *returns)) == {version}
            if version == 1:
                played = server.policy()
            update(caller)
    best = paceline.load(tmp_path, checkpoint="best")
    assert (best.version, bits(best)) == (1, bits(played))

    with (
        training(resumed := paceline.Server.resume(tmp_path, port=0, callbacks=[Spy()])),
        closing(Caller(resumed.url)) as caller,
    ):
        evaluate(caller, 4, 4, 4)
        update(caller)
        assert paceline.load(tmp_path, checkpoint="best").version == 1
        assert evaluate(caller, 7, 7, 7) == [6, 6, 6]  # No update follows these.
    assert paceline.load(tmp_path, checkpoint="best").version == 6


def test_one_version_plays_ten_episodes_in_a_row_however_fast_updates_come(tmp_path):
    versions = []
    with served(batch=4, out=tmp_path) as (_, caller, _):
        for _ in range(12):
            episode = caller.open(training=False)
            versions.append(step(caller, episode))
            update(caller)
            assert step(caller, episode) == versions[-1]
            end(caller, episode, 1)
    assert versions == [0] * 10 + [10] * 2
    assert paceline.load(tmp_path, checkpoint="best").version == 0


def test_versions_that_play_side_by_side_give_their_own_actions():
    with served(batch=4, config={"learning_rate": 0.1}, spaces=STEERING) as (server, caller, _):
        policies, episodes = [], []
        for _ in range(2):
            policies.append(server.policy())
            episodes.append(caller.open(training=False))
            step(caller, episodes[-1])
            evaluate(caller, *[0] * 9)
            update(caller)
        items = [{"episode": each.rpartition("/")[2], "observation": [1]} for each in episodes]
        replies = caller.ok("/v1/steps", items)
    assert replies[0]["action"] != replies[1]["action"]
    assert replies == [{"action": each.act([1]).tolist(), "version": each.version} for each in policies]


def test_a_version_is_not_judged_on_the_episodes_that_end_first(tmp_path):
    with served(batch=4, out=tmp_path) as (_, caller, _):
        evaluate(caller, 2, 2, 2)
        update(caller)
        long = caller.open(training=False)
        step(caller, long)
        evaluate(caller, 3, 3, 3)
        update(caller)
        end(caller, long, -100)
    assert paceline.load(tmp_path, checkpoint="best").version == 0


@pytest.mark.parametrize("fields", [{"action": 1}, {"temperature": 5}, {"cost": 2}], ids=str)
def test_play_that_is_not_the_policys_or_costs_too_much_makes_no_best(fields, tmp_path):
    with served(batch=4, out=tmp_path, config={"cost_limit": 1}) as (_, caller, _):
        evaluate(caller, 1, 1, 1, **fields)
    assert not RunFolder(tmp_path).best_file.exists()
