"""The sampler against a naive loop, and its bounds, hooks and views."""

import itertools
from functools import partial
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paceline
from paceline import Bound, Sampler
from tests.probes import Arrivals, Probe, collect, story, trained


class Uneven(Probe):
    """Its episodes take turns through a list of lengths and endings."""

    def __init__(self, episodes):
        super().__init__(reward=lambda step, action: step + action / 2)
        self.episodes = itertools.cycle(episodes)

    def reset(self, **arguments):
        self.length, self.ending = next(self.episodes)
        return super().reset(**arguments)


def script(observation):
    return int(observation[0]) % 3 != 1


def naive(env, bounds, horizon, lives, override):
    """For each bound, the stories of one environment."""
    observation = None
    for bound in bounds:
        stories, steps, episodes = [], bound.steps or np.inf, bound.episodes or np.inf
        while steps and episodes and lives:
            observation = env.reset()[0] if observation is None else observation
            seen, actions, rewards, ending = [observation[0]], [], [], "cut"
            while steps and ending == "cut":
                actions.append(0 if override(env.steps) else int(script(observation)))
                observation, reward, terminated, truncated, _ = env.step(actions[-1])
                seen, rewards, steps = [*seen, observation[0]], [*rewards, reward], steps - 1
                ending = (
                    "terminated"
                    if terminated
                    else "truncated"
                    if truncated or env.steps == horizon
                    else "cut"
                )
            stories.append((seen, actions, rewards, ending))
            if ending != "cut":
                observation, episodes, lives = None, episodes - 1, lives - 1
        yield stories


def some(each):
    return st.lists(each, min_size=1, max_size=4)


plans = some(some(st.tuples(st.integers(1, 6), st.sampled_from(["terminated", "truncated", "both"]))))
steps, episodes = st.integers(1, 9), st.integers(1, 3)
bounds = some(st.builds(Bound, steps, st.none() | episodes) | st.builds(Bound, st.none(), episodes))


def check_against_naive(sampler, plans, bounds, horizon, lives=np.inf, override=lambda _: False):
    expected = [naive(Uneven(plan), bounds, horizon, lives, override) for plan in plans]
    with sampler:
        for bound in bounds:
            rollout = sampler.collect(bound.steps, bound.episodes)
            found = [list(map(story, rollout.by_env().get(env, []))) for env in range(len(plans))]
            assert found == [next(each) for each in expected]
            assert rollout.env_steps == rollout.steps == sum(map(len, rollout))
            ended = [
                (each.env, each.episode, each.start + len(each)) for each in rollout if each.ending != "cut"
            ]
            assert [(each.env, each.number, each.length) for each in sampler.drain_episodes()] == ended


@given(plans, bounds, st.none() | st.integers(1, 5))
def test_separate_environments_match_the_naive_loop(plans, bounds, horizon):
    sampler = Sampler([partial(Uneven, plan) for plan in plans], script, horizon=horizon)
    check_against_naive(sampler, plans, bounds, horizon)


@given(plans, bounds, st.none() | st.integers(1, 5), st.integers(0, 99), st.sampled_from([0, 1, 3, np.inf]))
def test_a_source_matches_it_in_any_order_of_arrival(plans, bounds, horizon, order, lives):
    def override(step):
        return step == order % 4

    source = Arrivals(list(map(Uneven, plans)), order, lives, override)
    check_against_naive(Sampler(source, script, horizon=horizon), plans, bounds, horizon, lives, override)


def test_random_actions_do_not_follow_the_order_of_arrival():
    orders = [collect(Arrivals([Probe(4), Probe(2), Probe(7)], order), steps=20) for order in (0, 1)]
    assert list(map(story, orders[0])) == list(map(story, orders[1]))


def test_a_source_that_cannot_restart_refuses_a_horizon():
    source = Arrivals([Probe()])
    source.restartable = False
    with pytest.raises(paceline.InputError, match="horizon"):
        Sampler(source, "random", horizon=2)


