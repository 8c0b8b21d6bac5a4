"""Clients that fall silent, beside clients that do not."""

import gc
import json
import selectors
import socket
import ssl
import sys
import time
import tracemalloc
from contextlib import ExitStack, closing, suppress
from urllib.parse import urlsplit

import pytest
from websockets.sync.client import connect

import paceline
from paceline.runs.folder import RunFolder
from paceline.serving.http import connections as limits
from paceline.serving.http.connections import Phase
from tests.serving.harness import LINE, PATIENCE, Caller, certificate, command, served, until

HEALTH = b"GET /v1/health HTTP/1.1\r\nHost: localhost\r\n\r\n"
UPGRADE = (
    b"GET /v1/ws HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)


def post(length):
    return b"POST /v1/act HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % length


def frame(length):
    """The start of a WebSocket's text message, whose mask of zeros changes nothing."""
    return b"\x81\xff" + length.to_bytes(8) + bytes(4)


@pytest.fixture
def dial():
    """Opens a connection, which lasts until the test ends. With `first`, it has had the reply to that."""
    with ExitStack() as stack:

        def dial(url, first=None):
            address = urlsplit(url)
            opened = stack.enter_context(socket.create_connection((address.hostname, address.port), PATIENCE))
            if first:
                opened.sendall(first)
                reply = b""
                while not reply.endswith(b"\r\n\r\n" if first == UPGRADE else b"}"):
                    more = opened.recv(4096)
                    assert more
                    reply += more
            return opened

        yield dial


@pytest.fixture
def many_files():
    resource = pytest.importorskip("resource")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < 4200:
        pytest.skip("It needs 4,200 open files.")
    resource.setrlimit(resource.RLIMIT_NOFILE, (4200, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def dropped(connections, seconds=PATIENCE, count=None):
    """Those that the server has closed, once there are `count` or the time is over."""
    gone, deadline = [], time.monotonic() + seconds
    with selectors.DefaultSelector() as selector:
        for each in connections:
            selector.register(each, selectors.EVENT_READ)
        while len(gone) < (count or len(connections)) and (
            ready := selector.select(deadline - time.monotonic())
        ):
            for key, _ in ready:
                with suppress(ConnectionError):
                    if key.fileobj.recv(1 << 20):
                        continue
                gone.append(selector.unregister(key.fileobj).fileobj)
    return gone


def socket_of(url):
    return connect(url.replace("http", "ws") + "/v1/ws", proxy=None)


def answers(websocket):
    websocket.send('{"op": "health"}')
    return "version" in json.loads(websocket.recv(PATIENCE))


@pytest.mark.usefixtures("many_files")
def test_with_256_files_it_trains_and_saves_beside_1000_silent_connections(tmp_path, dial):
    run, spaces = tmp_path / "run", tmp_path / "spaces.json"
    spaces.write_text(json.dumps(LINE))
    flags = ["--out", run, "--port", 0, "--num-envs", 1, "--rollout-steps", 4, "--checkpoint-every", 1]
    with (
        command("serve", "--spaces", spaces, *flags, open_files=256) as (process, url),
        closing(Caller(url)) as early,
        closing(Caller(url)) as late,
        socket_of(url) as paused,
    ):
        early.play(4)
        silent = [dial(url) for _ in range(1000)]
        late.play(4)  # It is accepted after all of them.
        accepted = time.monotonic()
        early.play(4)
        until(early, lambda _: 3 in RunFolder(run).versions())
        assert 1000 - 256 < len(dropped(silent, seconds=0)) < 1000
        assert len(dropped(silent, seconds=accepted + 12 - time.monotonic())) == 1000
        assert answers(paused)
        early.play(4)
        until(late, lambda counters: counters["version"] == 4)
        process.terminate()
        log = process.stderr.read()
    assert RunFolder(run).versions()[-1] == 4
    assert log.count("limit on connections") == 1
    assert "Traceback" not in log


@pytest.mark.usefixtures("many_files")
def test_a_run_that_only_answers_makes_room_whatever_the_silence(tmp_path, dial):
    paceline.Server(LINE, out=tmp_path, port=0).close()
    with command("serve", tmp_path, "--port", 0, open_files=128) as (_, url), socket_of(url) as paused:
        for first, then in [(None, HEALTH[:20]), (None, post(9)), (HEALTH, HEALTH[:20]), (HEALTH, b"")]:
            silent = []
            for _ in range(150):
                silent.append(dial(url, first))
                silent[-1].sendall(then)
            dial(url, HEALTH)
            assert len(dropped(silent, seconds=5, count=150 - 64)) >= 150 - 64
        assert answers(paused)


@pytest.mark.usefixtures("many_files")
def test_thousands_of_clients_are_served_where_the_files_allow(dial):
    with paceline.Server(LINE, port=0) as server:
        clients = [dial(server.url, first) for first in (HEALTH, UPGRADE) * 1000]
        assert not dropped(clients, seconds=0)
        for client in clients:
            client.close()


def test_strangers_give_way_before_clients_and_websockets_never_do(dial, monkeypatch):
    monkeypatch.setattr(limits, "_MOST_CONNECTIONS", 3)
    with paceline.Server(LINE, port=0) as server:
        paused, client = dial(server.url, UPGRADE), dial(server.url, HEALTH)
        stranger = dial(server.url, HEALTH.replace(b"localhost", b"elsewhere"))
        second = dial(server.url, UPGRADE)
        assert dropped([paused, client, stranger], count=1) == [stranger]
        third = dial(server.url, UPGRADE)
        assert dropped([paused, client, second], count=1) == [client]
        waiting = dial(server.url)
        waiting.sendall(HEALTH)
        assert not dropped([paused, second, third], seconds=0.3)
        third.close()
        assert waiting.recv(12) == b"HTTP/1.1 200"


def test_a_header_has_its_time_however_it_is_sent(dial, monkeypatch):
    monkeypatch.setitem(limits.TIMEOUTS, Phase.HEADER, 0.5)
    with paceline.Server(LINE, port=0) as server:
        paused, idle, sending = dial(server.url, UPGRADE), dial(server.url, HEALTH), dial(server.url)
        sending.sendall(post(9))
        silent, half, second, drip = (dial(server.url, first) for first in (None, None, HEALTH, None))
        for each in (half, second, drip):
            each.sendall(HEALTH[:-2])
        deadline = time.monotonic() + 5
        with suppress(ConnectionError):
            while not dropped([drip], seconds=0.05):
                assert time.monotonic() < deadline
                drip.sendall(b"a")
        assert len(dropped([silent, half, second], seconds=5)) == 3
        assert not dropped([paused, idle, sending], seconds=0)
        sending.close()


def test_a_tls_handshake_counts_towards_that_time(tmp_path, dial, monkeypatch, caplog):
    monkeypatch.setitem(limits.TIMEOUTS, Phase.HEADER, 1)
    pem, key = certificate(tmp_path)
    context = ssl.create_default_context(cafile=pem)
    with (
        paceline.Server(LINE, port=0, tls_cert=pem, tls_key=key) as server,
        connect(server.url.replace("http", "ws") + "/v1/ws", proxy=None, ssl=context) as paused,
        context.wrap_socket(dial(server.url), server_hostname="127.0.0.1") as finished,
    ):
        silent, half = dial(server.url), dial(server.url)
        half.sendall(b"\x16\x03\x01\x02\x00\x01")
        assert len(dropped([silent, half], seconds=5)) == 2
        assert finished.recv(1) == b""
        assert answers(paused)
    assert not caplog.records


@pytest.fixture
def small_buffers(monkeypatch):
    """A server that buffers 3,200,000 bytes."""
    monkeypatch.setattr(limits, "_BUFFERED_BYTES", 0)
    with served(max_body_bytes=100_000) as (server, caller, _):
        yield server.url, caller


@pytest.mark.parametrize(("first", "start"), [(None, post), (UPGRADE, frame)], ids=["body", "message"])
def test_stalled_requests_share_a_budget(small_buffers, dial, first, start):
    url, caller = small_buffers
    with socket_of(url) as paused:
        assert answers(paused)
        stalled = [dial(url, first) for _ in range(50)]
        for each in stalled:
            each.sendall(start(100_000) + b" " * 99_000)
        assert len(dropped(stalled, count=18)) == 18
        assert caller.ok("/v1/act", {"observation": [0]})["version"] == 0
        assert answers(paused)
        assert len(dropped(stalled, seconds=0)) == 18
        for each in stalled:
            each.close()


def test_the_memory_of_dropped_messages_is_freed(small_buffers, dial):
    url, _ = small_buffers
    stalled = [dial(url, UPGRADE) for _ in range(150)]
    gc.disable()  # As good as true of old objects in a server that does little else.
    tracemalloc.start()
    try:
        for each in stalled:
            each.sendall(frame(100_000) + b" " * 99_000)
            dial(url, HEALTH).close()  # By then the server has read it.
        assert len(dropped(stalled, count=118)) == 118
        assert tracemalloc.get_traced_memory()[0] < 2.5 * 3_200_000
    finally:
        tracemalloc.stop()
        gc.enable()


def test_answered_requests_leave_the_budget(small_buffers, caplog):
    url, caller = small_buffers
    with socket_of(url) as websocket:
        for _ in range(100):
            assert "action" in caller.send("POST", "/v1/act", '{"observation": [0]}'.ljust(99_000))
            websocket.send('{"op": "act", "body": {"observation": [0]}}'.ljust(99_000))
        assert all("action" in websocket.recv(PATIENCE) for _ in range(100))
    assert not caplog.records


def test_requests_that_are_sent_ahead_count_too(small_buffers, dial):
    url, _ = small_buffers
    body = b'{"observation": [0]}'
    with pytest.raises(ConnectionError):
        dial(url).sendall((post(len(body)) + body) * 500_000)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows buffers any reply whole.")
def test_a_large_reply_arrives_whole_unless_nobody_reads_it(dial, monkeypatch, caplog):
    monkeypatch.setattr(limits, "_MOST_CONNECTIONS", 1)
    config = paceline.Config(hidden=(1500, 1500), num_envs=1, rollout_steps=8, epochs=1)
    with paceline.Server(LINE, config, port=0) as server, paceline.Client(server.url, patience=0) as client:
        stalled = dial(server.url)
        stalled.sendall(HEALTH.replace(b"health", b"policy"))
        assert stalled.recv(12) == b"HTTP/1.1 200"
        assert client.policy().value([1]) == server.policy().value([1])
        assert dropped([stalled], seconds=5)
    assert [record.name for record in caplog.records] == ["paceline"]
