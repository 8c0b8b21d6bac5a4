"""Refusals, limits, the two encodings, the WebSocket and the OpenAPI description."""

import json
import math
import random
import re
from collections import Counter
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
import pytest
from websockets.exceptions import ConnectionClosedError
from websockets.sync.client import connect

from paceline.serving.protocol import STATUSES
from tests.serving.harness import CARTPOLE, LINE, Caller, accounted, served

RICH = {
    "observation": {
        "type": "Dict",
        "spaces": {
            "position": {"type": "Box", "shape": [2]},
            "room": {"type": "Discrete", "n": 4, "start": 1},
            "action_mask": {"type": "MultiBinary", "n": 3},
        },
    },
    "action": {
        "type": "Dict",
        "spaces": {
            "fire": {"type": "Discrete", "n": 3},
            "turn": {"type": "Box", "shape": [1], "low": -1, "high": 1},
        },
    },
}
SEEN = {"position": [0.5, -1], "room": 3.0, "action_mask": [1, 1, 0]}
DONE = {"fire": 1, "turn": [0.25]}


@pytest.fixture(scope="module")
def shared():
    with served(RICH, batch=10_000, max_body_bytes=5000, max_depth=6, max_items=40) as (server, caller, _):
        yield server, caller


def socket_of(server):
    return connect(server.url.replace("http", "ws") + "/v1/ws", proxy=None)


@pytest.mark.parametrize(
    ("change", "code", "field"),
    [
        ({"observation": SEEN | {"position": [1, 2, 3]}}, "invalid_value", "observation"),
        ({"observation": SEEN | {"position": [1, math.nan]}}, "invalid_value", "observation"),
        ({"observation": SEEN | {"position": [1, 1e39]}}, "invalid_value", "observation"),
        ({"observation": SEEN | {"position": [1, None]}}, "invalid_value", "observation"),
        ({"observation": SEEN | {"room": 2.5}}, "invalid_value", "observation"),
        ({"observation": SEEN | {"room": 0}}, "invalid_value", "observation"),
        ({"observation": [1, 2]}, "invalid_value", "observation"),
        ({"observation": None}, "missing_field", "observation"),
        ({"reward": math.inf}, "invalid_value", "reward"),
        ({"reward": math.nan}, "invalid_value", "reward"),
        ({"reward": None}, "invalid_value", "reward"),  # JavaScript's spelling of NaN.
        ({"reward": "1"}, "invalid_value", "reward"),
        ({"rewards": 1}, "unknown_field", "rewards"),
        ({"action_mask": [0, 0, 0]}, "invalid_value", "action_mask"),
        ({"action_mask": [1, 1]}, "invalid_value", "action_mask"),
        ({"action": DONE | {"fire": 3}}, "invalid_value", "action"),
        ({"action": DONE | {"turn": [1e30]}}, "invalid_value", "action"),
        ({"action": DONE | {"fire": 2}, "log_prob": -1}, "invalid_value", "action"),
        ({"log_prob": -1}, "missing_field", "action"),
        ({"seq": 1.5}, "invalid_value", "seq"),
    ],
)
def test_a_bad_step_names_its_field_and_changes_nothing(shared, change, code, field):
    _, caller = shared
    episode = caller.open()
    caller.ok(f"{episode}/step", {"observation": SEEN})
    before = caller.counters()["decisions_total"]
    assert caller.refusal(f"{episode}/step", {"observation": SEEN, "reward": 100} | change) == (
        400,
        code,
        field,
    )
    assert caller.counters()["decisions_total"] == before
    assert caller.ok(f"{episode}/end", {"reward": 1, "terminated": True})["return"] == 1


