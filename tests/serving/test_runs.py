"""The command, the run folder, and learning from another process."""

import json
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import gymnasium
import pytest

import paceline
from paceline.cli import main
from paceline.runs.folder import RunFolder
from tests.serving.harness import CARTPOLE, LINE, PATIENCE, TEAMS, Caller, command, served, until


def write_spaces(folder, spaces):
    (folder / "spaces.json").write_text(json.dumps(spaces))
    return folder / "spaces.json"


def server_acts(client, envs):
    """One tick of all environments in each request. Yields now and then."""
    items = [{"episode": client.episode(), "observation": env.reset()[0]} for env in envs]
    while True:
        for _ in range(128):
            for index, (env, reply) in enumerate(zip(envs, client.steps(items), strict=True)):
                if "action" in reply:
                    keys = ("observation", "reward", "terminated", "truncated")
                    items[index].update(zip(keys, env.step(reply["action"]), strict=False))
                else:
                    items[index] = {"episode": client.episode(), "observation": env.reset()[0]}
        yield


def client_acts(client, envs):
    while True:
        for env in envs:
            (observation, _), reward, terminated, truncated = env.reset(), 0, False, False
            episode = client.local_episode()
            while not (terminated or truncated):
                observation, reward, terminated, truncated, _ = env.step(episode.step(observation, reward))
            episode.end(observation, reward, terminated=terminated)
        yield


