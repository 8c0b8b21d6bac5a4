"""Periodic evaluation, stop rules, callbacks and logged numbers."""

import gymnasium
import numpy as np
import pytest

import paceline
from paceline.runs.folder import RunFolder
from tests.games import Crowd, Nim, Shifts, Watcher, bits, tiny, trained


def constant(length=3):
    return Shifts({"a": (0, length, "terminated")})


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Pendulum-v1", {}),
        ("CartPole-v1", {"recurrent": "gru"}),
        (Nim, {"self_play": True}),
        (Crowd, {"sharing": "all", "algo": "mappo"}),
    ],
)
def test_periodic_evaluation_does_not_change_the_result(env, settings):
    watcher, config = Watcher(), tiny(5, **settings)
    evaluated = trained(env, config.replace(eval_every=56, eval_episodes=2), callbacks=[watcher])
    assert [line["version"] for line in watcher.lines if "eval_return" in line] == [2, 4, 5]
    assert bits(evaluated.policy()) == bits(trained(env, config).policy())


@pytest.mark.parametrize(
    ("settings", "arguments"),
    [({"eval_env_args": {"length": 9}}, {}), ({}, {"eval_env": lambda: constant(9)})],
)
def test_evaluation_may_have_its_own_arguments_or_environment(settings, arguments):
    metrics = trained(
        constant, tiny(1, eval_every=1, env_args={"length": 2}, **settings), **arguments
    ).metrics
    assert (metrics["episode_return"], metrics["eval_return"]) == (2, 9)


def test_a_mistake_in_the_evaluations_arguments_shows_before_training():
    with pytest.raises(paceline.InputError, match=r"'lenght'. Did you mean 'length'"):
        paceline.Trainer(constant, tiny(eval_every=10**6, eval_env_args={"lenght": 9}))


def test_the_best_checkpoint_outlasts_later_and_worse_ones_even_across_a_resume(tmp_path):
    lengths = [1]

    class Schedule(paceline.Callback):
        def on_rollout(self, trainer, rollout):
            lengths.append([3, 8, 5, 4, 7][trainer.version])

    arguments = {"eval_env": lambda: constant(lengths[-1]), "callbacks": [Schedule()]}
    trained(constant, tiny(3, eval_every=1, checkpoint_every=1, keep_checkpoints=1), tmp_path, **arguments)
    with paceline.Trainer.resume(tmp_path, constant, steps=5 * 28, **arguments) as trainer:
        trainer.train()
    assert RunFolder(tmp_path).versions() == [5]
    assert [paceline.load(tmp_path, checkpoint=which).version for which in ("best", 2)] == [2, 2]


def test_against_a_frozen_opponent_evaluation_scores_the_learners_alone():
    shifts = {"a": (0, 2, "terminated"), "b": (0, 6, "terminated")}
    assert (
        trained(lambda: Shifts(shifts), tiny(1, eval_every=1, frozen={"b": "random"})).metrics["eval_return"]
        == 2
    )


@pytest.mark.parametrize(
    ("settings", "updates"),
    [
        ({"target_return": 3}, 3),  # It takes 20 episodes to believe a return.
        ({"target_return": 3.5}, 6),
        ({"target_return": 9, "eval_every": 56, "eval_env_args": {"length": 9}}, 2),
        ({"target_return": 3, "eval_every": 56, "eval_env_args": {"length": 2}}, 6),
        ({"max_seconds": 1e-9}, 1),
    ],
    ids=str,
)
def test_a_stop_rule_ends_the_run_and_holds_after_a_resume(settings, updates, tmp_path):
    assert trained(constant, tiny(6, **settings), tmp_path).version == updates
    with paceline.Trainer.resume(tmp_path, constant) as trainer:
        assert trainer.train()["version"] == updates


class Diary(paceline.Callback):
    def __init__(self, at=None, action=paceline.Trainer.stop):
        self.entries, self.at, self.action = [], at, action

    def note(self, trainer, entry):
        self.entries.append(entry)
        if entry == self.at:
            self.action(trainer)

    def on_start(self, trainer):
        self.note(trainer, "start")

    def on_rollout(self, trainer, rollout):
        self.note(trainer, f"rollout {trainer.env_steps + rollout.env_steps}")

    def on_update(self, trainer, metrics):
        self.note(trainer, f"update {metrics['version']}")

    def on_end(self, trainer):
        self.note(trainer, f"end {paceline.load(trainer.out).version}")


@pytest.mark.parametrize(("at", "updates"), [(None, 3), ("start", 0), ("rollout 56", 2), ("update 1", 1)])
def test_callbacks_come_in_order_and_can_stop_the_run(at, updates, tmp_path):
    diary = Diary(at)
    trained(constant, tiny(3), tmp_path, callbacks=[diary])
    each_update = [entry for n in range(1, updates + 1) for entry in (f"rollout {28 * n}", f"update {n}")]
    assert diary.entries == ["start", *each_update, f"end {updates}"]


def test_a_callbacks_exception_passes_after_the_run_is_saved(tmp_path):
    diary = Diary("rollout 84", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trained(constant, tiny(5), tmp_path, callbacks=[diary])
    assert diary.entries[-1] == "end 2"


@pytest.mark.parametrize("callbacks", [[print], [Diary], print], ids=["function", "class", "no list"])
def test_what_is_no_callback_is_refused(callbacks):
    with pytest.raises(paceline.InputError, match="Callback"):
        paceline.Trainer(constant, tiny(), callbacks=callbacks)


@pytest.mark.parametrize("workers", [0, 2])
def test_options_reach_every_environment_at_its_next_reset(workers, tmp_path):
    watcher, curriculum = (
        Watcher(),
        Diary("update 1", lambda trainer: trainer.set_reset_options({"bonus": 100})),
    )
    config = tiny(4, sharing="all", horizon=5, workers=workers, worker_kind="thread")
    trained(Crowd, config, tmp_path, callbacks=[curriculum, watcher])
    for env in range(4):
        episodes = [episode for episode in watcher.episodes if episode.env == env]
        began = np.cumsum([0] + [episode.length for episode in episodes[:-1]])
        assert [episode.episode_return > 50 for episode in episodes] == (began > 7).tolist()


def test_options_that_could_not_be_saved_are_refused():
    with (
        paceline.Trainer(constant, tiny()) as trainer,
        pytest.raises(paceline.InputError, match="plain data"),
    ):
        trainer.set_reset_options({"level": object()})


class Informative(gymnasium.Wrapper):
    def step(self, action):
        *result, _ = self.env.step(action)
        info = {
            "half": np.float32(0.5),
            "yes": np.True_,
            "array": np.array([2.0]),
            "scalar": np.array(3),
            "text": "x",
            "nan": np.nan,
        }
        return *result, info | {"parts": {"speed": 4}} | ({"at_the_end": 7} if result[2] else {})


@pytest.mark.parametrize("workers", [0, 2])
def test_numbers_from_info_are_logged_by_name(workers, tmp_path):
    numbers = {"half": 0.5, "yes": 1, "array": 2, "scalar": 3, "at_the_end": 7}
    config = tiny(
        1,
        rollout_steps=50,
        log_info=[*numbers, "text", "nan", "absent", "parts"],
        workers=workers,
        worker_kind="thread",
    )
    trained(lambda: Informative(gymnasium.make("CartPole-v1")), config, tmp_path)
    assert RunFolder(tmp_path).metrics()[-1]["info"] == numbers


def test_numbers_from_the_infos_of_several_agents_are_logged():
    assert 0 < trained(Nim, tiny(1, log_info="stones")).metrics["info"]["stones"] < 7
