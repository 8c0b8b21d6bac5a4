"""Workers on a real Ray cluster. Every node is on loopback."""

import ipaddress
import os
import re
import secrets
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import gymnasium
import psutil
import pytest
import ray
from gymnasium.wrappers import TransformObservation
from ray.cluster_utils import Cluster

import paceline
from paceline.cli import main
from paceline.runs.folder import RunFolder
from paceline.workers.ray import cluster as joining
from paceline.workers.ray import host
from paceline.workers.ray.host import compiling_once
from tests.envs.compiled.samples import Shop, Stones, Team
from tests.games import Secret, Watcher, bits, tiny, trained

ENV = "CartPole-v1"


@pytest.fixture(scope="module", autouse=True)
def _private_settings():
    """Keeps Ray's files and token apart from the user's. The folder is short, since sockets go in it."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        yield


@pytest.fixture(scope="module")
def cluster():
    head = {"num_cpus": 2, "include_dashboard": False, "_system_config": dict(joining.FULL_PRIORITY)}
    with joining.loopback_only():
        cluster = Cluster(initialize_head=True, head_node_args=head)
    yield cluster
    cluster.shutdown()


@contextmanager
def second_node(cluster, cpus=1):
    with joining.loopback_only():
        node = cluster.add_node(num_cpus=cpus)
    try:
        yield node
    finally:
        if node in cluster.worker_nodes:
            cluster.remove_node(node)


class OnUpdate(paceline.Callback):
    def __init__(self, function):
        self.on_update = function


def test_weights_equal_inline_ones_across_a_resume(cluster, tmp_path, monkeypatch):
    def make():
        return gymnasium.make(ENV)

    def double(segment):
        segment.rewards[:] *= 2

    stored, put = [], ray.put
    monkeypatch.setattr(ray, "put", lambda value: stored.append(value) or put(value))
    code, handler = {"env": make, "postprocess": double}, signal.getsignal(signal.SIGTERM)
    halfway = OnUpdate(lambda trainer, metrics: metrics["version"] == 3 and trainer.stop())
    trained(config=tiny(6, workers=2, ray=cluster.address), out=tmp_path, callbacks=[halfway], **code)
    assert len(stored) == 1 + 3, "the worker spec, and a snapshot for each version"
    assert not ray.is_initialized()
    assert signal.getsignal(signal.SIGTERM) == handler

    with paceline.Trainer.resume(tmp_path, workers=1, callbacks=[halfway], **code) as resumed:
        resumed.train()
    assert bits(resumed.policy()) == bits(trained(config=tiny(6), **code).policy())


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Shop, {"algo": "mappo"}),
        (Team, {}),
        (Stones, {"self_play": True, "pool_every": 1}),
        (
            "paceline/Pendulum-v1",
            {"algo": "sac", "learning_starts": 10, "critic_hidden": [4], "epochs": None},
        ),
    ],
    ids=["one agent", "together", "self-play", "sac"],
)
def test_a_compiled_environment_gives_the_inline_weights_across_a_resume(
    env, settings, cluster, tmp_path, caplog
):
    on_ray = tiny(6, workers=2, ray=cluster.address, **settings)
    halfway = OnUpdate(lambda trainer, metrics: metrics["version"] == 3 and trainer.stop())
    stopped = trained(env, on_ray, tmp_path, callbacks=[halfway])
    assert stopped.version == 3
    assert ["saved" in cursors for cursors in RunFolder(tmp_path).read()["cursors"]] == [True, True]

    with paceline.Trainer.resume(tmp_path, env, workers=1, callbacks=[halfway]) as resumed:
        resumed.train()
    assert resumed.config.ray == cluster.address
    inline = trained(env, tiny(6, workers=0, **settings))
    assert bits(*map(resumed.policy, resumed._state.policies)) == bits(
        *map(inline.policy, inline._state.policies)
    )
    assert "fresh episodes" not in caplog.text


def test_a_scripts_own_ray_runs_lagged_agents_on_torch(cluster):
    config = tiny(6, workers=2, ray="local", algo="mappo", max_lag=2, recurrent="gru", recurrent_size=4)
    with joining.connection(cluster.address, 0):
        trained(Secret, config, callbacks=[watcher := Watcher()])
        assert ray.is_initialized()
        assert ray.get_runtime_context().gcs_address == cluster.address
    assert watcher.lines[-1]["env_steps"] >= config.steps
    assert 0 < max(line["lag"] for line in watcher.lines) <= 2


@pytest.mark.learns
def test_a_run_outlives_a_node_and_solves_cartpole(cluster, tmp_path, monkeypatch, caplog):
    file = tmp_path / "pole.py"
    file.write_text(f"import gymnasium\ndef make():\n    return gymnasium.make({ENV!r})\n")
    config, sizes = paceline.Config(steps=500_000, num_envs=6, workers=3, ray=cluster.address), []
    with second_node(cluster) as node:

        def kill_and_watch(trainer, metrics):
            sizes.append(metrics["rows"])
            if metrics["version"] == 3:
                monkeypatch.setattr(host, "_placing_seconds", lambda config: 0)  # It must not apply.
                cluster.remove_node(node, allow_graceful=False)
            if metrics["rows"] < sizes[0] and metrics["episode_return"] >= 475:
                trainer.stop()

        with paceline.Trainer(f"{file}:make", config, callbacks=[OnUpdate(kill_and_watch)]) as trainer:
            file.unlink()
            trainer.train()
    assert "was lost on the Ray node" in caplog.text
    assert (sizes[0], sizes[-1]) == (6 * 256, 4 * 256), "the head has no room for a replacement"
    assert trainer.metrics["episode_return"] >= 475


def test_a_run_does_not_go_on_without_one_of_its_tasks(cluster, monkeypatch):
    tasks = [partial(gymnasium.make, ENV, max_episode_steps=limit) for limit in (5, 10, 20)]
    with second_node(cluster) as node:

        def kill(trainer, metrics):
            if metrics["version"] == 1:
                monkeypatch.setattr(host, "_placing_seconds", lambda config: 0)
                cluster.remove_node(node, allow_graceful=False)
            assert metrics["rows"] == 3 * 7

        config = tiny(10**6, num_envs=3, workers=3, ray=cluster.address)
        with pytest.raises(paceline.WorkerError, match="placed 2 of 3 workers"):
            trained(tasks, config, callbacks=[OnUpdate(kill)])


def test_a_rollout_from_another_node_may_take_many_polls_to_arrive(cluster, monkeypatch):
    def make():
        space = gymnasium.spaces.Box(-9, 9, (40_000,))
        return TransformObservation(gymnasium.make(ENV), lambda values: values.repeat(10_000), space)

    monkeypatch.setattr(host, "POLL_SECONDS", 0.001)
    settings = {"steps": 256, "num_envs": 1, "rollout_steps": 256, "hidden": (4,), "epochs": 1}  # 41 MB
    with second_node(cluster, cpus=3):  # The head has two, so only this node has room for the worker.
        config = paceline.Config(workers=1, worker_cpus=3, ray=cluster.address, max_restarts=0, **settings)
        on_ray = trained(make, config)
    assert bits(on_ray.policy()) == bits(trained(make, paceline.Config(workers=0, **settings)).policy())


class Moody(gymnasium.Wrapper):
    """Does what a file in `folder` tells it to, once."""

    def __init__(self, folder):
        super().__init__(gymnasium.make(ENV))
        self.folder, self.slow_steps = folder, 0

    def told(self, order):
        with suppress(FileNotFoundError):
            (self.folder / order).unlink()
            return True
        return False

    def step(self, action):
        if self.told("exit"):
            os._exit(1)
        if self.told("hang"):
            threading.Event().wait()
        if self.told("raise"):
            raise ZeroDivisionError("from the simulator")
        self.slow_steps += 7 * self.told("dawdle")
        time.sleep(0.4 if self.slow_steps else 0.02)  # Always a little, to leave the cores to a replacement.
        self.slow_steps = max(0, self.slow_steps - 1)
        return super().step(action)


def test_actors_that_die_or_hang_are_replaced_and_a_slow_one_is_not(cluster, tmp_path, caplog):
    orders, sizes = ["dawdle", "exit", "hang", "raise"], []

    def next_order(trainer, metrics):
        sizes.append(metrics["rows"])
        if metrics["rows"] == 2 * 7 and orders and not list(tmp_path.iterdir()):
            (tmp_path / orders.pop(0)).touch()

    config = tiny(10**6, num_envs=2, workers=2, ray=cluster.address, worker_timeout=2)
    with pytest.raises(ZeroDivisionError, match="from the simulator") as raised:
        trained(partial(Moody, tmp_path), config, callbacks=[OnUpdate(next_order)])
    assert "in step" in str(raised.value.__cause__)
    died, hung = (message for message in caplog.messages if "Restarting" in message)
    assert "was lost" in died
    assert "no progress for 2 s" in hung
    assert sizes[:2] == [14, 14]
    assert 7 in sizes, "training went on with one worker meanwhile"


@pytest.mark.learns
def test_the_tune_example_finds_the_best_learning_rate(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    command = [sys.executable, Path(__file__).parents[2] / "examples" / "ray_tune.py"]
    with joining.loopback_only():  # The example inherits its variables.
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr
    rate, best = re.search(r"'learning_rate': (\S+)} did best, with the return (\d+)", done.stdout).groups()
    assert rate == "0.001"
    assert int(best) >= 150
    assert not list(tmp_path.iterdir())


def test_clusters_without_room(cluster, monkeypatch):
    with joining.connection(cluster.address, 0):
        with pytest.raises(paceline.InputError, match=r"room for \d workers of 1 CPUs .* not for 4"):
            trained(ENV, tiny(workers=4, ray=cluster.address))
        with pytest.raises(paceline.InputError, match=r"room for 0 workers .* and 0 GPUs on"):
            trained(ENV, tiny(workers=1, ray=cluster.address, worker_gpus=0.5))

        monkeypatch.setattr(host, "_placing_seconds", lambda config: 0.3)
        ray.get(ray.util.placement_group([{"CPU": 2}]).ready())
        with pytest.raises(paceline.WorkerError, match="placed 0 of 1 workers"):
            trained(ENV, tiny(workers=1, ray=cluster.address))


def test_a_node_with_another_version_is_named(cluster, tmp_path, monkeypatch):
    (tmp_path / "paceline.py").write_text("__version__ = '0.0.1'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with (
        second_node(cluster),
        pytest.raises(paceline.InputError, match=r"127\.0\.0\.1\) has Paceline 0\.0\.1"),
    ):
        trained(ENV, tiny(workers=3, ray=cluster.address))


@pytest.mark.parametrize("kind", ["closed", "silent", "malformed", "auto"])
def test_an_address_that_does_not_answer(kind, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(joining, "_ANSWER_SECONDS", 0.2)
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        if kind == "silent":
            own.listen()
        address = "127.0.0.1:port" if kind == "malformed" else f"127.0.0.1:{own.getsockname()[1]}"
        if kind == "auto":
            monkeypatch.setenv("RAY_ADDRESS", address)
        assert main(["train", ENV, "--ray", kind if kind == "auto" else address, "--out", str(tmp_path)]) == 2
    expected = "must be HOST:PORT" if kind == "malformed" else f"No Ray cluster answers at {address}"
    assert expected in capsys.readouterr().err


def test_a_heads_answer_may_come_in_pieces():
    def answer(listener):
        with listener.accept()[0] as client:
            client.recv(1024)
            client.sendall(b"\0\0")
            select.select([client], [], [], 0.2)  # A client that does not wait for the rest hangs up.
            client.sendall(b"\0\4")

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        answered = threads.submit(answer, listener)
        joining._check_answers(f"127.0.0.1:{listener.getsockname()[1]}")
        answered.result()


def test_one_worker_compiles_and_the_others_then_load_together(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    entered, together = threading.Event(), threading.Barrier(3, timeout=60)

    def load():
        with compiling_once():
            entered.set()
            together.wait()

    with compiling_once():
        for _ in range(2):
            threading.Thread(target=load).start()
        assert not entered.wait(0.3)
    together.wait()


def test_a_ray_without_the_private_names_is_refused(monkeypatch):
    monkeypatch.delattr("ray._private.node.Node.start_api_server")
    with pytest.raises(paceline.InputError, match="is not supported"), joining.loopback_only():
        pass


# Every Python process notes the hosts that it is about to reach, and is stopped short of any but this one.
SITECUSTOMIZE = """
import os, sys