@pytest.mark.learns
@pytest.mark.parametrize("play", [server_acts, client_acts])
def test_a_client_in_another_process_teaches_cartpole(play, tmp_path):
    envs = [gymnasium.make("CartPole-v1") for _ in range(32)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    flags = ["--out", tmp_path / "run", "--port", 0, "--steps", "150k"]
    with (
        command("serve", "--spaces", write_spaces(tmp_path, CARTPOLE), *flags) as (_, url),
        paceline.Client(url) as client,
    ):
        playing, score = play(client, envs), 0
        while score < 475 and client.health()["state"] == "training":
            next(playing)
            score = paceline.evaluate(client.policy(), "CartPole-v1", episodes=20).mean_return
    assert score >= 475


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch.")
def test_sigterm_saves_and_resume_serves_again(tmp_path):
    run, spaces = tmp_path / "my run", write_spaces(tmp_path, LINE)
    flags = ["--out", run, "--port", 0, "--num-envs", 1, "--rollout-steps", 4, "--episode-timeout", 77]
    with command("serve", "--spaces", spaces, *flags) as (process, url), closing(Caller(url)) as caller:
        caller.play(12)
        until(caller, lambda counters: counters["version"] == 3)
        caller.ok(f"{caller.open()}/step", {"observation": [0]})
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 143
        hint = process.stderr.read().rpartition("To resume: ")[2].splitlines()[0]
        assert shlex.split(hint) == ["paceline", "resume", str(run)]
    spaces.unlink()
    with (
        command("resume", run, "--steps", 16, "--exit-when-done") as (process, again),
        closing(Caller(url)) as caller,
    ):
        health = caller.get("/v1/health")
        assert (again, health["version"], health["limits"]["episode_timeout"]) == (url, 3, 77)
        caller.play(4)
        assert process.wait() == 0
    assert [line["env_steps"] for line in RunFolder(run).metrics()] == [4, 8, 12, 16]


def test_watch_swaps_in_checkpoints_without_dropping_a_request(tmp_path, caplog):
    run, replies, done = tmp_path / "run", [], threading.Event()

    def ask_on():
        with closing(Caller(watching.url)) as asker:
            episode = asker.open()
            while not done.is_set():
                replies.append(asker.post(f"{episode}/step", {"agent": "boss", "observation": [1]}))

    with (
        served(TEAMS, batch=2, out=run, config={"checkpoint_every": 1}) as (server, trainer, _),
        paceline.Server.load(run, watch=True, port=0) as watching,
        closing(Caller(watching.url)) as caller,
    ):
        asking, episode = threading.Thread(target=ask_on), trainer.open()
        asking.start()
        try:
            for step in range(5):
                trainer.ok(f"{episode}/step", {"agent": "boss", "observation": [step], "reward": step})
                until(caller, lambda counters, step=step: counters["version"] == step // 2)
        finally:
            done.set()
            asking.join()
        assert all("action" in reply for reply in replies)
        assert {reply["version"] for reply in replies} >= {0, 1}
        answer = caller.ok("/v1/act", {"agent": "boss", "observation": [1]})
        assert answer == {"action": server.policy("boss").act([1]).tolist(), "version": 2}
        assert caller.refusal("/v1/trajectories", {})[1] == "not_training"

        RunFolder(run).checkpoint_file(9).write_bytes(b"damaged")
        until(caller, lambda _: "damaged" in caplog.text)
        assert caller.ok("/v1/act", {"agent": "boss", "observation": [1]}) == answer


def test_a_run_from_an_environment_is_served(tmp_path, capsys):
    with paceline.Trainer(
        "CartPole-v1", paceline.Config(steps=64, rollout_steps=8, workers=0), tmp_path
    ) as trainer:
        trainer.train()
    with paceline.Server.load(tmp_path, port=0) as server, paceline.Client(server.url) as client:
        observations = [[0, 0, angle, angle] for angle in (-0.2, -0.1, 0.1, 0.2)]
        assert list(map(client.act, observations)) == list(map(trainer.policy().act, observations))
        assert client.health()["state"] == "serving"
    assert main(["resume", str(tmp_path), "--port", "0"]) == 2
    assert "--port is only for runs trained by paceline serve" in capsys.readouterr().err


def test_the_time_budget_ends_training_that_no_client_feeds():
    threads = set(threading.enumerate())
    with paceline.Server(LINE, paceline.Config(max_seconds=0.05), port=0) as server:
        assert server.train() == {}
        with closing(Caller(server.url)) as caller:
            assert (caller.get("/v1/health")["state"], caller.play(2)["length"]) == ("serving", 2)
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize(
    ("spaces", "flags", "message"),
    [
        (LINE, ["--workers", "2"], "workers does not apply to a server"),
        (LINE, ["--eval-every", "2"], "eval_every does not apply"),
        (LINE, ["--algo", "mappo"], "mappo needs a global state"),
        (LINE, ["--watch"], "--watch and --checkpoint"),
        (LINE, ["run"], "Give either"),
        (LINE, ["--port", "70000"], "--port must be at most 65535"),
        (LINE, ["--allow-origin", "localhost"], "origins such as"),
        (TEAMS, ["--algo", "ppo"], "several agents"),
        (TEAMS, ["--roster", "ghost"], "no key for the agent 'ghost'"),
        ({"observations": LINE["observation"], "action": LINE["action"]}, [], "Did you mean 'observation'"),
        ({"observation": LINE["observation"]}, [], "action is missing"),
        ({"bot": LINE | {"action": {"type": "Text"}}}, [], "bot.action has the type 'Text'"),
        ([], [], "must be an object"),
    ],
)
def test_mistakes_are_named_and_leave_no_run(spaces, flags, message, tmp_path, capsys):
    file, out = write_spaces(tmp_path, spaces), tmp_path / "out"
    assert main(["serve", "--spaces", str(file), "--out", str(out), "--port", "0", *flags]) == 2
    assert message in capsys.readouterr().err
    assert not out.exists()


@pytest.mark.learns
@pytest.mark.skipif(not shutil.which("node"), reason="The example needs Node.")
def test_the_javascript_example_learns_its_game_and_plays_from_its_exported_module(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "external_game.mjs"
    spaces = json.loads(subprocess.run(["node", example, "--spaces"], capture_output=True, check=True).stdout)
    with served(spaces, batch=512, config={"epochs": 10, "max_lag": 0}) as (server, _, _):
        output = subprocess.run(
            ["node", example, server.url], capture_output=True, text=True, check=True
        ).stdout
        paceline.export(server.policy(), tmp_path / "policy.mjs")
    output += subprocess.check_output(["node", example, "policy.mjs"], cwd=tmp_path, text=True)
    before, after, exported = (int(line.split()[-1].rstrip("%.")) for line in output.splitlines())
    assert before < 60
    assert after > 90
    assert exported > 90


@pytest.mark.skipif(not shutil.which("node"), reason="The example needs Node.")
def test_the_javascript_example_sends_no_token_in_plain_text(monkeypatch):
    example = Path(__file__).parents[2] / "examples" / "external_game.mjs"
    with paceline.Server(TEAMS, port=0) as server:
        monkeypatch.setenv("PACELINE_TOKEN", "a-secret-of-some-length")
        url = server.url.replace("127.0.0.1", "0.0.0.0")  # Not a name of loopback, though it leads there.
        done = subprocess.run(["node", example, url], capture_output=True, text=True)
    assert done.returncode == 1
    assert "cross the network to 0.0.0.0 as plain text" in done.stderr


def test_a_run_that_only_answers_names_the_nearest_agent(tmp_path):
    paceline.Server(TEAMS, out=tmp_path, port=0).close()
    with paceline.Server.load(tmp_path, port=0) as server, closing(Caller(server.url)) as caller:
        reply = caller.post("/v1/act", {"agent": "bos", "observation": [0]})
    assert reply["code"] == "unknown_agent"
    assert reply["error"] == "The run has no policy for the agent 'bos'. Did you mean 'boss'?"


def test_a_run_that_had_a_token_is_not_resumed_without_one(tmp_path):
    paceline.Server(LINE, out=tmp_path, port=0, token="secret").close()
    with pytest.raises(paceline.InputError, match="served with a token"):
        paceline.Server.resume(tmp_path, port=0)
    with (
        paceline.Server.resume(tmp_path, port=0, token="new") as server,
        closing(Caller(server.url)) as caller,
    ):
        assert caller.refusal("/v1/episodes", {})[0] == 401


def test_a_lucky_evaluation_episode_does_not_reach_the_target():
    config = paceline.Config(steps=16, num_envs=1, rollout_steps=8, max_lag=0, target_return=50)
    with paceline.Server(LINE, config, port=0) as server, ThreadPoolExecutor(1) as pool:
        training = pool.submit(server.train)
        with closing(Caller(server.url)) as caller:
            caller.play(1, reward=100.0, training=False)
            caller.play(8)
            caller.play(8)
        assert training.result(PATIENCE)["env_steps"] == 16


def test_reset_options_are_refused():
    with paceline.Server(LINE, port=0) as server:
        server.set_reset_options(None)
        with pytest.raises(paceline.InputError, match="simulators reset their own episodes"):
            server.set_reset_options({"level": 1})
        assert server.reset_options is None


def test_a_setting_that_cannot_take_effect_says_so(tmp_path, caplog):
    run, file = tmp_path / "run", tmp_path / "token"
    file.write_text("filed")
    paceline.Server(LINE, out=run, port=0, token_file=file, max_wait=1, allow_origin="*").close()
    assert not caplog.records
    with (
        paceline.Server.resume(run, port=0, token="given", token_file=file) as server,
        paceline.Client(server.url, token="given", ca_file="unused.pem") as client,
    ):
        assert client.health()["limits"]["max_wait"] == 1
    paceline.Server.load(run, port=0, max_wait=1, allow_origin="https://*.example").close()
    assert [message.partition(" has no effect")[0] for message in caplog.messages] == [
        "token_file",
        "ca_file",
        "max_wait",
        "allow_origin https://*.example",
    ]


def test_overwrite_without_a_folder_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = ["--port", "0", "--max-seconds", "0.01", "--exit-when-done", "--overwrite"]
    assert main(["serve", "--spaces", str(write_spaces(tmp_path, LINE)), *flags]) == 0
    assert "--overwrite has no effect without --out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"action": gymnasium.spaces.Box(-float("inf"), float("inf"), (2,))}, "is unbounded"),
        ({"observation": gymnasium.spaces.Box(0, 255, (16, 16, 3))}, "make it uint8"),
        ({"state": LINE["observation"]}, '"state" in the spaces has no effect'),
    ],
)
def test_a_new_server_warns_about_its_spaces(change, words, caplog):
    paceline.Server(LINE | change, port=0).close()
    (message,) = caplog.messages
    assert words in message


def test_mappo_takes_a_state_without_a_warning(caplog):
    paceline.Server(TEAMS | {"state": LINE["observation"]}, paceline.Config(algo="mappo"), port=0).close()
    assert not caplog.records
