"""Compiled code gives Python's result, or an error."""

import math
import time

import numba
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from pettingzoo.test import parallel_api_test

import paceline
from paceline.envs.compiled import comparison
from paceline.envs.compiled.user_code import PythonCode
from paceline.training.check import check
from tests.envs.compiled.samples import Corridor, Shop, Stones, Team, transitions
from tests.games import bits, tiny, trained

LATE = 200  # Beyond the episodes that are compared with Python.


class Edges(paceline.CompiledEnv):
    """At step LATE it computes case number `case` with `n`. Its reward is the result."""

    observation_space, action_space = Box(0, 255, (1,), np.uint8), Discrete(2)
    state_dtype = (
        *(("steps", "i8"), ("small", "i1"), ("byte", "u1"), ("bits", "u8"), ("single", "f4")),
        *(("pair", "i1", 2), ("row", "f8", 3), ("grid", "f8", (3, 3))),
    )

    def __init__(self, case, n):
        super().__init__(case=case, n=n, goal=0.7)

    @staticmethod
    def start(state, params, rng):
        state["small"], state["byte"] = 100, 129
        for index in range(9):
            state["grid"][index // 3, index % 3] = index + 1

    @staticmethod
    def advance(state, params, action, rng):
        state["steps"] += 1
        if state["steps"] != LATE:
            return 0.0, False
        if params.case < 30:
            return with_numbers(state, params, params.case, params.n), False
        return with_arrays(state, params.case, params.n), False

    @staticmethod
    def observe(state, params, out):
        if state["steps"] == LATE and params.case == 29:
            out[0] = params.n


def with_numbers(state, params, case, n):
    result = 0.0
    if case == 0:
        result = 10**-n
    elif case == 1:
        result = pow(10, n)
    elif case == 2:
        result = 7 // n
    elif case == 3:
        result = 7 % n
    elif case == 4:
        result = divmod(7, n)[0]
    elif case == 5:
        result = 1 << n
    elif case == 6:
        result = 64 >> n
    elif case == 7:
        result = n * n
    elif case == 8:
        result = n + n
    elif case == 9:
        state["small"] = n
    elif case == 10:
        state.small = n
    elif case == 11:
        state["pair"][n % 2] = n
    elif case == 12:
        state["pair"] = 1, n
    elif case == 13:
        state["pair"][:] = n
    elif case == 14:
        state["small"] = n / 2
        result = state["small"]
    elif case == 15:
        state["steps"] = math.nan if n else 1.5
    elif case == 16:
        result = int(math.inf if n else -2.5)
    elif case == 17:
        result = math.floor(1e30 * n)
    elif case == 18:
        result = max(0.0, math.sqrt(n))
    elif case == 19:
        result = max(-9.0, math.log(n))
    elif case == 20:
        result = state["small"] + params.n
    elif case == 21:
        state["byte"] = n
        result = state["byte"] - 1
    elif case == 22:
        state["byte"] = n
        result = -state["byte"]
    elif case == 23:
        result = int(state["small"]) * 3 + (int(state["byte"] // 2) - int(state["byte"]))
    elif case == 24:
        state["byte"] = state["byte"] << 1 | 1
        result = state["byte"]
    elif case == 25:
        state["bits"] |= 1 << 63
        state["bits"] = state["bits"] * np.uint64(3) + np.uint64(5)
        result = state["bits"] >> np.uint64(60)
    elif case == 26:
        state["single"] = 0.7
        result = int(state["single"] >= params.goal) + 2 * int(-state["single"] == -params.goal)
    elif case == 27:
        result = 5 << n
    elif case == 28:
        result = np.int8(params.n)
    return float(result)


def with_arrays(state, case, n):
    row, grid = state["row"], state["grid"]
    if case == 30:
        row += grid[0, :n]
    elif case == 31:
        np.add(grid[0, :n], grid[1, :n], row)
    elif case == 32:
        return np.take(grid, np.array([n]), axis=1)[2, 0]
    elif case == 33:
        return np.take_along_axis(grid, np.full((3, 1), n), 1)[2, 0]
    elif case == 34:
        return grid[0][grid[1, :n] > 0].sum()
    elif case == 35:
        grid -= grid[n]
        return grid[2, 2]
    elif case == 36:
        grid[:1] += grid[:n]
    elif case == 37:
        state["pair"] = [1, n]
    elif case == 38:
        state["pair"].fill(n)
    elif case == 39:
        return float((state["small"] > n) + (grid[0, 0] > n) + ((case > n) + (case > 1)))
    return row[2]


def last_reward(case, n, compile_env):
    if compile_env:
        with paceline.Sampler(lambda: Edges(case, n), "random", num_envs=1) as sampler:
            (segment,) = sampler.collect(steps=LATE)
        return segment.rewards[-1]
    env = Edges(case, n)
    env.reset()
    return [env.step(0)[1] for _ in range(LATE)][-1]


@pytest.mark.parametrize(
    ("case", "sound", "faulty", "words"),
    [
        (0, -2, 2, r"negative power.*10\.0 \*\* -n \(in with_numbers\)"),
        (1, 18, 19, r"\*\* does not fit int64"),
        *[(case, -2, 0, "divided by 0") for case in (2, 3, 4)],
        (5, 62, 64, "shift"),
        (6, 3, -1, "shift"),
        (7, 2**31, 2**32, r"\* does not fit int64"),
        (8, 2**61, 2**62, r"\+ does not fit int64"),
        (9, 127, 128, "field 'small' does not fit int8, which holds -128 to 127"),
        (10, -128, -129, "field 'small' does not fit int8"),
        *[(case, 127, 200, "does not fit int8") for case in (11, 12, 13, 28, 37, 38)],
        (14, -257, -258, "does not fit int8"),
        *[(case, 0, 1, "does not fit int64") for case in (15, 16, 17)],
        (18, 0, -1, "math.sqrt has no finite result"),
        (19, 2, 0, "math.log has no finite result"),
        (20, 27, 28, r"apply int\(\) first.*\+ does not fit int8"),
        (21, 1, 0, "- does not fit uint8"),
        (22, 0, 1, "negated number does not fit uint8"),
        (27, 60, 62, "<< does not fit 64 bits"),
        (29, 255, 256, r"does not fit uint8.*\(in observe\)"),
        (30, 1, 2, "cannot be broadcast"),
        (31, 3, 2, "cannot be broadcast"),
        (36, 1, 2, "cannot be broadcast"),
        (32, 2, 3, "IndexError"),
        (33, 2, 3, "IndexError"),
        (39, 2, 0, r"True \+ True is True in NumPy"),
        (34, 3, 2, "boolean index has another shape"),
    ],
)
def test_a_late_fault_is_an_error_and_the_value_beside_it_is_pythons(case, sound, faulty, words):
    assert last_reward(case, sound, True) == pytest.approx(last_reward(case, sound, False))
    with pytest.raises(paceline.EnvError, match=words):
        last_reward(case, faulty, True)


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize(("case", "expected"), [(23, 235), (24, 3), (25, 8), (26, 3), (35, 6)])
def test_where_numba_alone_would_differ_the_result_is_pythons(case, expected):
    assert last_reward(case, 0, True) == last_reward(case, 0, False) == expected


def corridor(**functions):
    return type("Changed", (Corridor,), {role: staticmethod(each) for role, each in functions.items()})


def swapped(state, params, action, rng):
    return action == 1, -1.0


def swapped_at_the_goal(state, params, action, rng):
    if params.length > 0:
        return True, 10
    return -1, False


def ends_with_a_fraction(state, params, action, rng):
    return 0.0, 0.5


@pytest.mark.parametrize("compile_env", [True, False])
@pytest.mark.parametrize("advance", [swapped, swapped_at_the_goal, ends_with_a_fraction])
def test_a_reward_in_the_place_of_terminated_is_refused(advance, compile_env):
    with pytest.raises(paceline.PacelineError, match=r"terminated (as|must be) True or False"):
        trained(corridor(advance=advance), tiny(1, compile_env=compile_env))


@pytest.mark.parametrize(
    "advance",
    [
        lambda state, params, action, rng: (params.length > 0, True),
        lambda state, params, action, rng: (1, params.length),
        lambda state, params, action, rng: (1.0, 1.0),
    ],
)
def test_a_boolean_reward_and_a_number_as_terminated_are_read(advance):
    assert paceline.evaluate("random", corridor(advance=advance), 2).mean_return == 1


def pays_bytes(state, params, action, rng):
    total = 0
    for number in np.full(2, 100, np.int8):
        total += number
    return float(total), False


def sums_into_a_byte(state, params, out):
    total = 0
    for number in np.full(3, 100, np.int8):
        total += number
    out[0] = total


def forgets_a_variable(state, params, rng):
    if params.length < 0:
        first = 3
    state["position"] = first


@pytest.mark.parametrize(
    ("functions", "words"),
    [
        ({"advance": pays_bytes}, "pays_bytes differs.*step 1 .*reward was 200.0 compiled, and -56.0 in"),
        ({"observe": sums_into_a_byte}, "out was 300.0 compiled, and 44.0 in Python"),
        (
            {"start": forgets_a_variable},
            r"only Python raised UnboundLocalError.*test_like_python.py, line \d",
        ),
    ],
)
def test_another_difference_stops_training_and_fails_the_check(functions, words):
    with pytest.raises(paceline.EnvError, match=words):
        paceline.Trainer(corridor(**functions), tiny(1))
    result = check(corridor(**functions), paceline.Config())
    assert not result.ok
    assert "differs from Python" in result.findings[0].message


@numba.njit
def length_of(params):
    return params.length


class Rounding(Corridor):
    """All that rounding can do: chaos within a step, cancellation, and ties that decide a branch."""

    observation_space = Box(-np.inf, np.inf, (3,))
    state_dtype = (("chaos", "f4"), ("cash", "f4"), ("ticks", "f4", 5), ("drift", "f8"), ("hits", "i4"))

    @staticmethod
    def start(state, params, rng):
        state["chaos"], state["cash"], drift = rng.random(), 1e7 * rng.random(), rng.random()
        for _ in range(100):
            drift = 3.9 * (drift - drift**2.0)
        state["drift"] = drift

    @staticmethod
    def advance(state, params, action, rng):
        for _ in range(50):
            state["chaos"] = 3.9 * state["chaos"] * (1 - state["chaos"])
        for index in range(5):
            tenths = round(10 * float(state["ticks"][index])) + 1
            if state["ticks"][index] + 0.1 >= tenths / 10:
                state["hits"] += rng.integers(length_of(params))
            state["ticks"][index] += 0.1 * rng.integers(2)
        return state["cash"] * 1.0000001 - state["cash"], state["ticks"][0] - 0.2 > 0.7

    @staticmethod
    def observe(state, params, out):
        out[0], out[1], out[2] = state["chaos"], state["hits"], state["ticks"][1] * 10 % 1


def test_rounding_is_no_difference(monkeypatch):
    monkeypatch.setattr(comparison, "_CPU_SECONDS", math.inf)
    assert trained(Rounding, tiny(1)).version == 1


def test_a_python_copy_may_call_c_code_that_imports():
    """NumPy's `array.max()` does so at its first call in a process, and `strptime` at every call."""
    assert PythonCode().copy_of(lambda: time.strptime("1999", "%Y").tm_year)() == 1999


def test_comparing_changes_no_bit_of_a_run(monkeypatch):
    monkeypatch.setattr(comparison, "_compared", set())
    compared = bits(trained(Shop, tiny(2)).policy())
    assert comparison._compared
    monkeypatch.setattr("paceline.envs.compiled.adapter.compare_with_python", lambda *_: None)
    assert bits(trained(Shop, tiny(2)).policy()) == compared


class Lamps(Corridor):
    observation_space = Dict({"lit": Box(0, 1, (2, 3), bool)})
    state_dtype = (("lit", "?", (2, 3)), ("spare", [("lit", "?", 3)], 2))

    @staticmethod
    def start(state, params, rng):
        state["spare"][1]["lit"] = True, False, True

    @staticmethod
    def advance(state, params, action, rng):
        state["lit"][0, rng.integers(3)] ^= True
        state["lit"][1] = state["spare"][1]["lit"]
        return state["lit"].sum(), state["lit"][0].all()

    @staticmethod
    def observe(state, params, out):
        out["lit"] = state["lit"]


def test_a_field_may_be_an_array_of_booleans():
    with paceline.Sampler(Lamps, "random", num_envs=1) as sampler:
        (first,) = sampler.collect(steps=1)
    assert first.rewards.tolist() == [3]
    assert first.final_observation["lit"][1].tolist() == [True, False, True]
    assert bits(trained(Lamps, tiny(2)).policy()) == bits(trained(Lamps, tiny(2, compile_env=False)).policy())


@pytest.mark.parametrize("field", [("odd", ">f8"), ("odd", "V4"), ("inner", [("odd", "f2")], 2)])
def test_a_field_that_numba_lacks_is_named(field):
    with pytest.raises(paceline.InputError, match=r"state_dtype has .* in the field 'odd'"):
        trained(type("Wrong", (Corridor,), {"state_dtype": [("position", "i4"), field]}), tiny(1))


@pytest.mark.parametrize("name", ["action_space", "observation_space"])
def test_a_space_of_an_agents_own_is_refused_unless_it_is_the_shared_one(name):
    def own(self, agent):
        return Discrete(9) if agent == "porter_1" else getattr(self, f"single_{name}")

    with pytest.raises(paceline.InputError, match=f"has its own {name}"):
        trained(type("Unlike", (Team,), {name: own}), tiny(1))
    same = type("Alike", (Team,), {name: lambda self, agent: getattr(self, f"single_{name}")})
    assert bits(trained(same, tiny(1)).policy("scout")) == bits(trained(Team, tiny(1)).policy("scout"))


def test_an_observe_method_of_a_turn_based_game_is_not_bypassed():
    class Blind(Stones):
        def observe(self, agent):
            return 0 * super().observe(agent)

    with paceline.Sampler(Blind, "random") as sampler:
        played = transitions(sampler.collect(steps=4))
    assert not np.concatenate([each["observations"] for each in played.values()]).any()


class Masked(Team):
    @staticmethod
    def advance(state, params, actions, rewards, rng):
        rewards[:] = actions.sum()
        return False

    @staticmethod
    def action_mask(state, params, agent, out):
        out[1:] = True


@pytest.mark.parametrize(
    "space", [MultiDiscrete([2, 3]), Dict({"a": Tuple([Discrete(2), Box(0, 1, (1,))]), "b": Discrete(3)})]
)
def test_a_mask_of_several_parts_has_the_form_that_pettingzoo_samples_with(space):
    env = type("Parts", (Masked,), {"single_action_space": space})
    parallel_api_test(env(), 10)
    runs = [trained(env, tiny(1, compile_env=compile_env)) for compile_env in (True, False)]
    assert bits(runs[0].policy("scout")) == bits(runs[1].policy("scout"))
    result = check(env, paceline.Config())
    assert result.ok
    assert "api" not in [finding.kind for finding in result.findings]


def test_a_mask_of_bits_is_read_in_python_too():
    env = type("Bits", (Masked,), {"single_action_space": MultiBinary(2)})
    runs = [trained(env, tiny(1, compile_env=compile_env)) for compile_env in (True, False)]
    assert bits(runs[0].policy("scout")) == bits(runs[1].policy("scout"))