@pytest.mark.parametrize(
    ("method", "path", "content", "code"),
    [
        ("POST", "/v1/act", b'{"observation": ', "malformed"),
        ("POST", "/v1/act", b"\xff\xfe\xfd", "malformed"),
        ("POST", "/v1/act", b"[1]", "malformed"),
        ("POST", "/v1/steps", b"{}", "malformed"),
        ("POST", "/v1/act", b"{}", "missing_field"),
        ("POST", "/v1/act", b"[" * 7 + b"]" * 7, "too_deep"),
        ("POST", "/v1/act", b"[" * 2400 + b"]" * 2400, "too_deep"),  # Past the recursion limit of 3.11.
        ("POST", "/v1/act", b" " * 5001, "body_too_large"),
        ("POST", "/v1/act", [b" " * 3000] * 2, "body_too_large"),  # In chunks, with no length.
        ("POST", "/v1/steps", json.dumps([{}] * 41), "too_many_items"),
        ("POST", "/v1/trajectories", json.dumps([{}] * 41), "too_many_items"),
        ("POST", "/v1/act", json.dumps({"observations": [0] * 41}), "too_many_items"),
        ("POST", "/v1/episodes", b'{"id": "a/b"}', "invalid_value"),
        ("POST", "/v1/episodes", b'{"id": "a\\n"}', "invalid_value"),
        ("POST", "/v1/episodes/nobody/end", b"{}", "unknown_episode"),
        ("POST", "/v1/nothing", b"{}", "unknown_route"),
        ("GET", "/v1/act", None, "wrong_method"),
        ("GET", "/v1/policy?format=pickle", None, "invalid_value"),
    ],
)
def test_a_bad_request_gets_its_code(shared, method, path, content, code):
    _, caller = shared
    assert (caller.send(method, path, content)["code"], caller.status) == (code, STATUSES[code])


@pytest.mark.parametrize("content", [None, b"[]", b"\xef\xbb\xbf{}", b'{"id": 3.0}', b'{"id": null}'])
def test_an_episode_opens_as_real_clients_ask(shared, content):
    _, caller = shared
    episode = caller.send("POST", "/v1/episodes", content)["episode"]
    assert caller.ok(f"/v1/episodes/{episode}/step", {"observation": SEEN})["action"]["fire"] in (0, 1)


def test_a_plain_vector_is_checked_like_any_observation():
    with served(CARTPOLE) as (_, caller, _):
        for number in (math.nan, math.inf, -1e39, 10**400, None, "1", [1], {}):
            body = {"observation": [0.5, 1, number, 2]}
            assert caller.refusal(f"{caller.open()}/step", body) == (400, "invalid_value", "observation")


def test_limits_on_episodes_and_agents():
    with served(max_episodes=2, max_episode_steps=3, max_agents=2) as (_, caller, _):
        first, second = caller.open(id="first"), caller.open()
        assert caller.refusal("/v1/episodes", {"id": "first"}) == (409, "episode_exists", "id")
        assert caller.refusal("/v1/episodes", {}) == (429, "too_many_episodes", None)
        assert caller.headers["Retry-After"] == "1"
        for _ in range(3):
            caller.ok(f"{first}/step", {"observation": [0]})
        assert caller.refusal(f"{first}/step", {"observation": [0]})[1] == "episode_too_long"
        assert caller.ok(f"{first}/end", {"observation": [0]})["length"] == 3
        caller.open(id="first")
        for agent in "ab":
            caller.ok(f"{second}/reward", {"agent": agent, "reward": 1})
        assert caller.refusal(f"{second}/step", {"agent": "c", "observation": [0]})[1] == "too_many_agents"


def test_act_gives_the_policys_actions_for_one_observation_or_many(shared):
    server, caller = shared
    observations = [
        SEEN | {"position": [index, -index], "action_mask": [index % 2, 1, 1]} for index in range(5)
    ]
    expected = [server.policy().act(each) for each in observations]
    plain = [{"fire": each["fire"], "turn": each["turn"].tolist()} for each in expected]
    assert caller.ok("/v1/act", {"observations": observations}) == {"version": 0, "actions": plain}
    assert caller.ok("/v1/act", {"observation": observations[3]}) == {"version": 0, "action": plain[3]}
    sampled = caller.ok("/v1/act", {"observations": [SEEN] * 40, "deterministic": False})["actions"]
    assert {each["fire"] for each in sampled} == {0, 1}
    assert caller.ok("/v1/act", {"observation": SEEN, "action_mask": [0, 0, 1]})["action"]["fire"] == 2
    assert caller.refusal("/v1/act", {"observations": [SEEN], "action_masks": []})[2] == "action_masks"


