"""Only seeds of one experiment are pooled, and only runs on one task are compared."""

import shutil

import pytest
from gymnasium.wrappers import FlattenObservation, RecordEpisodeStatistics, TransformReward

import paceline
from paceline.cli import main
from tests import games
from tests.probes import small, trained

PROBE = "tests.probes:Probe"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class StopAt(paceline.Callback):
    def __init__(self, version):
        self.version = version

    def on_update(self, trainer, metrics):
        if trainer.version == self.version:
            trainer.stop()


@pytest.mark.parametrize(
    ("add", "words"),
    [
        (lambda out: paceline.Trainer(PROBE, small(seed=2), out).close(), "is untrained"),
        (lambda out: trained(PROBE, out, [StopAt(1)], seed=2), "has trained for 32 steps"),
        (lambda out: trained(PROBE, out, seed=2, steps=32), "differ in steps, 64 and 32"),
        (lambda out: trained(PROBE, out, seed=2, learning_rate=0.5), "differ in learning_rate"),
        (lambda out: trained(PROBE, out, seed=2, env_args={"length": 9}), "differ in env_args.length"),
        (lambda out: trained("tests.probes:Sign", out, seed=2), "differ in env,"),
        (lambda out: shutil.copytree("seeds/seed-0", out), "both have the seed 0"),
    ],
)
def test_a_seed_that_does_not_belong_is_refused_by_name(add, words, capsys):
    for seed in (0, 1):
        trained(PROBE, f"seeds/seed-{seed}", seed=seed)
    add("seeds/seed-2")
    capsys.readouterr()
    assert main(["eval", "seeds"]) == 2
    message = capsys.readouterr().err
    assert "seed-2" in message
    assert words in message
    with pytest.raises(paceline.InputError, match=words):
        paceline.compare({"list": ["seeds/seed-0", "seeds/seed-2"], "random": "random"})


def test_seeds_may_end_early_at_their_target_and_may_have_run_on_other_hardware():
    settings = {"steps": 320, "target_return": 3, "eval_episodes": 1}
    trained(PROBE, "seeds/seed-0", seed=0, eval_every=32, **settings)
    trained(PROBE, "seeds/seed-1", seed=1, eval_every=160, threads=1, label="other", **settings)
    assert [paceline.load(f"seeds/seed-{seed}").version for seed in (0, 1)] == [1, 5]
    assert main(["eval", "seeds"]) == 0


def test_unfinished_seeds_are_pooled_at_a_version_that_all_have():
    for seed in (0, 1):
        trained(PROBE, f"seeds/seed-{seed}", [StopAt(1 + seed)], seed=seed, checkpoint_every=32)
    assert (main(["eval", "seeds"]), main(["eval", "seeds@1"])) == (2, 0)


@pytest.mark.parametrize(
    ("settings", "words", "remedy"),
    [
        ({"horizon": 2}, "different horizons", "--horizon 2"),
        ({"eval_env_args": {"length": 9}}, "different environment arguments", "--env-arg length=4"),
        ({"eval_reset_options": {"level": 1}}, "different reset options", "--reset-option level=2"),
        ({"wrapper": [f"{__name__}:doubled"]}, "different wrappers", "--wrapper"),
    ],
)
def test_runs_of_different_tasks_are_refused_until_they_are_put_on_one(settings, words, remedy, capsys):
    trained(PROBE, "plain")
    trained(PROBE, "other", **settings)
    assert main(["eval", "plain", "other"]) == 2
    assert f"plain and other play with {words}" in capsys.readouterr().err
    assert main(["eval", "plain", "other", *remedy.split()]) == 0
    assert "scored the same in every episode" in capsys.readouterr().out


def doubled(env):
    return TransformReward(env, lambda reward: 2 * reward)


def flattened(env):
    return FlattenObservation(RecordEpisodeStatistics(env))


@pytest.mark.parametrize(
    "wrapper",
    [
        "gymnasium.wrappers:FlattenObservation",
        "gymnasium.wrappers:TimeAwareObservation",
        f"{__name__}:flattened",
    ],
)
def test_runs_that_differ_in_how_they_learn_or_see_are_compared(wrapper):
    trained("CartPole-v1", "plain")
    settings = {"learning_rate": 0.5, "steps": 32, "frame_stack": 2, "horizon": 500}
    trained("gymnasium:CartPole-v1", "other", wrapper=[wrapper], **settings)
    assert main(["eval", "plain", "other", "--episodes", "2"]) == 0


def test_runs_against_different_frozen_policies_are_refused(capsys):
    for name, rival in {"easy": "random", "hard": "tests.training.test_many_agents:best_move"}.items():
        config = games.tiny(policy_map={"player_1": "rival"}, frozen={"rival": rival})
        games.trained("tests.games:Nim", config, name)
    assert main(["eval", "easy", "hard"]) == 2
    assert "different frozen policies" in capsys.readouterr().err
