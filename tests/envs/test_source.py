"""A source's reports are read correctly, or refused with an error that names the argument."""

import time

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import paceline
from paceline.envs import source as source_module
from paceline.envs.results import as_flag
from tests.probes import LINE, collect, trained

THREE = spaces.Discrete(3)


@pytest.mark.parametrize("truth", [False, True])
@pytest.mark.parametrize(
    "form", [bool, int, float, np.bool_, np.array, lambda x: [x], lambda x: (x,), lambda x: np.array([[x]])]
)
def test_a_flag_is_read_in_any_container(form, truth):
    assert as_flag(form(truth), "terminated") is truth


@pytest.mark.parametrize("value", ["False", 0.5, np.nan, {"agent": False}, {}, [False, False], np.inf])
def test_what_is_no_flag_is_refused_by_name(value):
    with pytest.raises(paceline.InputError, match="truncated must be True or False"):
        as_flag(value, "truncated")


class Echo(paceline.Source):
    """Reports on all its environments at once. `change` replaces arguments of `report` after a step."""

    time_limit = 3

    def __init__(self, empty_seconds=0.0, **change):
        super().__init__(2, LINE, THREE)
        self.change, self.empty_seconds, self.polls = change, empty_seconds, 0
        self.first_poll = None

    def reset(self, envs, seeds, options):
        self.stepped = False

    def send(self, envs, actions):
        self.stepped = True

    def receive(self):
        self.polls += 1
        self.first_poll = self.first_poll or time.monotonic()
        if time.monotonic() - self.first_poll < self.empty_seconds:
            return self.report([])
        columns = {"envs": [0, 1], "observations": np.zeros((2, 1))}
        return self.report(**columns | (self.change if self.stepped else {}))


@pytest.mark.parametrize("flags", [[[False], [False]], np.zeros(2), (0, 0), 0])
def test_flags_of_a_report_may_be_nested_or_numbers(flags):
    segments = collect(Echo(terminated=flags, envs=np.arange(2.0)), episodes=1)
    assert [(len(each), each.ending) for each in segments] == [(3, "truncated")] * 2


def test_a_count_in_a_report_is_a_flag():
    segments = collect(Echo(terminated=np.array([2, 3])), episodes=1)
    assert [(len(each), each.ending) for each in segments] == [(1, "terminated")] * 2


MASKS = np.array([[1, 0, 0], [0, 0, 1]])
INFOS = [{"action_mask": MASKS[0], "training_enabled": [False]}, {"action_mask": MASKS[1], "level": 7}]


@pytest.mark.parametrize(
    "infos",
    [
        INFOS,
        [pd.Series(each) for each in INFOS],
        {"action_mask": MASKS, "training_enabled": [0, 1], "level": np.array([0, 7]), "_level": [0, 1]},
        pd.DataFrame({"action_mask": list(MASKS), "training_enabled": [0, 1], "level": 7}, index=[1, 0]),
    ],
    ids=["dicts", "series", "columns", "table"],
)
def test_infos_may_be_rows_or_columns(infos):
    first, second = collect(Echo(infos=infos), episodes=1, record_infos=True)
    assert (first.actions[1:].tolist(), second.actions[1:].tolist()) == ([0, 0], [2, 2])
    assert (first.trainable.tolist(), second.trainable.tolist()) == ([False] * 3, [True] * 3)
    assert second.infos[0]["level"] == 7


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *[
            ({"envs": envs}, "envs must be a list of whole numbers")
            for envs in ([0, 1.5], [0, np.nan], [[0, 1]], 0, [True, False])
        ],
        *[({"envs": envs}, "envs must be numbers") for envs in (["0", "1"], None)],
        ({"envs": [0, 2]}, "envs names environment 2, but the source has only 0 to 1"),
        ({"envs": [-1, 0]}, "envs names environment -1"),
        ({"envs": [], "retired": [2]}, "retired names environment 2"),
        *[({"envs": [], "retired": each}, "retired must be a list of whole numbers") for each in ([0.5], 1)],
        ({"retired": [1]}, "an environment twice"),
        ({"rewards": ["1", "2"]}, "reward must be numbers"),
        ({"rewards": None}, "reward must be numbers"),
        ({"terminated": [False]}, r"terminated has the shape \(1,\)"),
        ({"terminated": [0, 0.5]}, "terminated must be True or False, not 0.5"),
        ({"truncated": np.nan}, "truncated must be True or False"),
        ({"truncated": "False"}, "truncated must be"),
        ({"infos": [{}]}, "infos has 1 entries for 2"),
        ({"infos": [{}] * 3}, "infos has 3 entries for 2"),
        ({"infos": {"level": [1, 2, 3]}}, r"infos\['level'\] has 3 entries for 2"),
        ({"infos": {0: {}, 1: {}}}, "infos must be a list of dicts or a dict of arrays"),
        ({"infos": {"training_enabled": "no"}}, "training_enabled must be True or False"),
        ({"actions_taken": np.zeros(2)}, "actions_taken must be a dict"),
    ],
)
def test_a_faulty_report_is_refused_by_name(change, message):
    with pytest.raises(paceline.EnvError, match=message):
        collect(Echo(**change), steps=2)


