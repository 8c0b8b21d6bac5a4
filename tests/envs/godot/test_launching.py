"""Starting games, from the editor or from a path, and the commands that use them."""

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import pytest

import paceline
from paceline.cli import main
from tests.probes import Probe, collect, small, trained

SMALL = ["--steps", "24", "--rollout-steps", "6", "--hidden", "8"]


def flag(log, name):
    (value,) = (each.partition("=")[2] for each in log[0] if each.startswith(f"--{name}="))
    return int(value)


def test_a_game_gets_the_plugins_flags_and_its_own(build, port, caplog):
    flags = {"port": port, "seed": 5, "speedup": 8, "action_repeat": 4}
    collect(build.name, steps=1, env_args=flags | {"level": "the caves", "speed_up": True})
    assert build.logs()[0][0] == [
        *(f"--port={port}", "--env_seed=5", "--disable-render-loop", "--headless", "--fixed-fps", "60"),
        *("--speedup=8.0", "--action_repeat=4", "--level=the caves", "--speed_up=true"),
    ]
    assert caplog.messages == [
        "Paceline has no argument 'level' for Godot, and passes it to the game.",
        "Paceline has no argument 'speed_up' for Godot, and passes it to the game. Did you mean 'speedup'?",
    ]


@pytest.mark.parametrize(
    ("flags", "last"),
    [({"fixed_fps": 0}, ["--headless"]), ({"fixed_fps": 30, "show_window": True}, ["--fixed-fps", "30"])],
)
def test_a_given_fixed_fps_holds(build, flags, last):
    collect(build.name, steps=1, env_args=flags)
    assert build.logs()[0][0][-len(last) :] == last


def test_a_window_can_be_shown(build):
    collect(build.name, steps=1, env_args={"show_window": True})
    assert [each.partition("=")[0] for each in build.logs()[0][0]] == ["--port", "--env_seed"]


@pytest.mark.parametrize(("kind", "inspected"), [("thread", 0), ("process", 2)])
def test_each_game_of_each_worker_has_its_own_port_and_seed(build, port, kind, inspected):
    flags = {"port": port, "games": 2}
    trainer = trained(build.name, num_envs=None, workers=2, worker_kind=kind, env_args=flags)
    played = [log for log in build.logs() if {"type": "reset"} in log]
    assert (trainer.config.num_envs, len(build.logs())) == (8, 4 + inspected)
    first_seed = flag(played[0], "env_seed")
    assert [(flag(log, "port"), flag(log, "env_seed")) for log in played] == [
        (port + number, first_seed + number) for number in range(4)
    ]


def test_the_runs_seed_fixes_the_games(build):
    for seed in (0, 0, 1):
        paceline.Trainer(build.name, small(num_envs=None, seed=seed)).close()
    assert len({flag(log, "env_seed") for log in build.logs()}) == 2


def test_a_build_trains_resumes_and_is_evaluated_from_any_folder(build, tmp_path, monkeypatch, capfd):
    run = str(tmp_path / "run")
    monkeypatch.chdir(build.path.parent)
    assert main(["train", "godot/game", "--out", run, "--eval-every", "24", *SMALL]) == 0
    assert len(build.logs()) == 2  # One trained, and one played the evaluation.
    monkeypatch.chdir(tmp_path)
    assert main(["resume", run, "--steps", "36"]) == 0
    capfd.readouterr()
    assert main(["eval", run, "--episodes", "4", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["returns"] == [2, 2, 3, 3]
    assert main(["check", build.name]) == 0
    assert "No problems found." in capfd.readouterr().out


def test_each_command_needs_one_press_of_play(person, port, tmp_path, capfd):
    run, editor = str(tmp_path / "run"), ["godot/editor", "--env-arg", f"port={port}"]
    commands = [["train", *editor, "--out", run, *SMALL], ["resume", run, "--steps", "36"], ["eval", run]]
    for presses, command in enumerate([*commands, ["check", *editor]], 1):
        assert main(command) == 0
        assert [game.wait() for game in person.games] == [0] * presses
    printed = capfd.readouterr().out
    assert "Mean return 2.5," in printed
    assert "its seeding was not checked" in printed


def test_the_editors_game_is_handed_to_another_thread(person, port):
    config = small(num_envs=None, max_lag=1, env_args={"port": port})
    with paceline.Trainer("godot/editor", config) as trainer, ThreadPoolExecutor(1) as pool:
        assert pool.submit(trainer.train).result()["env_steps"] >= 64
    assert len(person.games) == 1


def test_the_editors_game_is_not_replayed_for_a_better_score(person, port, tmp_path):
    run, person.command = str(tmp_path / "run"), [*person.command, "--lengths=[9,9]"]
    assert main(["train", "godot/editor", "--env-arg", f"port={port}", "--out", run, *SMALL]) == 0
    person.command.pop()
    assert main(["eval", run]) == 0
    assert len(person.games) == 2


def test_launch_arguments_have_no_effect_on_the_editor(person, port, caplog):
    collect("godot/editor", steps=1, env_args={"port": port, "speedup": 4})
    assert "speedup has no effect on a game that the editor starts" in caplog.text


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["train", "--eval-every", "100"], "eval_every"),
        (["train", "--workers", "2"], "Training in workers"),
        (["train", "--seeds", "0", "1"], "--seeds"),
        (["tune"], "A search"),
        (["imitate", "--teacher", "builtins:len"], "Imitation"),
    ],
)
def test_what_needs_more_games_than_the_editors_is_refused(person, port, tmp_path, capfd, command, cause):
    name, *flags = command
    assert (
        main([name, "godot/editor", "--env-arg", f"port={port}", "--out", str(tmp_path / "run"), *flags]) == 2
    )
    assert f"{cause} needs games that Paceline can start itself" in capfd.readouterr().err
    assert not person.games


