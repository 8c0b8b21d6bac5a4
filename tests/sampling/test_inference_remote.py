import dataclasses
import math
import multiprocessing
import pickle
import threading
from contextlib import contextmanager

import numpy as np
import pytest

from paceline.errors import ClosedError, InputError, PacelineError
from paceline.inference.client import LocalClient
from paceline.inference.server import InferenceServer
from tests.sampling.served import PATIENCE, Wired, assert_same, make_policy, make_request


def obey(pipe):
    """Call what the test says, on the last object that cannot be sent back: a handle's client or a server."""
    target = None
    while True:
        function, *arguments = pipe.recv()
        try:
            if isinstance(function, str):
                pipe.send(getattr(target, function)(*arguments))
            else:
                target = function(*arguments)
                pipe.send(None)
        except Exception as error:
            pipe.send(error)


def serve():
    return InferenceServer(make_policy(), max_wait=math.inf)


class Puppet:
    def __init__(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=obey, args=(theirs,), daemon=True)
        self.process.start()

    def begin(self, *call):
        self._pipe.send(call)

    def result(self):
        assert self._pipe.poll(PATIENCE)
        if isinstance(result := self._pipe.recv(), Exception):
            raise result
        return result

    def __call__(self, *call):
        self.begin(*call)
        return self.result()


@contextmanager
def puppet_process():
    puppet = Puppet()
    try:
        yield puppet
    finally:
        puppet.process.kill()
        puppet.process.join()


@pytest.fixture(scope="module")
def puppet():
    with puppet_process() as puppet:
        yield puppet


def test_a_process_shares_a_batch_with_a_thread(puppet):
    wired, request = Wired(), make_request(0, 3, memory_size=2)
    with InferenceServer(wired.policy, max_wait=math.inf) as server:
        puppet(server.handle().client)
        with server.client() as local:
            future = local.submit(other := make_request(1, 2, memory_size=2))
            assert_same(puppet("decide", request), wired.policy.decide(request))
            assert_same(future.result(PATIENCE), wired.policy.decide(other))
            assert server.stats().batches == 1
            puppet.begin("distribution", request)
            assert_same(local.distribution(request), puppet.result())


def test_a_process_follows_updates_and_can_leave_and_come_back(puppet):
    with serve() as server:
        handle = server.handle()
        for version in range(1, 4):
            puppet(handle.client)
            server.update(policy := make_policy(version))
            np.testing.assert_equal(puppet("act", [1, 2, 3]), policy.act([1, 2, 3]))
            with server.client() as local:
                future = local.submit(make_request(0))
                assert not future.done()
                puppet("close")
                assert future.result(PATIENCE).version == version
            with pytest.raises(ClosedError, match="client has been closed"):
                puppet("act", [1, 2, 3])


def test_errors_reach_the_process_which_goes_on(puppet):
    wired, request = Wired(), make_request(0, memory_size=2)
    with InferenceServer(wired.policy) as server:
        puppet(server.handle().client)
        with pytest.raises(InputError, match="no legal action"):
            puppet("decide", dataclasses.replace(request, masks=np.zeros((1, 4), bool)))
        wired.error = RuntimeError("out of memory")
        with pytest.raises(PacelineError, match=r"(?s)in outputs.*RuntimeError: out of memory"):
            puppet("decide", request)
        wired.error = None
        assert_same(puppet("decide", request), wired.policy.decide(request))


def test_closing_wakes_a_process_and_ends_its_thread(puppet):
    before = set(threading.enumerate())
    with serve() as server, server.client():
        puppet((handle := server.handle()).client)
        puppet.begin("decide", make_request(0))
        server.close()
    with pytest.raises(ClosedError):
        puppet.result()
    with pytest.raises(ClosedError):
        puppet(handle.client)
    assert set(threading.enumerate()) <= before


def test_a_wrong_key_is_turned_away(puppet):
    with serve() as server:
        with pytest.raises(ClosedError):
            puppet(dataclasses.replace(server.handle(), _key=bytes(32)).client)
        assert server.stats().clients == 0


def test_a_dead_process_has_left():
    with serve() as server, puppet_process() as puppet:
        puppet(server.handle().client)
        future = server.client().submit(make_request(0))
        assert not future.done()
        puppet.process.kill()
        assert future.result(PATIENCE).version == 0
        assert server.stats().clients == 1


def test_a_dead_server_wakes_its_callers():
    with puppet_process() as puppet:
        puppet(serve)
        handle = puppet("handle")
        with handle.client() as client, handle.client():
            threading.Timer(0.1, puppet.process.kill).start()
            with pytest.raises(ClosedError, match="its process ended"):
                client.decide(make_request(0))


def test_a_handle_is_small_and_local_at_home():
    with InferenceServer(make_policy(hidden=(256, 256))) as server:
        pickled = pickle.dumps(server.handle())
        assert len(pickled) < 4000
        assert isinstance(pickle.loads(pickled).client(), LocalClient)
