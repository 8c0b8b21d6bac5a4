"""Runs, folders of seeds and scripts play the same episodes, and words say which can be told apart."""

import json
import re
import sys
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import paceline
from paceline.cli import main
from paceline.evaluation.comparison import compare_results
from paceline.evaluation.results import Evaluation, pooled
from tests import games
from tests.probes import LINE, Probe, Sign, trained

SCRIPTS = """
def lean(observation):
    return int(observation[2] + observation[3] > 0)

def best_move(observation, mask):
    return max(observation % 4 - 1, 0)

def first(observation):
    return 0

def second(observation):
    return 1

def wrong(observation):
    return 7

def peek(observation):
    return int(observation["secret"][0])
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "scripts.py").write_text(SCRIPTS)


def compared(capsys, command):
    assert main(["eval", *command.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def guesser(accuracy, seed):
    """Plays Sign, with luck of its own."""
    generator = np.random.default_rng(seed)
    return lambda observation: int((observation[0] > 0) == (generator.random() < accuracy))


def test_equal_policies_are_seldom_told_apart_and_unequal_ones_are():
    def found(accuracy, seed):
        contestants = {"a": guesser(0.6, [seed, 0]), "b": guesser(accuracy, [seed, 1])}
        (difference,) = paceline.compare(contestants, Sign, 20, seed=seed).differences
        return difference.significant

    assert sum(found(0.6, seed) for seed in range(100)) <= 7
    assert sum(found(0.9, seed) for seed in range(20)) >= 18


def test_pairing_finds_a_small_gain_among_episodes_that_vary_widely():
    class Weather(Probe):
        def reset(self, *, seed=None, options=None):
            first = super().reset(seed=seed)
            luck = 100 * self.np_random.random()
            self.reward = lambda step, action: luck + action * self.np_random.random()
            return first

    result = paceline.compare({"idle": lambda _: 0, "busy": lambda _: 1}, partial(Weather, 1), 20)
    (difference,) = result.differences
    assert result.evaluations["idle"].std_return > 20
    assert (difference.first, difference.second, difference.significant) == ("busy", "idle", True)
    assert 0.2 < difference.low < 0.5 < difference.high < 0.8
    assert "busy is better than idle, by 0." in str(result)


def test_episodes_stay_in_order_however_long_they_take():
    envs = [partial(Probe, 70), partial(Probe, 1)]
    assert paceline.evaluate("random", envs, 6).returns == [70, 70, 70, 1, 1, 1]


@pytest.mark.parametrize(
    ("action", "episodes", "words"),
    [
        (0, 10, "cannot be told apart: they scored the same in every episode"),
        (1, 10, "b is better than a, by 3 in every episode"),
        (1, 3, "too few episodes to rule out chance"),
    ],
)
def test_returns_that_never_vary_get_plain_words(action, episodes, words):
    env = Probe(reward=lambda _, action: action)
    result = paceline.compare({"a": lambda _: 0, "b": lambda _: action}, env, episodes)
    assert words in result.differences[0].verdict
    assert not env.closed


def test_the_command_compares_runs_seeds_and_scripts_in_a_compiled_environment(capsys):
    for seed in range(6):
        trained("paceline/CartPole-v1", f"seeds/seed-{seed}", seed=seed)
    trained("paceline/CartPole-v1", "memory", recurrent="gru", recurrent_size=2)
    command = "seeds memory --baseline scripts.py:lean --baseline random --episodes 12"
    result = compared(capsys, command)
    evaluations, differences = result["evaluations"], result["differences"]
    assert (next(iter(evaluations)), result["reference"], len(differences)) == ("scripts.py:lean", "seeds", 3)
    assert evaluations["memory"] == compared(capsys, "memory --episodes 12")
    assert evaluations["seeds"] == compared(capsys, "seeds --episodes 12")
    assert evaluations["random"] == paceline.evaluate("random", "paceline/CartPole-v1", 12).to_dict()
    assert differences[0]["verdict"].startswith("scripts.py:lean is better than seeds")
    assert main(["eval", *command.split()]) == 0
    printed = capsys.readouterr().out
    assert all(each["verdict"] in printed for each in differences)
    assert "of training where there are seeds" in printed


def scoring(*levels):
    """The evaluation of one policy, or of seeds, whose returns scatter a little around these levels."""
    generator, seeds = np.random.default_rng(abs(hash(levels))), {}
    for seed, level in enumerate(levels):
        returns = generator.normal(level, 0.1, 30)
        seeds[str(seed)] = Evaluation(returns.mean(), returns.std(), 1, 30, returns.tolist(), {}, {})
    return pooled(seeds) if len(seeds) > 1 else seeds["0"]


def test_a_noisy_variant_does_not_blind_the_others():
    levels = {"base": (0, 0.1, -0.1), "worse": (-10, -10.1, -9.9), "noisy": (-90, 5, 100)}
    levels |= {"same": (0.1, 0, -0.1), "better": (10, 10.1, 9.9)}
    comparison = compare_results({name: scoring(*each) for name, each in levels.items()})
    found = [(each.first, each.second) for each in comparison.differences if each.significant]
    assert found == [("better", "base"), ("base", "worse")]
    (row,) = (line for line in str(comparison).splitlines() if line.startswith("worse"))
    difference, low, _, high, verdict = row.split()[-5:]
    assert (-11 < float(low) < float(difference) < float(high) < -9, verdict) == (True, "worse")
    assert "and 75% if half of all seeds fail" in str(comparison)
    assert "but not all of them together" in str(comparison)


def test_many_contestants_get_a_row_each():
    comparison = compare_results(
        {f"run-{number}": scoring(number % 2 + number / 1e6) for number in range(200)}
    )
    assert sum(each.significant for each in comparison.differences) == 100
    assert len(str(comparison).splitlines()) < 210


@pytest.mark.parametrize(("ours", "theirs"), [((100, 100.1), (0, 0.1)), ((100, 100.1, 99.9), (50,))])
def test_too_few_seeds_get_no_verdict_and_no_interval(ours, theirs):
    comparison = compare_results({"ours": scoring(*ours), "theirs": scoring(*theirs)})
    (difference,) = json.loads(json.dumps(comparison.to_dict(), allow_nan=False))["differences"]
    assert (difference["significant"], difference["low"], difference["high"]) == (False, None, None)
    assert "too few seeds" in difference["verdict"]
    assert "95%" not in str(comparison)


def test_python_takes_folders_policies_and_lists_of_seeds_alike():
    policies = [trained("CartPole-v1", f"seeds/seed-{seed}", seed=seed).policy() for seed in range(3)]
    result = paceline.compare({"folder": "seeds", "list": policies}, episodes=6)
    assert result.evaluations["folder"].returns == result.evaluations["list"].returns
    (difference,) = result.differences
    assert difference.low < difference.mean == 0 < difference.high


def test_a_run_named_twice_is_its_own_equal(capsys):
    trained("CartPole-v1", "run")
    (difference,) = compared(capsys, "run run --stochastic")["differences"]
    assert "scored the same in every episode" in difference["verdict"]


def hidden():
    space = spaces.Dict(clock=LINE, secret=LINE)
    return Probe(
        observation_space=space,
        observe=lambda step: {"clock": [step], "secret": [step % 2]},
        reward=lambda step, action: action == (step - 1) % 2,
    )


def test_a_baseline_sees_the_environments_own_observation(capsys):
    trained(f"{__file__}:hidden", "run", drop_keys=["secret"], frame_stack=2)
    result = compared(capsys, "run --baseline scripts.py:peek --episodes 2")
    assert result["evaluations"]["scripts.py:peek"]["returns"] == [3, 3]


def test_self_play_runs_are_compared_against_an_opponent(capsys):
    games.trained("tests.games:Nim", games.tiny(self_play=True), "run")
    for flags in ("", "--opponent scripts.py:first"):
        result = compared(capsys, f"run --baseline scripts.py:best_move --episodes 30 {flags}")
        assert result["evaluations"]["scripts.py:best_move"]["wins"] > 22


def test_a_zero_sum_game_without_an_opponent_is_refused(capsys):
    games.trained("tests.games:Nim", games.tiny(), "run")
    assert main(["eval", "run", "--baseline", "random", "--episodes", "5"]) == 2
    assert "give an opponent" in capsys.readouterr().err


def test_a_baseline_takes_the_learners_place_beside_frozen_policies(capsys):
    config = games.tiny(policy_map={"player_1": "rival"}, frozen={"rival": "random"})
    games.trained("tests.games:Nim", config, "run")
    evaluations = compared(capsys, "run --baseline scripts.py:best_move --episodes 21")["evaluations"]
    assert evaluations["scripts.py:best_move"]["mean_return"] == 1
    assert evaluations["run"]["mean_return"] == evaluations["run"]["agents"]["player_0"]["mean_return"] != 0


def test_a_contestant_over_the_cost_limit_is_pointed_out(capsys):
    trained("tests.learning.constrained:Offers", "run", cost_limit=19.5)
    baselines = ["--baseline", "scripts.py:first", "--baseline", "scripts.py:second"]
    assert main(["eval", "run", *baselines, "--episodes", "20"]) == 0
    verdicts, messages = capsys.readouterr()
    assert re.search(r"scripts.py:second earns \S+ more than run .* over the cost limit 19.5", verdicts)
    assert "second is better" not in verdicts
    assert "scripts.py:second is over the cost limit 19.5, with a mean cost of 20." in messages
    assert "scripts.py:first" not in messages


def test_the_best_checkpoint_on_its_own_episodes_is_pointed_out_however_it_is_named(capsys):
    trained("CartPole-v1", "run", eval_every=16, eval_episodes=1, eval_seed=7)
    for name, warns in (("run@best", True), ("run", False)):
        assert main(["eval", name, "--seed", "7", "--episodes", "1"]) == 0
        assert ("chose the best checkpoint" in capsys.readouterr().err) == warns


def test_the_best_checkpoint_is_by_default_never_tested_on_the_episodes_that_chose_it(capsys):
    trained("Pendulum-v1", "run", eval_every=16, eval_episodes=1, eval_seed=0, horizon=5)
    assert (
        compared(capsys, "run@best")
        == compared(capsys, "run@best --seed 1")
        != compared(capsys, "run@best --seed 0")
    )


def test_runs_from_unlike_environments_are_not_compared_in_silence(capsys):
    trained("tests.probes:Probe", "short")
    trained("tests.probes:Probe", "long", env_args={"length": 5}, test_seed=1)
    trained("tests.probes:Sign", "other")
    assert main(["eval", "short", "long"]) == 2
    assert "short and long play with different environment arguments" in capsys.readouterr().err
    assert main(["eval", "short", "long", "--env-arg", "length=4"]) == 0
    assert "differ in test_seed" in capsys.readouterr().err
    assert main(["eval", "short", "long", "--env-arg", "length=4", "--seed", "3"]) == 0
    assert "differ" not in capsys.readouterr().err
    assert main(["eval", "short", "other"]) == 2
    assert "Choose one for all with --env" in capsys.readouterr().err
    assert main(["eval", "short", "other", "--env", "tests.probes:Sign"]) == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--baseline scripts.py", "is file.py:function or module:function"),
        ("--opponent scripts.py", "A scripted opponent is file.py:function"),
        ("--baseline scripts.py:laen", "Did you mean 'lean'"),
        ("--baseline absent.py:lean", "Cannot read absent.py"),
        ("--baseline random --episodes 1", "--episodes must be at least 2"),
        ("--seed -1", "--seed must be at least 0"),
        ("--reset-option level", "takes KEY=VALUE"),
        ("scripts.py:lean", "write --baseline scripts.py:lean"),
        ("--stochastic --temperature 0", "--temperature: not allowed with argument --stochastic"),
        ("--baseline scripts.py:wrong", "The contestant was scripts.py:wrong."),
        ("absent", "no run folder absent"),
    ],
)
def test_bad_flags_are_named(flags, message, capsys):
    trained("CartPole-v1", "run")
    assert main(["eval", "run", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("contestants", "options", "message"),
    [
        (["random", "random"], {}, "must be a dict of two or more"),
        ({"a": "random", "b": "random"}, {"env": None}, "Give an env"),
        ({"a": "random", "b": []}, {}, "'b' is an empty list"),
        ({"a": "random", "b": "random"}, {"checkpoint": "best"}, "checkpoints of a run folder"),
        ({"a": "random", "b": "random"}, {"reset_options": 3}, "reset_options must be a dict"),
    ],
)
def test_bad_arguments_are_named(contestants, options, message):
    with pytest.raises(paceline.InputError, match=message):
        paceline.compare(contestants, **{"env": Probe} | options)