def test_a_video_is_refused_before_a_game_starts(build, tmp_path, capfd):
    trained(build.name, tmp_path / "run")
    assert main(["eval", str(tmp_path / "run"), "--video", str(tmp_path / "game.gif")]) == 2
    assert "show_window=true" in capfd.readouterr().err
    assert len(build.logs()) == 1


def test_it_listens_on_loopback_only_and_until_the_game_connects(build, monkeypatch):
    listeners, create = [], socket.create_server

    def watched(address):
        listener = create(address)
        listeners.append((listener, listener.getsockname()[0]))
        return listener

    monkeypatch.setattr(socket, "create_server", watched)
    with paceline.Sampler(build.name, "random"):
        assert [(listener.fileno(), host) for listener, host in listeners] == [(-1, "127.0.0.1")]


def test_a_port_that_is_taken_is_named(build, port):
    flags, message = {"port": port, "games": 2}, f"Cannot listen on port {port + 1}: Address already in use"
    with socket.create_server(("127.0.0.1", port + 1)), pytest.raises(paceline.InputError, match=message):
        collect(build.name, steps=1, env_args=flags)
    socket.create_server(("127.0.0.1", port)).close()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"port": 70000}, "port must be at most 65535"),
        ({"port": 65535, "games": 2}, "too few ports"),
        ({"games": 0}, "games must be at least 1"),
        ({"autoreset": "yes"}, "autoreset must be true or false"),
        ({"speedup": 0}, "speedup must be above 0"),
        ({"n_parallel": 4}, "n_parallel is called games"),
        ({"level": "\0"}, "Cannot run .*null byte"),
    ],
)
def test_a_wrong_argument_is_named(build, flags, message):
    with pytest.raises(paceline.InputError, match=message):
        collect(build.name, steps=1, env_args=flags)


def test_num_envs_points_to_games(build):
    with pytest.raises(paceline.InputError, match="games=N"):
        paceline.Trainer(build.name, small(num_envs=4))


def test_a_path_that_is_no_game_says_why(build, tmp_path):
    (tmp_path / "data.pck").write_text("Not a program.")
    (tmp_path / "text").write_text("Not a program.")
    (tmp_path / "text").chmod(0o755)
    messages = {
        tmp_path / "missing": "There is no Godot game at",
        "": "^Write godot/editor",
        tmp_path: "is a folder",
        tmp_path / "data.pck": "is not executable",
        tmp_path / "text": "Cannot run .*Exec format error",
        # From Python 3.14 on, pathlib takes a path that it cannot read for a missing one.
        tmp_path / ("long" * 99): "Cannot read .*too long" if sys.version_info < (3, 14) else "no Godot game",
        str(build.path).lstrip("/"): f"Did you mean godot/{build.path}?",
    }
    for path, message in messages.items():
        with pytest.raises(paceline.InputError, match=message):
            collect(f"godot/{path}", steps=1)


def test_the_program_in_a_mac_bundle_is_found(build, tmp_path):
    inside = tmp_path / "Game.app/Contents/MacOS"
    inside.mkdir(parents=True)
    build.path.rename(inside / "Game")
    assert len(collect(f"godot/{tmp_path}/Game.app", steps=1)) == 2


def test_an_id_in_a_namespace_called_godot_is_still_found(monkeypatch):
    name = "godot/Probe-v0"
    monkeypatch.setitem(gymnasium.registry, name, gymnasium.envs.registration.EnvSpec(name, Probe))
    assert paceline.evaluate("random", name, 1).returns == [3]
