"""Acting on the client, recurrence, and the Python client's retries."""

import http.client
import subprocess
import sys
import threading

import numpy as np
import pytest
from gymnasium import spaces

import paceline
from tests.serving.harness import LINE, accounted, served, training, until

UPLOAD = {
    "version": 0,
    "observations": [[0], [1]],
    "actions": [0, 1.0],
    "log_probs": [-0.7, -0.7],
    "rewards": [1, 2],
    "ending": "terminated",
}


@pytest.fixture(scope="module")
def idle():
    with served() as (_, caller, _):
        yield caller


@pytest.mark.parametrize(
    ("change", "code", "field"),
    [
        ({"log_probs": ...}, "missing_field", "log_probs"),
        ({"log_probs": None}, "invalid_value", "log_probs"),
        ({"log_probs": [-1]}, "invalid_value", "log_probs"),
        ({"version": ...}, "missing_field", "version"),
        ({"version": 1}, "unknown_version", "version"),
        ({"actions": [0]}, "invalid_value", "actions"),
        ({"actions": [0, 2]}, "invalid_value", "actions"),
        ({"action_masks": [[1, 1], [1, 0]]}, "invalid_value", "action_masks"),
        ({"ending": "truncated"}, "missing_field", "final_observation"),
    ],
)
def test_an_unfit_trajectory_is_refused(idle, change, code, field):
    body = {name: value for name, value in (UPLOAD | change).items() if value is not ...}
    assert idle.refusal("/v1/trajectories", body) == (400, code, field)
    assert accounted(idle.counters()) == 0


def test_each_upload_is_accepted_or_stale_and_counts_once():
    with served(batch=2, config={"max_lag": 1}) as (_, caller, spy):
        for version in range(2):
            for _ in range(2):
                assert caller.ok("/v1/trajectories", UPLOAD | {"id": version})["status"] == "accepted"
            update = spy.update()
            assert [update[name] for name in ("rows", "lag", "dropped_rows", "episode_return")] == [
                2,
                version,
                0,
                3,
            ]
        until(caller, lambda counters: counters["version"] == 2)
        stale, bad, fresh = caller.ok("/v1/trajectories", [UPLOAD, {}, UPLOAD | {"version": 1.0}])
        assert (stale, bad["code"]) == ({"status": "stale", "version": 2}, "missing_field")
        assert fresh["status"] == "accepted"
        assert spy.update()["env_steps"] == 6


def test_uploads_are_held_back_by_a_slow_learner():
    with served(batch=4, max_wait=0.05) as (_, caller, spy):
        spy.gate.clear()
        caller.ok("/v1/trajectories", [UPLOAD] * 2)
        spy.rollout()
        caller.ok("/v1/trajectories", [UPLOAD] * 2)
        assert caller.refusal("/v1/trajectories", UPLOAD)[:2] == (429, "learner_behind")


def test_the_policy_is_sent_only_when_it_has_changed():
    with served(batch=2) as (server, caller, _), paceline.Client(server.url) as client:
        first = client.policy()
        caller.get("/v1/policy")
        current = {"If-None-Match": caller.headers["ETag"]}
        assert (caller.get("/v1/policy", **current), caller.status) == (b"", 304)
        assert client.policy() is first
        trajectory = paceline.Trajectory(
            observations=[[0], [1]], actions=[0, 1], log_probs=[-0.7] * 2, rewards=[1, 2]
        )
        assert client.upload(trajectory)
        until(caller, lambda counters: counters["version"])
        caller.get("/v1/policy", **current)
        assert (caller.status, caller.headers["Paceline-Version"]) == (200, "1")
        for name, weight in server.policy().snapshot.weights.items():
            assert np.array_equal(client.policy().snapshot.weights[name], weight)


