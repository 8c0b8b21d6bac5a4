"""Helper functions, the cache of compiled code, and signals."""

import enum
import importlib
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numba
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict

import paceline
from paceline.envs.builtin import spread
from tests.envs.compiled.samples import Corridor, Stones
from tests.games import bits, tiny, trained

ROOT = Path(__file__).parents[3]


def first_reward(env):
    with paceline.Sampler(env, "random") as sampler:
        (segment,) = sampler.collect(steps=1)
        return segment.rewards.item()


def with_advance(advance):
    return type("Corridor", (Corridor,), {"advance": staticmethod(advance)})


class Coin(enum.IntEnum):
    PENNY = 1


class Rates(NamedTuple):
    low: float
    high: float


RATES = Rates(1.0, 2.0)


@numba.njit
def doubled(number):
    return 2 * number


def factorial(number):
    return 1 if number < 2 else number * factorial(number - 1)


def scaled(number, factor=3):
    return factor * number


class Helped(Corridor):
    BONUS = 100

    @staticmethod
    def tripled(number):
        return scaled(number)

    @staticmethod
    def advance(state, params, action, rng):
        from_module = spread.distance(np.array([0.0, 3.0]), np.array([4.0, 0.0]))
        constants = Helped.BONUS + Coin.PENNY.value + RATES.high
        return from_module + doubled(10) + factorial(params.length // 3) + Helped.tripled(
            1000
        ) + constants, False


def test_every_kind_of_helper_is_compiled():
    assert first_reward(Helped) == 5 + 20 + 24 + 3000 + 103


class Assigning(Corridor):
    observation_space = Dict({"grid": Box(-9, 9, (2, 2)), "pair": Box(-9, 9, (2,)), "one": Box(-9, 9, (1,))})
    state_dtype = (("pair", "f8", 2), ("grid", "i4", (2, 2)), ("crew", [("place", "f4", 2)], 2))

    @staticmethod
    def start(state, params, rng):
        state["pair"], state["grid"] = (1.0, 2.0), 3
        state["crew"][1]["place"] = state["pair"]

    @staticmethod
    def advance(state, params, action, rng):
        state["pair"] += 1
        state["pair"] = state["pair"][::-1]
        state["grid"][0, 1] = 4
        return 0.0, False

    @staticmethod
    def observe(state, params, out):
        out["grid"], out["pair"], out["one"] = state["grid"], state["pair"], state["crew"][1]["place"][1]


def test_a_whole_field_is_assigned_as_in_numpy():
    expected, env = {"grid": [[3, 4], [3, 3]], "pair": [3, 2], "one": [2]}, Assigning()
    env.reset()
    with paceline.Sampler(Assigning, "random") as sampler:
        (segment,) = sampler.collect(steps=1)
    for observation in (segment.final_observation, env.step(0)[0]):
        assert {key: value.tolist() for key, value in observation.items()} == expected


MOVES, PRICES = [[0, 1], [2, 3], [4, 5]], [1, 2.5]


