"""No work is lost, whenever and however a run ends."""

import logging
import shutil
import signal
import sys
import threading

import pytest

import paceline
from paceline.cli import main
from paceline.runs.folder import RunFolder
from paceline.training import loop
from tests.games import Crowd, Nim, tiny, trained
from tests.learning.constrained import Throttle
from tests.probes import Probe
from tests.runs.test_resume import posix, record

RECURRENT = {"recurrent": "gru", "recurrent_size": 2}
KINDS = {
    "recurrent": ("CartPole-v1", RECURRENT | {"eval_every": 1, "eval_episodes": 1}),
    "compiled": ("paceline/CartPole-v1", RECURRENT | {"eval_every": 1, "eval_episodes": 1}),
    "league": (
        Nim,
        {"self_play": True, "pool_size": 2, "pool_every": 1, "eval_every": 1, "eval_episodes": 2},
    ),
    "cost limit": (Throttle, {"cost_limit": 3, "horizon": 7, "eval_every": 1, "eval_episodes": 2}),
    "workers": (Crowd, {"workers": 2, "worker_kind": "thread", "eval_every": 1, "eval_episodes": 1}),
}
# The functions that make up an update, in the order in which they are called.
PHASES = (
    *("collect", "learn", "_commit", "evaluate", "_commit_evaluation", "on_metrics", "log", "on_update"),
    *("_save_best", "_write_checkpoint", "_save"),
)


class Curriculum(paceline.Callback):
    def on_update(self, trainer, metrics):
        trainer.set_schedule("entropy_coef", trainer.version / 100)


class Interrupter:
    """Sends a signal when a function is entered or left, once the second update has been reached."""

    def __init__(self, trainer, name, event, number):
        self.trainer, self.moment, self.number = trainer, (name, event), number

    def __call__(self, frame, event, _):
        if (frame.f_code.co_name, event) == self.moment and self.trainer.version >= 2:
            sys.setprofile(None)
            signal.raise_signal(self.number)


@posix
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_interrupted_at_each_phase_ends_like_an_unbroken_one(kind, tmp_path):
    env, settings = KINDS[kind]
    config = tiny(4, checkpoint_every=1, **settings)
    trained(env, config, tmp_path / "unbroken", callbacks=[Curriculum()])
    assert RunFolder(tmp_path / "unbroken").best_file.exists()
    for name in PHASES:
        for event, number in (("call", signal.SIGINT), ("return", signal.SIGTERM)):
            out = tmp_path / f"{name}-{event}"
            with paceline.Trainer(env, config, out, callbacks=[Curriculum()]) as trainer:
                sys.setprofile(Interrupter(trainer, name, event, number))
                try:
                    with pytest.raises((KeyboardInterrupt, SystemExit)):
                        trainer.train()
                finally:
                    sys.setprofile(None)
            with paceline.Trainer.resume(out, env, callbacks=[Curriculum()]) as trainer:
                trainer.train()
            assert record(out) == record(tmp_path / "unbroken"), out.name


@posix
def test_a_callback_that_hangs_can_be_interrupted(monkeypatch):
    class Hang(paceline.Callback):
        def on_update(self, trainer, metrics):
            signal.raise_signal(signal.SIGINT)
            threading.Event().wait()

    monkeypatch.setattr(loop, "_SECONDS_FOR_CALLBACKS", 0.01)
    with pytest.raises(KeyboardInterrupt):
        trained("CartPole-v1", tiny(), callbacks=[Hang()])


class Kill(paceline.Callback):
    """Copies the folder as `kill -9` would leave it during that update."""

    def __init__(self, version):
        self.version = version

    def on_update(self, trainer, metrics):
        if trainer.version == self.version:
            shutil.copytree(trainer.out, trainer.out.with_name("killed"))