@pytest.mark.parametrize("frame_stack", [1, 2])
@pytest.mark.parametrize("result", [None, ([0, 1], np.zeros((2, 1)))])
def test_receive_must_return_a_report(result, frame_stack):
    class Forgetful(Echo):
        def receive(self):
            return result

    with pytest.raises(paceline.EnvError, match=r"Forgetful.receive\(\) must return self.report"):
        trained(Forgetful, frame_stack=frame_stack)


def test_an_episode_cannot_end_at_its_reset():
    class Stale(Echo):
        def receive(self):
            return self.report([0, 1], np.zeros((2, 1)), terminated=[False, True])

    with pytest.raises(
        paceline.EnvError, match=r"Environment 1, episode 0, step 0: terminated.*after a reset"
    ):
        collect(Stale, steps=1)


def test_a_source_must_call_the_base_class():
    class Orphan(Echo):
        def __init__(self):
            self.num_envs = 2

    with pytest.raises(paceline.InputError, match=r"Orphan.__init__ must call super\(\).__init__"):
        collect(Orphan, steps=1)


@pytest.mark.parametrize(("limit", "horizon", "length"), [(3, None, 3), (4.0, None, 4), (3, 2, 2), (3, 5, 3)])
def test_the_time_limit_or_a_shorter_horizon_truncates(limit, horizon, length):
    source = Echo()
    source.time_limit = limit
    segments = collect(source, episodes=2, horizon=horizon)
    assert [(len(each), each.ending) for each in segments] == [(length, "truncated")] * 4


def test_the_time_limit_truncates_under_frame_stacking():
    assert trained(Echo, frame_stack=2).evaluate(2).mean_length == 3


@pytest.mark.parametrize("limit", ["3", -1, np.nan])
def test_a_time_limit_must_be_a_number_of_steps(limit):
    source = Echo()
    source.time_limit = limit
    with pytest.raises(paceline.InputError, match="time_limit must be a number of steps"):
        collect(source, steps=1)


def test_a_source_that_is_empty_for_a_while_is_polled_gently(monkeypatch, caplog):
    monkeypatch.setattr(source_module, "_SPIN_SECONDS", 0)
    monkeypatch.setattr(source_module, "_WARN_SECONDS", 0)
    source = Echo(empty_seconds=0.1)
    assert list(map(len, collect(source, episodes=1))) == [3, 3]
    assert source.polls < 110
    assert caplog.text.count("Echo.receive() has reported no environment") == 1


def test_a_source_that_stays_empty_is_given_up(monkeypatch):
    monkeypatch.setattr(source_module, "_GIVE_UP_SECONDS", 0.02)
    with pytest.raises(paceline.EnvError, match="has reported no environment"):
        collect(Echo(empty_seconds=np.inf), steps=1)


@pytest.mark.parametrize(
    "change",
    [
        {"observations": [[0], [0, 0]]},
        {"rewards": [0, None]},
        {"terminated": [0, 0.5]},
        {"truncated": np.array([0, np.nan])},
        {"masks": [[1, 1, 1], [1, 1, 2]]},
        {"infos": [{}, {"training_enabled": "no"}]},
        {"actions_taken": {1: 7}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_the_environment_with_the_invalid_entry_is_named(change):
    with pytest.raises(paceline.EnvError, match="Environment 1, episode 0, step 1"):
        collect(Echo(**change), steps=2)
