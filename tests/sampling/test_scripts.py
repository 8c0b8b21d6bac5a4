"""Scripts get their masks, and controllers their own episodes."""

import threading
from functools import partial

import pytest

import paceline
from paceline.cli import main
from tests.games import Nim, bits, tiny, trained
from tests.probes import Probe, collect

MASKED = partial(Probe, info=lambda step: {"action_mask": [step % 2, 1 - step % 2]})


@pytest.mark.parametrize(
    "bot",
    [
        lambda observation, allowed: allowed.argmax(),
        lambda observation, mask=None: mask.argmax(),
        lambda observation, gain=1, *, action_mask=None: action_mask.argmax(),
        lambda observation, available_force=None, legal_mask=None: available_force or legal_mask.argmax(),
        lambda observation, sensor_mask=None: 1 - int(observation[0]) % 2 if sensor_mask is None else None,
        lambda observation, odd=1, rng=None: odd - int(observation[0]) % 2 + (rng or 0),
    ],
)
def test_a_function_gets_the_mask_and_keeps_its_other_defaults(bot):
    assert collect(MASKED, bot, episodes=1)[0].actions.tolist() == [1, 0, 1]


def test_a_frozen_script_that_breaks_the_mask_stops_training():
    sides = {"policy_map": {"player_0": "main", "player_1": "greedy"}}
    with pytest.raises(paceline.InputError, match="the action 2, which action_mask forbids"):
        trained(Nim, tiny(), policies={"main": None, "greedy": lambda _: 2}, **sides)


def test_a_reset_that_needs_arguments_makes_no_controller():
    class Agent:
        def reset(self, observation):
            raise AssertionError

        def act(self, observation):
            return 1

    assert collect(Probe, Agent().act, episodes=1)[0].actions.tolist() == [1, 1, 1]


class Opener:
    """Plays 1 at its first move of an episode, and then 0."""

    resets = 0

    def reset(self):
        self.moves, self.resets = 0, self.resets + 1

    def __call__(self, observation):
        self.moves += 1
        return int(self.moves == 1)

    act = __call__


class Fresh:
    def __init__(self):
        self.actions = iter([1, 0, 0, 0, 0])

    def __call__(self, observation):
        return next(self.actions)


@pytest.mark.parametrize("options", [{}, {"observation_filter": abs}], ids=["raw", "filtered"])
@pytest.mark.parametrize("make", [Opener, lambda: Opener().act, lambda: Opener, lambda: Fresh])
def test_each_episode_of_each_environment_has_a_fresh_controller(make, options):
    with paceline.Sampler([partial(Probe, length) for length in (2, 3, 5)], make(), **options) as sampler:
        rollout = paceline.Rollout.join([sampler.collect(steps) for steps in (1, 4, 6)])
    assert len(rollout.episodes) == 10
    assert all(each.actions.tolist() == [1] + [0] * (len(each) - 1) for each in rollout)


def test_in_one_environment_the_controller_itself_plays():
    controller = Opener()
    controller.lock = threading.Lock()
    paceline.evaluate(controller, Probe, 4)
    assert controller.resets == 4
    with pytest.raises(paceline.InputError, match=r"Opener has reset.*copying failed"):
        collect(Probe, controller, steps=1, num_envs=2)


def test_each_agent_has_its_own_controller():
    segments = collect(partial(Nim, (9,)), Opener(), episodes=2)
    assert [each.actions.tolist() for each in segments] == [[1, 0, 0, 0], [1, 0, 0]] * 2


def test_an_environments_own_expert_does_not_reset_it():
    class Knowing(Probe):
        def expert(self, observation):
            return self.steps % 2

    env = Knowing()
    assert collect(env, env.expert, episodes=1)[0].actions.tolist() == [0, 1, 0]


def test_a_frozen_controller_resumes_where_it_was(tmp_path):
    make, frozen = (
        partial(Nim, (20,)),
        {"frozen": {"bot": f"{__name__}:Opener"}, "policy_map": {"player_1": "bot"}},
    )
    whole = trained(make, tiny(4, schedule="constant", **frozen))
    trained(make, tiny(1, schedule="constant", **frozen), tmp_path)
    with paceline.Trainer.resume(tmp_path, make, steps=whole.env_steps) as resumed:
        resumed.train()
    assert bits(resumed.policy("player")) == bits(whole.policy("player"))


def paid():
    return Probe(reward=lambda step, action: float(action))


def test_a_class_may_be_a_baseline(tmp_path, capsys):
    trained(f"{__name__}:paid", tiny(1), tmp_path)
    assert main(["eval", str(tmp_path), "--baseline", f"{__name__}:Opener"]) == 0
    assert (
        paceline.compare({"run": tmp_path, "bot": Opener}, episodes=5).evaluations["bot"].returns == [1] * 5
    )


def test_a_teacher_is_reset_for_each_episode():
    result = paceline.imitate(paid, paceline.Config(steps=1500, hidden=[16]), teacher=Opener)
    assert (result.teacher_return, result.clone_return) == (1, 1)
