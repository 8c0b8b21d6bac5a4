import dataclasses
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from paceline.errors import ClosedError, InputError, PacelineError
from paceline.inference import batching
from paceline.inference.server import InferenceServer
from paceline.policy.normalizer import Statistics
from paceline.spaces import Layout
from paceline.toolkit.sampler import Sampler
from tests.sampling.served import LAYOUT, PATIENCE, Wired, assert_same, make_policy, make_request


@pytest.fixture
def policy():
    return make_policy()


@pytest.fixture
def server(policy):
    with InferenceServer(policy, max_batch=8, max_wait=math.inf) as server:
        yield server


@pytest.fixture
def wired():
    return Wired()


def test_a_batch_runs_when_every_client_waits(server, policy):
    clients, requests = [server.client() for _ in range(3)], [make_request(seed, 2) for seed in range(3)]
    futures = [client.submit(request) for client, request in zip(clients[:2], requests[:2], strict=True)]
    assert not any(future.done() for future in futures)
    futures.append(clients[2].submit(requests[2]))
    for future, request in zip(futures, requests, strict=True):
        assert_same(future.result(0), policy.decide(request))
    stats = server.stats(reset=True)
    assert (stats.clients, stats.batches, stats.requests, stats.rows, stats.mean_batch) == (3, 1, 3, 6, 6)
    assert 0 < stats.mean_wait_s < stats.longest_wait_s
    assert server.stats().batches == 0


def test_a_batch_runs_when_it_is_full_and_never_splits_a_request(server):
    client, _idle = server.client(), server.client()
    first, second = client.submit(make_request(0, 5)), client.submit(make_request(1, 5))
    assert (first.done(), second.done(), server.stats().largest_batch) == (True, False, 5)
    assert len(client.decide(make_request(2, 20)).actions) == 20
    assert (server.stats().batches, server.stats().largest_batch) == (3, 20)


def test_a_batch_runs_at_its_deadline(policy):
    with InferenceServer(policy, max_wait=0.01) as server, server.client() as client, server.client():
        for seed in range(3):
            assert_same(client.submit(make_request(seed)).result(PATIENCE), policy.decide(make_request(seed)))
        assert server.stats().mean_wait_s >= 0.01


def test_a_lone_client_runs_the_policy_in_its_own_thread(wired):
    with InferenceServer(wired.policy) as server, server.client() as client:
        client.decide(make_request(0, memory_size=client.memory_size))
    assert wired.threads == [threading.current_thread()]


def test_a_request_may_be_reused_and_its_future_cannot_be_cancelled(server, policy):
    client, idle, request = server.client(), server.client(), make_request(0)
    future = client.submit(request)
    request.observations[:] = np.nan
    assert not future.cancel()
    idle.close()
    assert_same(future.result(0), policy.decide(make_request(0)))


def test_each_thread_gets_its_own_answers_and_memory(wired):
    def play(client, first_seed):
        with client:
            for seed in range(first_seed, first_seed + 20 + first_seed // 100):
                request = make_request(seed, 1 + seed % 3, memory_size=2)
                assert_same(client.decide(request), wired.policy.decide(request))

    with (
        InferenceServer(wired.policy, max_batch=12, max_wait=math.inf) as server,
        ThreadPoolExecutor(8) as executor,
    ):
        list(executor.map(play, [server.client() for _ in range(8)], range(0, 800, 100)))
        assert 6 < server.stats().mean_batch <= server.stats().largest_batch <= 12


def test_a_distribution_shares_a_batch_with_actions(server, policy):
    asking, acting, request = server.client(), server.client(), make_request(1, 4)
    request.deterministic[:] = True
    future = acting.submit(make_request(0, 3))
    distribution, best = asking.distribution(request), policy.decide(request).actions
    assert server.stats().batches == 1
    assert_same(future.result(0), policy.decide(make_request(0, 3)))
    np.testing.assert_allclose(np.exp(distribution.log_probs).sum(axis=1), 1, rtol=1e-5)
    np.testing.assert_equal(np.isfinite(distribution.log_probs), request.masks)
    np.testing.assert_equal(distribution.log_probs.argmax(axis=1), best[:, 0])
    np.testing.assert_allclose(distribution.mean, best[:, 1:], rtol=1e-5)


def test_a_client_takes_raw_observations(server, policy, wired):
    mask = [False, True, True, False]
    with server.client() as client:
        np.testing.assert_equal(
            client.act([1, 2, 3], action_mask=mask), policy.act([1, 2, 3], action_mask=mask)
        )
        assert len({client.act([1, 2, 3], False)[1][0] for _ in range(50)}) > 1
    with InferenceServer(wired.policy) as recurrent, recurrent.client() as client:
        np.testing.assert_equal(client.episode().act([1, 2, 3]), policy.act([1, 2, 3]))
        with pytest.raises(InputError, match="recurrent"):
            client.act([1, 2, 3])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observations": np.zeros((1, 4))}, r"observations must have the shape \(1, 3\), not \(1, 4\)"),
        ({"observations": np.zeros(3)}, r"observations must have the shape \(1, 3\), not \(3,\)"),
        ({"observations": [["a", "b", "c"]]}, "observations must be an array of float32"),
        ({"observations": [[0, np.nan, 0]]}, "observation is nan at index 1"),
        ({"masks": np.zeros((1, 4), bool)}, "no legal action"),
        ({"keys": [1, 2]}, "keys must have the shape"),
        ({"memory": [[0, np.inf]]}, "memory holds NaN"),
        (dataclasses.asdict(make_request(0, 0, 2)), "no rows"),
    ],
)
def test_a_bad_request_fails_alone(wired, change, message):
    with InferenceServer(wired.policy, max_wait=math.inf) as server:
        good, request = server.client(), make_request(0, memory_size=2)
        with server.client() as bad:
            future = good.submit(request)
            with pytest.raises(InputError, match=message):
                bad.decide(dataclasses.replace(request, **change))
        assert_same(future.result(0), wired.policy.decide(request))


