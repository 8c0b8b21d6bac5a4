"""The kernels of SAC and DQN, held to autograd on the torch forms of their losses."""

import numpy as np
import pytest
from gymnasium import spaces

from paceline.algorithms import dqn, sac
from paceline.algorithms.interface import PolicyState, UpdateContext
from paceline.algorithms.off_policy import project
from paceline.backends import BackendChoice
from paceline.backends.compiled.matmul import HAS_FAST_BFLOAT16
from paceline.config import Config
from paceline.config.defaults import resolve
from paceline.jit import kernel
from paceline.policy import Statistics
from paceline.policy.backend import OffPolicyNetworks, Sample, StepOptions
from paceline.policy.layers import bin_values
from tests.backends.batches import VECTOR, architecture, image, random_masks, random_observations, shaken
from tests.exporting.policies import BOARD, FOES, MIXED, SQUASHED

ROWS = 40
SAC = {"value_bins": 21, "squashes": True, "layer_norm": True, "hidden": (24, 8)}
PARTS = spaces.Dict(a=spaces.Discrete(3, start=-1), b=spaces.MultiBinary(2), c=spaces.Discrete(5))
TEAM = {"roster": ("a", "b"), "state_size": 3}
CASES = {
    "sac": (VECTOR, VECTOR, SAC),
    "sac with one bin": (VECTOR, spaces.Box(-1, 1, (1,)), SAC | {"value_bins": 1, "layer_norm": False}),
    "sac with an unbounded action": (MIXED, SQUASHED, SAC | {"activation": "elu"}),
    "sac that clips": (VECTOR, VECTOR, SAC | {"squashes": False, "critic_layers": ("elu", False)}),
    "sac whose action straddles two vectors": (spaces.Box(-1, 1, (30,)), VECTOR, SAC),
    "sac without hidden layers": (VECTOR, VECTOR, SAC | {"hidden": ()}),
    "sac with a state and identities": (VECTOR, VECTOR, SAC | TEAM),
    "sac on a grid and a list": (spaces.Dict(a=BOARD, b=FOES, c=VECTOR), VECTOR, SAC | {"grid": "conv"}),
    "sac with wide critics": (VECTOR, VECTOR, SAC | {"critic_hidden": (64, 96), "value_bins": 32}),
    "dqn": (VECTOR, spaces.Discrete(4), {"value_bins": 21, "layer_norm": True}),
    "dqn with one bin": (VECTOR, spaces.Discrete(2), {"value_bins": 1}),
    "dqn with parts": (MIXED, PARTS, {"value_bins": 6, "roster": ("a", "b"), "actor_identity": True}),
    "dqn on an image": (image(3, 17, 18), spaces.Discrete(3), {"value_bins": 6}),
    "sac on an image": (image(17, 18), VECTOR, SAC | {"share_encoder": False}),
    "dqn on a grid": (BOARD, spaces.Discrete(3), {"value_bins": 6, "grid": "conv"}),
}


def random_sample(network, count, generator):
    action = network.layout.action
    masks = random_masks(action, ROWS, generator)
    choices = action.starts + generator.integers(np.maximum(action.categories, 1), size=(ROWS, action.width))
    return Sample(
        observations=random_observations(network.layout.observation, ROWS, generator),
        identities=generator.integers(len(network.roster) or 1, size=ROWS),
        states=generator.normal(size=(ROWS, network.state_size)).astype(np.float32),
        masks=masks,
        actions=np.where(action.categories, choices, generator.uniform(-1, 1, choices.shape)).astype(
            np.float32
        ),
        rows=generator.integers(ROWS, size=count),
        next_rows=generator.integers(ROWS, size=count),
        rewards=generator.normal(0, 0.4, count).astype(np.float32),
        discounts=generator.choice(np.float32([0, 0.7, 0.99]), count),
        noise=generator.standard_normal((count, 2 * action.num_continuous), np.float32),
    )


