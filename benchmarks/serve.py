"""Measure `paceline serve` while it trains, with clients in this process and the server in another.

throughput  64 WebSocket clients, each with one step in flight.
latency     One client's round trip, over the WebSocket and over HTTP.
soak        Over 1,000 open episodes whose clients die at random, also mid-request. It fails unless
            the server's memory stays flat and every acknowledged step is accounted for.

Clients send JSON with CartPole's spaces and made-up observations, and the server has its default settings.
"""

import argparse
import asyncio
import http.client
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import options, report
from benchmarks.process import RunError

_SPACES = {"observation": {"type": "Box", "shape": [4]}, "action": {"type": "Discrete", "n": 2}}
_PARTS = ("throughput", "latency", "soak")
_CLIENTS = 64
_EPISODE_STEPS = 200
_SOAK_CLIENTS, _EPISODES_EACH = 250, 5  # Over 1,000 stay open while some clients are being born again.
_DEATH_CHANCE = 0.01
_SOAK_TIMEOUT_SECONDS = 5
_FLAT_GROWTH = 0.03


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS, help="which to run (all)")
    parser.add_argument("--soak-seconds", type=float, default=300.0, help="the soak's length (%(default)s)")
    options.add_seconds(parser)
    options.add_repeats(parser, default=3)


def run(args: argparse.Namespace) -> list[dict]:
    runs, rows = [], []
    if "throughput" in args.parts:
        with _serve() as server:
            own = [asyncio.run(_throughput(server, args.seconds)) for _ in range(args.repeats)]
        runs += own
        rows.append([f"steps a second, {_CLIENTS} WebSocket clients", report.cell(own, "steps_per_s")])
        rows.append(["the server's CPU time a step, training included, µs", report.cell(own, "cpu_us")])
    for way, call in (
        {"WebSocket": _socket_caller, "HTTP": _http_caller}.items() if "latency" in args.parts else ()
    ):
        with _serve() as server, call(server) as caller:
            own = [{"way": way} | _latency(caller, args.seconds) for _ in range(args.repeats)]
        runs += own
        rows += [
            [f"a lone client's round trip, {way}, {name}, µs", report.cell(own, name)]
            for name in ("median", "p99")
        ]
    if rows:
        report.print_table(f"Median of {args.repeats}.", ["figure", "value"], rows)
    if "soak" in args.parts:
        with _serve("--episode-timeout", str(_SOAK_TIMEOUT_SECONDS)) as server:
            runs.append(soak := asyncio.run(_soak(server, args.soak_seconds)))
        rows = [
            [name.replace("_", " "), each if isinstance(each, str) else f"{each:,}"]
            for name, each in soak.items()
        ]
        report.print_table(f"A soak of {args.soak_seconds:g} s.", ["figure", "value"], rows)
    return runs


@dataclass(frozen=True)
class _Server:
    process: psutil.Process
    address: str
    run: Path

    def counters(self) -> dict[str, float]:
        with closing(http.client.HTTPConnection(self.address)) as connection:
            connection.request("GET", "/v1/metrics")
            lines = connection.getresponse().read().decode().splitlines()
        samples = (line.removeprefix("paceline_").split() for line in lines if not line.startswith("#"))
        return {name: float(value) for name, value in samples}

    def connect(self):
        from websockets.asyncio.client import connect

        return connect(f"ws://{self.address}/v1/ws", proxy=None, ping_interval=None, open_timeout=60)


@contextmanager
def _serve(*flags: str) -> Iterator[_Server]:
    with tempfile.TemporaryDirectory() as name:
        spaces, run, log = (Path(name, each) for each in ("spaces.json", "run", "log"))
        spaces.write_text(json.dumps(_SPACES))
        command = ["serve", "--spaces", spaces, "--out", run, "--port", "0", "--steps", "1G", *flags]
        with (
            log.open("w") as file,
            subprocess.Popen([sys.executable, "-m", "paceline", *command], stderr=file) as child,
        ):
            try:
                while not (found := re.search(r"http://(\S+)\n", log.read_text())):
                    if child.poll() is not None:
                        raise RunError(f"The server did not start:\n{log.read_text()}")
                    time.sleep(0.1)
                yield _Server(psutil.Process(child.pid), found[1], run)
            finally:
                child.terminate()


def _report() -> dict:
    return {"observation": [round(random.uniform(-1, 1), 6) for _ in range(4)], "reward": random.random()}


def _conversation():
    """Yields one client's requests without end, and is sent their replies."""
    while True:
        episode = (yield "open", None, {})["episode"]
        for _ in range(_EPISODE_STEPS):
            if "action" not in (reply := (yield "step", episode, _report())):
                raise RunError(f"A step was refused: {reply}")
        yield "end", episode, _report() | {"terminated": True}


def _envelope(op: str, episode: str | None, body: object) -> str:
    return json.dumps({"op": op, "episode": episode, "body": body})


