"""What a search may try: the default spaces, and the user's own."""

import numpy as np
import pytest

import paceline
from paceline.config.defaults import resolve
from paceline.runs.search import Choice, Range, Trial
from paceline.tuning.plan import as_space, plan_search

TABLE = """# My space
learning-rate = { low = 1e-5, high = 1e-2, log = true }
num_envs = [16, "1k", 4]
hidden = [[64], [256, 256]]
recurrent = [{ none = true }, "GRU"]

[gamma]
low = 0.9
high = 0.9999
log = true
"""


def space_of(env, start=None, space=None, **settings):
    return plan_search(env, paceline.Config(**settings), start, space, {}).search.space


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_table_is_read_however_it_was_saved(encoding, newline, tmp_path):
    (tmp_path / "space.toml").write_text(TABLE, encoding, newline=newline)
    assert as_space(tmp_path / "space.toml") == {
        "learning_rate": Range(1e-5, 1e-2, "log"),
        "num_envs": Choice([4, 16, 1000], ordered=True),
        "hidden": Choice([[64], [256, 256]]),
        "recurrent": Choice([None, "gru"]),
        "gamma": Range(0.9, 0.9999, "complement"),
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "The space is empty"),
        ("gamma = [0.9,", "at end of document"),
        ("num_envs = [1k, 2k]", r"'num_envs = \[1k, 2k\]'.*need quotes"),
        ("gama = [0.9, 0.99]", "Did you mean 'gamma'"),
        ("ent_coef = [0, 0.1]", "entropy_coef"),
        ("seed = [1, 2]", "seed cannot be searched"),
        ("cost_limit = [1, 2]", "cost_limit cannot be searched"),
        ("[space]\ngamma = [0.9, 0.99]", r"Leave out the line \[space\]"),
        ("clip-range = [0.1, 0.2]\nclip_range = [0.1, 0.3]", "clip_range is in the space twice"),
        ("gamma = 0.9", "gamma must be a list of values, or a range"),
        ("gamma = [0.9, 0.9]", "two values or more"),
        ("gamma = [0.9, 1.5]", "gamma must be from 0 to 1, not 1.5"),
        ("hidden = [64, 128]", "Each value of hidden must be a list"),
        ("activation = { low = 1, high = 2 }", "takes a list of values and not a range"),
        ("epochs = { low = 1.5, high = 4 }", "epochs.low must be a whole number"),
        ("epochs = { low = 4, high = 4 }", "epochs.low must be below epochs.high"),
        ("epochs = { low = 4 }", "needs both low and high"),
        ("epochs = { low = 2, high = 8, step = 2 }", "has no key 'step'"),
        ("epochs = { low = 2, high = 8, log = 1 }", "epochs.log must be true or false"),
        ("entropy_coef = { low = 0, high = 1, log = true }", "must be above 0 on a log scale"),
        ("gamma = { low = 0.9, high = 1, log = true }", "gamma.high must be below 1"),
    ],
)
def test_a_bad_table_is_refused_with_its_file_and_cause(text, message, tmp_path):
    (tmp_path / "space.toml").write_text(text)
    with pytest.raises(paceline.InputError, match=rf"space\.toml: .*{message}"):
        as_space(tmp_path / "space.toml")


@pytest.mark.parametrize(
    ("values", "middle"),
    [
        (Range(0.1, 0.4), 0.25),
        (Range(100.1, 100.2), 100.15),
        (Range(1e-5, 1e-1, "log"), 1e-3),
        (Range(0.9, 0.99999, "complement"), 0.999),
    ],
)
def test_a_range_is_covered_evenly_by_short_numbers(values, middle):
    positions = np.linspace(0, 1, 201).tolist()
    drawn = [values.value_at(each) for each in positions]
    assert (drawn[0], drawn[100], drawn[-1]) == (values.low, middle, values.high)
    assert [values.position(each) for each in drawn] == pytest.approx(positions, abs=0.006)
    assert max(len(repr(each)) for each in drawn) <= 9