@pytest.mark.parametrize(
    ("report", "message"),
    [
        ({"envs": [0, 0], "observations": [[0], [0]]}, "twice"),
        ({"envs": [5], "observations": [[0]]}, "environment 5"),
        ({"envs": [0], "observations": [[0, 0]]}, r"shape \(1, 2\)"),
        ({"envs": [0, 1], "observations": [[0], [0]], "rewards": [0, 0, 0]}, r"reward has the shape \(3,\)"),
        ({"envs": [0], "observations": [[0]], "actions_taken": {1: 0}}, "actions_taken.*1"),
    ],
)
def test_a_faulty_report_is_named(report, message):
    source = Arrivals([Probe(), Probe()])
    source.receive = lambda: source.report(**report)
    with pytest.raises(paceline.EnvError, match=message):
        collect(source, steps=1)


def test_two_policies_can_take_turns_in_single_agent_environments():
    policies = {"zero": lambda _: 0, "one": lambda _: 1}
    segments = collect(
        Probe,
        policies,
        episodes=2,
        num_envs=2,
        policy_map=lambda _, episode: list(policies)[sum(episode) % 2],
    )
    played = {(each.env, each.episode): each.actions.tolist() for each in segments}
    assert played == {(0, 0): [0] * 3, (0, 1): [1] * 3, (1, 0): [1] * 3, (1, 1): [0] * 3}


class Doubling:
    """Asks for two steps at a time until there are six, and doubles all rewards whenever it is asked."""

    resets = 0

    def __call__(self, rollout):
        for segment in rollout:
            segment.rewards *= 2
        return Bound(steps=2) if rollout.steps < 6 else None

    def reset(self):
        self.resets += 1


def test_a_hook_sets_the_bounds_changes_the_rows_and_is_reset():
    with Sampler(partial(Probe, 9), "random", hook=(hook := Doubling())) as sampler:
        (segment,) = sampler.collect()
        assert segment.rewards.tolist() == [8, 8, 4, 4, 2, 2]
        sampler.reset()
        (segment,) = sampler.collect()
    assert (hook.resets, segment.episode, segment.start, segment.observations[0, 0]) == (1, 1, 0, 0)


def test_a_new_policy_acts_from_the_next_step_of_the_same_episode():
    with Sampler(partial(Probe, 4), lambda _: 0) as sampler:
        first = sampler.collect(2)
        sampler.set_policy(lambda _: 1)
        (segment,) = paceline.Rollout.join([first, sampler.collect(2)])
        assert segment.actions.tolist() == [0, 0, 1, 1]
        with pytest.raises(paceline.InputError, match="new policy is for"):
            sampler.set_policy(trained("CartPole-v1").policy())


def test_views_are_read_only_share_memory_and_outlast_later_collections():
    with Sampler(Probe, script) as sampler:
        (segment,) = sampler.collect(3)
        before = story(segment)
        sampler.collect(500)
    assert story(segment) == before
    assert np.shares_memory(segment.observations, segment.next_observations)
    for name in ("observations", "actions", "rewards", "log_probs"):
        with pytest.raises(ValueError, match="read-only"):
            getattr(segment, name)[0] = 0


class Chatty:
    def decide(self, request):
        return paceline.Response(np.zeros(len(request)), extras={"twice": 2 * request.observations[:, 0]})


def test_infos_and_extras_are_recorded_on_request_as_they_were():
    position = np.zeros(1)

    def info(step):
        position[0] = step
        return {"position": position, "training_enabled": step != 2}

    (plain,) = collect(Probe(info=info), Chatty(), 3)
    (full,) = collect(Probe(info=info), Chatty(), 3, record_infos=True, record_extras=True)
    assert (plain.infos, plain.extras, plain.trainable.tolist()) == (None, {}, [True, False, True])
    assert [each["position"][0] for each in full.infos] == [1, 2, 3]
    assert full.extras["twice"].tolist() == [0, 2, 4]


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_memory_outlasts_a_bound_and_ends_with_the_episode(ending):
    class Counting:
        memory_size = 1

        def decide(self, request):
            return paceline.Response(request.memory, memory=request.memory + 1)

    with Sampler(Probe(3, ending, action_space=gymnasium.spaces.Discrete(9)), Counting()) as sampler:
        rollout = paceline.Rollout.join([sampler.collect(2) for _ in range(3)])
    assert [segment.actions.tolist() for segment in rollout] == [[0, 1, 2]] * 2


