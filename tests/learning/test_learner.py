"""The learner, with no environment in sight."""

import threading

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import paceline
from paceline.backends.compiled.update import CompiledUpdate
from tests.games import bits, tiny
from tests.probes import LINE, TWO, Probe, collect

SPACES = Box(0, 1, (1,)), Discrete(2)
AGENTS = {"ppo": ["agent"], "ippo": ["cat_0", "cat_1", "dog"], "mappo": ["cat_0", "cat_1", "dog"]}
every_algorithm = pytest.mark.parametrize("algo", AGENTS)


def make_learner(algo="ppo", options=None, **settings):
    config = tiny(algo=algo, schedule="constant", **{"learning_rate": 0.03, "gamma": 0} | settings)
    learner = paceline.Learner(*SPACES, config, state_space=Box(0, 1, (2,)), **options or {})
    for agent in AGENTS[algo]:
        learner.register(agent)
    return learner


def episode(learner, agent="agent", steps=16, policy=None, **changes):
    """A dog is paid for action 0 and any other agent for action 1."""
    policy = policy or learner.policy(agent)
    keys = np.random.default_rng(learner.version).integers(2**63, size=steps).astype(np.uint64)
    nothing = np.zeros((steps, policy.memory_size), np.float32)
    request = paceline.Request(
        np.ones((steps, 1), np.float32),
        np.ones((steps, 2), bool),
        nothing,
        keys,
        np.zeros(steps, bool),
        np.zeros(steps, np.int64),
    )
    response = policy.decide(request)
    actions = response.actions[:, 0].astype(int)
    fields = {"observations": request.observations, "actions": actions, "rewards": actions ^ (agent == "dog")}
    fields |= {"log_probs": response.log_probs, "states": np.ones((steps, 2)), "version": policy.version}
    return paceline.Trajectory(agent=agent, **fields | changes)


@pytest.mark.learns
@every_algorithm
def test_each_key_learns_from_its_own_trajectories_while_more_arrive(algo):
    with make_learner(algo, {"update_steps": 16 * len(AGENTS[algo])}) as learner:
        update = None
        while learner.version < 20:
            for agent in AGENTS[algo]:
                learner.receive(episode(learner, agent))
            if update:
                learner.apply(update)
            assert learner.due
            update = learner.update()
        assert {each["lag"] for each in learner.metrics.values()} == {1}
        assert {name: each["rows"] for name, each in learner.metrics.items()} in (
            {"default": 16},
            {"cat": 32, "dog": 16},
        )
        for agent in AGENTS[algo]:
            assert episode(learner, agent).rewards.mean() > 0.9
            assert learner.policy(agent).value([1], state=[1, 1]) == pytest.approx(1, abs=0.15)


@every_algorithm
def test_an_update_takes_effect_only_when_it_is_applied_and_only_once(algo):
    agent = AGENTS[algo][-1]
    with make_learner(algo) as learner:
        old = learner.policy(agent)
        before = bits(old)
        learner.receive(episode(learner, agent))
        result = learner.update().result()
        assert (learner.version, bits(learner.policy(agent))) == (0, before)
        with pytest.raises(paceline.PacelineError, match="apply"):
            learner.update()
        assert learner.apply(result) == learner.metrics
        assert {learner.snapshot(each).version for each in AGENTS[algo]} == {1}
        assert bits(old) == before
        assert (learner.snapshot(agent).weights["actor.1.bias"] != old.snapshot.weights["actor.1.bias"]).all()
        with pytest.raises(ValueError, match="read-only"):
            learner.snapshot(agent).weights["critic.0.weight"][:] = 0
        with pytest.raises(paceline.InputError, match="version 1"):
            learner.apply(result)
        with pytest.raises(paceline.PacelineError, match="no fresh"):
            learner.update()


@pytest.mark.parametrize("options", [{"update_steps": 10}, {"update_episodes": 2}], ids=str)
def test_an_update_is_due_by_steps_or_by_whole_episodes(options):
    with make_learner(options=options) as learner:
        pieces = [
            episode(learner, steps=4, ending=ending, final_observation=[0])
            for ending in ("cut", "terminated", "truncated")
        ]
        assert [learner.receive(piece) for piece in pieces] == [False, False, True]


def test_stale_data_is_dropped_and_counted():
    with make_learner(max_lag=0) as learner:
        old = episode(learner)
        learner.receive(old)
        update = learner.update()
        learner.receive(old)
        learner.apply(update)
        learner.receive(old)
        assert (learner.buffer().steps, learner.buffer().dropped) == (0, 32)


@pytest.mark.learns
@pytest.mark.parametrize(
    ("probabilities", "drifts"), [([0.8, 0.2], False), ([0.5, 0.5], True)], ids=["true", "control"]
)
def test_rows_of_another_policy_are_weighed_by_its_probabilities(probabilities, drifts):
    """Both actions are equally good. That one was taken four times as often must not make it likelier."""
    settings = {"epochs": 1, "minibatch_size": 100, "normalize_advantages": False, "max_grad_norm": 0}
    with make_learner(center_values=False, **settings) as learner:  # Centring would leave no advantage.
        learner.receive(episode(learner, observations=np.zeros((16, 1)), rewards=np.zeros(16)))
        learner.apply(learner.update())  # Nothing to learn: the policy is still uniform, and a version on.
        actions = np.repeat([0, 1], [80, 20])
        fields = {"actions": actions, "rewards": np.ones(100), "log_probs": np.log(probabilities)[actions]}
        learner.receive(paceline.Trajectory(observations=np.zeros((100, 1)), version=0, **fields))
        learner.apply(learner.update())
        bias = learner.snapshot().weights["actor.1.bias"]
        assert bias[0] - bias[1] > 0.02 if drifts else abs(bias[0] - bias[1]) < 0.002