def test_whole_numbers_are_equally_likely():
    drawn = [Range(2, 5, whole=True).value_at((index + 0.5) / 12) for index in range(12)]
    assert repr(drawn) == repr(sorted([2, 3, 4, 5] * 3))


def test_the_default_space_follows_the_task_and_not_the_start():
    discrete, continuous = space_of("CartPole-v1"), space_of("Pendulum-v1")
    assert discrete.keys() - continuous.keys() == {"entropy_coef"}
    assert continuous.keys() - discrete.keys() == {"initial_std"}
    assert 0.9999 in continuous["gamma"]
    assert 0.99 in continuous["gae_lambda"]
    assert max(space_of("Pendulum-v1", steps=20_000)["rollout_steps"].options) == 128
    start = paceline.Config(learning_rate=1e-9, gamma=0.5, gae_lambda=0.3, initial_std=0.05)
    assert space_of("Pendulum-v1", start) == continuous


def test_the_defaults_lie_well_inside_the_space():
    search = plan_search("Pendulum-v1", None, None, None, {}).search
    for name in ("learning_rate", "gae_lambda", "initial_std"):
        assert 0.2 < search.space[name].position(search.trials[0].values[name]) < 0.8, name


def test_a_setting_that_follows_a_schedule_is_not_searched(caplog):
    schedules = {"learning_rate": "0:1e-3,1M:0", "entropy_coef": "0:0.1,1M:0"}
    assert space_of("CartPole-v1").keys() - space_of("CartPole-v1", schedules=schedules).keys() == {
        *schedules
    }
    assert "no effect" not in caplog.text


def test_a_setting_that_only_some_trials_use_gets_no_warning(caplog):
    space_of("CartPole-v1", space={"recurrent": [None, "gru"], "recurrent_size": [8, 16]}, chunk_length=4)
    assert "no effect" not in caplog.text


def test_a_setting_that_is_given_is_not_searched_even_at_its_default():
    fixed = (
        space_of("Pendulum-v1").keys()
        - space_of("Pendulum-v1", clip_range=0.2, gamma=0.99, epochs=None).keys()
    )
    assert fixed == {"clip_range", "gamma"}


def test_what_can_have_no_effect_gets_a_warning(caplog):
    space_of("CartPole-v1", space={"initial_std": [0.1, 1]}, label="mine", eval_episodes=3, pool_size=2)
    assert caplog.messages == [
        "The setting pool_size has no effect without self_play.",
        "The space has initial_std, which has no effect without Box actions.",
        "The setting label has no effect on trials. It is passed on to best.toml.",
    ]


def test_a_search_starts_from_a_run_and_then_uses_the_discounts_that_it_draws(tmp_path):
    paceline.Trainer("Pendulum-v1", paceline.Config(env_args={"g": 5}, epochs=3), tmp_path).close()
    with pytest.raises(paceline.InputError, match=r"such as .*config\.toml\. .* use init_from"):
        space_of("Pendulum-v1", start=tmp_path)
    config = paceline.Config(env_args={"max_episode_steps": 100})
    search = plan_search("Pendulum-v1", config, tmp_path / "config.toml", None, {}).search
    first, later = search.overrides(search.trials[0]), search.overrides(Trial(1, {"gamma": 0.9, "epochs": 7}))
    assert (first["epochs"], first["adapt_discount"]) == (3, True)
    assert (later["epochs"], later["gamma"], resolve(paceline.Config(**later)).adapt_discount) == (
        7,
        0.9,
        False,
    )
    assert first["env_args"] == later["env_args"] == {"g": 5, "max_episode_steps": 100}


@pytest.mark.parametrize("space", [{"hidden": [[32], [64]]}, {"grid": ["conv", "flat"]}])
def test_the_network_of_a_parent_cannot_be_searched(tmp_path, space):
    paceline.Trainer("CartPole-v1", paceline.Config(), tmp_path).close()
    with pytest.raises(paceline.InputError, match=f"{next(iter(space))} cannot be searched with init_from"):
        plan_search("CartPole-v1", None, None, space, {"init_from": tmp_path})
