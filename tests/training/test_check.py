"""`paceline check`: silent on sound environments, and right about each fault."""

import itertools
import json
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, TimeLimit

import paceline
from paceline.cli import main
from paceline.training.check import check
from tests.games import Nim, Shifts
from tests.probes import Probe


def findings(env, **settings):
    return {finding.kind: finding for finding in check(env, paceline.Config(**settings)).findings}


def vector_of(factory, mode="NextStep"):
    return lambda: gymnasium.vector.SyncVectorEnv([factory] * 3, autoreset_mode=mode)


def seeing(value):
    return lambda step: np.array([value if step == 2 else 0], np.float32)


def reusing_its_array():
    array = np.zeros(1, np.float32)
    return Probe(observe=lambda step: np.copyto(array, step) or array)


def remembering_episodes():
    resets = itertools.count()
    return Probe(observe=lambda step: np.array([step or next(resets)], np.float32))


class SeedingItself(Probe):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=7)


class Overflowing(Nim):
    def observation_space(self, agent):
        return spaces.Box(0, 4, (1,))


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {}),
        ("CartPole-v1", {"vector": True}),
        ("CartPole-v1", {"frame_stack": 2}),
        ("Pendulum-v1", {}),
        ("HalfCheetah-v5", {"horizon": 100}),
        ("Taxi-v4", {}),
        ("mpe/simple_spread-v4", {"algo": "mappo"}),
        ("classic/tictactoe-v3", {}),
        (vector_of(partial(gymnasium.make, "CartPole-v1"), "SameStep"), {}),
        (lambda: TimeLimit(Probe(length=np.inf), 20), {"horizon": 20}),
        (partial(Probe, length=np.inf), {"horizon": 20}),
    ],
)
def test_sound_environments_raise_no_alarm(env, settings):
    assert findings(env, **settings) == {}


OUTSIDE = partial(Probe, observation_space=spaces.Box(0, 1, (1,)), observe=seeing(1.5))


@pytest.mark.parametrize(
    ("env", "kind", "words"),
    [
        (OUTSIDE, "outside_space", "observation is 1.5 at index 0, outside its space's 0 to 1"),
        (vector_of(OUTSIDE), "outside_space", "1.5"),
        (Overflowing, "outside_space", "of 'player_0'"),
        (reusing_its_array, "changed_in_place", "in place"),
        (partial(Probe, observe=lambda _: np.random.random(1).astype("f")), "seed_ignored", "at reset"),
        (partial(Probe, reward=lambda *_: np.random.random()), "seed_ignored", "at step 1"),
        (remembering_episodes, "seed_ignored", "at reset"),
        (SeedingItself, "api", "Gymnasium's checker"),
        (partial(Shifts, {"a": (0, 3, "terminated")}), "api", "PettingZoo's checker"),
        (partial(Probe, length=np.inf), "never_ends", "--horizon"),
        (partial(Probe, info=lambda step: {"action_mask": [1, 0]} if step else {}), "mask_missing", "reset"),
        (partial(Probe, info=lambda _: {"legal_actions": [1, 0]}), "mask_ignored", "'legal_actions'"),
        (partial(Probe, action_space=spaces.Box(-np.inf, np.inf, (2,))), "unbounded_action", "unbounded"),
        (lambda: TimeLimit(NormalizeObservation(Probe()), 9), "normalising_wrapper", "NormalizeObservation"),
        (vector_of(lambda: NormalizeReward(Probe())), "normalising_wrapper", "NormalizeReward"),
    ],
)
def test_what_hurts_without_stopping_training_is_a_warning(env, kind, words):
    found = findings(env)
    assert words in found[kind].message
    assert {finding.level for finding in found.values()} == {"warning"}


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (partial(Probe, observe=seeing(np.nan)), "step 2: observation is nan"),
        (vector_of(partial(Probe, observe=seeing(np.inf))), "observation is inf"),
        (partial(Probe, reward=lambda *_: np.nan), "reward"),
        (partial(Probe, observe=lambda _: np.zeros(2)), "has the shape (2,)"),
        (partial(Probe, observation_space=spaces.Discrete(2), observe=lambda step: step), "from 0 to 1"),
        (partial(Probe, info=lambda _: {"action_mask": [0, 0]}), "no legal action"),
        (partial(Probe, info=lambda _: {"action_mask": [1, 1, 1]}), "has 3 entries"),
        (partial(Probe, observation_space=spaces.Text(3)), "Text, which is not supported"),
        (partial(Probe, reward=lambda step, _: 1 / (step - 2)), f"by zero') at {__file__}:"),
    ],
)
def test_what_stops_training_is_an_error(env, words):
    checkup = check(env, paceline.Config())
    assert not checkup.ok
    assert words in checkup.findings[0].message


def test_the_command_describes_agents_policies_and_speed(capfd):
    assert main(["check", "mpe/simple_adversary-v3", "--hidden", "16", "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    assert {agent: each["policy"] for agent, each in result["agents"].items()} == {
        "adversary_0": "adversary",
        "agent_0": "agent",
        "agent_1": "agent",
    }
    assert result["policies"]["adversary"] == {
        "network": "actor 8-16-5, critic 8-16-1, tanh",
        "parameters": (9 * 16 + 17 * 5) + (9 * 16 + 17),
        "backend": "compiled",
    }
    assert result["random_play"]["mean_length"] == 25
    assert result["steps_per_s"] > 0


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ([], 0, "No problems found."),
        (["--env-arg", "length=-1"], 1, "error: step() raised AssertionError"),
        (["--env-arg", "lenght=3"], 2, "Did you mean 'length'?"),
    ],
)
def test_exit_status(flags, status, words, capfd):
    assert main(["check", "tests.probes:Probe", *flags]) == status
    assert words in "".join(capfd.readouterr())


def test_the_settings_of_a_run_with_tensorboard_are_no_fault():
    assert findings(Probe, tensorboard=True) == {}