def test_keys_have_their_own_spaces_and_may_join_during_an_update():
    with make_learner("ippo") as learner:
        learner.receive(episode(learner, "dog"))
        update = learner.update()
        assert learner.register("bird", action_space=Discrete(7)) == "bird"
        learner.apply(update)
        assert (learner.policy("bird").action_space, learner.policy("bird").version) == (Discrete(7), 1)
        assert learner.buffer("cat_0") is learner.buffer("cat_1") is not learner.buffer("dog")


def test_keys_may_be_numbers():
    with make_learner("mappo", roster=["0", "1", *AGENTS["mappo"]]) as learner:
        assert [learner.register(0, "even"), learner.register(1, "odd")] == ["even", "odd"]
        learner.receive(episode(learner, 1))
        assert (learner.buffer(0).steps, learner.buffer(1).steps) == (0, 16)


@pytest.mark.parametrize(
    ("algo", "mistake", "message"),
    [
        ("ppo", lambda each: each.register("other", "second"), "ippo or mappo"),
        ("ppo", lambda each: each.receive(episode(each, version=1)), "version is 1"),
        ("ppo", lambda each: each.receive({"rewards": [1]}), "Trajectory"),
        ("ippo", lambda each: each.receive({"rewards": [1]}), "Trajectory"),
        ("ippo", lambda each: each.receive(episode(each, "dgo", policy=each.policy("dog"))), "mean 'dog'"),
        ("ippo", lambda each: each.register("dog", "cat"), "registered already"),
        (
            "ippo",
            lambda each: each.register("cat_2", action_space=Discrete(3)),
            r"Discrete\(3\).*Discrete\(2\)",
        ),
        ("ippo", lambda each: each.policy(), "Name one"),
        ("mappo", lambda each: each.receive(episode(each, "dog", states=None)), "states is missing"),
        (
            "mappo",
            lambda each: each.receive(episode(each, "dog", states=np.ones((16, 3)))),
            r"\(16, 3\).*\(16, 2\)",
        ),
        ("mappo", lambda each: paceline.Learner(*SPACES, each.config), "state_space"),
    ],
)
def test_mistakes_are_named(algo, mistake, message):
    with make_learner(algo) as learner, pytest.raises(paceline.InputError, match=message):
        mistake(learner)


def test_a_closed_learner_refuses_work():
    with make_learner() as learner:
        piece = episode(learner)
    for call in (learner.update, lambda: learner.receive(piece)):
        with pytest.raises(paceline.ClosedError):
            call()


@every_algorithm
def test_a_network_that_does_not_fit_is_refused_at_once(algo):
    nn = pytest.importorskip("torch.nn")
    for modules, message in [
        ({"actor": nn.Linear(1, 5)}, r"(?s)(?=.*5)(?=.*2)"),
        ({"critic": nn.Linear(9, 1)}, "9"),
        ({"actor": nn.Linear(1, 2).double()}, "(?s)(?=.*float64)(?=.*float32)"),
    ]:
        with pytest.raises(paceline.InputError, match=message):
            paceline.Learner(*SPACES, tiny(algo=algo), state_space=Box(0, 1, (2,)), **modules)


def test_a_failed_update_leaves_the_learner_as_it_was_and_receiving_goes_on_during_one():
    pytest.importorskip("torch")
    failing, received = [True], threading.Event()

    def loss(minibatch, outputs, terms):
        assert received.wait(30)
        if failing and failing.pop():
            raise ZeroDivisionError
        return terms

    with make_learner(options={"loss": loss}, recurrent="gru", recurrent_size=2) as learner:
        learner.receive(episode(learner))
        update = learner.update()
        learner.receive(episode(learner, steps=5))
        received.set()
        with pytest.raises(ZeroDivisionError):
            learner.apply(update)
        assert learner.version == 0
        assert learner.apply(learner.update())["default"]["rows"] == 5


def recurrent_update(segments_of, **settings):
    """The weights after one update on the segments that a function collects with the first policy."""
    config = paceline.Config(recurrent="gru", recurrent_size=4, hidden=[4], epochs=1, **settings)
    with paceline.Learner(LINE, TWO, config) as learner:
        for segment in segments_of(learner.policy()):
            learner.receive(segment)
        learner.apply(learner.update())
        return learner.snapshot().weights


def test_a_samplers_segments_train_a_recurrent_learner_through_time(monkeypatch):
    lengths, train = [], CompiledUpdate.train

    def watched(update, objective, chunks, *rest):
        lengths.append(chunks.lengths.tolist())
        return train(update, objective, chunks, *rest)

    def in_pieces(policy):
        with paceline.Sampler(lambda: Probe(length=10), policy) as sampler:
            return [segment for _ in range(4) for segment in sampler.collect(steps=3)]

    def from_two_samplers(policy):
        first = collect(lambda: Probe(length=10), policy, steps=3)
        with paceline.Sampler(lambda: Probe(length=10), policy) as second:
            second.collect(steps=3)  # Its next segment has the numbers that the first's next would have.
            return [*first, *second.collect(steps=2)]

    monkeypatch.setattr(CompiledUpdate, "train", watched)
    recurrent_update(in_pieces, chunk_length=4)
    recurrent_update(from_two_samplers, chunk_length=8)
    assert lengths == [[4, 4, 2, 2], [3, 2]]