def test_the_onnx_file_is_the_exported_one_and_is_enough_to_train_with(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    with served(batch=16, config={"learning_rate": 0}) as (server, caller, spy):
        content = caller.get("/v1/policy?format=onnx")
        paceline.export(server.policy(), tmp_path / "policy.onnx")
        assert content == (tmp_path / "policy.onnx").read_bytes()
        observations, actions = np.linspace(-9, 9, 16, dtype=np.float32)[:, None], np.arange(16) % 2
        (log_probs,) = runtime.InferenceSession(content).run(
            ["action_log_probs"], {"observation": observations}
        )
        columns = {"observations": observations, "actions": actions, "rewards": actions}
        columns["log_probs"] = log_probs[range(16), actions]
        caller.ok("/v1/trajectories", UPLOAD | {name: each.tolist() for name, each in columns.items()})
        assert spy.update()["rows"] == 16


@pytest.mark.parametrize("way", ["episode", "local_episode"])
def test_both_ways_of_acting_give_the_environments_types_and_the_same_rows(way):
    observation_space = spaces.Dict(position=spaces.Box(-1, 1, (2,)), action_mask=spaces.MultiBinary(3))
    action_space = spaces.Tuple([spaces.Discrete(3), spaces.Box(-0.1, 0.1, (2,))])
    described = {"observation": observation_space, "action": action_space}
    with served(described, batch=5) as (server, _, spy), paceline.Client(server.url) as client:
        episode = client.episode() if way == "episode" else client.local_episode(upload_every=3)
        observation = {"position": np.zeros(2, np.float32), "action_mask": np.array([0, 0, 1], np.int8)}
        for step in range(5):
            observation["position"][0] = step  # One array, changed in place.
            action = episode.step(observation, np.float32(step))
            assert action_space.contains(action)
            assert action[0] == 2
        episode.reward(0.5)
        assert episode.end(observation, 5, terminated=np.False_) == {
            "return": 15.5,
            "length": 5,
            "finished": True,
        }
        segments, update = list(spy.rollout()), spy.update()
    assert np.concatenate([each.rewards for each in segments]).tolist() == [1, 2, 3, 4, 5.5]
    assert np.concatenate([each.observations["position"][:, 0] for each in segments]).tolist() == [
        0,
        1,
        2,
        3,
        4,
    ]
    assert segments[-1].ending == "truncated"
    assert (update["episode_return"], update["episode_length"], update["rows"]) == (15.5, 5, 5)


@pytest.mark.parametrize("way", ["episode", "local_episode"])
def test_frames_are_stacked_within_an_episode(way):
    described = LINE | {"observation": {"type": "Box", "shape": [1, 1], "dtype": "uint8"}}
    with (
        served(described, batch=4, config={"frame_stack": 2}) as (server, _, spy),
        paceline.Client(server.url) as client,
    ):
        for first in (1, 7):
            episode, frames = (
                getattr(client, way)(),
                np.arange(first, first + 3, dtype=np.uint8).reshape(3, 1, 1),
            )
            episode.step(frames[0])
            with pytest.raises(paceline.InputError):
                episode.step([1, 2, 3])
            episode.step(frames[1])
            episode.end(frames[2], terminated=False)
        stacks = spy.rollout()._data.experiences["default"].observations.tolist()
    assert stacks == [[1, 1], [1, 2], [2, 3], [7, 7], [7, 8], [8, 9]]


def test_memory_is_carried_in_episodes_in_act_and_on_the_client():
    pytest.importorskip("torch")
    config = {"recurrent": "lstm", "recurrent_size": 8, "chunk_length": 4, "learning_rate": 0}
    config |= {"normalize_observations": False, "initial_std": 0.6}
    described = LINE | {"action": {"type": "Box", "shape": [1]}}
    with (
        served(described, batch=6, config=config) as (server, caller, spy),
        paceline.Client(server.url) as client,
    ):
        reference = server.policy().episode()
        expected = [reference.act([1.0]).item() for _ in range(4)]
        assert len(set(expected)) == 4
        for _ in range(2):  # The second episode takes the place of the first.
            episode = client.episode(training=False)
            assert [episode.step([1.0]).item() for _ in range(4)] == pytest.approx(expected, abs=1e-7)
            episode.end(terminated=True)
        reply = {}
        for action in expected:
            reply = caller.ok("/v1/act", {"observation": [1], "memory": reply.get("memory")})
            assert reply["action"] == pytest.approx([action], abs=1e-7)
        assert caller.refusal("/v1/act", {"observation": [1], "memory": [0]})[2] == "memory"

        for episode in (client.episode(), client.local_episode(upload_every=3)):
            for step in range(12):
                episode.step([step], 1)
            episode.end([0], 1, terminated=True)
        policy, unseen = server.policy(), 24
        while unseen >= 6:
            experience = spy.rollout()._data.experiences["default"]
            unseen -= experience.steps
            for (
                segment
            ) in experience.segments:  # Each piece starts from the state that its actions came from.
                row = segment["offset"]
                memory = experience.rnn_states[experience.rows["rnn_state"][row]]
                mean, _ = policy.step(experience.observations[row], memory)
                log_prob = -0.5 * ((experience.actions[row] - mean) / 0.6) ** 2 - np.log(
                    0.6 * (2 * np.pi) ** 0.5
                )
                assert experience.rows["log_prob"][row] == pytest.approx(log_prob.item(), abs=1e-5)
                assert memory.any() == (experience.observations[row, 0] > 0)


def test_a_reply_that_is_lost_is_asked_for_again(monkeypatch):
    receive, replies = http.client.HTTPConnection.getresponse, []

    def lose_every_other(connection):
        replies.append(receive(connection))
        if len(replies) % 2:
            raise ConnectionResetError
        return replies[-1]

    with served(batch=4) as (server, _, spy), paceline.Client(server.url) as client:
        monkeypatch.setattr(http.client.HTTPConnection, "getresponse", lose_every_other)
        for episode in (client.local_episode(), client.episode()):
            episode.step([0])
            episode.reward(10)
            episode.step([1], 1)
            assert episode.end([2], 2, terminated=True)["return"] == 13
        assert [segment.rewards.tolist() for segment in spy.rollout()] == [[11, 2]] * 2


def test_the_client_rides_out_a_restart(tmp_path):
    config = paceline.Config(num_envs=1, rollout_steps=4, max_lag=0)
    with training(first := paceline.Server(LINE, config, tmp_path, port=0)):
        client = paceline.Client(first.url)
        episode = client.episode()
        for step in range(10):
            episode.step([step], 1)
    actions = []
    stepping = threading.Thread(target=lambda: actions.extend(episode.step([step], 1) for step in range(6)))
    stepping.start()
    with training(second := paceline.Server.resume(tmp_path)), client:
        stepping.join()
        assert (second.url, len(actions), client.health()["version"]) == (first.url, 6, 3)

    with paceline.Client(first.url, patience=0.05) as client, pytest.raises(paceline.WaitTimeoutError):
        client.health()


def test_a_refusal_is_raised_with_its_code():
    with served() as (server, _, _), paceline.Client(server.url) as client:
        episode = client.episode()
        with pytest.raises(paceline.InputError, match="shape") as caught:
            episode.step([1, 2])
        assert (caught.value.code, caught.value.field) == ("invalid_value", "observation")
        script = (
            f"import paceline, sys; paceline.Client('{server.url}').episode().step([0]); print(*sys.modules)"
        )
        imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert not {"numba", "torch", "starlette"} & set(imported.stdout.split())


def test_arrays_of_bytes_keep_their_shape():
    picture = np.arange(6, dtype=np.uint8).reshape(2, 3)
    space = spaces.Box(0, 255, picture.shape, np.uint8)
    with (
        served({"observation": spaces.Dict(view=space), "action": space}, batch=1) as (server, _, spy),
        paceline.Client(server.url) as client,
    ):
        episode = client.episode()
        for call in (client.act, episode.step):
            with pytest.raises(paceline.InputError, match=r"shape \(3, 2\)"):
                call({"view": picture.T})
        assert space.contains(episode.step({"view": picture}))
        episode.end(terminated=True)
        (segment,) = spy.rollout()
    assert segment.observations["view"].tolist() == [picture.tolist()]
