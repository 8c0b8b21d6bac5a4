"""Playing a few episodes both compiled and in Python, to find results that differ.

Each call of a function starts from the same state both ways, so rounding does not add up. A difference counts
only if Python's own result stays clear of the compiled one when the inputs move by a rounding error.
"""

import math
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from time import thread_time
from typing import Any

import numpy as np

from paceline.envs.compiled.arguments import Params, Rng, as_struct
from paceline.envs.compiled.declaration import Declaration, Form
from paceline.envs.compiled.entries import new_scratch
from paceline.envs.compiled.user_code import PythonCode
from paceline.errors import EnvError
from paceline.jit import compile_seconds
from paceline.jit.structs import address_of
from paceline.spaces import MASK_KEY, Array

_CALLS = 600
_STEPS_AN_EPISODE = 150
_CPU_SECONDS = 0.15  # For an environment that is slow in Python.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 1e-4, 1e-6
_NUDGES, _NUDGE_ULPS = 64, 8
_DRAWS = "the count of numbers drawn from rng"
_NO_ACTIONS = np.zeros(0)

_compared: set[str] = set()
"""The cases that have passed, so that a run which opens its environments again skips them."""

Results = dict[str, Array]
Case = tuple[Params, dict[str, Any]]
"""Parameters, and the entries that were compiled for them."""


@dataclass(frozen=True)
class _Call:
    role: str
    state: Array
    params: Params
    rng: Any
    agent: int
    actions: Array


class _EpisodeOverError(Exception):
    """Ends a comparison's episode: the budget is spent, or compiled code raised, which the run reports."""


def compare_with_python(declaration: Declaration, cases: Sequence[Case], time_limit: int | None) -> None:
    """Raise EnvError if, in random play of each case in turn, a function's result differs from Python's."""
    key = repr([(params, list(map(id, entries.values()))) for params, entries in cases])
    if key in _compared:
        return
    player = _Player(declaration)
    seed = 0
    while player.has_budget():
        with np.errstate(all="ignore"), suppress(_EpisodeOverError):
            player.play(cases[seed % len(cases)], seed, min(time_limit or math.inf, _STEPS_AN_EPISODE))
        seed += 1
    _compared.add(key)