def test_messagepack_and_the_websocket_give_the_same_answers(shared):
    server, caller = shared
    body = {"observation": SEEN}
    expected = caller.ok("/v1/act", body)
    packed = caller.send(
        "POST", "/v1/act", msgspec.msgpack.encode(body), {"Content-Type": "application/msgpack"}
    )
    assert msgspec.msgpack.decode(packed) == expected
    with socket_of(server) as socket:
        for encode, decode in ((json.dumps, json.loads), (msgspec.msgpack.encode, msgspec.msgpack.decode)):
            messages = [
                {"op": "open", "body": {"id": "socket", "training": False}},
                {"op": "step", "episode": "socket", "body": body},
                {"op": "step", "episode": "socket", "body": {"observation": 1}},
                {"op": "stpe"},
                {"op": "end", "episode": "socket", "body": {"reward": 2, "terminated": True}},
            ]
            for message in messages:
                socket.send(encode(message))
            opened, acted, bad, unknown, ended = (decode(socket.recv(60)) for _ in messages)
            assert (opened, acted, ended["return"]) == ({"episode": "socket"}, expected, 2)
            assert (bad["code"], bad["field"], unknown["code"]) == (
                "invalid_value",
                "observation",
                "unknown_route",
            )
        socket.send(" " * 5001)
        with pytest.raises(ConnectionClosedError, match="1009"):
            socket.recv(60)


def test_bytes_stand_for_an_array_in_messagepack():
    spaces = LINE | {"observation": {"type": "Box", "shape": [2, 3], "dtype": "uint8"}}
    with served(spaces, batch=1) as (_, caller, spy):
        path, headers = (
            f"{caller.open()}/step",
            {"Content-Type": "application/msgpack", "Accept": "application/json"},
        )
        for size in (5, 6, 6):
            reply = caller.send(
                "POST", path, msgspec.msgpack.encode({"observation": bytes(range(size))}), headers
            )
            assert reply.get("field") == (None if size == 6 else "observation")
        assert np.array_equal(next(iter(spy.rollout())).observations, [[[0, 1, 2], [3, 4, 5]]])


def test_the_descriptions_cover_every_route_and_code(shared):
    server, caller = shared
    api = caller.get("/v1/openapi.json")
    routes = server._listener._server.config.app.args[0]._router.routes
    assert set(api["paths"]) == {route.path for route in routes}
    assert set(re.findall(r"#/components/schemas/(\w+)", json.dumps(api))) <= set(
        api["components"]["schemas"]
    )
    assert api["components"]["schemas"]["Step"]["required"] == ["observation"]
    page = (Path(__file__).parents[2] / "docs" / "protocol.md").read_text(encoding="utf-8")
    assert dict(re.findall(r"^\| `(\w+)` \| (\d{3}) \|", page, re.MULTILINE)) == {
        code: str(status) for code, status in STATUSES.items()
    }
    assert all(path in page for path in api["paths"])


def test_openapi_declares_every_status_and_header_that_is_sent():
    common = {"date", "content-length", "content-type", "x-content-type-options"}
    with (
        served(token="secret", max_episodes=1) as (server, stranger, _),
        closing(Caller(server.url, {"Authorization": "Bearer secret"})) as caller,
    ):
        paths = caller.get("/v1/openapi.json")["paths"]

        def check(who, method, path, status, **headers):
            who.send(method.upper(), path, None, headers)
            assert who.status == status
            declared = paths[path][method]["responses"][str(status)].get("headers", {})
            assert set(map(str.lower, who.headers)) - common == set(map(str.lower, declared))

        check(stranger, "get", "/v1/health", 401)
        check(caller, "post", "/v1/episodes", 200)
        check(caller, "post", "/v1/episodes", 429)
        check(caller, "get", "/v1/policy", 200)
        check(caller, "get", "/v1/policy", 304, **{"If-None-Match": caller.headers["ETag"]})
    assert {"101", "4XX", "500"} == set(paths.pop("/v1/ws")["get"]["responses"])
    for (operation,) in (path.values() for path in paths.values()):
        for status in STATUSES.values():
            assert {str(status), f"{status // 100}XX"} & set(operation["responses"])
        assert "Retry-After" in operation["responses"]["503"]["headers"]


ODD = [
    None,
    True,
    0,
    -1,
    3.0,
    2.5,
    1e15,
    -3e38,
    1e308,
    2**63,
    math.nan,
    math.inf,
    "",
    "a",
    "\x00\n",
    "é" * 200,
    [],
    {},
]
ODD += [[[]], [1, [2]], [None], ["a"], {"a": 1}, [0.5, 0.5], [0, 0, 1], SEEN, DONE]


def mutated(value, generator, odd):
    """The value with about one part in twelve replaced, left out or repeated."""
    if generator.random() < 0.03:
        return generator.choice(odd)
    if isinstance(value, dict):
        return {
            key: mutated(each, generator, odd) for key, each in value.items() if generator.random() > 0.03
        }
    if isinstance(value, list):
        counts = generator.choices((0, 1, 2), (1, 40, 1), k=len(value))
        return [
            mutated(each, generator, odd) for each, n in zip(value, counts, strict=True) for _ in range(n)
        ]
    return value


