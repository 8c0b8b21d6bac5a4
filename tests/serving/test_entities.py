"""Lists of entities and dropped keys over the network."""

import json
from contextlib import closing

import msgspec
import pytest

import paceline
from tests.entities import Foes, foes_at, seen_at
from tests.games import tiny, trained
from tests.serving.harness import LINE, Caller, served

BOX = {"type": "Box", "shape": [2]}
PARTS = {"foes": {"type": "Sequence", "space": BOX}, "name": BOX, "own": LINE["observation"]}
SPACES = LINE | {"observation": {"type": "Dict", "spaces": PARTS}}
READ = {"drop_keys": "name", "max_entities": 3}


@pytest.mark.parametrize("kind", ["episode", "local_episode"])
def test_a_server_learns_from_lists_and_resumes(kind, tmp_path):
    (tmp_path / "spaces.json").write_text(json.dumps(SPACES))
    with served(tmp_path / "spaces.json", 4, tmp_path / "run", READ) as (server, caller, spy):
        described = caller.get("/v1/spaces")["observation"]
        with paceline.Client(server.url) as client:
            episode = getattr(client, kind)()
            for step in range(4):
                episode.step(seen_at(step) | {"name": object()})
            episode.end(seen_at(4), terminated=True)
        (segment,) = spy.rollout()
        spy.update()
    assert [each.tolist() for each in segment.observations["foes"]] == [foes_at(n).tolist() for n in range(4)]
    assert described["spaces"].keys() == {"foes", "own"}
    assert described["spaces"]["foes"]["max_entities"] == 3
    with (
        paceline.Server.resume(tmp_path / "run", port=0, callbacks=[spy]) as server,
        closing(Caller(server.url)) as caller,
    ):
        assert caller.get("/v1/spaces")["observation"] == described


def test_a_served_run_takes_whole_observations_in_both_encodings(tmp_path):
    policy = trained(Foes, tiny(1, **READ), tmp_path).policy()
    seen = [{"foes": foes_at(step).tolist(), "name": "orc", "own": [step]} for step in range(4)]
    actions = list(map(policy.act, seen))
    with paceline.Server.load(tmp_path, port=0) as server, closing(Caller(server.url)) as caller:
        assert caller.ok("/v1/act", {"observations": seen})["actions"] == actions
        assert caller.ok("/v1/act", {"observation": seen[0] | {"foes": {}}})["action"] == actions[0]
        body, headers = (
            msgspec.msgpack.encode({"observations": seen}),
            {"Content-Type": "application/msgpack"},
        )
        assert msgspec.msgpack.decode(caller.send("POST", "/v1/act", body, headers))["actions"] == actions
        refusal = caller.post("/v1/act", {"observation": seen[0] | {"foes": [[0, 0]] * 4}})
    assert (refusal["status"], refusal["field"]) == (400, "observation")
    assert "max_entities is 3" in refusal["error"]


def test_an_empty_list_is_an_observation():
    with served(LINE | {"observation": PARTS["foes"]}, batch=2) as (_, caller, spy):
        episode = caller.open()
        caller.ok(f"{episode}/step", {"observation": []})
        caller.ok(f"{episode}/step", {"observation": [[1, 2]]})
        caller.ok(f"{episode}/end", {"observation": []})
        (segment,) = spy.rollout()
    assert [each.tolist() for each in segment.next_observations] == [[[1, 2]], []]


@pytest.mark.parametrize(
    ("role", "changes", "message"),
    [
        ("observation", {"space": LINE["action"]}, "Sequence of Discrete, but must be one of a Box"),
        ("observation", {"max_entities": 0}, "max_entities must be a whole number"),
        ("observation", {"max_entities": "8"}, "max_entities must be a whole number"),
        ("observation", {"max_entities": 10**12}, "memory"),
        ("observation", {"max_entites": 8}, "Did you mean 'max_entities'"),
        ("observation", {"stack": "yes"}, "stack must be true or false"),
        ("action", {}, "Only an observation may hold a Sequence"),
        ("state", {}, "Only an observation may hold a Sequence"),
    ],
)
def test_a_bad_sequence_in_the_spaces_is_refused(role, changes, message):
    with pytest.raises(paceline.InputError, match=message):
        paceline.Server(LINE | {role: PARTS["foes"] | changes}, port=0)
