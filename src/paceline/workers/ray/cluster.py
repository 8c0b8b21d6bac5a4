"""Starting, joining and leaving a Ray cluster."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import psutil
import ray
from ray._private import services

from paceline.errors import InputError, WorkerError
from paceline.machine import usable_cores
from paceline.signals import handlers_kept, uninterrupted
from paceline.workers.host import CLOSE_SECONDS

# Ray lowers its workers' priority, so that on a busy machine they would starve.
FULL_PRIORITY = {"worker_niceness": 0}

_ANSWER_SECONDS = 5.0
# How an HTTP/2 client opens. A gRPC server, such as Ray's head, answers with a frame of settings.
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_SETTINGS_FRAME = b"\x04"


@contextmanager
def connection(address: str, workers: int) -> Iterator[None]:
    """Connect to Ray for the duration of the block. If the script has initialised Ray, that is used."""
    with ExitStack() as stack:
        if ray.is_initialized():
            pass
        elif address == "local":
            # As with process workers, there may be more workers than cores.
            stack.enter_context(private_ray(max(workers, usable_cores())))
        else:
            stack.callback(ray.shutdown)
            _join(address)
        yield


@contextmanager
def private_ray(cpus: int) -> Iterator[None]:
    """Start a private Ray on loopback. None of its processes outlives the block."""
    with ExitStack() as stack:
        with uninterrupted(), loopback_only():  # A Ray that is half started cannot be stopped.
            stack.callback(_stop, set(psutil.Process().children()))
            try:
                _init("local", num_cpus=cpus, include_dashboard=False, _system_config=dict(FULL_PRIORITY))
            except Exception as error:
                raise WorkerError(f"Ray did not start: {error}") from error
        yield


@contextmanager
def loopback_only() -> Iterator[None]:
    """Make the nodes that start in this block listen on loopback, and contact no other machine.

    Ray has no setting for that. With cluster support it finds its address by opening a socket towards a
    public host, and listens on every interface. Even with the dashboard and usage statistics off, its API
    server asks the cloud providers' metadata addresses where it runs, and so does its search for TPUs.
    """
    environment = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_OVERRIDE_RESOURCES": '{"TPU": 0}',
    }
    with ExitStack() as stack:
        try:
            # Ray reads the first variable only as it is imported, which a script may have done already.
            stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
            stack.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
        except (AttributeError, ImportError) as error:
            raise InputError(
                f'Ray {ray.__version__} is not supported. In a clone of Paceline, run: pip install ".[ray]"'
            ) from error
        for name, value in environment.items():
            if name in os.environ:
                stack.callback(os.environ.update, {name: os.environ[name]})
            stack.callback(os.environ.pop, name, None)
            os.environ[name] = value
        yield


def _init(address: str, **options: Any) -> None:
    with handlers_kept():  # Ray would take over SIGTERM.
        ray.init(address, logging_level=logging.ERROR, **options)


def _stop(earlier_children: set[psutil.Process]) -> None:
    """Shut Ray down, and kill the processes that it started since `earlier_children` were listed."""
    package = f"{Path(ray.__file__).parent}{os.sep}"
    with uninterrupted():
        # Ray ends the processes that it started itself. Their children would notice only seconds later.
        family = []
        for child in set(psutil.Process().children()) - earlier_children:
            with suppress(psutil.Error):
                if any(word.startswith(package) for word in child.cmdline()):
                    family += [child, *child.children(recursive=True)]
        ray.shutdown()
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(family, CLOSE_SECONDS)


def _join(address: str) -> None:
    # `loopback_only` keeps Ray from swapping a loopback address for a public one, where nothing may listen.
    with loopback_only():
        if address == "auto":
            try:
                address = str(services.get_ray_address_from_environment("auto", None))
            except ConnectionError:
                raise InputError(
                    "No Ray cluster runs on this machine. Run `ray start --head`, or set ray to local."
                ) from None
        _check_answers(address)
        try:
            _init(address)
        except Exception as error:
            raise InputError(
                f"Cannot join the Ray cluster at {address}: {error.__cause__ or error}\n"
                "The trainer must run on one of its nodes, with the same Ray and Python."
            ) from error


def _check_answers(address: str) -> None:
    """Fail fast if no cluster listens at the address. Ray itself would retry for many minutes."""
    host = port = None
    with suppress(ValueError):
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    if not host or not port:
        raise InputError(f"ray must be HOST:PORT, auto or local, not {address!r}.")
    try:
        with socket.create_connection((host, port), _ANSWER_SECONDS) as head, head.makefile("rb") as answer:
            if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
                return
            head.sendall(_GREETING)
            if answer.read(4)[3:] != _SETTINGS_FRAME:
                raise ConnectionError("something else listens there")
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"No Ray cluster answers at {address} ({getattr(error, 'strerror', None) or error}). "
            "Give the address that `ray start --head` printed."
        ) from None


def check_room(workers: int, cpus: float, gpus: float) -> None:
    """Refuse a request that the cluster could not hold even if it were idle."""
    needs = {name: amount for name, amount in (("CPU", cpus), ("GPU", gpus)) if amount}
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    room = sum(
        min((int(node.get(name, 0) / amount + 1e-9) for name, amount in needs.items()), default=workers)
        for node in nodes
    )
    if room < workers:
        total = " and ".join(f"{sum(node.get(name, 0) for node in nodes):g} {name}s" for name in needs)
        raise InputError(
            f"The Ray cluster has room for {room} workers of {cpus:g} CPUs and {gpus:g} GPUs each, not for "
            f"{workers}: it has {total} on {len(nodes)} nodes. Add nodes, or lower workers, worker_cpus or "
            "worker_gpus."
        )
