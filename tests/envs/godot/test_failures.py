"""Games that never connect, hang, send nonsense or die."""

import os
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import paceline
from paceline.cli import main
from tests.probes import collect, small


def raw(body):
    return {"bytes": list(struct.pack("<I", len(body)) + body)}


def declares(role, **part):
    return {"env_info": {f"{role}_space": {"key": part}}}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"bytes": list(b"GET / HTTP/1.1")}, "began a frame of 542,393,671 bytes, with b'GET"),
        (raw(b"\x1b[2Jhello"), r"not JSON, near '\\x1b\[2Jhello'"),
        (raw(b'{"type":"step","reward":[-nan]}'), "a number that is not finite, near .*reward"),
        (raw(b"\xff"), "not JSON in UTF-8"),
        (raw(b"[" * 5000), "not JSON"),
        (raw(b"[]"), "not a JSON object"),
        ({"change": {"type": "reset"}}, "a message of the type 'reset', not 'step'"),
        ({"change": {"done": [False]}}, r"has 2 agents, but sent 'done' as \[False\]"),
        ({"change": {"done": [False, "no"]}}, "done must be True or False, not 'no'"),
        ({"change": {"reward": [0, None]}}, "reward must be numbers, not None"),
        ({"change": {"reward": [0, float("inf")]}}, "Environment 1.*episode 0, step 1: reward is inf"),
        ({"change": {"info": [{}, 7]}}, "the info 7, which is not a dictionary"),
        ({"change": {"obs": [[], []]}}, r"the observation \[\], which is not a dictionary"),
        ({"change": {"obs": [{"obs": [0]}] * 2}}, r"step 1: observation\['obs'\] has the shape \(1,\)"),
        ({"change": {"obs": [{"obs": ["(0, 1)", 0, 0]}] * 2}}, "must be numbers"),
        ({"change": {"obs": [{}] * 2}}, "a dict with the key 'obs'"),
        ({"env_info": {"n_agents": 0}}, "gives n_agents as 0"),
        ({"env_info": {"n_agents": 3}}, "has 3 agents, but its agent_policy_names is"),
        ({"policies": ["a", "\x1b]0;title"]}, r"the policy name '\\x1b\]0;title'"),
        ({"env_info": {"action_space": {}}}, "declares the action space {}"),
        (declares("action", size=2, action_type="binary"), "the action 'key' as 'binary'"),
        (declares("action", size=1.5, action_type="discrete"), "the size of the action 'key' as 1.5"),
        (declares("observation", size=[2], space="repeated"), "the observation 'key' as 'repeated'"),
        (declares("observation", size=[10**6, 10**6], space="box"), "too large for a frame"),
        (declares("observation", size=[2], space="box", low=1, high=0), "the bounds 1 to 0"),
        (
            {"also_declares": {"2d": {"size": [3, 36, 36], "space": "box"}}, "also_sees": {"2d": "00ff"}},
            "the image '2d' as 4 characters.*needs 7,776 hexadecimal digits",
        ),
    ],
)
def test_nonsense_is_named(build, flags, message):
    with pytest.raises(paceline.EnvError, match=message) as caught:
        collect(build.name, steps=2, env_args={"at": 1, **flags})
    assert "\x1b" not in str(caught.value)


def test_games_with_different_agents_are_refused(person, port):
    script = f'[ "$1" = --port={port} ] && exec "$0" "$1" || exec "$0" "$1" --lengths=[2]'
    person.command = ["sh", "-c", script, *person.command]
    with pytest.raises(paceline.EnvError, match=f"ports {port} and {port + 1} differ in their agents"):
        collect("godot/editor", steps=1, env_args={"port": port, "games": 2})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["fault=exit"], "exited with status 3. Its last output:\n  \\x1b[31mSomething broke"),
        (["fault=crash"], "was killed by SIGKILL."),
        (["fault=hang", "timeout=3"], "did not answer within 3 s (the argument timeout)."),
        (['change={"obs":null}'], "has 2 agents, but sent 'obs' as None."),
    ],
)
def test_a_game_that_fails_in_training_leaves_a_saved_run(build, tmp_path, capfd, flags, message):
    arguments = [each for flag in ["at=10", *flags] for each in ("--env-arg", flag)]
    run = str(tmp_path / "run")
    assert main(["train", build.name, "--out", run, "--rollout-steps", "4", *arguments]) == 1
    printed = capfd.readouterr()
    assert message in printed.err
    assert f"Saved at 16 steps. To resume: paceline resume {run}" in printed.err
    assert "\x1b" not in printed.out + printed.err
    with paceline.Trainer.resume(run, steps=32) as trainer:
        assert (trainer.env_steps, trainer.train()["env_steps"]) == (16, 32)


def test_stopping_the_game_in_the_editor_saves_the_run(person, port, tmp_path):
    person.command += ["--at=20", "--fault=crash"]
    trainer = paceline.Trainer("godot/editor", small(env_args={"port": port}), tmp_path / "run")
    with trainer, pytest.raises(paceline.EnvError, match=f"port {port} closed its connection"):
        trainer.train()
    assert paceline.load(tmp_path / "run").version == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"fault": "exit"}, "exited with status 3 before it connected. Its last output:\n.*Something broke"),
        ({"fault": "hang", "timeout": 0.2}, "did not connect within 0.2 s .* Sync node"),
    ],
)
def test_a_game_that_never_connects_replaces_no_run(build, tmp_path, flags, message):
    paceline.Trainer(build.name, small(), tmp_path / "run").close()
    with pytest.raises(paceline.EnvError, match=message):
        paceline.Trainer(build.name, small(env_args={"at": 0, **flags}), tmp_path / "run", overwrite=True)
    assert paceline.load(tmp_path / "run").version == 0


def test_an_editor_that_nobody_plays_is_given_up(port):
    with pytest.raises(paceline.EnvError, match=f"port {port} did not connect within 0.1 s"):
        collect("godot/editor", steps=1, env_args={"port": port, "timeout": 0.1})


@pytest.fixture
def alive(tmp_path):
    """A pipe that a hung game and its child hold. Reading it ends when both have."""
    os.mkfifo(tmp_path / "alive")
    return tmp_path / "alive"


def test_a_game_that_ignores_close_is_killed_with_its_children(build, alive):
    with ThreadPoolExecutor(1) as pool:
        heard = pool.submit(alive.read_text)
        collect(build.name, steps=1, env_args={"fault": "stay", "alive": str(alive)})
        assert heard.result() == "hanging\n"


def test_a_game_is_closed_while_a_fork_of_the_trainer_lives(build):
    program = (
        "import multiprocessing, paceline\n"
        f"sampler = paceline.Sampler({build.name!r}, 'random')\n"
        "with multiprocessing.get_context('fork').Pool(1):\n"
        "    sampler.close()\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    assert build.kinds()[-1] == "close"


@pytest.mark.parametrize("at", [0, 1], ids=["unconnected", "in a step"])
def test_a_hung_game_does_not_outlive_a_trainer_that_is_killed(build, alive, at):
    flags = {"at": at, "fault": "hang", "alive": str(alive)}
    program = f"import paceline; paceline.evaluate('random', {build.name!r}, env_args={flags})"
    with subprocess.Popen([sys.executable, "-c", program]) as trainer, alive.open() as pipe:
        assert pipe.readline() == "hanging\n"
        trainer.kill()
        assert pipe.read() == ""