def test_an_identity_must_be_in_the_roster():
    with InferenceServer(make_policy(roster=("a", "b"), actor_identity=True)) as server:
        client = server.client()
        assert client.act([1, 2, 3], agent="b") is not None
        with pytest.raises(InputError, match="identities must be from 0 to 1"):
            client.decide(dataclasses.replace(make_request(0), identities=[2]))


@pytest.mark.parametrize(
    ("error", "seen_by_others"), [(MemoryError("full"), MemoryError), (KeyboardInterrupt(), PacelineError)]
)
def test_a_failure_of_the_policy_reaches_the_whole_batch_and_the_server_lives(wired, error, seen_by_others):
    with InferenceServer(wired.policy, max_wait=math.inf) as server:
        first, second, request = server.client(), server.client(), make_request(0, memory_size=2)
        wired.error = error
        future = first.submit(request)
        with pytest.raises(type(error)):
            second.decide(request)
        assert isinstance(future.exception(0), seen_by_others)
        wired.error = None
        future = first.submit(request)
        assert_same(second.decide(request), future.result(0))


def test_an_update_during_a_batch_leaves_the_queue_its_old_weights(wired):
    successor, request = Wired(), make_request(0, memory_size=2)
    with InferenceServer(wired.policy, max_wait=math.inf) as server, ThreadPoolExecutor(2) as executor:
        client = server.client()
        wired.proceed.clear()
        running = executor.submit(client.decide, request)
        assert wired.entered.wait(PATIENCE)
        queued = client.submit(request)
        updating = executor.submit(server.update, successor.policy)
        wired.proceed.set()
        updating.result(PATIENCE)
        assert_same(queued.result(0), running.result(PATIENCE))
        client.decide(request)
    assert (len(wired.threads), len(successor.threads)) == (2, 1)


def test_a_callback_may_use_the_server(server):
    client, idle, later = server.client(), server.client(), []

    def go_on(_):
        later.append(client.submit(make_request(1)))
        server.update(make_policy(1))
        later.append(client.submit(make_request(2)))

    client.submit(make_request(0)).add_done_callback(go_on)
    idle.close()
    assert [future.result(PATIENCE).version for future in later] == [0, 1]


def test_a_full_queue_holds_its_callers_back(wired, monkeypatch):
    monkeypatch.setattr(batching, "_MOST_WAITING_REQUESTS", 2)
    request = make_request(0, memory_size=2)
    with InferenceServer(wired.policy, max_wait=math.inf) as server, ThreadPoolExecutor(7) as executor:
        client = server.client()
        wired.proceed.clear()
        calls = [executor.submit(client.decide, request)]
        assert wired.entered.wait(PATIENCE)
        queued = [client.submit(request) for _ in range(2)]
        calls += [executor.submit(client.decide, request) for _ in range(6)]
        wired.proceed.set()
        assert all(call.result(PATIENCE).version == 0 for call in calls + queued)
        assert (server.stats().requests, server.stats().largest_batch) == (9, 2)


def test_bad_weights_leave_the_old_in_place(server, policy):
    snapshot = policy.snapshot
    wider = Layout.of(spaces.Box(-5, 5, (4,)), LAYOUT.action.space)
    refused = {
        "NaN": snapshot.replace(weights={**snapshot.weights, "actor.0.bias": np.full(8, np.nan)}),
        "needs the shape": snapshot.replace(weights={**snapshot.weights, "actor.0.bias": np.zeros(9)}),
        "statistics hold NaN": snapshot.replace(
            observation_statistics=Statistics(1, np.full(3, np.nan), np.ones(3))
        ),
        "statistics need the shape": snapshot.replace(observation_statistics=Statistics.initial(2)),
        "the new one has observations": make_policy(1, wider),
        "memory_size": Wired().policy,
        "architecture": make_policy(1, activation="relu").snapshot,
        "paceline.load": "runs/cartpole",
    }
    for message, offered in refused.items():
        with pytest.raises(InputError, match=message):
            server.update(offered)
    assert server.snapshot is snapshot
    assert_same(server.client().decide(make_request(0)), policy.decide(make_request(0)))