class _Player:
    """Calls an environment's functions compiled and in Python, with its own state and random numbers."""

    def __init__(self, declaration: Declaration) -> None:
        self._declaration = declaration
        code = PythonCode()
        self._functions = {role: code.copy_of(function) for role, function in declaration.functions.items()}
        self._scratch = new_scratch(declaration)
        self._row = np.zeros(declaration.layout.observation.width, np.float32)
        self._random = np.random.default_rng(0)
        self._outputs: dict[str, tuple[Any, Any]] = {
            "observe": declaration.observation_form,
            "action_mask": (bool, declaration.layout.action.logits),
            "global_state": (np.float32, declaration.state_shape),
            "info": (np.float64, len(declaration.info_names)),
        }
        self._calls = 0
        self._deadline = thread_time() - compile_seconds() + _CPU_SECONDS

    def has_budget(self) -> bool:
        return self._calls < _CALLS and thread_time() - compile_seconds() < self._deadline

    def play(self, case: Case, seed: int, steps: float) -> None:
        declaration = self._declaration
        self._params, self._entries = case
        self._struct = as_struct(self._params)
        self._state = np.zeros(1, declaration.state_dtype)
        self._position = np.array([seed, 0], np.uint64)
        self._step = 0
        ended = False
        self._call("start")
        movers: Sequence[int] = range(len(declaration.agents))
        while True:
            if declaration.form == Form.TURNS and not ended:
                movers = [int(self._call("turn")["result"])]
                if not 0 <= movers[0] < len(declaration.agents):
                    return
            masks = self._observe(movers)
            if ended or declaration.layout.action.find_mask_fault(masks):
                return
            self._step += 1
            results = self._call("advance", movers[0], self._random_actions(masks))
            ended = bool(results["terminated"]) or self._step >= steps
            if "info" in declaration.functions:
                self._call("info")

    def _observe(self, agents: Sequence[int]) -> Array:
        """Compare all that these agents and the critic see. Returns a mask for every agent."""
        declaration = self._declaration
        masks = np.ones((len(declaration.agents), declaration.layout.action.logits), bool)
        for agent in agents:
            observation = self._call("observe", agent)["out"]
            if declaration.layout.observation.has_mask:
                masks[agent] = observation[MASK_KEY].ravel()
            if "action_mask" in declaration.functions:
                masks[agent] = self._call("action_mask", agent)["out"]
        if "global_state" in declaration.functions:
            self._call("global_state")
        return masks

    def _random_actions(self, masks: Array) -> Array:
        codec = self._declaration.layout.action
        rows = codec.center + codec.scale * self._random.uniform(-1, 1, (len(masks), codec.width))
        scores = masks * (1 + self._random.random(masks.shape))
        choices = codec.categories > 0
        rows[:, choices] = codec.first_legal(scores)[:, choices]
        return self._declaration.as_actions(rows.astype(np.float32))

    def _call(self, role: str, agent: int = 0, actions: Array = _NO_ACTIONS) -> Results:
        """Compare one call, and keep its compiled results. Python runs first, as Ctrl-C can stop it."""
        if not self.has_budget():
            raise _EpisodeOverError
        self._calls += 1
        call = _Call(role, self._state, self._params, Rng(position=self._position.copy()), agent, actions)
        attempts = [self._in_python(call)]
        try:
            results = self._compiled(call)
        except Exception:
            raise _EpisodeOverError from None
        while difference := _difference(results, attempts):
            if len(attempts) > _NUDGES:
                raise EnvError(
                    f"{self._declaration.functions[role].__qualname__} differs from Python when it is "
                    f"compiled. At step {self._step} of random play, {difference}. Look for arithmetic on "
                    "booleans, small integers or float32, and for NumPy functions that Numba treats "
                    "differently. To run it as Python, turn the setting compile_env off."
                )
            attempts.append(self._in_python(self._nudged(call, widen=len(attempts) == 1)))
        self._state = results["state"]
        self._position[1] = results[_DRAWS]
        return results

    def _compiled(self, call: _Call) -> Results:
        scratch = self._scratch
        state = call.state.copy()
        actions = call.actions.copy()
        scratch.rng.position[:] = self._position
        scratch.rewards[:] = scratch.mask[:] = scratch.observation[:] = 0
        out = self._blank_out(call.role)
        address = {"advance": actions, "observe": self._row}.get(call.role, out).ctypes.data
        entry = self._entries[call.role]
        result = entry(state.ctypes.data, address_of(self._struct), call.agent, address, scratch)
        if call.role in ("observe", "action_mask"):
            written = scratch.observation if call.role == "observe" else scratch.mask
            out = np.ndarray(out.shape, out.dtype, written).copy()
        return _results(call.role, state, scratch.rng, out, scratch.rewards.copy(), result)

    def _in_python(self, call: _Call) -> Results | Exception:
        form = self._declaration.form
        state = call.state.copy()
        out = self._blank_out(call.role)
        rewards = np.zeros(len(self._declaration.agents))
        arguments: list[Any] = []
        if call.role == "start":
            arguments = [call.rng]
        elif call.role == "advance":
            action = call.actions.copy() if form == Form.PARALLEL else call.actions.copy()[call.agent]
            arguments = [action, call.rng] if form == Form.SINGLE else [action, rewards, call.rng]
        elif call.role != "turn":
            arguments = [out.view(np.recarray)[()] if out.dtype.names else out]
            if call.role in ("observe", "action_mask") and form != Form.SINGLE:
                arguments.insert(0, call.agent)
        try:
            result = self._functions[call.role](state.view(np.recarray)[0], call.params, *arguments)
            if call.role == "advance" and form == Form.SINGLE:
                rewards[0], result = result
            return _results(call.role, state, call.rng, out, rewards, result)
        except Exception as error:
            return error

    def _blank_out(self, role: str) -> Array:
        dtype, shape = self._outputs.get(role, (float, 0))
        return np.zeros(shape, dtype)

    def _nudged(self, call: _Call, widen: bool) -> _Call:
        """The call with each float that goes in off by a rounding error, and if `widen`, as a float64."""

        def nudge(values: Array) -> Array:
            return _nudge(values.astype(_widened(values.dtype)) if widen else values, self._random)

        values = {name: nudge(np.asarray(value)) for name, value in vars(call.params).items()}
        return replace(
            call,
            state=nudge(call.state),
            params=Params(**{name: value if value.ndim else value.item() for name, value in values.items()}),
            rng=_NudgedRng(self._position.copy(), self._random),
            actions=nudge(call.actions),
        )