def note(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    local = host in ("127.0.0.1", "::1", "localhost")
    with open(os.path.join(os.path.dirname(__file__), "hosts"), "a") as file:
        print("loopback" if local else host, file=file)
    if not local:
        raise OSError("not on loopback")

sys.addaudithook(note)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_a_local_ray_stays_on_loopback_and_leaves_nothing_after_ctrl_c(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    flags = ["--ray", "local", "--workers", "1", "--steps", "1e9", "--out", tmp_path / "run"]
    command = [sys.executable, "-m", "paceline", "train", ENV, *flags]
    trainer = psutil.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
    try:
        metrics = Path(tmp_path, "run", "metrics.jsonl")
        while not (metrics.exists() and metrics.stat().st_size):
            assert trainer.poll() is None, trainer.stderr.read()
            time.sleep(0.1)
        family, addresses = [trainer, *trainer.children(recursive=True)], set()
        for process in family:
            with suppress(psutil.NoSuchProcess):
                assert not any(word.endswith("dashboard.py") for word in process.cmdline())
                ends = (end for each in process.net_connections() for end in (each.laddr, each.raddr))
                addresses |= {end.ip.removeprefix("::ffff:") for end in ends if end}
        assert {"raylet", "gcs_server"} <= {process.name() for process in family if process.is_running()}
        assert {ipaddress.ip_address(each).is_loopback for each in addresses} == {True}
        os.killpg(trainer.pid, signal.SIGINT)
        _, said = trainer.communicate(timeout=60)
    finally:
        if trainer.poll() is None:
            trainer.kill()
    assert set((tmp_path / "hosts").read_text().split()) == {"loopback"}
    assert trainer.returncode == 130
    assert "Stopped and saved" in said
    assert "Traceback" not in said
    assert not [each for each in family if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
