"""Godot games as a `Source`, and the factory that `godot/editor` or `godot/PATH` names."""

import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from paceline.envs.godot.game import GodotGame, GodotOptions, Result
from paceline.envs.godot.protocol import AgentSpec
from paceline.envs.source import AgentStep, NamedAgents, Slot, Source
from paceline.envs.steps import ACT, Steps
from paceline.errors import EnvError, InputError
from paceline.spaces import MASK_KEY, Array

_PREFIX = "godot/"
_EDITOR = "editor"
_FORMS = "Write godot/editor, or godot/ and then the path of an exported game."
_SUFFIX = {"win32": ".exe", "darwin": ".app"}.get(sys.platform, ".x86_64")

_MOST_BLACK_STEPS = 200


@dataclass
class _Episodes:
    """The progress of one game's agents in their episodes. Each agent is known by its slot."""

    game: GodotGame
    slots: range
    wanted: set[int] = field(default_factory=set)
    """The agents whose next episode the collector waits for."""
    fresh: dict[int, Result] = field(default_factory=dict)
    """The agents whose current observation is an episode's first."""
    playing: set[int] = field(default_factory=set)
    """The agents whose steps are reported. The others get zeros for actions."""
    actions: dict[int, Any] = field(default_factory=dict)


class GodotSource(Source):
    """Steps Godot games. With autoreset each agent is an environment, and otherwise each game is one.

    All games are sent their messages before any answer is read, so that they run at the same time.
    """

    lockstep = True

    def __init__(self, program: str | None, options: GodotOptions) -> None:
        self._games: list[GodotGame] = []
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for number in range(options.games):
                self._games.append(GodotGame(program, options, number))
            agents = _connect(self._games)
            on_failure.pop_all()
        policies = {agent.policy for agent in agents}
        self._autoreset = len(policies) == 1 if options.autoreset is None else options.autoreset
        slots = _slots(agents, len(self._games), self._autoreset)
        super().__init__(slots[-1].env + 1, slots[0].observation_space, slots[0].action_space)
        self.restartable = not self._autoreset
        self._named_agents = NamedAgents(
            slots, agents_apart=self._autoreset and len(agents) > 1, godot_logits=self._games[0].reads_logits
        )
        self._episodes = [
            _Episodes(game, range(number * len(agents), (number + 1) * len(agents)))
            for number, game in enumerate(self._games)
        ]
        self._agents_a_game = len(agents)
        if options.autoreset is None and not self._autoreset:
            self._named_agents.warnings.append(
                "The game has several policies, so it is reset once all its agents are done. If they reset "
                "themselves, add --env-arg autoreset=true."
            )
        is_headless = program and not options.show_window
        self._black_images = {key for agent in agents for key in agent.image_keys if is_headless}
        """The keys of the images that a headless game has not drawn yet."""
        self._black_steps = 0

    def reset(self, envs: Array, seeds: Array, options: dict[str, Any] | None) -> None:
        if options:
            raise InputError("A Godot game takes no reset options. Give it its own arguments with --env-arg.")
        for env in envs.tolist():
            episodes = self._episodes[env // self._agents_a_game if self._autoreset else env]
            slots = range(env, env + 1) if self._autoreset else episodes.slots
            for slot in slots:
                episodes.wanted.add(slot)
                episodes.playing.discard(slot)
                episodes.actions.pop(slot, None)

    def send(self, envs: Array, actions: Any) -> None:
        for slot, action in zip(envs.tolist(), actions, strict=True):
            self._episodes[slot // self._agents_a_game].actions[slot] = action

    def receive(self) -> Steps:
        self._reset_games()
        return self._report_agents(self._first_observations() or self._step_games())

    def close(self) -> None:
        with ExitStack() as stack:
            for game in self._games:
                stack.callback(game.close)
                game.disconnect()

    def _reset_games(self) -> None:
        """Reset each game that needs it and has no agent playing, since a reset reaches all of its agents."""
        idle = [
            episodes
            for episodes in self._episodes
            if not episodes.playing and episodes.wanted - episodes.fresh.keys()
        ]
        for episodes in idle:
            episodes.game.begin_reset()
        for episodes in idle:
            episodes.fresh = dict(zip(episodes.slots, episodes.game.results(), strict=True))

    def _first_observations(self) -> list[AgentStep]:
        steps = []
        for episodes in self._episodes:
            for slot in sorted(episodes.wanted & episodes.fresh.keys()):
                first = episodes.fresh.pop(slot)
                episodes.wanted.remove(slot)
                episodes.playing.add(slot)
                steps.append(AgentStep(slot, ACT, 0.0, first.observation, first.info))
        return steps

    def _step_games(self) -> list[AgentStep]:
        ready = [
            episodes
            for episodes in self._episodes
            if episodes.playing and len(episodes.actions) == len(episodes.playing)
        ]
        for episodes in ready:
            actions = episodes.actions
            episodes.actions = {}
            episodes.fresh = {}
            agents = zip(episodes.slots, episodes.game.agents, strict=True)
            episodes.game.begin_step([actions.get(slot, agent.zero_action) for slot, agent in agents])
        steps = [step for episodes in ready for step in self._read_step(episodes)]
        if self._black_images:
            self._check_images(steps)
        return steps

    def _check_images(self, steps: Sequence[AgentStep]) -> None:
        """Raise if an image stays black. One that the game fills itself works even when headless."""
        for step in steps:
            seen = step.observation or {}
            self._black_images -= {
                key for key in self._black_images & seen.keys() if not _is_black(seen[key])
            }
        self._black_steps += 1
        if self._black_images and self._black_steps >= _MOST_BLACK_STEPS:
            raise EnvError(
                f"The image {min(self._black_images)!r} has been black for {self._black_steps} steps. A "
                "headless Godot game draws nothing, so for a camera add --env-arg show_window=true."
            )

    def _read_step(self, episodes: _Episodes) -> list[AgentStep]:
        results = dict(zip(episodes.slots, episodes.game.results(), strict=True))
        played = sorted(episodes.playing)
        done = {slot for slot, result in results.items() if result.status != ACT}
        episodes.playing -= done
        if self._autoreset:
            episodes.fresh = {slot: _as_first(results[slot]) for slot in done}
        steps = []
        for slot in played:
            observation, info, reward, status, final_observation = results[slot]
            over = slot in done if self._autoreset else not episodes.playing
            seen = final_observation if slot in done else observation
            steps.append(AgentStep(slot, status, reward, seen, info, over))
        return steps


def _connect(games: Sequence[GodotGame]) -> list[AgentSpec]:
    """Connect to every game, and return their agents. Raises if the games differ in them."""
    for game in games:
        game.connect()
        if game.agents != games[0].agents:
            raise EnvError(
                f"The Godot games on ports {games[0].port} and {game.port} differ in their agents or spaces."
            )
    return games[0].agents


def _slots(agents: Sequence[AgentSpec], games: int, autoreset: bool) -> list[Slot]:
    """A slot for each agent of each game, named POLICY_N so that it gets that policy by default.

    With autoreset, agents with the same policy and spaces share a name.
    """
    numbers = Counter[str]()
    by_kind: dict[AgentSpec, str] = {}
    names = []
    for agent in agents:
        if not autoreset or agent not in by_kind:
            by_kind[agent] = f"{agent.policy}_{numbers[agent.policy]}"
            numbers[agent.policy] += 1
        names.append(by_kind[agent])
    return [
        Slot(
            game * len(agents) + index if autoreset else game,
            name,
            agent.observation_space,
            agent.action_space,
        )
        for game in range(games)
        for index, (name, agent) in enumerate(zip(names, agents, strict=True))
    ]


def _is_black(image: Any) -> bool:
    """Whether a decoded image has no colour. The last of 2 or 4 channels is the opacity."""
    if not isinstance(image, np.ndarray):
        return False
    has_alpha = image.ndim == 3 and image.shape[2] in (2, 4)
    return not (image[..., :-1] if has_alpha else image).any()


def _as_first(result: Result) -> Result:
    """The next episode's first result, from one with `done`. Of its info, only the mask carries over."""
    return Result(result.observation, {key: value for key, value in result.info.items() if key == MASK_KEY})


@dataclass(frozen=True)
class GodotFactory:
    program: str | None
    """The exported game's path, or None for the game that the editor starts."""

    @staticmethod
    def find(name: str) -> "GodotFactory":
        path = name.partition("/")[2]
        if not path:
            raise InputError(_FORMS)
        try:
            return GodotFactory(None if path == _EDITOR else str(_find_program(path)))
        except (OSError, RuntimeError) as error:
            raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None

    @property
    def name(self) -> str:
        return _PREFIX + (self.program or _EDITOR)

    def arguments_for(self, batch: int, arguments: Mapping[str, Any], seed: int) -> dict[str, Any]:
        """The arguments for a worker's batch of games, whose ports and seeds follow the previous batch's."""
        options = GodotOptions.of({"seed": seed, **arguments})
        first = batch * options.games
        return {**arguments, "seed": options.seed + first, "port": options.port and options.port + first}

    def __call__(self, /, **arguments: Any) -> GodotSource:
        return GodotSource(self.program, GodotOptions.of(arguments))


def _find_program(path: str) -> Path:
    given = Path(path).expanduser().absolute()
    for candidate in (given, Path(f"{given}{_SUFFIX}")):
        program = candidate
        if candidate.suffix == ".app":
            program = candidate / "Contents" / "MacOS" / candidate.stem
        if program.is_file() and not os.access(program, os.X_OK):
            raise InputError(f"{program} is not executable. Name the game's program, or run chmod +x on it.")
        if program.is_file():
            return program
    if given.is_dir():
        raise InputError(
            f"{given} is a folder. Name an exported game, or train godot/editor and press Play in the editor."
        )
    hint = _FORMS
    if found := [candidate for candidate in (f"/{path}", _PREFIX + path) if Path(candidate).is_file()]:
        hint = f"Did you mean {_PREFIX}{found[0]}?"
    raise InputError(f"There is no Godot game at {given}. {hint}")
