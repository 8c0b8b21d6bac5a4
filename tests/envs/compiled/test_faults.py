"""The user's code may be wrong."""

import inspect
import math
import random
import re

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import paceline
from tests.envs.compiled.samples import Corridor, Stones, Team
from tests.games import tiny, trained

TABLE = np.arange(3.0)


class Faulty(paceline.CompiledEnv):
    """It commits fault number `fault` in its third step. An `index` of 3 is just out of range."""

    observation_space = Dict({"first": Box(-9, 9, (3,)), "second": Box(-9, 9, (3,))})
    action_space, state_space = Discrete(3), Box(-9, 9, (3,))
    state_dtype = (("steps", "i8"), ("row", "f8", 3), ("grid", "f8", (3, 3)), ("after", "f8", 9))

    def __init__(self, fault, index=3):
        super().__init__(fault=fault, index=index, table=TABLE)

    @staticmethod
    def start(state, params, rng):
        pass

    @staticmethod
    def advance(state, params, action, rng):
        state["steps"] += 1
        fault, index, reward = params.fault if state["steps"] == 3 else -1, params.index, 0.0
        if fault == 0:
            state["row"][index] = 1
        elif fault == 1:
            reward = state["row"][-1 - index]
        elif fault == 2:
            state["grid"][0, index] = 1
        elif fault == 3:
            state["grid"][index][0] = 1
        elif fault == 4:
            reward = params.table[index]
        elif fault == 5:
            reward = element(TABLE, index)
        elif fault == 6:
            reward = (1.0, 2.0, 3.0)[index]
        elif fault == 7:
            state["row"][1:][index - 1] = 1
        elif fault == 8:
            state["grid"][:, index][0] = 1
        elif fault == 9:
            state["grid"][0:2, index] = 1
        elif fault == 10:
            state["row"][np.array([0, index])] = 1
        elif fault == 11:
            reward = state["row"][np.array([0, index])][1]
        elif fault == 12:
            reward = state["grid"][np.array([0, index]), 1][1]
        elif fault == 13:
            state["grid"][index] = 1
        elif fault == 14:
            state["row"][np.ones(index + 1, np.bool_)] = 1
        elif fault == 15:
            reward = [1.0, 2.0, 3.0][index]
        elif fault == 30:
            reward = math.nan
        elif fault == 31:
            raise ValueError("the tank is empty")
        elif fault == 32:
            raise ValueError(f"tank {index} is empty")
        elif fault == 33:
            reward = rng.integers(0)
        elif fault == 34:
            state["row"] = np.ones(index + 1)
        elif fault == 38:
            return None
        return reward, False

    @staticmethod
    def observe(state, params, out):
        if state["steps"] == 3 and params.fault == 16:
            out["first"][params.index] = 1
        if state["steps"] == 3 and params.fault == 35:
            out["second"][1] = math.nan

    @staticmethod
    def action_mask(state, params, out):
        out[0] = state["steps"] != 3 or params.fault != 36
        if state["steps"] == 3 and params.fault == 17:
            out[params.index] = True

    @staticmethod
    def global_state(state, params, out):
        if state["steps"] == 3 and params.fault == 18:
            out[params.index] = 1
        if state["steps"] == 3 and params.fault == 37:
            out[0] = math.inf


def element(array, index):
    return array[index]


def train_faulty(fault, index=3, **settings):
    """The second of two environments is the faulty one."""
    envs = [lambda: Faulty(-1), lambda: Faulty(fault, index)]
    trained(envs, tiny(1, num_envs=2, algo="mappo", **settings))


@pytest.mark.parametrize("fault", range(19))
def test_an_index_out_of_range_names_environment_and_step(fault):
    train_faulty(fault, index=2)
    with pytest.raises(
        paceline.EnvError, match=r"(?i)environment 1\b.*step [23]\b.*Faulty\.\w+ raised IndexError"
    ):
        train_faulty(fault)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (31, "advance raised ValueError: the tank is empty"),
        (32, "advance raised ValueError: tank 3 is empty"),
        (33, "rng.integers needs a range"),
        (34, "advance raised ValueError: an array was assigned to a field of another shape"),
        (38, "advance raised TypeError"),
    ],
)
@pytest.mark.parametrize("settings", [{}, {"workers": None}, {"frame_stack": 2}])
def test_an_exception_names_environment_and_step(fault, words, settings):
    with pytest.raises(paceline.EnvError, match=rf"(?i)environment 1\b.*step [23]\b.*{words}"):
        train_faulty(fault, **settings)