def stepped(case, backend, size=70, steps=1, learning_rate=0.0, terminates=True, actor_every=1, **choice):
    """The networks after some steps from weights that are far from their initial ones, and the metrics."""
    observation, action, shape = CASES[case]
    network, generator = architecture(observation, action, **shape), np.random.default_rng(0)
    built = BackendChoice(backend, "cpu", **{"threads": 1} | choice).build(network)
    snapshot, target = (shaken(built, network, seed, spread=0.3) for seed in (0, 1))
    snapshot = snapshot.replace(
        weights={**snapshot.weights, "log_temperature": np.float32([-3])},
        state_statistics=Statistics(9.0, *generator.uniform(0.5, 2, (2, network.state_size)), clip=1.5),
    )
    state = PolicyState(
        snapshot,
        data={"has_terminated": terminates, "transitions": 1, "gradient_steps": 1, "warmup_steps": 0},
    )
    context = UpdateContext(built, resolve(Config(actor_every=actor_every)), generator)
    objective = (dqn if network.has_q_actor else sac).objective(state, context)
    targets = dict.fromkeys(["actor"] if network.has_q_actor else ["critic", "critic_2"], target.weights)
    return built.train_off_policy(
        OffPolicyNetworks(snapshot, {}, targets, 0),
        random_sample(network, steps * size, generator),
        objective,
        StepOptions(size, learning_rate, 0.0, 0.25),
    )


@pytest.mark.parametrize("terminates", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_gradients_and_metrics_agree_with_autograd(case, terminates):
    """After one step, Adam's mean is a tenth of the gradient."""
    (found, metrics), (expected, expected_metrics) = (
        stepped(case, backend, size=150, terminates=terminates) for backend in ("compiled", "torch")
    )
    assert metrics == pytest.approx(expected_metrics, rel=1e-4, abs=1e-3)
    assert found.optimizers.keys() == expected.optimizers.keys()
    for name, optimizer in expected.optimizers.items():
        assert found.optimizers[name].keys() == optimizer.keys()
        for key in (key for key in optimizer if key.startswith("mean.")):
            size = abs(optimizer[key]).max()
            assert size > 0, key
            np.testing.assert_allclose(
                found.optimizers[name][key], optimizer[key], atol=1e-3 * size, err_msg=key
            )


@pytest.mark.parametrize("case", ["sac", "dqn with parts"])
def test_several_steps_move_weights_and_targets_alike_on_both_backends(case):
    found, expected = (
        stepped(case, backend, steps=5, learning_rate=1e-3, actor_every=2)[0]
        for backend in ("compiled", "torch")
    )
    counts = {name: int(optimizer["step"]) for name, optimizer in found.optimizers.items()}
    assert counts == ({"critic": 5, "critic_2": 5, "actor": 2} if case == "sac" else {"actor": 5})
    for name, weight in expected.snapshot.weights.items():
        np.testing.assert_allclose(found.snapshot.weights[name], weight, atol=1e-4, err_msg=name)
    for network, weights in expected.targets.items():
        for name, weight in weights.items():
            np.testing.assert_allclose(found.targets[network][name], weight, atol=1e-4, err_msg=name)


def test_critics_and_their_targets_follow_the_same_course_in_bfloat16():
    (_, rounded), (_, exact), (_, unmoved) = (
        stepped("sac with wide critics", "compiled", steps=40, learning_rate=rate, bfloat16=bfloat16)
        for rate, bfloat16 in ((3e-3, True), (3e-3, False), (0.0, False))
    )
    assert (rounded != exact) == HAS_FAST_BFLOAT16
    for name in ("q_value", "td_error"):
        assert abs(rounded[name] - exact[name]) < 0.02 * abs(unmoved[name] - exact[name])


@pytest.mark.parametrize("size", [1, 6, 100, 700])
@pytest.mark.parametrize("case", ["sac", "dqn", "sac with wide critics"])
def test_any_number_of_threads_gives_the_same_bits(case, size):
    alone, *others = (
        stepped(case, "compiled", size, steps=30, learning_rate=1e-2, threads=threads, bfloat16=True)
        for threads in (1, 2, 5)
    )
    for networks, metrics in others:
        assert metrics == alone[1]
        for name, weight in networks.snapshot.weights.items():
            assert weight.tobytes() == alone[0].snapshot.weights[name].tobytes()


@kernel
def projected(probs, reward, discount, target):
    project(probs, reward, discount, target)


@pytest.mark.parametrize(
    ("reward", "discount", "mean"), [(0.3, 0, 0.3), (-0.1, 0.5, -0.1), (5, 0.9, 1), (-5, 1, -1)]
)
def test_a_projection_keeps_the_mean_within_the_bins(reward, discount, mean):
    probs, target = np.float32([0.1, 0.15, 0.25, 0.25, 0.15, 0.1]), np.ones(6, np.float32)
    projected(probs, np.float32(reward), np.float32(discount), target)
    assert target.min() >= 0
    assert (target.sum(), target @ bin_values(6)) == pytest.approx((1, mean), abs=1e-6)
