"""Large observations are moved from workers and not copied, which changes nothing that a user sees."""

import io
import pickle
import threading
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import paceline
from paceline.arrays import PIECE_BYTES
from paceline.policy.format import snapshot_entries
from paceline.workers.process import encode_message, read_message
from tests.probes import Probe, small, trained

WIDTH = 2**14
ROLLOUT_STEPS = 4 * PIECE_BYTES // (4 * WIDTH)  # Four pieces from each environment.
SETTINGS = {"num_envs": 3, "rollout_steps": ROLLOUT_STEPS, "steps": 9 * ROLLOUT_STEPS, "epochs": 1}


def wide(step):
    return np.arange(1, WIDTH + 1, dtype=np.float32) + step


WIDE = partial(Probe, 50, observation_space=spaces.Box(0, np.inf, (WIDTH,)), observe=wide)


def is_intact(segment):
    steps = segment.ticks[0] + np.arange(len(segment))
    return np.array_equal(segment.observations, wide(steps[:, None]))


class Keeper(paceline.Callback):
    def __init__(self):
        self.segments = []

    def on_rollout(self, trainer, rollout):
        self.segments += rollout


def learned(**placing):
    return snapshot_entries(trained(WIDE, **SETTINGS, **placing).policy().snapshot)


@pytest.fixture(scope="module")
def inline():
    return learned()


@pytest.mark.parametrize(("kind", "workers"), [("process", 1), ("process", 2), ("thread", 3)])
def test_a_seed_gives_the_same_bits_with_any_workers(kind, workers, inline):
    np.testing.assert_equal(learned(workers=workers, worker_kind=kind), inline)


@pytest.mark.parametrize(("kind", "max_lag"), [("process", 0), ("thread", 0), ("thread", 1)])
def test_segments_that_the_user_keeps_stay_as_they_were(kind, max_lag):
    keeper, postprocessed = Keeper(), []
    config = small(**SETTINGS, workers=2, worker_kind=kind, max_lag=max_lag)
    with paceline.Trainer(
        WIDE, config, callbacks=[keeper], postprocess=lambda segment, _: postprocessed.append(segment)
    ) as trainer:
        trainer.train()
    for segments in (keeper.segments, postprocessed):
        assert sum(map(len, segments)) == trainer.env_steps
        assert all(map(is_intact, segments))


def test_joining_rollouts_leaves_them_as_they_were():
    with paceline.Sampler(WIDE, "random", num_envs=1) as sampler:
        parts = [sampler.collect(ROLLOUT_STEPS) for _ in range(2)]
    joined = paceline.Rollout.join(parts)
    assert joined.steps == 2 * ROLLOUT_STEPS
    assert all(is_intact(segment) for rollout in (*parts, joined) for segment in rollout)


def large():
    return np.arange(PIECE_BYTES, dtype=np.float32).reshape(64, -1)


def written(message, given_up=()):
    return b"".join(map(bytes, encode_message(message, given_up)))


def test_messages_arrive_in_order_and_only_what_was_given_up_is_lost():
    given_up, kept = large(), large()
    pipe = io.BytesIO(written(1) + written((kept, given_up), [given_up]) + written(2))
    first, arrays, last = (read_message(pipe) for _ in range(3))
    assert (first, last) == (1, 2)
    assert all(np.array_equal(array, large()) and array.flags.writeable for array in (*arrays, kept))


@pytest.mark.parametrize("length", [0, 5, PIECE_BYTES, -5])
def test_a_message_from_a_worker_that_died_while_writing_is_refused(length):
    array = large()
    with pytest.raises((EOFError, pickle.UnpicklingError)):
        read_message(io.BytesIO(written(array, [array])[:length]))


def test_a_message_that_cannot_be_pickled_fails_before_anything_is_written():
    array = large()
    with pytest.raises(TypeError, match="cannot pickle"):
        encode_message((array, threading.Lock()), [array])
    assert np.array_equal(array, large())
