"""Reading and validating what a compiled environment declares: its spaces, state and functions."""

import dis
import enum
import inspect
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.config.values import checked, count
from paceline.errors import EnvError, InputError
from paceline.spaces import MASK_KEY, Array, Layout, Space

SWAPPED = "advance must return reward, terminated, in that order, with terminated as True or False"

_VARIABLE_OPCODES = {*dis.haslocal, *dis.hasfree}


class Form(enum.IntEnum):
    SINGLE, PARALLEL, TURNS = range(3)


_SHARED = {"start": "state, params, rng", "global_state": "state, params, out", "info": "state, params, out"}
_SEVERAL = _SHARED | dict.fromkeys(("observe_agent", "action_mask"), "state, params, agent, out")
_SINGLE = _SHARED | dict.fromkeys(("observe", "action_mask"), "state, params, out")
_SIGNATURES = {
    Form.SINGLE: _SINGLE | {"advance": "state, params, action, rng"},
    Form.PARALLEL: _SEVERAL | {"advance": "state, params, actions, rewards, rng"},
    Form.TURNS: _SEVERAL | {"advance": "state, params, action, rewards, rng", "turn": "state, params"},
}
_OPTIONAL = ("action_mask", "global_state", "info")


@dataclass(frozen=True)
class Declaration:
    name: str
    form: Form
    agents: tuple[str, ...]
    layout: Layout
    state_dtype: np.dtype[Any]
    functions: dict[str, FunctionType]
    time_limit: int | None
    state_shape: tuple[int, ...]
    """The shape of the global state."""
    info_names: tuple[str, ...]
    attributes: list[Any]

    @staticmethod
    def of(env: Any, form: Form, agents: Any, observation_space: Space, action_space: Space) -> "Declaration":
        name = type(env).__name__
        if not agents or not all(isinstance(agent, str) for agent in agents):
            raise InputError(f"{name}.possible_agents must be a list of names, not {agents!r:.60}.")
        functions = _functions(env, form)
        _check_observation_space(name, observation_space, action_space, functions)
        state_space = getattr(env, "state_space", None)
        info_names = env.info_names
        if ("global_state" in functions) != isinstance(state_space, spaces.Box):
            raise InputError(f"{name} needs both global_state and a Box as state_space, or neither.")
        if isinstance(info_names, str) or ("info" in functions) != bool(info_names):
            raise InputError(f"{name} needs both the function info and a list as info_names, or neither.")
        if len({each for each in info_names if each and isinstance(each, str)}) < len(info_names):
            raise InputError(f"{name}.info_names must be names that all differ, not {info_names!r:.100}.")
        limit = None if env.time_limit is None else checked(f"{name}.time_limit", count(), env.time_limit)
        return Declaration(
            name,
            form,
            tuple(agents),
            Layout.of(observation_space, action_space),
            _state_dtype(name, env.state_dtype),
            functions,
            limit,
            state_space.shape if state_space is not None else (0,),
            tuple(info_names),
            _attributes(env),
        )

    def fits(self, env: Any) -> bool:
        """Whether another environment has the same declaration. This is much faster than building its own."""
        return _attributes(env) == self.attributes

    @cached_property
    def observation_form(self) -> tuple[np.dtype[Any], tuple[int, ...]]:
        """The dtype and the shape of what `observe` fills: an array, or for a Dict a record of arrays."""
        space: Any = self.layout.observation.space
        if not isinstance(space, spaces.Dict):
            return space.dtype, space.shape
        return np.dtype([(key, part.dtype, part.shape) for key, part in space.items()], align=True), ()

    @cached_property
    def actions_form(self) -> tuple[np.dtype[Any], tuple[int, ...]]:
        """The dtype and the shape of all agents' actions."""
        codec = self.layout.action
        fractional = any(part.space.dtype.kind == "f" for part in codec.parts)
        row = () if isinstance(codec.space, spaces.Discrete) else (codec.width,)
        return np.dtype(np.float64 if fractional else np.int64), (len(self.agents), *row)

    @cached_property
    def action_bounds(self) -> Array:
        """For each column of an action: the lowest value, the highest, and 1 if it is a whole number."""
        codec = self.layout.action
        bounds = np.vstack([codec.valid_range, np.ones(codec.width)])
        for part in codec.parts:
            if part.is_box:
                bounds[:2, part.columns] = part.space.low.ravel(), part.space.high.ravel()
                bounds[2, part.columns] = part.space.dtype.kind != "f"
        return bounds

    def as_actions(self, rows: Array) -> Array:
        """Rows of actions as `advance` takes them: within their bounds, and in its dtype."""
        dtype, shape = self.actions_form
        low, high, whole = self.action_bounds
        return np.clip(np.where(whole, rows.round(), rows), low, high).astype(dtype).reshape(-1, *shape[1:])

    @property
    def masked(self) -> bool:
        return "action_mask" in self.functions or self.layout.observation.has_mask


def _attributes(env: Any) -> list[Any]:
    prefix = "single_" if hasattr(env, "possible_agents") else ""
    names = f"{prefix}observation_space", f"{prefix}action_space", "possible_agents", "state_space"
    names_of_functions = (*_SINGLE, *_SIGNATURES[Form.TURNS])
    methods = [getattr(env, name, None) for name in names_of_functions]
    functions = [getattr(method, "__func__", method) for method in methods]
    return [*functions, env.state_dtype, env.info_names, *(getattr(env, name, None) for name in names)]


