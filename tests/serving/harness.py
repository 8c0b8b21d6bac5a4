"""Real servers on loopback, and a caller that knows nothing of Paceline."""

import http.client
import json
import queue
import re
import shutil
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import pytest

import paceline

LINE = {"observation": {"type": "Box", "shape": [1]}, "action": {"type": "Discrete", "n": 2}}
CARTPOLE = {"observation": {"type": "Box", "shape": [4]}, "action": {"type": "Discrete", "n": 2}}
TEAMS = {
    "agents": {"bot": LINE, "boss": LINE | {"action": {"type": "Box", "shape": [2], "low": -1, "high": 1}}}
}
PATIENCE = 90


class Caller:
    """Plain HTTP and JSON. `status` and `headers` are those of the last reply."""

    def __init__(self, url, headers=None):
        self._connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE)
        self._headers = headers or {}

    def send(self, method, path, content=None, headers=None):
        self._connection.request(method, path, content, self._headers | (headers or {}))
        response = self._connection.getresponse()
        self.status, self.headers, content = response.status, response.headers, response.read()
        return json.loads(content) if self.headers.get_content_type() == "application/json" else content

    def get(self, path, **headers):
        return self.send("GET", path, None, headers)

    def post(self, path, body):
        return self.send("POST", path, json.dumps(body))

    def ok(self, path, body):
        reply = self.post(path, body)
        assert self.status == 200, reply
        return reply

    def refusal(self, path, body):
        reply = self.post(path, body)
        assert reply["status"] == self.status
        return self.status, reply["code"], reply["field"]

    def open(self, **options):
        """The path of a new episode."""
        return "/v1/episodes/" + self.ok("/v1/episodes", options)["episode"]

    def play(self, steps, reward=1.0, **options):
        """A whole episode whose observation counts its steps."""
        episode = self.open(**options)
        for step in range(steps):
            self.ok(f"{episode}/step", {"observation": [step], "reward": reward if step else 0})
        return self.ok(f"{episode}/end", {"observation": [steps], "reward": reward, "terminated": True})

    def counters(self):
        """The Prometheus samples, under `name` or `name:label`."""
        pattern = r'^paceline_(\w+)(?:\{\w+="(\w+)"\})? (\S+)$'
        samples = re.findall(pattern, self.get("/v1/metrics").decode(), re.MULTILINE)
        return {f"{name}:{label}".rstrip(":"): float(value) for name, label, value in samples}

    def close(self):
        self._connection.close()


class Spy(paceline.Callback):
    """Shows what the learner gets and makes. While `gate` is clear, the learner stands still."""

    def __init__(self):
        self._rollouts, self._updates = queue.Queue(), queue.Queue()
        self.gate = threading.Event()
        self.gate.set()

    def on_rollout(self, trainer, rollout):
        self._rollouts.put(rollout)
        self.gate.wait(PATIENCE)

    def on_update(self, trainer, metrics):
        self._updates.put(metrics)

    def rollout(self):
        return self._rollouts.get(timeout=PATIENCE)

    def update(self):
        return self._updates.get(timeout=PATIENCE)


@contextmanager
def training(server):
    """Train in a thread, and close the server afterwards. Any failure of that thread fails the test."""
    failures = []

    def train():
        try:
            server.train()
        except paceline.ClosedError:
            assert server._closed  # The test was over before this thread began.
        except BaseException as error:
            failures.append(error)

    thread = threading.Thread(target=train)
    with server:
        thread.start()
        yield
    thread.join()
    if failures:
        raise failures[0]


@contextmanager
def served(spaces=LINE, batch=8, out=None, config=None, **settings):
    """A server that updates every `batch` steps, a caller and a spy."""
    spy = Spy()
    config = paceline.Config(**{"num_envs": 1, "rollout_steps": batch, "epochs": 1, **(config or {})})
    server = paceline.Server(spaces, config, out, callbacks=[spy], port=0, **settings)
    with training(server), closing(Caller(server.url)) as caller:
        try:
            yield server, caller, spy
        finally:
            spy.gate.set()


@contextmanager
def command(*arguments, open_files=None):
    """The command in a process of its own, and the address that it announces."""
    limited = ["sh", "-c", f'ulimit -n {open_files} && exec "$@"', "sh"] if open_files else []
    with subprocess.Popen(
        [*limited, sys.executable, "-m", "paceline", *map(str, arguments)], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            lines = []
            while not (found := re.search(r"https?://\S+", line := process.stderr.readline())):
                assert line, "".join(lines)
                lines.append(line)
            yield process, found[0]
        finally:
            process.kill()


def certificate(folder):
    """The files of a new certificate for 127.0.0.1 and of its key."""
    if not shutil.which("openssl"):
        pytest.skip("A certificate is made with openssl.")
    pem, key = folder / "cert.pem", folder / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", pem, "-keyout", key], check=True, capture_output=True)
    return pem, key


def until(caller, condition):
    """The counters once they meet the condition. The test's time limit ends a wait that is in vain."""
    while not condition(counters := caller.counters()):
        threading.Event().wait(0.01)
    return counters


def accounted(counters):
    return sum(value for name, value in counters.items() if name.startswith("decisions_by_state:"))
