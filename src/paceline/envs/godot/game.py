"""One running game: its options, its process, and the messages that reset and step it."""

import difflib
import json
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from subprocess import DEVNULL, PIPE
from typing import IO, Any, NamedTuple

from paceline.config.values import DATA, SWITCH, checked, count, number
from paceline.envs.godot.protocol import (
    AgentSpec,
    DisconnectedError,
    GameConnection,
    ProtocolError,
    agents_of,
)
from paceline.envs.results import as_flag, as_reward
from paceline.envs.steps import ACT, TERMINATED, TRUNCATED
from paceline.errors import EnvError, InputError, logger, printable
from paceline.signals import how_it_ended

EDITOR_PORT = 11008
_LAST_PORT = 65535
_HEADLESS_FPS = 60  # Godot's own rate, so the game's logic gets the frames that it would in real time.
_KINDS = {
    "port": count(1, _LAST_PORT),
    "games": count(1, 1024),
    "autoreset": SWITCH,
    "timeout": number(positive=True),
    "seed": count(0),
    "speedup": number(positive=True),
    "action_repeat": count(),
    "fixed_fps": count(0),
    "show_window": SWITCH,
}
_FOR_THE_EDITOR = ("port", "games", "autoreset", "timeout")
# What the plugin and its Python package call some of these.
_OTHER_NAMES = {"env_seed": "seed", "n_parallel": "games", "framerate": "fixed_fps", "viz": "show_window"}

_KEPT_LINES = 12
_LONGEST_LINE = 400
_OUTPUT_SECONDS = 1.0
# A game that hangs or has not connected never sees its socket close, and kill -9 runs no clean-up here. So a
# second process leads the game's group, and kills it at a newline or the end of input. Windows has no groups.
_WATCHDOG = """
import os, signal, sys
game = sys.stdin.readline()
if sys.platform == "win32":
    os.kill(int(game), signal.SIGTERM)
else:
    os.killpg(0, signal.SIGKILL)
"""

_HANDSHAKE = {"type": "handshake", "major_version": "0", "minor_version": "7"}
_ANSWERS = {"env_info": "env_info", "reset": "reset", "action": "step"}
_TIMEOUT, _EDITOR_TIMEOUT = 60.0, 600.0  # In the editor a person presses Play, and may stop at a breakpoint.
_QUIT_SECONDS = 2.0


@dataclass(frozen=True)
class GodotOptions:
    """A game's `env_args`, which docs/godot.md describes. None leaves the choice to Paceline or the game."""

    port: int | None = None
    games: int = 1
    autoreset: bool | None = None
    timeout: float | None = None
    seed: int = 0
    speedup: float | None = None
    action_repeat: int | None = None
    fixed_fps: int | None = None
    show_window: bool = False
    others: Mapping[str, Any] = field(default_factory=dict)
    """The game's own arguments."""

    @staticmethod
    def of(arguments: Mapping[str, Any]) -> "GodotOptions":
        if foreign := [name for name in arguments if name in _OTHER_NAMES]:
            raise InputError(f"For a Godot game, {foreign[0]} is called {_OTHER_NAMES[foreign[0]]}.")
        values = {
            name: checked(name, _KINDS.get(name, DATA), value)
            for name, value in arguments.items()
            if value is not None
        }
        own = {name: values.pop(name) for name in _KINDS if name in values}
        options = GodotOptions(**own, others=values)
        if options.port and options.port + options.games - 1 > _LAST_PORT:
            raise InputError(f"port {options.port} leaves too few ports for {options.games} games.")
        return options

    def command_line(self, port: int, seed: int) -> list[str]:
        named = {"speedup": self.speedup, "action_repeat": self.action_repeat, **self.others}
        flags = [f"--port={port}", f"--env_seed={seed}"]
        if not self.show_window:
            flags += ["--disable-render-loop", "--headless"]
        fixed_fps = _HEADLESS_FPS if self.fixed_fps is None and not self.show_window else self.fixed_fps
        if fixed_fps:
            flags += ["--fixed-fps", str(fixed_fps)]
        return flags + [_flag(name, value) for name, value in named.items() if value is not None]


