"""Exported source code gives the policy's actions, in real compilers and engines."""

import math
import re

import numpy as np
import pytest
from gdtoolkit.parser import parser
from gymnasium import spaces

import paceline
from paceline.policy import network_of
from paceline.spaces import MASK_KEY, Layout, leaves, stacked_layout
from tests.backends.batches import image
from tests.exporting.engines import ENGINES, Call, answers, run
from tests.exporting.policies import (
    BOARD,
    FOES,
    MIXED,
    SQUASHED,
    TILES,
    leaf,
    make_policy,
    masks_for,
    samples,
)

VECTOR, CHOICE = spaces.Box(-3, 3, (5,)), spaces.Discrete(3)
TABLE = spaces.MultiDiscrete([[2, 3], [3, 4]], start=[[0, -2], [5, 1]])
UNSORTED = spaces.Dict([("z", spaces.Box(0, np.inf, (2, 2))), ("a", TABLE), ("m", spaces.Box(2, 2, (1,)))])
WITH_MASK = spaces.Dict(a=VECTOR, action_mask=spaces.MultiBinary(3), b=CHOICE)
HOSTILE = spaces.Dict(
    dict.fromkeys(
        ['*/ "', "\nbad", "\rbad", "\u2028bad", "\x85bad", "a\\", "a??/", "</script>", "$body ${x", "é\0"],
        CHOICE,
    )
)
TEAM = {"roster": ("a", "b\nbad\\", "c"), "actor_identity": True, "state_size": 2}
BYTES = spaces.Box(0, 7, (16, 16), np.uint8)
CASES = {
    "the default network": (VECTOR, CHOICE, {"hidden": (64, 64)}),
    "one number each way": (spaces.Box(-1, 1, ()), spaces.Box(-np.inf, np.inf, ()), {"hidden": (1,)}),
    "no hidden layer": (spaces.Discrete(4, start=-2), spaces.MultiBinary((2, 2)), {"hidden": ()}),
    "nested": (MIXED, MIXED, {"masked": True, "activation": "relu"}),
    "keys in their own order": (UNSORTED, UNSORTED, {"activation": "elu", "layer_norm": True}),
    "saturated": (VECTOR, spaces.Box(-0.1, 0.1, (4,), np.float64), {"spread": 30}),
    "a mask in the observation": (WITH_MASK, CHOICE, {"masked": True}),
    "gru": (MIXED, TABLE, {"recurrent": "gru", "masked": True}),
    "lstm": (VECTOR, MIXED, {"recurrent": "lstm"}),
    "frames": (MIXED, MIXED, {"frame_stack": 3}),
    "frames, lstm and identity": (WITH_MASK, CHOICE, {"frame_stack": 2, "recurrent": "lstm", **TEAM}),
    "only the critic has identities": (VECTOR, VECTOR, TEAM | {"actor_identity": False}),
    "hostile names": (HOSTILE, HOSTILE, TEAM),
    "frames of a grid": (BOARD, VECTOR, {"grid": "conv", "frame_stack": 2, "spread": 0.2}),
    "a picture": (spaces.Box(3, 200, (17, 16), np.uint8), CHOICE, {"spread": 0.1}),
    "entities": (FOES, VECTOR, {"spread": 0.2}),
    "sac": (VECTOR, SQUASHED, {"value_bins": 5, "squashes": True, "layer_norm": True}),
    "sac from a clone": (VECTOR, VECTOR, {"value_bins": 5}),
    "dqn": (WITH_MASK, spaces.MultiDiscrete([2, 1]), {"value_bins": 7, "masked": True, "spread": 2}),
    "dqn with one bin": (VECTOR, CHOICE, {"value_bins": 1, "spread": 2}),
    "all together": (
        spaces.Dict(a=MIXED, b=FOES, c=TILES, d=spaces.MultiBinary((3, 3, 2))),
        MIXED,
        {"grid": "conv", "recurrent": "gru", "spread": 0.2, **TEAM},
    ),
}
# Their many weights take the other engines seconds to read.
LARGE = {
    "frames of cameras": (
        spaces.Dict(a=image(19, 21, 3), b=VECTOR, c=image(2, 49, 48)),
        VECTOR,
        {"frame_stack": 2, "spread": 0.02},
    ),
    "bytes before numbers": (spaces.Dict(a=BYTES, b=VECTOR), VECTOR, {"grid": "conv", "spread": 0.2}),
}
STEPS = 6