async def _throughput(server: _Server, seconds: float) -> dict:
    steps, stopping = 0, False

    async def play() -> None:
        nonlocal steps
        conversation, reply = _conversation(), None
        async with server.connect() as socket:
            while not stopping:
                request = conversation.send(reply)
                await socket.send(_envelope(*request))
                reply = json.loads(await socket.recv())
                steps += request[0] == "step"

    def reading() -> tuple[float, ...]:
        return steps, time.perf_counter(), sum(server.process.cpu_times()[:2]), server.counters()["version"]

    async with asyncio.TaskGroup() as group:
        for _ in range(_CLIENTS):
            group.create_task(play())
        await asyncio.sleep(1)
        before = reading()
        await asyncio.sleep(seconds)
        made, wall, cpu, updates = (now - then for now, then in zip(reading(), before, strict=True))
        stopping = True
    failure = {} if updates else {"error": "No update ran meanwhile."}
    return {"steps_per_s": made / wall, "cpu_us": 1e6 * cpu / made, "updates": updates} | failure


@contextmanager
def _socket_caller(server: _Server):
    """One event loop turn per request: the synchronous client would add two thread switches."""

    async def connect():
        return await server.connect()

    async def call(request: tuple) -> dict:
        await socket.send(_envelope(*request))
        return json.loads(await socket.recv())

    with closing(asyncio.new_event_loop()) as loop:
        socket = loop.run_until_complete(connect())
        yield lambda *request: loop.run_until_complete(call(request))
        loop.run_until_complete(socket.close())


@contextmanager
def _http_caller(server: _Server):
    def call(op: str, episode: str | None, body: dict) -> dict:
        path = f"/v1/episodes/{episode}/{op}" if episode else "/v1/episodes"
        connection.request("POST", path, json.dumps(body).encode())
        return json.loads(connection.getresponse().read())

    with closing(http.client.HTTPConnection(server.address)) as connection:
        yield call


def _latency(call, seconds: float) -> dict:
    conversation, reply, trips, end = _conversation(), None, [], time.perf_counter() + seconds
    while time.perf_counter() < end or len(trips) < 100:
        request, sent = conversation.send(reply), time.perf_counter()
        reply = call(*request)
        if request[0] == "step":
            trips.append(1e6 * (time.perf_counter() - sent))
    return {"median": statistics.median(trips), "p99": statistics.quantiles(trips, n=100)[-1]}


async def _mortal_client(server: _Server, tally: Counter, end: float) -> None:
    """Plays several episodes over one connection until it dies, and is then born again."""
    while time.perf_counter() < end:
        socket, episodes = await server.connect(), []
        while time.perf_counter() < end:
            while len(episodes) < _EPISODES_EACH:
                await socket.send(_envelope("open", None, {}))
                episodes.append(json.loads(await socket.recv())["episode"])
            items = [_report() | {"episode": each, "terminated": random.random() < 0.01} for each in episodes]
            await socket.send(_envelope("steps", None, items))
            if random.random() < _DEATH_CHANCE:
                tally.update(deaths=1, unanswered=sum(not item["terminated"] for item in items))
                break
            replies = json.loads(await socket.recv())
            tally["acknowledged"] += sum("action" in reply for reply in replies)
            tally["refused"] += sum("code" in reply for reply in replies)
            episodes = [each for each, reply in zip(episodes, replies, strict=True) if "action" in reply]
            if random.random() < _DEATH_CHANCE:
                tally["deaths"] += 1
                break
        socket.transport.abort()


async def _soak(server: _Server, seconds: float) -> dict:
    tally, memory, opened, end = Counter(), [], [], time.perf_counter() + seconds
    async with asyncio.TaskGroup() as group:
        for _ in range(_SOAK_CLIENTS):
            group.create_task(_mortal_client(server, tally, end))
        for _ in range(40):
            await asyncio.sleep(seconds / 41)
            memory.append(server.process.memory_info().rss / 1e6)
            opened.append((await asyncio.to_thread(server.counters))["open_episodes"])
    while (counters := server.counters())["open_episodes"] or counters['decisions_by_state{state="queued"}']:
        await asyncio.sleep(0.5)
    await asyncio.sleep(2)  # For the last update.

    updates = [json.loads(line) for line in (server.run / "metrics.jsonl").read_text().splitlines()]
    fates = {
        "trained": sum(update["rows"] for update in updates),
        "waiting_for_a_full_batch": int(counters['decisions_by_state{state="recorded"}']),
        "last_steps_of_dead_clients": int(counters['decisions_by_state{state="abandoned"}']),
    }
    # The first quarter is warm-up: tables and the list of ended episodes grow to their bounds.
    early, late = statistics.median(memory[10:20]), statistics.median(memory[30:])
    result = {"median_open_episodes": int(statistics.median(opened)), **tally, **fates}
    result |= {"MB_in_second_quarter": round(early, 1), "MB_in_last_quarter": round(late, 1)}
    # A request whose client died before the reply may or may not have been read.
    surplus = sum(fates.values()) - tally["acknowledged"]
    if not 0 <= surplus <= tally["unanswered"] or sum(fates.values()) != counters["decisions_total"]:
        return result | {"error": "The steps do not add up."}
    return result | ({"error": "Memory grew."} if late > early * (1 + _FLAT_GROWTH) else {})