def argument_warnings(arguments: Mapping[str, Any], in_editor: bool) -> list[str]:
    """Warnings about arguments that have no effect, or that Paceline passes on without knowing them."""
    warnings = []
    for name in arguments:
        similar = [] if name in _KINDS else difflib.get_close_matches(name, _KINDS, n=1, cutoff=0.75)
        hint = f" Did you mean {similar[0]!r}?" if similar else ""
        if in_editor and name not in _FOR_THE_EDITOR:
            warnings.append(f"{name} has no effect on a game that the editor starts. Set it in Godot.{hint}")
        elif name not in _KINDS:
            warnings.append(f"Paceline has no argument {name!r} for Godot, and passes it to the game.{hint}")
    return warnings


def _flag(name: str, value: Any) -> str:
    return f"--{name}={value if isinstance(value, str) else json.dumps(value)}"


class GameProcess:
    """A game's process, which ends when this process does, however that ends.

    Its output is kept from the terminal, apart from its last lines in an error.
    """

    def __init__(self, command: Sequence[str]) -> None:
        self._watchdog = _start([sys.executable, "-I", "-S", "-c", _WATCHDOG], group=0, stdin=PIPE)
        try:
            self._game = _start(command, group=self._watchdog.pid, stdout=PIPE)
        except (OSError, ValueError) as error:
            self._watchdog.communicate()
            raise InputError(f"Cannot run {command[0]}: {getattr(error, 'strerror', error)}.") from None
        if sys.platform == "win32":
            print(self._game.pid, end="", file=self._watchdog.stdin, flush=True)
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self._reader = threading.Thread(
            target=_keep_lines, args=(self._game.stdout, self._lines), name="paceline-godot", daemon=True
        )
        self._reader.start()

    def ending(self, seconds: float = 0.0) -> str | None:
        """Wait up to `seconds` for the game to end. Returns how it ended, or None."""
        with suppress(subprocess.TimeoutExpired):
            return how_it_ended(self._game.wait(seconds))
        return None

    def last_lines(self) -> list[str]:
        """The last lines of the game's output. Call this after `kill`."""
        return [printable(line) for line in list(self._lines)]

    def kill(self) -> None:
        """End the game and all that it started. It may have ended already."""
        if self._watchdog.returncode is None:
            self._watchdog.communicate("\n")  # A fork of this process would keep the pipe from ending.
        self._game.kill()
        self._game.wait()
        self._reader.join(_OUTPUT_SECONDS)