def sound_body(op, generator, version):
    def some(**fields):
        return {name: each for name, each in fields.items() if generator.random() < 0.3}

    def who():
        return {
            "agent": generator.choice(["bot_0", "bot_1", "bot_2"]),
            **some(seq=generator.randrange(10**6)),
        }

    def step():
        extras = some(reward=1, deterministic=True, action_mask=[0, 1, 1]) | generator.choice(
            [{}, {}, {"action": DONE}, {"action": DONE, "log_prob": -2}]
        )
        return {"observation": SEEN, "state": [1, 2], **who(), **extras}

    upload = {"observations": [SEEN], "actions": [DONE], "log_probs": [-1], "rewards": [1], "ending": "cut"}
    return {
        "open": lambda: {"id": generator.choice("abc"), **some(training=False, keep_open=True)},
        "step": step,
        "reward": lambda: {"reward": 1, **who()},
        "end": lambda: some(observation=SEEN, reward=1, terminated=True, agent="bot_0"),
        "steps": lambda: [
            generator.choices(
                [step(), who() | {"reward": 1}, who() | {"terminated": True}, {"truncated": True}],
                (16, 2, 1, 1),
            )[0]
            | {"episode": generator.choice("abc")}
            for _ in range(3)
        ],
        "act": lambda: (
            {"agent": "bot_0"}
            | generator.choice(
                [{"observation": SEEN, "memory": []}, {"observations": [SEEN], "rnn_states": [[]]}]
            )
        ),
        "upload": lambda: (
            upload
            | {"agent": "bot_0", "version": version, "final_observation": SEEN, "states": [[1, 2], [3, 4]]}
        ),
    }[op]()


def test_a_fuzz_of_every_route_finds_no_server_error(caplog):
    generator, version, statuses = random.Random(0), 0, []
    accepted = Counter()
    spaces = {"bot": RICH, "state": {"type": "Box", "shape": [2]}}
    routes = {"open": "episodes", "steps": "steps", "act": "act", "upload": "trajectories"}
    with (
        served(spaces, batch=16, config={"algo": "mappo"}) as (server, caller, _),
        socket_of(server) as socket,
    ):
        for _ in range(2500):
            (op,) = generator.choices([*routes, "step", "reward", "end"], (3, 4, 1, 3, 4, 1, 1))
            episode, binary, over_socket = (
                generator.choice("abc"),
                generator.random() < 0.3,
                generator.random() < 0.7,
            )
            body = sound_body(op, generator, version)
            body = {"op": op, "episode": episode, "body": body} if over_socket else body
            body = mutated(
                body,
                generator,
                ODD + ([b"", b"ab", {1: 2}] if binary else ["\ud800", {"\ud800": 1}, 10**400]),
            )
            data = bytearray(msgspec.msgpack.encode(body) if binary else json.dumps(body).encode())
            if generator.random() < 0.1:
                data[generator.randrange(len(data))] = generator.randrange(
                    256 if binary or not over_socket else 128
                )
            if over_socket:
                socket.send(bytes(data) if binary else data.decode())
                reply = (msgspec.msgpack.decode if binary else json.loads)(socket.recv(60))
            else:
                headers = {
                    "Content-Type": "application/msgpack" if binary else "text/plain",
                    "Accept": "application/json",
                }
                reply = caller.send(
                    "POST", f"/v1/{routes.get(op) or f'episodes/{episode}/{op}'}", data, headers
                )
            for each in reply if isinstance(reply, list) else [reply]:
                statuses.append(each["status"] if "code" in each else 200)
                accepted[op] += "code" not in each
                version = each.get("version", version)
        for route in (
            "health",
            "metrics",
            "policy",
            "spaces",
            "openapi.json",
            "ws",
            "episodes/%00/step",
            "%ff",
        ):
            for query in (
                "",
                "?agent=bot_1",
                "?agent=%ff%00&format=",
                "?agent=&agent",
                "?" + "agent=x" * 100,
            ):
                caller.send(generator.choice(["GET", "GET", "GET", "POST", "DELETE"]), f"/v1/{route}{query}")
                statuses.append(caller.status)
        counters = caller.counters()
    assert max(statuses) < 500
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
    assert statuses.count(200) > 500
    assert min(accepted.values()) > 20, accepted  # Else an operation is tried no further than its parser.
    assert version > 10
    assert accounted(counters) == counters["decisions_total"] + counters["uploaded_total:accepted"]