def test_the_environments_flags_end_an_episode_whatever_its_spec_says():
    env = Probe(9)
    env.spec = gymnasium.envs.registration.EnvSpec("Limited-v0", max_episode_steps=4)
    assert [(len(each), each.ending) for each in collect(env, episodes=1)] == [(9, "terminated")]


def test_a_faulty_observation_is_reported_once():
    seen = itertools.chain([0, 1, np.nan], itertools.repeat(0))
    with Sampler(Probe(observe=lambda _: next(seen)), "random") as sampler:
        with pytest.raises(paceline.EnvError, match="nan"):
            sampler.collect(3)
        sampler.reset()
        assert sampler.collect(3).steps == 3


@pytest.mark.parametrize("culprit", ["policy", "environment"])
def test_after_an_error_the_sampler_goes_on_with_new_episodes(culprit):
    calls = itertools.count()

    def fail_once(*_):
        return 1 // (next(calls) != 3)

    env, policy = (
        (Probe, fail_once) if culprit == "policy" else (partial(Probe, reward=fail_once), lambda _: 1)
    )
    with Sampler(env, policy, num_envs=2) as sampler:
        with pytest.raises(ZeroDivisionError):
            sampler.collect(3)
        stories = list(map(story, sampler.collect(episodes=1)))
    assert stories == [([0, 1, 2, 3], [1, 1, 1], [1, 1, 1], "terminated")] * 2


@pytest.mark.parametrize(
    ("policy", "arguments", "message"),
    [
        ("random", {}, "needs steps or episodes"),
        ("random", {"steps": 0}, "steps must be at least 1"),
        ("random", {"hook": lambda _: 5}, "Bound or None"),
        ("best", {"steps": 1}, "must be a Policy"),
        (lambda _: 2, {"steps": 1}, "action is 2, but must be a whole number from 0 to 1"),
    ],
)
def test_bad_arguments_are_named(policy, arguments, message):
    with pytest.raises(paceline.InputError, match=message), Sampler(Probe, policy) as sampler:
        sampler.collect(**arguments)


def test_closing_closes_the_environments():
    with Sampler(env := Probe(), "random") as sampler:
        sampler.collect(1)
    assert env.closed
    with pytest.raises(paceline.ClosedError):
        sampler.collect(1)


@pytest.mark.parametrize("options", [{}, {"observation_filter": np.negative}], ids=["raw", "filtered"])
def test_a_function_that_ignores_the_mask_is_refused(options):
    env = partial(Probe, info=lambda _: {"action_mask": [0, 1]})
    assert collect(env, lambda _: 1, steps=2, **options)[0].actions.tolist() == [1, 1]
    with pytest.raises(paceline.InputError, match="the action 0, which action_mask forbids"):
        collect(env, lambda _: 0, steps=2, **options)


@pytest.mark.parametrize("parts", [2**10, 2**20])
def test_an_action_space_that_cannot_fit_is_refused(parts):
    with pytest.raises(paceline.InputError, match=r"masks.* would take about"):
        collect(Probe(action_space=gymnasium.spaces.MultiDiscrete(np.full(parts, 2**24))), steps=1)


@pytest.mark.parametrize(("size", "steps"), [(10**13, 1), (10**7, 10**6)])
def test_recurrent_states_that_cannot_fit_are_refused(size, steps):
    with pytest.raises(paceline.InputError, match="would take about"):
        collect(Probe, SimpleNamespace(decide=None, memory_size=size), steps=steps)