def flat(space, value, capacity=32):
    """As the documentation lays a value out."""
    numbers = []
    for path, part in leaves(space, "observation"):
        entry = leaf(value, path)
        if isinstance(part, spaces.Sequence):
            absent = capacity - len(entry)
            numbers += [1] * len(entry) + [0] * absent
            numbers += [*np.ravel(entry), *[0] * absent * math.prod(part.feature_space.shape)]
        elif path != (MASK_KEY,):
            numbers += np.ravel(entry).tolist()
    return numbers


def policy_for(observation, action, settings):
    frames = settings.get("frame_stack", 1)
    seen = (
        stacked_layout(Layout.of(observation, action), frames).observation.space
        if frames > 1
        else observation
    )
    return make_policy(seen, action, **settings)


def episodes(observation, action, settings):
    """A policy, the calls of two episodes, and its actions. The second one has masks if it can."""
    policy, calls, actions = policy_for(observation, action, settings), [], []
    masks, needs_mask = masks_for(policy, 2 * STEPS), settings.get("masked") or observation is WITH_MASK
    for step, value in enumerate(samples(observation, 2 * STEPS)):
        agent = [1 + step // STEPS] if settings.get("actor_identity") else []
        if step % STEPS == 0:
            episode = policy.episode(settings["roster"][agent[0]] if agent else None)
        mask = masks[step] if masks.size and (needs_mask or step >= STEPS) else None
        calls.append(Call(flat(observation, value) + agent, mask, reset=int(step % STEPS == 0)))
        actions.append(flat(action, episode.act(value, action_mask=mask)))
    return policy, calls, actions


@pytest.mark.parametrize("engine", ENGINES)
def test_every_kind_of_space_and_network_gives_the_policys_actions(engine, tmp_path):
    cases = {name: episodes(*case) for name, case in (CASES | LARGE if engine == "C" else CASES).items()}
    found = answers(engine, tmp_path, [(policy, calls) for policy, calls, _ in cases.values()])
    for (name, (_, _, actions)), words in zip(cases.items(), found, strict=True):
        assert len(np.unique(actions, axis=0)) > 1, f"{name} always gives the same action"
        np.testing.assert_allclose(np.array(words, float), actions, rtol=1e-4, atol=1e-4, err_msg=name)
    by_name = dict(zip(cases, found, strict=True))
    assert 0.0999999 < abs(np.array(by_name["saturated"], float)).max() <= 0.1
    # GDScript's match statement tells 1 from 1.0.
    assert ["." in word for word in by_name["nested"][0]] == [False, True, True, False, False, False]


@pytest.mark.parametrize("engine", ["C", "JavaScript", "C#", "GDScript"])
def test_samples_follow_the_distribution_at_a_temperature(engine, tmp_path):
    action = spaces.Tuple(
        [spaces.Discrete(4, start=1), spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(10, 14, ())]
    )
    policy, observation, mask, count = make_policy(VECTOR, action, spread=0.3), [0.5] * 5, [1, 1, 0, 1], 2000
    request, network = policy.request(observation, action_mask=mask), network_of(policy)
    expected = network.distribution(request.masks, *network.outputs(request))
    temperatures = (1, 0.4)
    cases = [(policy, [Call(observation, mask, temperature=each)] * count) for each in temperatures]
    for temperature, words in zip(temperatures, answers(engine, tmp_path, cases), strict=True):
        choices, *free, bounded = np.array(words, float).T
        odds = np.exp(expected.log_probs[0] / temperature)
        shares = np.bincount(choices.astype(int) - 1, minlength=4) / count
        np.testing.assert_allclose(shares, odds / odds.sum(), atol=0.035)
        assert shares[2] == 0
        noise = (np.transpose(free) - expected.mean[0, :2]) / (temperature * expected.std[0, :2])
        np.testing.assert_allclose(noise.mean(axis=0), 0, atol=0.08)
        np.testing.assert_allclose(np.cov(noise.T), np.eye(2), atol=0.1)
        assert np.mean(abs(noise) < 1) == pytest.approx(0.683, abs=0.03)
        assert 10 <= bounded.min() < bounded.max() <= 14
        assert temperature < 1 or np.isin(bounded, (10, 14)).any()


@pytest.mark.parametrize("engine", ["JavaScript", "C#", "GDScript"])
def test_bad_arguments_are_named_and_leave_the_memory_alone(engine, tmp_path):
    space, action = spaces.Tuple([spaces.Box(-1, 1, ()), CHOICE]), spaces.Tuple([CHOICE, VECTOR])
    policy = policy_for(space, action, {"masked": True, "recurrent": "gru", "frame_stack": 2, **TEAM})
    good, mask = [0.5, 1, 2], [1, 0, 1]
    faults = [
        (Call(None, mask), "observation must have the length 3"),
        (Call([0.5, 1], mask), "observation must have the length 3"),
        (Call([math.nan, 1, 2], mask), "observation must hold finite numbers"),
        (Call([0.5, 3, 2], mask), "observation[1] holds a choice that does not exist"),
        (Call([0.5, 0.5, 2], mask), "observation[1] holds a choice that does not exist"),
        (Call([0.5, 1, 3], mask), "observation[2] holds a choice that does not exist"),
        (Call(good), "it needs a mask"),
        (Call(good, [1, 1]), "mask must have the length 3"),
        (Call(good, [0, 0, 0]), "mask leaves no legal action"),
        (Call(good, mask, temperature=-1), "temperature must be"),
    ]
    first, second = Call([-0.5, 0, 2], mask, reset=1), Call(good, mask)
    calls = [first, second, first, *(call for call, _ in faults), second, Call(good, mask, reset=-1)]
    ((_, undisturbed, _, *messages, disturbed, without_memory),) = answers(
        engine, tmp_path, [(policy, calls)]
    )
    for (_, expected), message in zip(faults, messages, strict=True):
        assert expected in message
    assert disturbed == undisturbed
    assert "memory must have the length 11" in without_memory


def test_javascript_refuses_a_memory_that_was_never_filled(tmp_path):
    paceline.export(make_policy(recurrent="gru"), tmp_path / "policy.mjs")
    call = "p.act([0, 0, 0, 0, 0], null, new Array(p.MEMORY_SIZE))"
    program = f"import * as p from './policy.mjs'; try {{ {call} }} catch (e) {{ console.log(e) }}"
    (tmp_path / "main.mjs").write_text(program)
    assert "memory must hold finite numbers" in run("node", "main.mjs", cwd=tmp_path).stdout


def test_c_stays_within_its_arrays_and_bounds_whatever_it_is_given(tmp_path):
    policy = policy_for(*CASES["all together"])
    size = len(episodes(*CASES["all together"])[1][0].observation)
    calls = [Call([value] * size, [0] * 7, reset=1) for value in (math.nan, math.inf, -math.inf, 1e30, -7.5)]
    (words,) = answers("C", tmp_path, [(policy, calls)])
    actions = np.array(words, float)
    assert np.all((actions >= [-1, -0.1, -0.1, 0, 0, 0]) & (actions <= [1, 0.3, 0.3, 1, 1, 9]))


@pytest.mark.parametrize("engine", ["C", "GDScript"])
def test_halves_are_rounded_as_the_policy_rounds_them(engine, tmp_path):
    action = spaces.Box(np.array([0, 0, -9, -7]), np.array([9, 7, 0, 0]), dtype=np.int64)
    policy = make_policy(VECTOR, action, spread=0)
    centre = policy.snapshot.observation_statistics.mean.astype(np.float32)
    assert policy.act(centre).tolist() == [4, 4, -4, -4]
    weights = {name: np.zeros_like(each) for name, each in policy.snapshot.weights.items()}
    still = paceline.Policy(network_of(policy).rebuild(policy.snapshot.replace(weights=weights)))
    assert answers(engine, tmp_path, [(still, [Call(centre)])]) == [[["4", "4", "-4", "-4"]]]


def test_gdscript_parses_as_godot_4(tmp_path):
    for name in ("hostile names", "keys in their own order", "frames, lstm and identity", "all together"):
        paceline.export(policy_for(*CASES[name]), path := tmp_path / "policy.gd")
        # Rows of numbers are most of a file. The last of each table stays.
        rows = re.compile(r"^\t-?\d.*,\n", re.MULTILINE)
        functions = parser.parse(rows.sub("", path.read_text())).find_data("func_header")
        assert {"act", "sample"} <= {each.children[0] for each in functions}


@pytest.mark.parametrize("engine", ENGINES)
def test_the_check_fails_where_arithmetic_is_wrong(engine, tmp_path):
    def damage(text):
        return re.sub(r"\btanh\(|\bTanh\(|\bexpf\(", lambda found: f"{found[0]}-", text)

    policy = make_policy(VECTOR, spaces.Box(-1, 1, (2,)))
    assert answers(engine, tmp_path, [(policy, [Call([0] * 5)])], damage)