def _start(
    command: Sequence[str], group: int, stdin: int = DEVNULL, stdout: int = DEVNULL
) -> "subprocess.Popen[str]":
    # Outside this process's group it does not get the terminal's Ctrl-C, so the run can stop in order.
    return subprocess.Popen(
        command,
        stdin=stdin,
        stdout=stdout,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        process_group=group,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def _keep_lines(output: IO[str], lines: deque[str]) -> None:
    with output:
        while line := output.readline(_LONGEST_LINE):
            if line.strip():
                lines.append(line.rstrip())


class Result(NamedTuple):
    """One agent's part of an answer."""

    observation: dict[str, Any]
    """The latest observation. Unless `status` is ACT, it usually belongs to the next episode."""
    info: dict[str, Any]
    reward: float = 0.0
    status: int = ACT
    final_observation: dict[str, Any] | None = None


class GodotGame:
    """One game, with errors that say which game failed and how.

    The constructor listens and launches it, and `connect` waits for it. A `program` of None is the editor's.
    """

    def __init__(self, program: str | None, options: GodotOptions, number: int) -> None:
        first_port = options.port or (0 if program else EDITOR_PORT)
        timeout = options.timeout or (_TIMEOUT if program else _EDITOR_TIMEOUT)
        self._connection = GameConnection(first_port + number if first_port else 0, timeout)
        self.port = self._connection.port
        self.agents: list[AgentSpec] = []
        self.reads_logits = False
        """Whether its plugin's inference reads logits, as the versions that list each agent's spaces do."""
        self._process: GameProcess | None = None
        self._awaited: str | None = None
        with ExitStack() as on_failure:
            on_failure.callback(self.disconnect)
            if program:
                self._process = GameProcess(
                    [program, *options.command_line(self.port, options.seed + number)]
                )
            else:
                logger.warning(f"Waiting for Godot on port {self.port}. Press Play in the editor.")
            on_failure.pop_all()

    def connect(self) -> None:
        with self._explained():
            self._connection.accept(self._check_running)
            self._connection.send(_HANDSHAKE)
            self._ask({"type": "env_info"})
            env_info = self._answer()
            self.agents = agents_of(env_info)
            self.reads_logits = isinstance(env_info["action_space"], list)

    def begin_reset(self) -> None:
        with self._explained():
            self._ask({"type": "reset"})

    def begin_step(self, actions: list[dict[str, Any]]) -> None:
        with self._explained():
            self._ask({"type": "action", "action": actions})

    def results(self) -> list[Result]:
        """Wait for the answer to `begin_reset` or `begin_step`."""
        with self._explained():
            message = self._answer()
            observations = map(AgentSpec.read, self.agents, self._column(message, "obs"))
            infos = self._column(message, "info") if "info" in message else [{}] * len(self.agents)
            if wrong := [info for info in infos if not isinstance(info, dict)]:
                raise ProtocolError(f"sent the info {wrong[0]!r:.60}, which is not a dictionary")
            if message["type"] == "reset":
                return list(map(Result, observations, infos))
            rewards, dones = self._column(message, "reward"), self._column(message, "done")
            return list(map(_step_result, self.agents, observations, infos, rewards, dones))

    def disconnect(self) -> None:
        """Ask the game to quit."""
        self._connection.close({"type": "close"})

    def close(self) -> None:
        """Ask the game to quit. If it was launched here and does not quit, kill it."""
        self.disconnect()
        if self._process:
            try:
                self._process.ending(_QUIT_SECONDS if self.agents else 0)
            finally:
                self._process.kill()

    def _ask(self, message: dict[str, Any]) -> None:
        if self._awaited:  # Ctrl-C came before the last answer.
            self._answer()
        self._connection.send(message)
        self._awaited = _ANSWERS[message["type"]]

    def _answer(self) -> dict[str, Any]:
        message = self._connection.receive()
        awaited, self._awaited = self._awaited, None
        if message.get("type") != awaited:
            raise ProtocolError(f"sent a message of the type {message.get('type')!r:.60}, not {awaited!r}")
        return message

    def _column(self, message: dict[str, Any], name: str) -> list[Any]:
        values = message.get(name)
        if not isinstance(values, list) or len(values) != len(self.agents):
            raise ProtocolError(f"has {len(self.agents)} agents, but sent {name!r} as {values!r:.60}")
        return values

    def _check_running(self) -> None:
        if self._process and (ending := self._process.ending()):
            raise ProtocolError(f"{ending} before it connected")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except ProtocolError as error:
            problem = str(error)
            lines: list[str] = []
            if self._process:
                if isinstance(error, DisconnectedError):
                    problem = self._process.ending(_QUIT_SECONDS) or problem
                self._process.kill()
                lines = self._process.last_lines()
            message = f"The Godot game on port {self.port} {problem}."
            if lines:
                message += " Its last output:" + "".join(f"\n  {line}" for line in lines)
            raise EnvError(message) from None


def _step_result(
    agent: AgentSpec, observation: dict[str, Any], info: dict[str, Any], reward: Any, done: Any
) -> Result:
    final = info.pop("terminal_observation", None)
    try:
        reward = reward if type(reward) is float else as_reward(reward)
        if not as_flag(done, "done"):
            return Result(observation, info, reward)
        status = TRUNCATED if as_flag(info.get("TimeLimit.truncated"), "TimeLimit.truncated") else TERMINATED
    except InputError as error:
        raise ProtocolError(f"sent an invalid step: {str(error).removesuffix('.')}") from None
    return Result(observation, info, reward, status, agent.read(final) if final else None)