@pytest.mark.parametrize(
    ("fault", "word"), [(30, "reward"), (35, "observation"), (36, "mask"), (37, "state")]
)
def test_an_invalid_result_is_reported_as_without_compiling(fault, word):
    messages = []
    for compile_env in (True, False):
        with pytest.raises(paceline.EnvError, match=rf"(?i)environment 1\b.*{word}") as raised:
            train_faulty(fault, compile_env=compile_env)
        messages.append(str(raised.value))
    assert messages[0] == messages[1]


def test_a_turn_that_is_nobodys_is_an_error():
    with pytest.raises(paceline.EnvError, match=r"Stones.turn .*not the index of an agent"):
        trained(lambda: Stones(players=99), tiny(1))


def test_a_sampler_starts_afresh_after_an_error():
    with paceline.Sampler(lambda: Faulty(0), "random", num_envs=2) as sampler:
        with pytest.raises(paceline.EnvError):
            sampler.collect(steps=5)
        sampler.reset()
        assert [segment.ticks.tolist() for segment in sampler.collect(steps=2)] == [[0, 1]] * 2


def in_python_only(number):
    return float(open(str(number)).read())  # here  # noqa: PTH123


def calls_python(state, params, action, rng):
    return in_python_only(action), False


def unknown_field(state, params, action, rng):
    state["postion"] += 1  # here
    return 0.0, False


def unknown_parameter(state, params, action, rng):
    return params.lenght, False  # here


def unknown_method(state, params, action, rng):
    return rng.choice(3), False  # here


def unknown_name(state, params, action, rng):
    return missing, False  # here  # noqa: F821


def sets_parameter(state, params, action, rng):
    params.length = 3  # here
    return 0.0, False


def writes_to_constant(state, params, action, rng):
    TABLE[0] = 1  # here
    return 0.0, False


def imports(state, params, action, rng):
    import random  # here

    return random.random(), False


def unchecked(state, params, action, rng):  # here
    return TABLE.flat[action], False


def returns_nothing(state, params, action, rng):  # here
    state["position"] += 1


def returns_five(state, params, action, rng):  # here
    return 0.0, 0.0, False, False, 0


def draws_from_numpy(state, params, action, rng):
    return np.random.normal(), False  # here


RANDOM, RAND, GENERATOR = random.random, np.random.rand, np.random.default_rng(0)


def draws_by_an_imported_name(state, params, action, rng):
    return RANDOM(), False  # here


def draws_by_a_name_from_numpy(state, params, action, rng):
    return RAND(), False  # here


def draws_from_a_generator(state, params, action, rng):
    return GENERATOR.random(), False  # here


def draws_several(state, params, action, rng):
    return rng.normal(0, 1, 3).sum(), False  # here


def clips_a_number(state, params, action, rng):
    return np.clip(rng.random(), 0.1, 0.9), False  # here


def assigns_text(state, params, action, rng):
    state["position"] = "far"  # here
    return 0.0, False


def returns_array(state, params, action, rng):  # here
    return TABLE, False


