"""Trajectories and the versioned buffer."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

import paceline
from tests.games import tiny

SPACES = Box(-np.inf, np.inf, (1,)), Discrete(2)


def trajectory(rewards=(1, 2, 3), **changes):
    steps = len(rewards)
    fields = {
        "observations": np.arange(steps)[:, None],
        "actions": [0] * steps,
        "rewards": rewards,
        "log_probs": [-0.7] * steps,
        "final_observation": [steps],
        "values": [0] * (steps + 1),
    }
    return paceline.Trajectory(**fields | changes)


@pytest.mark.parametrize(("ending", "last"), [("terminated", 3), ("truncated", 3 + 15), ("cut", 3 + 15)])
@pytest.mark.parametrize("brought", [True, False], ids=["values brought", "value function"])
def test_targets_have_their_known_numbers(ending, last, brought):
    buffer = paceline.Buffer(*SPACES, gamma=0.5, gae_lambda=0.5)
    assert buffer.insert(trajectory(ending=ending, values=[0, 10, 20, 30] if brought else [7] * 4)) == (6, 3)
    batch = buffer.drain(value=None if brought else lambda observations: 10 * observations)
    errors = [1 + 5 - 0, 2 + 10 - 10, last - 20]
    advantages = [errors[0] + errors[1] / 4 + errors[2] / 16, errors[1] + errors[2] / 4, errors[2]]
    assert batch.advantages.tolist() == advantages
    assert batch.returns.tolist() == np.add(advantages, [0, 10, 20]).tolist()


def test_advantages_are_normalised_on_request_and_returns_are_not():
    buffer = paceline.Buffer(*SPACES, gamma=0)
    buffer.insert(trajectory())
    batch = buffer.drain(normalize=True)
    assert (batch.advantages.mean(), batch.advantages.std()) == pytest.approx((0, 1))
    assert batch.returns.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": []}, "rewards"),
        ({"rewards": [1, np.nan, 3]}, "rewards is nan at step 1"),
        ({"observations": [[0], [1]]}, "observation"),
        ({"observations": [[0], [1], [2, 3]]}, "observation"),
        ({"observations": [[0], [np.inf], [2]]}, "observation"),
        ({"observations": None}, "observation"),
        ({"actions": [0, 1, 2]}, "action"),
        ({"actions": [0, 0.5, 1]}, "action"),
        ({"actions": [0]}, "action"),
        ({"log_probs": [0, 1e-7, 0.5]}, "log_probs is 0.5 at step 2, but must be at most 0"),
        ({"log_probs": None}, "log_probs is missing"),
        ({"log_probs": [0, 0, -np.inf]}, "log_probs is -inf at step 2"),
        ({"ending": "done"}, "ending"),
        ({"ending": "truncated", "final_observation": None}, "final_observation"),
        ({"final_observation": [1, 2]}, "final_observation"),
        ({"final_observation": [np.nan]}, "final_observation"),
        ({"masks": [[0, 1]] * 3}, "mask"),
        ({"masks": [[1, 1, 1]] * 3}, "mask"),
        ({"ending": "cut", "values": [0] * 3}, "values"),
        ({"version": 1}, "version is 1"),
        ({"version": -1}, "version"),
    ],
    ids=str,
)
def test_an_unfit_trajectory_is_refused_whole_with_its_field_named(changes, message):
    buffer = paceline.Buffer(*SPACES)
    with pytest.raises(paceline.InputError, match=message):
        buffer.insert(trajectory(**changes))
    assert buffer.steps == 0


@pytest.mark.parametrize("value", [None, lambda _: [0], lambda each: each * np.nan])
def test_a_drain_that_cannot_get_its_values_keeps_the_data(value):
    buffer = paceline.Buffer(*SPACES)
    buffer.insert(trajectory([1]))
    buffer.insert(trajectory([2, 3], values=None))
    with pytest.raises(paceline.InputError, match="value"):
        buffer.drain(value=value)
    assert buffer.drain(value=lambda each: each).rewards.tolist() == [1, 2, 3]


def test_the_buffer_keeps_a_copy_and_shows_it_read_only():
    buffer, given = paceline.Buffer(*SPACES), trajectory(np.ones(2), observations=np.ones((2, 1), np.float32))
    buffer.insert(given)
    given.rewards[:] = given.observations[:] = 5
    with pytest.raises(ValueError, match="read-only"):
        buffer.peek(1)[0].rewards[0] = 5
    batch = buffer.drain()
    assert batch.rewards.tolist() == batch.observations[:, 0].tolist() == [1, 1]


def test_structured_values_may_be_listed_or_stacked_and_bring_their_masks():
    space = Dict(action_mask=MultiBinary(2), parts=Tuple([Discrete(3, start=5), Box(0, 9, (1,))]))
    listed = [{"action_mask": [1, step], "parts": (5 + step, [step])} for step in range(2)]
    stacked = {"action_mask": [[1, 0], [1, 1]], "parts": (np.array([5, 6]), np.array([[0], [1]]))}
    buffer = paceline.Buffer(space, Discrete(2))
    for observations in (listed, stacked):
        buffer.insert(trajectory([1, 1], observations=observations, final_observation=None))
        batch = buffer.drain()
        assert batch.masks.tolist() == [[True, False], [True, True]]
        assert batch.observations["parts"][0].tolist() == [5, 6]


def test_a_full_buffer_pushes_back_until_it_is_drained_or_closed():
    buffer = paceline.Buffer(*SPACES, capacity=3)
    buffer.insert(trajectory())
    assert buffer.full
    with pytest.raises(paceline.WaitTimeoutError):
        buffer.insert(trajectory(), timeout=0)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(buffer.insert, trajectory([4, 5, 6]))
        assert buffer.drain().rewards.tolist() == [1, 2, 3]
        assert waiting.result().episode_return == 15
        waiting = threads.submit(buffer.insert, trajectory())
        buffer.close()
        assert isinstance(waiting.exception(), paceline.ClosedError)
    assert buffer.drain().rewards.tolist() == [4, 5, 6]
    assert buffer.dropped == 0


def test_many_producers_lose_and_repeat_nothing():
    buffer, drained, inserted = paceline.Buffer(*SPACES, capacity=5), [], threading.Semaphore(0)

    def produce(number):
        buffer.insert(trajectory([number]))
        inserted.release()

    with ThreadPoolExecutor(8) as threads:
        threads.map(produce, range(200))
        while len(drained) < 200 and inserted.acquire(timeout=30):
            assert buffer.steps <= 5
            drained += buffer.drain(1).rewards.tolist()
    assert sorted(drained) == list(range(200))


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_an_episode_gives_the_same_batch_and_update_whether_sampled_or_inserted(name):
    env = gymnasium.make(name)
    spaces = env.observation_space, env.action_space
    learners = [paceline.Learner(*spaces, tiny()) for _ in range(2)]
    with paceline.Sampler(env, learners[0].policy(), horizon=20) as sampler:
        segments = list(sampler.collect(episodes=6))
    fields = ("observations", "actions", "rewards", "log_probs", "ending", "final_observation")
    rebuilt = [paceline.Trajectory(**{name: getattr(each, name) for name in fields}) for each in segments]

    batches, weights = [], []
    for learner, pieces in zip(learners, (segments, rebuilt), strict=True):
        buffer = paceline.Buffer(*spaces)
        with learner:
            for piece in pieces:
                buffer.insert(piece)
                learner.receive(piece)
            learner.apply(learner.update())
        batches.append(dataclasses.asdict(buffer.drain(value=lambda each: each[:, 0])))
        weights.append(np.concatenate([each.ravel() for each in learner.snapshot().weights.values()]))
    np.testing.assert_equal(*batches)
    np.testing.assert_allclose(*weights, atol=1e-5)


class BufferModel(RuleBasedStateMachine):
    """Every row is drained once, dropped and counted, or still held. A row's reward is its number."""

    def __init__(self):
        super().__init__()
        self.buffer = paceline.Buffer(*SPACES, capacity=12, max_lag=1)
        self.held, self.rows, self.drained, self.dropped = [], 0, 0, 0

    def first(self, episodes):
        """The held pieces up to the end of that many episodes."""
        ends = [0] + [index + 1 for index, each in enumerate(self.held) if each.ending != "cut"]
        return self.held[: ends[min(episodes, len(ends) - 1)]]

    def forget_stale(self):
        fresh = [each for each in self.held if each.version >= self.buffer.version - 1]
        stale = len(rows_of(self.held)) - len(rows_of(fresh))
        self.held, self.dropped = fresh, self.dropped + stale
        return stale

    @rule(length=st.integers(1, 4), lag=st.integers(0, 2), ending=st.sampled_from(["terminated", "cut"]))
    def insert(self, length, lag, ending):
        rewards = list(range(self.rows, self.rows + length))
        piece = trajectory(rewards, ending=ending, version=max(0, self.buffer.version - lag))
        if len(rows_of(self.held)) >= 12:
            self.forget_stale()
        if len(rows_of(self.held)) >= 12:
            with pytest.raises(paceline.WaitTimeoutError):
                self.buffer.insert(piece, timeout=0)
        else:
            assert self.buffer.insert(piece, timeout=0) == (sum(rewards), length)
            self.held, self.rows = [*self.held, piece], self.rows + length

    @rule()
    def raise_version(self):
        self.buffer.version += 1

    @rule()
    def purge(self):
        assert self.buffer.purge() == self.forget_stale()

    @rule(episodes=st.none() | st.integers(0, 3))
    def drain(self, episodes):
        self.forget_stale()
        expected = self.held if episodes is None else self.first(episodes)
        batch = self.buffer.drain(episodes)
        assert (batch and batch.rewards.tolist()) == (rows_of(expected) or None)
        self.held, self.drained = self.held[len(expected) :], self.drained + len(rows_of(expected))

    @rule(count=st.integers(0, 8))
    def look(self, count):
        assert rows_of(self.buffer.peek(count)) == rows_of(self.first(count))
        enough = [each for each in range(count + 1) if len(rows_of(self.first(each))) >= count]
        assert self.buffer.episodes_for(count) == min(enough, default=None)

    @invariant()
    def counts_add_up(self):
        buffer = self.buffer
        assert (buffer.steps, buffer.dropped) == (len(rows_of(self.held)), self.dropped)
        assert buffer.episodes == sum(each.ending != "cut" for each in self.held)
        assert self.rows == self.drained + buffer.dropped + buffer.steps


def rows_of(pieces):
    return [reward for piece in pieces for reward in piece.rewards]


TestBufferModel = BufferModel.TestCase
TestBufferModel.settings = settings(max_examples=40)


def test_a_density_may_be_above_one():
    fields = {"observations": [[0]], "actions": [[0]], "rewards": [1], "log_probs": [2.0]}
    assert paceline.Buffer(SPACES[0], Box(-1, 1, (1,))).insert(paceline.Trajectory(**fields)) == (1, 1)
