"""Input from a caller or an actor is validated before it reaches a kernel."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

import paceline
from tests.probes import LINE, TWO, Probe, collect, small


@pytest.fixture(scope="module")
def policy():
    return paceline.Trainer("CartPole-v1").policy()


def request(rows=3):
    columns = np.zeros((rows, 4)), np.ones((rows, 2), bool), np.zeros((rows, 0))
    return paceline.Request(*columns, np.arange(rows), np.ones(rows, bool), np.zeros(rows, int))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"masks": np.ones((2, 2), bool)}, "masks must have the shape"),
        ({"masks": np.zeros((3, 2), bool)}, "no legal action"),
        ({"observations": np.zeros((2, 4))}, "must have the shape"),
        ({"observations": np.zeros((3, 3))}, "observations must have the shape"),
        ({"observations": np.full((3, 4), np.nan)}, "nan"),
        ({"deterministic": True}, "deterministic must have the shape"),
        ({"keys": "abc"}, "keys must be"),
    ],
)
def test_decide_refuses_a_faulty_request(policy, change, words):
    with pytest.raises(paceline.InputError, match=words):
        policy.decide(dataclasses.replace(request(), **change))


def test_decide_takes_other_dtypes_no_memory_and_no_rows(policy):
    actions = policy.decide(dataclasses.replace(request(), memory=None)).actions
    assert actions.tolist() == [[policy.act(np.zeros(4))]] * 3
    assert policy.decide(request(0)).actions.shape == (0, 1)


def test_numbers_of_the_dtype_object_are_read(policy):
    row = np.array(["2020-01-01", 0.1, 2, 0.3, 0.4], object)
    assert policy.value(row[1:]) == policy.value([0.1, 2, 0.3, 0.4])
    with pytest.raises(paceline.InputError, match="dtype object"):
        policy.value(row[:4])


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (None, "must return a paceline.Response"),
        (np.zeros(1), "must return a paceline.Response"),
        (paceline.Response([0.7]), "0.7, but must be a whole number"),
        (paceline.Response(["left"]), "must be numbers"),
        (paceline.Response(None), "must be numbers"),
        (paceline.Response([0], version="new"), "version"),
        (paceline.Response([0], extras={"score": [1, 2]}), "'score'"),
    ],
)
def test_an_actors_faulty_answer_is_named(answer, words):
    with pytest.raises(paceline.InputError, match=words):
        collect(Probe, SimpleNamespace(decide=lambda _: answer), steps=1, record_extras=True)


def test_an_actors_memory_must_be_finite():
    actor = SimpleNamespace(decide=lambda _: paceline.Response([0], memory=[[np.nan]]), memory_size=1)
    with pytest.raises(paceline.InputError, match="memory with NaN"):
        collect(Probe, actor, steps=1)


def test_postprocess_cannot_spoil_an_observation():
    with pytest.raises(paceline.InputError, match="After postprocess, observation is nan"):
        collect(Probe, steps=2, postprocess=lambda segment: segment.observations.fill(np.nan))


LISTED_EXTRAS = SimpleNamespace(decide=lambda _: paceline.Response([0], extras=[1]))


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: collect(Probe, LISTED_EXTRAS, 1, record_extras=True), "extras"),
        (lambda: collect(Probe, LISTED_EXTRAS, 1, observation_filter=np.negative), "extras"),
        (lambda: collect(Probe, steps=1, observation_filter="MeanStd"), "observation_filter"),
        (lambda: collect(Probe, steps=1, hook=5), "hook"),
        (lambda: paceline.Sampler(Probe, "random").collect(hook=5), "hook"),
        (lambda: collect(Probe, steps=1, postprocess="clip"), "postprocess"),
        (lambda: paceline.Trainer(Probe, postprocess="clip"), "postprocess"),
        (lambda: paceline.Trainer(Probe, policies=["a"]), "policies"),
        (lambda: collect(Probe, steps=1, env_args=["a"]), "env_args"),
        (lambda: paceline.evaluate("random", Probe, env_args=["a"]), "env_args"),
        (lambda: paceline.Trainer(Probe).evaluate(env_args=["a"]), "env_args"),
        (lambda: paceline.Learner(LINE, TWO).apply(None), r"apply\(\)"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(call, name):
    with pytest.raises(paceline.InputError, match=f"{name} (must be|needs)"):
        call()


def test_new_data_from_postprocess_is_refused():
    with pytest.raises(paceline.InputError, match="postprocess returned a value of the type ndarray"):
        collect(Probe, episodes=2, postprocess=lambda each: 2 * each.rewards)
    trainer = paceline.Trainer(Probe, small(), postprocess=lambda each: {"rewards": each.rewards})
    with trainer, pytest.raises(paceline.InputError, match="postprocess returned a value of the type dict"):
        trainer.train()


@pytest.mark.parametrize(
    ("postprocess", "reward"),
    [(lambda each: each, 1), (len, 1), (lambda each: np.multiply(each.rewards, 2, out=each.rewards), 2)],
)
def test_postprocess_may_return_what_it_has_changed_in_place(postprocess, reward):
    assert collect(Probe, episodes=1, postprocess=postprocess)[0].rewards.tolist() == [reward] * 3