def _functions(env: Any, form: Form) -> dict[str, FunctionType]:
    functions = {}
    for role, arguments in _SIGNATURES[form].items():
        function: Any = getattr(env, role, None)
        if function is None and role in _OPTIONAL:
            continue
        function = getattr(function, "py_func", function)  # It may have Numba's decorator.
        try:
            inspect.signature(function).bind(*arguments.split(", "))
            fits = isinstance(function, FunctionType)
        except (TypeError, ValueError):
            fits = False
        if not fits:
            raise InputError(
                f"{type(env).__name__} needs `{role}({arguments})` as a @staticmethod, without self."
            )
        check_writes_in_place(function, arguments.split(", "))
        functions[role.removesuffix("_agent")] = function  # In PettingZoo, `observe` is taken.
    return functions


def _check_observation_space(
    name: str, space: Space, action_space: Space, functions: dict[str, FunctionType]
) -> None:
    parts = list(space.values()) if isinstance(space, spaces.Dict) else [space]
    if not all(isinstance(part, spaces.Box | spaces.MultiBinary) for part in parts):
        raise InputError(f"{name}'s observation space must be a Box or a Dict of Boxes, not {space!r:.100}.")
    if any(part.dtype == np.float16 for part in parts):
        raise InputError(f"{name}'s observation space has float16, which Numba lacks. Use float32.")
    if not isinstance(action_space, spaces.Space):
        raise InputError(f"{name}'s action space must be a Gymnasium space, not {action_space!r:.60}.")
    logits = Layout.of(space, action_space).action.logits
    if "action_mask" in functions and not logits:
        raise InputError(f"{name} has an action_mask, but its action space has no discrete part.")
    if isinstance(space, spaces.Dict) and MASK_KEY in space.spaces:
        if "action_mask" in functions:
            raise InputError(f"{name} has action_mask as a function and in its observation. Keep one.")
        if (size := int(np.prod(space[MASK_KEY].shape or ()))) != logits:
            raise InputError(f"{name}'s action_mask has {size} entries, but its actions need {logits}.")


def _state_dtype(name: str, fields: Any) -> np.dtype[Any]:
    wanted = f'{name}.state_dtype must be a list of fields of numbers, such as [("position", "f8", 2)]'
    try:
        dtype = np.dtype(list(fields) if isinstance(fields, tuple) else fields, align=True)
    except (TypeError, ValueError) as error:
        raise InputError(f"{wanted}: {error}.") from None
    if not dtype.names or dtype.hasobject:
        raise InputError(f"{wanted}, not {fields!r:.100}.")
    _check_fields(name, dtype)
    return dtype


def _check_fields(name: str, record: np.dtype[Any]) -> None:
    for field in record.names or ():
        item = record[field].base
        is_text_array = item.kind in "SU" and record[field].shape
        if item.names:
            _check_fields(name, item)
        elif item.char in "egGV" or not item.isnative or is_text_array:
            raise InputError(
                f"{name}.state_dtype has {item} in the field {field!r}, which Numba lacks. Use bool, an "
                "integer type, float32 or float64."
            )


def is_swapped(reward: np.dtype[Any], terminated: np.dtype[Any]) -> bool:
    """Whether `advance` seems to return `terminated, reward`: the second dtype is the wider kind."""
    ranks = {"b": 0, "i": 1, "u": 1}
    return ranks.get(terminated.kind, 2) > ranks.get(reward.kind, 2)


def as_terminated(returned: Any) -> bool:
    """Whether what `advance` returned ends the episode. Kernels compile this too."""
    if returned < 0 or returned % 1:
        raise EnvError("terminated must be True or False, not a negative number or a fraction")
    return returned > 0


def check_writes_in_place(function: FunctionType, arguments: list[str]) -> None:
    """Raise if the function rebinds an output argument, or returns its result instead of writing it.

    Either would silently leave all zeros. `arguments` are the documented names of its parameters.
    """
    code = function.__code__
    for argument, name in zip(arguments, code.co_varnames[: code.co_argcount], strict=False):
        if argument in ("state", "out", "rewards") and (fault := _fault(code, argument, name)):
            raise InputError(
                f"{code.co_filename}, line {code.co_firstlineno}: {function.__name__} {fault}, which has no "
                f'effect. Write into it, as in {name}[:] = values for an array, or {name}["key"] = values.'
            )


def _fault(code: CodeType, argument: str, name: str) -> str | None:
    use = _first_use(code, name)
    if use == "STORE":
        return f"assigns to the name {name}"
    if use is None and argument == "out" and _returns_a_value(code):
        return f"returns its result and leaves {name} as it is"
    return None


def _first_use(code: CodeType, name: str) -> str | None:
    """The first use of a variable: "LOAD", "STORE" or None. From Python 3.13 an instruction may make two."""
    for instruction in dis.get_instructions(code):
        if instruction.opcode in _VARIABLE_OPCODES:
            names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
            for use, variable in zip(re.findall("LOAD|STORE", instruction.opname), names, strict=False):
                if variable == name:
                    return str(use)
    return None


def _returns_a_value(code: CodeType) -> bool:
    return any(
        second.opname == "RETURN_VALUE" and (first.opname, first.argval) != ("LOAD_CONST", None)
        for first, second in pairwise(dis.get_instructions(code))
    )
