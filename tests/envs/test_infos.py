"""Numbers in `info` are read in every form that a reward may have, by every adapter."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import Wrapper
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import MaxAndSkipObservation, TimeLimit

import paceline
from paceline.training.check import check
from tests.games import Secret
from tests.probes import LINE, TWO, Probe, collect, trained

torch = pytest.importorskip("torch")


class Scalar:
    """Like JAX's arrays, it is neither a Python number nor NumPy's."""

    shape = ()

    def __init__(self, value):
        self.value = value

    def item(self):
        return self.value


class Pair(Secret):
    def __init__(self, info):
        self.info = info

    def step(self, actions):
        return *super().step(actions)[:4], dict.fromkeys(actions, self.info)


class Batch(paceline.Source):
    def __init__(self, info):
        super().__init__(2, LINE, TWO)
        self.info = info

    def reset(self, envs, seeds, options):
        self.envs, self.over = envs.copy(), False

    def send(self, envs, actions):
        self.envs, self.over = envs.copy(), True

    def receive(self):
        count = len(self.envs)
        return self.report(self.envs, np.zeros((count, 1)), 1, self.over, infos=[self.info] * count)


def single(info):
    return Probe(1, info=lambda step: info if step else {})


def vector(info, mode="NextStep"):
    return SyncVectorEnv([partial(single, info)] * 2, autoreset_mode=mode)


every_kind = pytest.mark.parametrize("kind", [single, vector, partial(vector, mode="SameStep"), Pair, Batch])


@every_kind
@pytest.mark.parametrize(
    "form", [torch.tensor, partial(torch.tensor, requires_grad=True), Scalar, lambda number: [number]]
)
def test_cost_success_and_logged_numbers_may_be_tensors(kind, form):
    make = partial(kind, {"cost": form(0.5), "is_success": form(1.0), "speed": form(3.0)})
    trainer = trained(make, cost_limit=0.1, log_info=["speed"])
    assert (trainer.metrics["episode_cost"], trainer.metrics["info"]["speed"]) == (0.5, 3)
    assert trainer.metrics["cost_multiplier"] > 0
    result = trainer.evaluate(2)
    assert (result.mean_cost, result.success_rate) == (0.5, 1)


@every_kind
@pytest.mark.parametrize(
    ("cost", "words"), [(np.zeros(2), r"must be one number.*\(2,\)"), ({"fuel": 1}, "must be numbers")]
)
def test_another_form_of_cost_is_refused_under_a_limit_and_only_there(kind, cost, words):
    make = partial(kind, {"cost": cost})
    with pytest.raises(paceline.EnvError, match=rf"info\['cost'\] {words}"):
        trained(make, cost_limit=1)
    assert trained(make, log_info=["cost"]).version == 2


def test_a_check_finds_a_cost_of_another_form():
    result = check(partial(single, {"cost": np.zeros(2)}), paceline.Config(cost_limit=1))
    assert "info['cost'] must be one number" in result.findings[0].message


def test_a_tensor_that_is_reused_is_recorded_as_it_was():
    count = torch.zeros(())
    (segment,) = collect(Probe(info=lambda step: {"at": count.fill_(step)}), episodes=1, record_infos=True)
    assert [info["at"] for info in segment.infos] == [1, 2, 3]


def test_same_step_autoreset_without_a_final_info_keeps_the_last_cost():
    class Flat(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            *results, info = self.env.step(actions)
            return *results, {"final_obs": info["final_obs"], "cost": info["final_info"]["cost"]}

    assert paceline.evaluate("random", Flat(vector({"cost": 0.5}, "SameStep")), 2).mean_cost == 0.5


def test_costs_that_a_vector_environment_rounds_down_are_refused():
    copies = [partial(Probe, length, info=lambda step: {"cost": max(0, step - 1.5)}) for length in (2, 3)]
    with pytest.raises(paceline.EnvError, match="sometimes an integer"):
        trained(partial(SyncVectorEnv, copies), cost_limit=1)


class Unchanged(Wrapper):
    pass


@pytest.mark.parametrize("wrap", [lambda env: TimeLimit(env, 9), Unchanged])
def test_a_frame_skip_that_drops_costs_is_refused(wrap):
    def skipping():
        return wrap(MaxAndSkipObservation(Probe(4, info=lambda _: {"cost": 1}), 2))

    with pytest.raises(paceline.InputError, match="MaxAndSkipObservation keeps only the last"):
        trained(skipping, cost_limit=1)
    assert not check(skipping, paceline.Config(cost_limit=1)).ok
    assert trained(skipping).version == 2


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, lambda tensor: [tensor[0]]])
def test_a_tensor_on_another_device_is_named_with_it(wrap):
    elsewhere = wrap(torch.zeros(1, device="meta"))
    with pytest.raises(paceline.EnvError, match="observation is on the device meta"):
        collect(Probe(observe=lambda _: elsewhere), steps=1)
    with pytest.raises(paceline.EnvError, match="action_mask is on the device meta"):
        collect(Probe(info=lambda _: {"action_mask": elsewhere}), steps=1)
    with pytest.raises(paceline.InputError, match="observation is on the device meta"):
        trained(Probe).policy().act(elsewhere)


def test_an_observation_with_a_gradient_is_refused_by_name():
    with pytest.raises(paceline.EnvError, match=r"observation is a Tensor that NumPy cannot read.*detach"):
        collect(Probe(observe=lambda _: torch.zeros(1, requires_grad=True)), steps=1)
