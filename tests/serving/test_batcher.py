"""Requests that arrive together."""

import asyncio

import pytest

import paceline
from paceline.serving.protocol import Acted
from paceline.serving.service import Service
from paceline.serving.settings import ServerSettings
from paceline.serving.ticks import ItemRules
from tests.serving.harness import LINE, served


@pytest.fixture
def service():
    """One with no listener, so that a test decides what arrives together."""
    with paceline.Server(LINE, port=0) as server:
        yield Service(ItemRules(server._policies, ServerSettings(), 1), server.config)


def together(*calls):
    async def gather():
        return await asyncio.gather(*calls)

    return asyncio.run(gather())


def test_they_share_a_forward_pass(service, monkeypatch):
    together(*(service.open({"id": number}) for number in range(20)))
    network, batches = service.policies.set.actors["default"], []

    def counted(method):
        return lambda request: batches.append(len(request)) or method(request)

    for name in ("decide", "outputs"):
        monkeypatch.setattr(network, name, counted(getattr(network, name)))
    together(*(service.step({"observation": [0]}, str(number)) for number in range(20)))
    together(*(service.act({"observations": [[0], [1]]}) for _ in range(10)))
    assert batches == [20, 20]


def test_those_of_one_episode_are_ticks_in_order_and_a_retry_is_none(service):
    together(service.open({"id": "e"}))
    first, again, second, ended = together(
        service.step({"observation": [0], "seq": 0}, "e"),
        service.step({"observation": [0], "seq": 0}, "e"),
        service.step({"observation": [1], "seq": 1, "reward": 1}, "e"),
        service.end({"reward": 2, "terminated": True}, "e"),
    )
    assert first is again
    assert isinstance(second, Acted)
    assert (ended.episode_return, ended.length) == (3, 2)


def test_a_policy_that_fails_costs_its_episodes_and_not_the_server(monkeypatch, caplog):
    with served(batch=3) as (server, caller, spy):
        episode = caller.open()
        caller.ok(f"{episode}/step", {"observation": [0]})
        with monkeypatch.context() as patch:
            patch.setattr(server._policies.set.actors["default"], "decide", lambda _: 1 / 0)
            assert caller.refusal(f"{episode}/step", {"observation": [1]})[:2] == (500, "internal")
        assert "ZeroDivisionError" in caplog.text
        assert caller.refusal(f"{episode}/step", {"observation": [1]})[1] == "episode_expired"
        caller.play(2)
        assert spy.update()["rows"] == 3