def test_a_list_of_the_module_is_a_constant():
    def advance(state, params, action, rng):
        total = PRICES[params.length % 11] + MOVES[params.length // 6][1]
        for rows, columns in MOVES:
            total += 10 * rows * columns
        return total, False

    assert first_reward(with_advance(advance)) == 2.5 + 5 + 260


def test_a_field_takes_a_tuple_of_whole_and_real_numbers():
    class Mixed(Assigning):
        @staticmethod
        def advance(state, params, action, rng):
            state["pair"] = 3, state["pair"][1] / 4
            return state["pair"][0] + 100 * state["pair"][1], False

    assert first_reward(Mixed) == 53


def test_an_edit_of_an_enums_value_is_not_missed():
    def make(value):
        pay = enum.Enum("Pay", {"WIN": value})
        return with_advance(lambda state, params, action, rng: (pay.WIN.value, False))

    assert [first_reward(make(value)) for value in (1, 2, 1)] == [1, 2, 1]


def test_closures_of_one_function_keep_their_own_values():
    def make(reward):
        def helper():
            return reward

        return with_advance(lambda state, params, action, rng: (helper(), False))

    assert [first_reward(make(reward)) for reward in (1.0, 2.0, 1.0)] == [1, 2, 1]


SOURCE = """
import collections, enum
import numpy as np
import tariffs
from tests.envs.compiled.samples import Corridor

BONUS, TABLE = 1000, np.array([10000])

class Closed(Exception):
    pass

Pair, Size = collections.namedtuple("Pair", "size extra"), enum.IntEnum("Size", ["SMALL"])

def extra_of(pair):
    return pair.extra if pair.size == Size.SMALL else 0

def helper(extra=100000):
    return 100 + extra_of(Pair(Size.SMALL, extra))

class Edited(Corridor):
    @staticmethod
    def advance(state, params, action, rng):
        if params.length < 0:
            raise Closed("for the night")
        return 1 + tariffs.tariff() + helper() + BONUS + TABLE[0], False
"""
EDITS = [
    ("return 1 +", "return 2 +"),
    ("return 100 +", "return 200 +"),
    ("1000, np", "2000, np"),
    ("[10000]", "[20000]"),
    ("=100000", "=200000"),
]


@pytest.fixture
def tariffs(tmp_path, monkeypatch):
    (tmp_path / "tariffs.py").write_text("RATE = 10\ndef tariff():\n    return RATE\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("tariffs")
    del sys.modules["tariffs"]


def test_no_edit_in_a_notebook_is_missed(tariffs):
    cells, source = {"__name__": "__main__"}, SOURCE
    exec(source, cells)
    rewards = [first_reward(cells["Edited"])]
    for edit in EDITS:
        source = source.replace(*edit)
        exec(source, cells)
        rewards.append(first_reward(cells["Edited"]))
    assert rewards == [111111, 111112, 111212, 112212, 122212, 222212]
    # These leave the class as it is.
    tariffs.RATE = 20
    assert first_reward(cells["Edited"]) == 222222
    cells["TABLE"][0] = 0
    assert first_reward(cells["Edited"]) == 202222
    exec("def helper(): return 0", cells)
    assert first_reward(cells["Edited"]) == 2022


def test_a_module_named_like_a_standard_one_is_still_the_users(tmp_path, monkeypatch):
    (tmp_path / "turtle.py").write_text("PACE = 1\ndef pace():\n    return PACE\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "turtle", raising=False)
    turtle = importlib.import_module("turtle")
    try:
        env = with_advance(lambda state, params, action, rng: (turtle.pace(), False))
        before, turtle.PACE = first_reward(env), 2
        assert (before, first_reward(env)) == (1, 2)
    finally:
        del sys.modules["turtle"]


PLAY = """
import sys, paceline
for length in (12, -1):
    try:
        print(paceline.evaluate("random", sys.argv[1], 1, horizon=1, env_args={"length": length}).mean_return)
    except paceline.EnvError as error:
        print(error)
"""


def python(script, *arguments):
    return subprocess.Popen(
        [sys.executable, "-uBc", script, *map(str, arguments)],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_a_second_process_compiles_only_what_was_edited(tariffs, tmp_path):
    def play(source):
        (tmp_path / "env.py").write_text(source)
        output, log = python(PLAY, f"{tmp_path}/env.py:Edited").communicate()
        assert "raised Closed: for the night" in output, output + log
        return float(output.split()[0]), "Compiling" in log

    assert play(SOURCE) == (111111, True)
    assert play("# A comment is no edit.\n" + SOURCE) == (111111, False)
    (tmp_path / "tariffs.py").write_text("RATE = 20\ndef tariff():\n    return RATE\n")
    assert play(SOURCE) == (111121, True)


ENDLESS = """
from tests.envs.compiled.samples import Corridor

class Endless(Corridor):
    time_limit = None

    @staticmethod
    def advance(state, params, action, rng):
        state["position"] += 1
        if state["position"] == params.length:
            print("looping")
            while True:
                pass
        return 0.0, False
"""


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_ctrl_c_ends_a_run_whose_code_loops_for_ever(tmp_path):
    (tmp_path / "env.py").write_text(ENDLESS)
    flags = ["--env-arg", "length=5000", "--num-envs", "2", "--hidden", "4", "--out", tmp_path / "run"]
    script = "import sys; from paceline.cli import main; sys.exit(main(sys.argv[1:]))"
    with python(script, "train", f"{tmp_path}/env.py:Endless", *flags) as command:
        try:
            assert "looping\n" in command.stderr
            command.send_signal(signal.SIGINT)
            log = command.communicate(timeout=60)[1]
        finally:
            command.kill()
    assert command.returncode == 130
    assert "Traceback" not in log
    assert paceline.load(tmp_path / "run").version > 0


KILLED = """
import os, signal, sys, paceline
from tests.envs.compiled.samples import Stones
from tests.games import tiny, trained

class Killer(paceline.Callback):
    def on_update(self, trainer, metrics):
        if trainer.version == 4:
            os.kill(os.getpid(), signal.SIGKILL)

config = tiny(6, self_play=True, pool_every=1, checkpoint_every=56, workers=2, worker_kind="thread")
trained(Stones, config, sys.argv[1], callbacks=[Killer()])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_a_killed_run_ends_like_one_left_alone(tmp_path):
    with python(KILLED, tmp_path) as command:
        command.communicate()
    assert command.returncode == -signal.SIGKILL
    with paceline.Trainer.resume(tmp_path, Stones, workers=0, callbacks=[]) as resumed:
        assert 0 < resumed.version < 6
        resumed.train()
    assert bits(resumed.policy()) == bits(trained(Stones, tiny(6, self_play=True, pool_every=1)).policy())