class _NudgedRng:
    uniform, normal, integers = Rng.uniform, Rng.normal, Rng.integers

    def __init__(self, position: Array, random: np.random.Generator) -> None:
        self.position = position
        self._exact = Rng(position=position)
        self._random = random

    def random(self) -> float:
        return float(_nudge(np.array(self._exact.random()), self._random))


def _results(role: str, state: Array, rng: Any, out: Array, rewards: Array, result: Any) -> Results:
    results = {_DRAWS: np.array(rng.position[1]), "state": state}
    if role == "advance":
        return {"reward": rewards, "terminated": np.array(bool(result))} | results
    return results | ({"result": np.array(int(result))} if role == "turn" else {"out": out})


def _fields(name: str, values: Array) -> Iterator[tuple[str, Array]]:
    """The plain arrays that a record is made of, as views."""
    if not values.dtype.names:
        yield name, values
    for key in values.dtype.names or ():
        yield from _fields(f'{name}["{key}"]', values[key])


def _widened(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype with float64 in place of float32, since Numba computes in float64."""
    if dtype.names:
        return np.dtype([(name, _widened(dtype[name].base), dtype[name].shape) for name in dtype.names])
    return np.dtype(np.float64) if dtype == np.float32 else dtype


def _nudge(values: Array, random: np.random.Generator) -> Array:
    if not values.dtype.names and values.dtype.kind != "f":
        return values
    nudged = values.copy()
    for _, part in _fields("", nudged):
        if part.dtype.kind == "f":
            # Errors that share a sign add up, so half of each nudge is common to the whole array.
            ulps = _NUDGE_ULPS * (random.uniform(-1, 1) + random.uniform(-1, 1, part.shape))
            # NumPy also rounds what is added to a float32, however small that is itself.
            size = np.maximum(abs(part), 1) if part.dtype == np.float32 else abs(part)
            part += np.where(np.isfinite(part), size * ulps * np.finfo(part.dtype).eps, 0)
    return nudged


def _difference(compiled: Results, attempts: Sequence[Results | Exception]) -> str | None:
    """Describe the first compiled number that lies outside what Python's attempts gave, if one does."""
    if isinstance(first := attempts[0], Exception):
        if not all(isinstance(attempt, Exception) for attempt in attempts):
            return None
        frame = traceback.extract_tb(first.__traceback__)[-1]
        return f"only Python raised {type(first).__name__}: {first} ({frame.filename}, line {frame.lineno})"
    if all(compiled[name].tobytes() == first[name].tobytes() for name in compiled):
        return None
    returned = [_flattened(attempt) for attempt in attempts if not isinstance(attempt, Exception)]
    for name, values in _flattened(compiled).items():
        expected = np.array([attempt[name] for attempt in returned])
        explained = _within_rounding(values, expected)
        if not explained.all():
            index = explained.argmin()
            where = f"entry {index} of {name}" if len(values) > 1 else name
            return f"{where} was {values[index]} compiled, and {expected[0, index]} in Python"
    return None


def _within_rounding(values: Array, expected: Array) -> Array:
    """For each value [n], whether Python's attempts [attempts, n] came near it, or scatter as widely."""
    if values.dtype.kind not in "fc":
        return (expected[0] == values) | (expected != expected[0]).any(axis=0)
    finite = np.isfinite(expected)
    scatter = abs(expected - expected[0]).max(axis=0)
    allowed = 4 * scatter + _RELATIVE_TOLERANCE * abs(expected[0]) + _ABSOLUTE_TOLERANCE
    same = (expected[0] == values) | (np.isnan(expected[0]) & np.isnan(values))
    return same | np.where(finite.all(axis=0), abs(values - expected[0]) <= allowed, finite.any(axis=0))


def _flattened(results: Mapping[str, Array]) -> Results:
    return {name: part.ravel() for item in results.items() for name, part in _fields(*item)}
