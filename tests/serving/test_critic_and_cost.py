"""What a simulator sends besides observations and rewards: the critic's keys, costs and other numbers."""

from contextlib import closing

import pytest

import paceline
from tests.serving.harness import LINE, Caller, command, served

BOX = {"type": "Box", "shape": [1]}
SECRET = LINE | {"observation": {"type": "Dict", "spaces": {"seen": BOX, "secret": BOX}}}


def test_only_training_episodes_need_the_critics_keys(tmp_path):
    with served(SECRET, 2, tmp_path, {"critic_keys": "secret"}) as (server, caller, spy):
        step = caller.open() + "/step"
        assert caller.refusal(step, {"observation": {"seen": [0]}})[2] == "observation"
        for secret in (3, 5, 100):
            caller.ok(step, {"observation": {"seen": [0], "secret": [secret]}})
        spy.update()
        assert server.policy().snapshot.state_statistics.mean.tolist() == [4]
        caller.ok(caller.open(training=False) + "/step", {"observation": {"seen": [0]}})

        observations = [{"seen": [0], "secret": [6]}] * 2
        lists = {"observations": observations, "actions": [0, 0], "log_probs": [-1, -1], "rewards": [0, 0]}
        caller.ok("/v1/trajectories", lists | {"version": 0, "ending": "terminated"})
        spy.update()
        assert server.policy().snapshot.state_statistics.mean.tolist() == [5]
        with paceline.Client(server.url) as client, pytest.raises(paceline.InputError, match="critic_keys"):
            client.local_episode()
    with paceline.Server.resume(tmp_path, port=0, callbacks=[spy]) as resumed:
        assert resumed.policy().snapshot.architecture.state_size == 1
    with command("serve", tmp_path, "--port", "0") as (_, url), closing(Caller(url)) as caller:
        caller.ok(caller.open() + "/step", {"observation": {"seen": [0]}})
        caller.ok("/v1/act", {"observation": {"seen": [0]}})


@pytest.mark.parametrize("frame_stack", [1, 2])
def test_the_client_sends_the_critics_keys_in_training(frame_stack):
    config = {"critic_keys": "secret", "drop_keys": "name", "frame_stack": frame_stack}
    parts = {"seen": BOX, "secret": BOX, "name": BOX}
    with (
        served(LINE | {"observation": {"type": "Dict", "spaces": parts}}, 2, config=config) as (
            server,
            _,
            spy,
        ),
        paceline.Client(server.url) as client,
    ):
        episode = client.episode()
        for secret in (3, 5):
            episode.step({"seen": [0], "secret": [secret], "name": object()})
        episode.end({"seen": [0], "secret": [9]}, terminated=True)
        spy.update()
        assert server.policy().snapshot.state_statistics.mean.tolist() == [4]
        assert client.episode(training=False).step({"seen": [0], "secret": object()}) in (0, 1)


def test_costs_and_other_numbers_come_in_info():
    with served(batch=2, config={"cost_limit": 1, "log_info": "fuel"}) as (_, caller, spy):
        for training in (False, True):
            episode = caller.open(training=training)
            caller.ok(f"{episode}/step", {"observation": [0]})
            caller.ok(f"{episode}/reward", {"reward": 0, "info": {"cost": 1}})
            caller.ok(f"{episode}/step", {"observation": [1], "info": {"cost": 2, "fuel": 9}})
            caller.ok(f"{episode}/end", {"terminated": True, "info": {"cost": 4 * training, "fuel": 7}})
        metrics = spy.update()
        assert (metrics["episode_cost"], metrics["eval_cost"], metrics["info"]) == (7, 3, {"fuel": 8})
        assert metrics["cost_multiplier"] > 0

        lists = {"observations": [[0], [0]], "actions": [0, 0], "log_probs": [-1, -1], "rewards": [0, 0]}
        upload = lists | {"version": 0, "ending": "terminated"}
        assert caller.refusal("/v1/trajectories", upload)[1:] == ("missing_field", "costs")
        caller.ok("/v1/trajectories", upload | {"costs": [1, 1], "earlier_cost": 1})
        assert spy.update()["episode_cost"] == 5