@pytest.mark.parametrize(
    ("advance", "culprit", "words"),
    [
        (calls_python, in_python_only, "open"),
        (unknown_field, None, "postion"),
        (unknown_parameter, None, "lenght"),
        (unknown_method, None, "choice"),
        (unknown_name, None, "missing"),
        (sets_parameter, None, "length"),
        (writes_to_constant, None, "readonly"),
        (imports, None, "(?i)import"),
        (unchecked, None, "ravel"),
        (returns_nothing, None, "must return two values"),
        (returns_five, None, "must return two values"),
        (draws_from_numpy, None, "Draw them from rng"),
        (draws_by_an_imported_name, None, "Draw them from rng"),
        (draws_by_a_name_from_numpy, None, "Draw them from rng"),
        (draws_from_a_generator, None, "Draw them from rng"),
        (draws_several, None, "draws one number"),
        (clips_a_number, None, r"min\(max"),
        (assigns_text, None, r"setitem\(record, position, far\)"),
        (returns_array, None, "must return two values"),
    ],
)
def test_what_cannot_be_compiled_is_named_briefly_with_its_line(advance, culprit, words):
    lines, first = inspect.getsourcelines(culprit or advance)
    line = first + next(index for index, text in enumerate(lines) if "# here" in text)
    with pytest.raises(paceline.InputError) as raised:
        paceline.Sampler(type("Corridor", (Corridor,), {"advance": staticmethod(advance)}), "random")
    message = str(raised.value).replace(__file__, "FILE")
    assert re.match(rf"FILE, line {line}\b", message)
    assert re.search(words, message.splitlines()[0])
    assert len(message) < 400


def returns_observation(state, params, out):
    return np.array([state["position"]])


def replaces_observation(state, params, observation):
    observation = np.array([state["position"]])
    return observation / params.length


def replaces_state(state, params, rng):
    state = {"position": 3}  # noqa: F841


def replaces_rewards(state, params, actions, rewards, rng):
    rewards = actions * 2.0
    return rewards[0] > 0


@pytest.mark.parametrize("compile_env", [True, False])
@pytest.mark.parametrize(
    ("kind", "role", "function", "words"),
    [
        (Corridor, "observe", returns_observation, "returns its result and leaves out as it is"),
        (Corridor, "observe", replaces_observation, "assigns to the name observation"),
        (Corridor, "start", replaces_state, "assigns to the name state"),
        (Team, "advance", replaces_rewards, "assigns to the name rewards"),
    ],
)
def test_a_result_that_would_be_lost_is_refused(kind, role, function, words, compile_env):
    line = function.__code__.co_firstlineno
    with pytest.raises(paceline.InputError, match=f"line {line}: {function.__name__} {words}"):
        trained(type("Wrong", (kind,), {role: staticmethod(function)}), tiny(1, compile_env=compile_env))


def test_an_output_may_be_changed_in_place_reshaped_and_returned():
    class Fine(Corridor):
        @staticmethod
        def observe(state, params, out):
            out += 0.25
            out = out.reshape(1, 1)
            out[0, 0] *= 2
            return out

    assert Fine().reset()[0].tolist() == [0.5]


def test_an_array_parameter_cannot_be_written():
    class Vandal(Faulty):
        @staticmethod
        def start(state, params, rng):
            params.table[0] = 1

    with pytest.raises(paceline.InputError, match=r"readonly.*\n +params.table\[0\] = 1"):
        paceline.Sampler(lambda: Vandal(-1), "random")
    with pytest.raises(ValueError, match="read-only"):
        Vandal(-1).reset()


@pytest.mark.parametrize(
    ("attributes", "words"),
    [
        ({"observe": lambda self, state, params, out: None}, "as a @staticmethod"),
        ({"observe": lambda state, params, out: None}, "as a @staticmethod"),
        ({"start": None}, r"needs `start\(state, params, rng\)`"),
        ({"state_dtype": None}, "state_dtype must be a list of fields"),
        ({"state_dtype": [("name", object)]}, "state_dtype must be a list of fields"),
        ({"state_dtype": [("position", "i4"), ("small", "f2")]}, "state_dtype"),
        ({"observation_space": Box(0, 1, (1,), np.float16)}, "float16"),
        ({"observation_space": Discrete(3)}, "must be a Box or a Dict of Boxes"),
        ({"time_limit": 0}, "time_limit"),
        ({"info_names": ["cost"]}, "both the function info"),
        ({"__init__": lambda self: None}, r"must call super\(\).__init__"),
        ({"__init__": lambda self: Corridor.__init__(self, "long")}, "The parameter 'length'"),
    ],
)
def test_a_wrong_declaration_is_named(attributes, words):
    with pytest.raises(paceline.InputError, match=words):
        trained(type("Wrong", (Corridor,), attributes), tiny(1))