def test_a_slow_run_is_saved_by_the_clock_and_keeps_its_scheduled_checkpoints(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_CHECKPOINTS", 0)
    trained("CartPole-v1", tiny(8, checkpoint_every=3 * 28), tmp_path / "run", callbacks=[Kill(6)])
    assert paceline.load(tmp_path / "killed").version == 5
    assert RunFolder(tmp_path / "run").versions() == [3, 6, 8]


def test_after_a_kill_the_newest_checkpoint_counts_even_if_it_is_the_best(tmp_path, caplog, capsys):
    class Fading(Probe):
        """Its second evaluation is its best."""

        scores = iter([1, 5, 2, 3, 2, 3])

        def reset(self, **arguments):
            self.score = next(self.scores)
            return super().reset(**arguments)

        def step(self, action):
            return super().step(action)[0], self.score, True, False, {}

    config, killed = tiny(4, eval_every=1, eval_episodes=1), tmp_path / "killed"
    trained(Probe, config, tmp_path / "run", eval_env=Fading, callbacks=[Kill(4)])
    assert RunFolder(killed).versions() == [0]
    assert main(["export", str(killed), "--out", str(tmp_path / "policy.h")]) == 0
    assert "after update 2 (56 of 112 steps)" in capsys.readouterr().out
    with caplog.at_level(logging.WARNING):
        trainer = paceline.Trainer.resume(killed, Probe, eval_env=Fading, callbacks=[paceline.Callback()])
    assert "from update 2, at 56 steps. It had reached 112" in caplog.text
    with trainer:
        trainer.train()
    assert record(killed) == record(tmp_path / "run")
    assert RunFolder(killed).read("best")["best_return"] == 5


def test_a_run_keeps_its_opponent_when_that_moves_or_trains_on(tmp_path):
    trained(Nim, tiny(1, self_play=True, seed=1), tmp_path / "opponent")
    config = tiny(4, self_play=True, eval_every=1, eval_opponent=str(tmp_path / "opponent"))
    trained(Nim, config, tmp_path / "run", callbacks=[Kill(3)])
    kept = RunFolder(tmp_path / "run").read()["opponent"]
    assert [each["version"] for each in kept.values()] == [1]
    shutil.rmtree(tmp_path / "opponent")
    with paceline.Trainer.resume(tmp_path / "killed", Nim, callbacks=[paceline.Callback()]) as trainer:
        trainer.train()
    assert record(tmp_path / "killed") == record(tmp_path / "run")


def interrupting():
    """It calls `fault` from its second copy on, which is opened for the second seed's folder."""
    interrupting.opened += 1
    if interrupting.opened >= 2:
        interrupting.fault()
    return Probe()


def press_ctrl_c_once():
    interrupting.fault = lambda: None
    signal.raise_signal(signal.SIGINT)


@posix
def test_all_seeds_resume_after_ctrl_c_while_their_folders_are_made(tmp_path):
    interrupting.opened, interrupting.fault = 0, press_ctrl_c_once
    command = ["train", f"{__name__}:interrupting", "--steps", "64", "--seeds", "0", "1", "2"]
    assert main([*command, "--out", str(tmp_path)]) == 130
    assert [each.versions() for each in RunFolder(tmp_path).seed_runs()] == [[0]] * 3


def test_no_seed_is_left_if_one_cannot_be_made(tmp_path):
    interrupting.opened, interrupting.fault = 0, lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        main(["train", f"{__name__}:interrupting", "--seeds", "0", "1", "--out", str(tmp_path)])
    assert RunFolder(tmp_path).seed_runs() == []


OUTPUTS = {
    "episodes.csv": ["eval", "--episodes", "1", "--episodes-csv"],
    "steps.csv": ["eval", "--episodes", "1", "--steps-csv"],
    "video.gif": ["eval", "--episodes", "1", "--video"],
    "report.html": ["report", "--out"],
    "report.csv": ["report", "--out"],
    "policy.onnx": ["export", "--out"],
    "policy.h": ["export", "--out"],
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_an_output_replaces_only_an_earlier_one_unless_it_is_told_to(name, tmp_path, capsys):
    trained("CartPole-v1", tiny(1, horizon=3), tmp_path / "run")
    file = tmp_path / name
    command = [*OUTPUTS[name], str(file), str(tmp_path / "run")]
    file.write_text("episode,return\n1,2\n")
    assert main(command) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert file.read_text() == "episode,return\n1,2\n"
    assert main([*command, "--overwrite"]) == main(command) == 0
    assert file.read_bytes() != b"episode,return\n1,2\n"


def test_a_csv_file_that_the_user_has_added_to_is_theirs(tmp_path):
    file = tmp_path / "episodes.csv"
    paceline.evaluate("random", Probe, 1, episodes_csv=file)
    file.write_text(file.read_text() + "my note\n")
    with pytest.raises(paceline.InputError, match="edited since"):
        paceline.evaluate("random", Probe, 1, episodes_csv=file)
    assert file.read_text().endswith("my note\n")
