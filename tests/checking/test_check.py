"""`paceline check`: silent on sound environments, and right about each fault."""

import itertools
import json
import threading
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
from tests.probes import Probe, Sign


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


class Paid(Probe):
    def __init__(self, length=3):
        super().__init__(length, reward=lambda step, action: float(action))


class SharingASimulator(Sign):
    """Each copy reads the side that any copy drew last."""

    side = property(
        lambda _: SharingASimulator.last, lambda _, side: setattr(SharingASimulator, "last", side)
    )


def exclusive():
    """A factory whose environments hold something that only one can have."""
    lock = threading.Lock()

    class Exclusive(Paid):
        def __init__(self):
            if not lock.acquire(blocking=False):
                raise OSError("Address already in use")
            super().__init__()

        def close(self):
            if not self.closed:
                self.closed = True
                lock.release()

    return Exclusive


def showing(space):
    return partial(Probe, observation_space=space, observe=lambda _: np.zeros(space.shape, space.dtype))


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
        (lambda: TimeLimit(Paid(length=np.inf), 20), {"horizon": 20}),
        (partial(Paid, length=np.inf), {"horizon": 20}),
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
        (partial(Probe, action_space=spaces.Box(-np.inf, np.inf, (2,))), "unbounded_action", "unbounded"),
        (SharingASimulator, "copies_interfere", "num_envs"),
        ("MountainCar-v0", "constant_reward", "-1 in each"),
        (partial(Probe, reward=lambda *_: 0), "constant_reward", "0 in each"),
        (showing(spaces.Box(0, 255, (32, 32, 3))), "image_not_uint8", "float32"),
        (showing(spaces.Box(0, 255, (32, 32), np.int64)), "image_not_uint8", "int64"),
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
        (partial(Probe, info=lambda _: {"legal_actions": [1, 0]}), "'legal_actions' looks like"),
        (lambda: TimeLimit(NormalizeObservation(Probe()), 9), "NormalizeObservation"),
        (vector_of(lambda: NormalizeReward(Probe())), "NormalizeReward"),
        (partial(Probe, observation_space=spaces.Text(3)), "Text, which is not supported"),
        (partial(Probe, reward=lambda step, _: 1 / (step - 2)), f"by zero') at {__file__}:"),
    ],
)
def test_what_stops_training_is_an_error(env, words):
    result = check(env, paceline.Config())
    assert not result.ok
    assert words in result.findings[0].message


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
    assert main(["check", "tests.checking.test_check:Paid", *flags]) == status
    assert words in "".join(capfd.readouterr())


def test_the_settings_of_a_run_with_tensorboard_are_no_fault():
    assert findings(Paid, tensorboard=True) == {}


def test_a_simulator_that_opens_only_once_is_found_unless_one_copy_will_do():
    assert "num_envs" in findings(exclusive())["exception"].message
    assert "eval_every" in findings(exclusive(), num_envs=1, eval_every=100)["exception"].message
    assert findings(exclusive(), num_envs=1) == {}


def test_evaluation_that_cannot_open_its_copy_stops_a_run_before_its_first_step():
    with paceline.Trainer(exclusive(), paceline.Config(steps=512, num_envs=1, eval_every=512)) as trainer:
        with pytest.raises(OSError, match="eval_every"):
            trainer.train()
        assert trainer.env_steps == 0


def test_the_memory_that_training_needs_is_shown_and_too_much_is_an_error(capfd):
    assert main(["check", "CartPole-v1"]) == 0
    assert "MB in training" in capfd.readouterr().out
    assert main(["check", "CartPole-v1", "--hidden", "1M", "1M"]) == 1
    assert "Lower hidden" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (SharingASimulator, "played differently"),
        ("MountainCar-v0", "no action looks better"),
        (showing(spaces.Box(0, 1, (16, 16))), "make it uint8"),
        (partial(Probe, action_space=spaces.Box(-np.inf, np.inf, (2,))), "unbounded"),
    ],
)
def test_training_also_says_what_would_spoil_it(env, words, caplog):
    paceline.Trainer(env, paceline.Config(steps=4096, workers=0, epochs=1)).train()
    assert caplog.text.count(words) == 1


@pytest.mark.learns
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "classic/tictactoe-v3", Sign])
def test_training_says_nothing_of_a_sound_environment(env, caplog):
    paceline.Trainer(env, paceline.Config(steps=4096, workers=0, epochs=1)).train()
    assert not caplog.records


def test_with_workers_such_an_evaluation_stops_a_run_before_its_first_update():
    config = paceline.Config(steps=512, num_envs=1, eval_every=512, workers=1, worker_kind="thread")
    with paceline.Trainer(exclusive(), config) as trainer:
        with pytest.raises(OSError, match="eval_every"):
            trainer.train()
        assert trainer.version == 0