def test_a_sampler_plays_the_same_through_a_client():
    def play(actor):
        with Sampler(env, actor, num_envs=3) as sampler:
            return [(each.actions, each.log_probs, each.versions) for each in sampler.collect(steps=30)]

    env = partial(gymnasium.make, "CartPole-v1")
    policy = make_policy(2, Layout.of(env().observation_space, env().action_space))
    with InferenceServer(policy) as server, server.client() as client:
        np.testing.assert_equal(play(client), play(policy))


def test_a_policy_of_another_size_may_take_over(server):
    server.update(larger := make_policy(3, hidden=(16, 16)))
    assert_same(server.client().decide(make_request(0)), larger.decide(make_request(0)))


@pytest.mark.parametrize("setting", [{"max_batch": 0}, {"max_wait": -1}, {"max_wait": math.nan}])
def test_bad_settings_are_named(policy, setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        InferenceServer(policy, **setting)


def test_closing_ends_every_thread(policy):
    before = set(threading.enumerate())
    with InferenceServer(policy) as server:
        server.handle()
    server.close()
    assert set(threading.enumerate()) <= before
    for call in (server.client, server.handle, lambda: server.update(policy)):
        with pytest.raises(ClosedError):
            call()


class ServerMachine(RuleBasedStateMachine):
    """The model is a queue: it says when each request is answered, and by which version."""

    MAX_BATCH = 6

    def __init__(self):
        super().__init__()
        self.policy = make_policy()
        self.server = InferenceServer(self.policy, max_batch=self.MAX_BATCH, max_wait=math.inf)
        self.clients, self.queue, self.sent, self.closed = [self.server.client()], [], 0, False

    def teardown(self):
        self.server.close()

    def settle(self, everything=False):
        while self.queue and (
            everything
            or sum(len(request) for _, request, _ in self.queue) >= self.MAX_BATCH
            or {client for client, _, _ in self.queue} == set(self.clients)
        ):
            rows = np.cumsum([len(request) for _, request, _ in self.queue])
            for _ in range(max(1, (rows <= self.MAX_BATCH).sum())):
                _, request, future = self.queue.pop(0)
                if np.isnan(request.observations).any():
                    assert isinstance(future.exception(PATIENCE), InputError)
                else:
                    assert_same(future.result(PATIENCE), self.policy.decide(request))

    def strand(self, clients):
        assert all(
            isinstance(future.exception(0), ClosedError) for each, _, future in self.queue if each in clients
        )
        self.queue = [entry for entry in self.queue if entry[0] not in clients]
        self.clients = [client for client in self.clients if client not in clients]
        for client in clients:
            with pytest.raises(ClosedError):
                client.submit(make_request(0))

    @rule()
    def join(self):
        if self.closed:
            with pytest.raises(ClosedError):
                self.server.client()
        else:
            self.clients.append(self.server.client())

    @precondition(lambda self: self.clients)
    @rule(
        asks=st.lists(st.tuples(st.integers(0, 9), st.sampled_from([1, 1, 2, 7]), st.booleans()), max_size=3)
    )
    def ask(self, asks):
        for index, rows, good in asks:
            self.sent += 1
            client, request = self.clients[index % len(self.clients)], make_request(self.sent, rows)
            if not good:
                request.observations[-1, 0] = np.nan
            self.queue.append((client, request, client.submit(request)))
            self.settle()

    @precondition(lambda self: self.clients)
    @rule(index=st.integers(0, 9))
    def leave(self, index):
        client = self.clients[index % len(self.clients)]
        client.close()
        self.strand([client])
        self.settle()

    @precondition(lambda self: not self.closed)
    @rule(bare=st.booleans())
    def update(self, bare):
        successor = make_policy(self.policy.version + 1)
        self.server.update(successor.snapshot if bare else successor)
        assert all(future.done() for _, _, future in self.queue)
        self.settle(everything=True)
        self.policy = successor

    @precondition(lambda self: self.sent > 8 and not self.closed)
    @rule()
    def close(self):
        self.server.close()
        self.closed = True
        self.strand(self.clients)

    @invariant()
    def only_the_models_queue_waits(self):
        assert not any(future.done() for _, _, future in self.queue)
        stats = self.server.stats()
        assert (stats.clients, stats.waiting) == (len(self.clients), len(self.queue))
        assert self.server.snapshot is self.policy.snapshot


TestServerMachine = ServerMachine.TestCase
TestServerMachine.settings = settings(max_examples=60, deadline=None, derandomize=True, database=None)
