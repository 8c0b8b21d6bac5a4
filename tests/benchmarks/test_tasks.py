"""The table of tasks, and the figures that are written in it."""

import pytest

from benchmarks import references
from benchmarks.runner import Job
from benchmarks.tasks import FAMILIES, FULL, HELD_OUT_FAMILIES, OFF_POLICY, TASKS, VARIANTS
from paceline.cli import build_parser


def test_every_task_has_a_name_of_its_own_and_a_family():
    assert len(TASKS) == sum(map(len, FAMILIES.values())) + len(VARIANTS) + len(OFF_POLICY)
    assert {task.family for task in TASKS.values()} == set(FAMILIES) > set(HELD_OUT_FAMILIES)


def test_the_commands_accept_every_tasks_flags():
    parser = build_parser()
    for name, task in TASKS.items():
        job = Job(name, task, task.plain_flags, 0)
        assert parser.parse_args(["train", *job.train_arguments]).env == task.env
        assert parser.parse_args(["eval", "run", *job.eval_arguments]).opponent == task.opponent


@pytest.mark.parametrize(
    ("name", "learning_rate", "entropy_coef"),
    [("crop", 1e-3, 0), ("bipedal", 3e-4, 0), ("metaworld-push", 3e-4, 0), ("skirmish-self", 1e-3, 0.01)],
)
def test_plain_ppo_has_the_textbooks_settings_for_robots_and_self_play(name, learning_rate, entropy_coef):
    args = build_parser().parse_args(["train", FULL[name].env, *FULL[name].plain_flags])
    assert (float(args.learning_rate), float(args.entropy_coef)) == (learning_rate, entropy_coef)


@pytest.mark.parametrize("name", ["cartpole", "frozen-lake", "campaign", "sequencing"])
def test_random_play_is_as_written(name):
    result = references.random_play(TASKS[name], 200)
    assert result.mean_return == pytest.approx(TASKS[name].random, abs=3 * result.std_return / 200**0.5)
