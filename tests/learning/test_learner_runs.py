"""A learner saves a run, resumes one, and starts from a parent."""

import pytest
import torch
from gymnasium import spaces

import paceline
from paceline.cli import main
from paceline.runs.folder import RunFolder
from tests.games import bits, tiny, trained
from tests.learning.test_learner import AGENTS, SPACES, episode
from tests.probes import LINE, TWO, Sign


def new_learner(algo="ppo", settings=None, **arguments):
    state = {"state_space": spaces.Box(0, 1, (2,))} if algo == "mappo" else {}
    config = paceline.Config(algo=algo, steps=200, hidden=[4], epochs=2, minibatch_size=8, **settings or {})
    learner = paceline.Learner(*SPACES, config, update_steps=16 * len(AGENTS[algo]), **state, **arguments)
    for agent in AGENTS[algo]:
        learner.register(agent)
    return learner


def advance(learner, updates=1):
    """Returns all that it has learned."""
    agents = AGENTS[learner.config.algo]
    for _ in range(updates):
        due = [learner.receive(episode(learner, agent)) for agent in agents]
        assert due.index(True) == len(agents) - 1
        learner.apply(learner.update())
    return bits(*map(learner.policy, agents))


@pytest.mark.parametrize(
    ("algo", "code"), [("ppo", {}), ("ippo", {}), ("mappo", {}), ("ppo", {"critic": torch.nn.Linear(1, 1)})]
)
def test_a_resumed_learner_goes_on_with_the_same_bits(algo, code, tmp_path, caplog):
    with new_learner(algo, **code) as learner:
        saved = advance(learner, 2)
        learner.save(tmp_path)
        expected = advance(learner, 2)
    assert bits(*(paceline.load(tmp_path, agent, **code) for agent in AGENTS[algo])) == saved
    with paceline.Learner.resume(tmp_path, **code) as resumed:
        assert advance(resumed, 2) == expected
    resumed.save(tmp_path)
    assert RunFolder(tmp_path).versions() == [2, 4]
    assert [line["version"] for line in RunFolder(tmp_path).metrics()] == [1, 2, 3, 4]
    assert main(["report", str(tmp_path)]) == 0
    assert not caplog.records


def test_a_save_holds_only_applied_updates_and_keeps_as_many_checkpoints_as_asked(tmp_path):
    with new_learner(settings={"keep_checkpoints": 2}) as learner:
        for _ in range(3):
            applied = advance(learner)
            learner.save(tmp_path)
        learner.receive(episode(learner))
        learner.update().result()
        learner.save(tmp_path)
    assert (RunFolder(tmp_path).versions(), bits(paceline.load(tmp_path))) == ([2, 3], applied)


def test_a_learner_replaces_no_other_run_unasked(tmp_path):
    with new_learner() as first, new_learner(settings={"seed": 1}) as second:
        advance(first, 2)
        first.save(tmp_path)
        with pytest.raises(paceline.InputError, match="holds a run already"):
            second.save(tmp_path)
        expected = advance(second, 2)
        second.save(tmp_path, overwrite=True)
        with pytest.raises(paceline.InputError, match="holds a run already"):
            first.save(tmp_path)
    assert bits(paceline.load(tmp_path)) == expected


def test_what_cannot_be_resumed_is_refused_by_name(tmp_path):
    with new_learner(critic=torch.nn.Linear(1, 1)) as learner:
        learner.save(run := tmp_path / "learner")
    trainers = trained(Sign, tiny(1), tmp_path / "trainer").out
    for resume, message in [
        (lambda: paceline.Learner.resume(run), "trained with critic from Python"),
        (lambda: paceline.Learner.resume(run, critic=torch.nn.Linear(1, 1, bias=False)), "critic.bias"),
        (
            lambda: paceline.Learner.resume(run, critic=torch.nn.Linear(1, 1), gamma=0.5),
            "gamma cannot change",
        ),
        (lambda: paceline.Learner.resume(trainers), "use init_from"),
        (lambda: paceline.Trainer.resume(run, Sign), "Learner.resume"),
        (lambda: paceline.Learner(*SPACES, tiny(algo="ippo")).save(tmp_path / "empty"), "Register an agent"),
    ]:
        with pytest.raises(paceline.InputError, match=message):
            resume()


def test_a_resumed_learner_still_drops_keys_for_a_new_policy(tmp_path):
    space, config = (
        spaces.Dict(place=LINE, name=spaces.Text(9)),
        paceline.Config(algo="ippo", drop_keys="name"),
    )
    with paceline.Learner(space, TWO, config) as learner:
        learner.register("cat")
        learner.save(tmp_path)
        learner.register("dog")
    with paceline.Learner.resume(tmp_path) as resumed:
        resumed.register("dog")
    assert bits(resumed.policy("dog")) == bits(learner.policy("dog"))


def test_a_learner_and_a_trainer_start_from_each_others_runs(tmp_path):
    env, first, second = Sign(), tmp_path / "trainer", tmp_path / "learner"
    start = trained(Sign, tiny(2, activation="relu"), first).policy()
    with paceline.Learner(env.observation_space, env.action_space, init_from=first) as learner:
        assert bits(learner.policy()) == [bits(start)[0] | {"version": 0}]
        learner.receive(episode(learner))
        learner.apply(learner.update())
        learner.save(second)
    assert RunFolder(second).about()["parent"]["version"] == 2
    with paceline.Trainer(Sign, init_from=second) as trainer:
        assert bits(trainer.policy()) == [bits(learner.policy())[0] | {"version": 0}]


def rate_after(learner, env_steps):
    """The learning rate of an update, as if that many steps had been trained on."""
    learner._state = learner._state.replace(env_steps=env_steps)
    learner.receive(episode(learner))
    return learner.apply(learner.update())["default"]["learning_rate"]


def test_a_learner_without_steps_keeps_its_learning_rate_until_it_is_given_some(tmp_path):
    with paceline.Learner(*SPACES, paceline.Config(learning_rate=0.01), update_steps=16) as learner:
        assert rate_after(learner, 2_000_000) == 0.01
        learner.save(tmp_path)
    with paceline.Learner.resume(tmp_path) as resumed:
        assert rate_after(resumed, 3_000_000) == 0.01
        resumed.save(tmp_path)
    with paceline.Learner.resume(tmp_path, steps=8_000_000) as resumed:
        assert rate_after(resumed, 4_000_000) == 0.005
    with pytest.raises(paceline.InputError, match="needs steps"):
        paceline.Learner(*SPACES, paceline.Config(schedule="linear"))


@pytest.mark.parametrize("steps", [1_000_000, 2_000_000])
def test_given_steps_end_the_decay_also_after_a_resume(steps, tmp_path):
    config = paceline.Config(learning_rate=0.01, steps=steps)
    with paceline.Learner(*SPACES, config, update_steps=16) as learner:
        learner.save(tmp_path)
    with paceline.Learner.resume(tmp_path) as resumed:
        assert rate_after(resumed, steps // 2) == 0.005
