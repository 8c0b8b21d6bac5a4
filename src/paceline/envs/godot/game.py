"""One running game: the plugin's messages, and errors that say which game failed and how."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from paceline.envs.godot.agents import AgentSpec, agents_of
from paceline.envs.godot.connection import Connection, DisconnectedError, ProtocolError
from paceline.envs.godot.options import EDITOR_PORT, GodotOptions
from paceline.envs.godot.process import GameProcess
from paceline.envs.steps import ACT, TERMINATED, TRUNCATED
from paceline.envs.values import as_flag, as_reward
from paceline.errors import EnvError, InputError, logger

_HANDSHAKE = {"type": "handshake", "major_version": "0", "minor_version": "7"}
_ANSWERS = {"env_info": "env_info", "reset": "reset", "action": "step"}
_TIMEOUT, _EDITOR_TIMEOUT = 60.0, 600.0  # In the editor a person presses Play, and may stop at a breakpoint.
_QUIT_SECONDS = 2.0


class Result(NamedTuple):
    """One agent's part of an answer."""

    observation: dict[str, Any]
    """Unless `status` is ACT, it usually belongs to the next episode."""
    info: dict[str, Any]
    reward: float = 0.0
    status: int = ACT
    final_observation: dict[str, Any] | None = None


class Game:
    """Making one listens and launches, and `connect` waits. A `program` of None is the editor's game."""

    def __init__(self, program: str | None, options: GodotOptions, number: int) -> None:
        first_port = options.port or (0 if program else EDITOR_PORT)
        timeout = options.timeout or (_TIMEOUT if program else _EDITOR_TIMEOUT)
        self._connection = Connection(first_port + number if first_port else 0, timeout)
        self.port = self._connection.port
        self.agents: list[AgentSpec] = []
        self.reads_logits = False
        """Whether its plugin's inference reads logits. That came with the list of each agent's spaces."""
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
        """A game that was launched is killed if it does not quit."""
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
            problem, lines = str(error), list[str]()
            if self._process:
                if isinstance(error, DisconnectedError):
                    problem = self._process.ending(_QUIT_SECONDS) or problem
                self._process.kill()
                lines = self._process.last_lines()
            output = "".join(f"\n  {line}" for line in lines)
            raise EnvError(
                f"The Godot game on port {self.port} {problem}.{' Its last output:' * bool(lines)}{output}"
            ) from None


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
