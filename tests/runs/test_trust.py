"""A file from someone else chooses no code, and what is made for sharing holds no secret."""

import json
import shutil

import pytest

import paceline
from paceline import serialization
from paceline.cli import main
from paceline.runs.folder import RunFolder
from paceline.sharing import masked
from tests.games import tiny, trained

CODE = """
import pathlib

import gymnasium


def ran(name):
    (pathlib.Path(__file__).parent / f"{name}.ran").touch()


def pole(**arguments):
    ran("pole")
    pathlib.Path(__file__).with_name("arguments.txt").write_text(repr(arguments))
    return gymnasium.make("CartPole-v1")


def wrap(env):
    ran("wrap")
    return env


def bot(observation, mask):
    ran("bot")
    return int(mask.argmax())
"""
GAME = "classic/tictactoe-v3"


@pytest.fixture(autouse=True)
def code(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "author"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "code").mkdir()
    (tmp_path / "code/mine.py").write_text(CODE)
    return tmp_path / "code/mine.py"


@pytest.fixture
def receive(tmp_path, monkeypatch):
    """Become another user. It returns a function that lists what has run since."""

    def become():
        monkeypatch.setenv("HOME", str(tmp_path / "receiver"))
        for marker in tmp_path.glob("code/*.ran"):
            marker.unlink()
        return lambda: sorted(marker.stem for marker in tmp_path.glob("code/*.ran"))

    return become


def run(*arguments):
    return main([str(each) for each in arguments])


@pytest.mark.parametrize("command", [["eval", "--episodes", "1"], ["resume", "--steps", "56"]])
@pytest.mark.parametrize("what", ["pole", "wrap"])
def test_an_environment_or_a_wrapper_runs_for_its_author_and_on_request(command, what, code, receive, capsys):
    env, wrapper = (f"{code}:pole", ()) if what == "pole" else ("CartPole-v1", [f"{code}:wrap"])
    trained(env, tiny(1, wrapper=wrapper), "run")
    for copy in ("moved", "named", "trusted"):
        shutil.copytree("run", copy)
    assert run(*command, "moved") == 0
    ran = receive()
    assert run(*command, "run") == 2
    assert f"{code}:{what}" in capsys.readouterr().err
    assert ran() == []
    assert run(*command, "named", "--env", env, *(["--trust"] if wrapper else [])) == 0
    assert run(*command, "trusted", "--trust") == 0
    assert ran() == [what]
    assert run("eval", "trusted", "--episodes", "1") == (0 if command[0] == "resume" else 2)


def test_a_search_inherits_someone_elses_wrapper_only_on_request(code, receive, capsys):
    trained("CartPole-v1", tiny(1, wrapper=[f"{code}:wrap"]), "run")
    has_run = receive()
    search = ["tune", "CartPole-v1", "--init-from", "run", "--steps", 64, "--trials", 2, "--out", "search"]
    assert run(*search) == 2
    assert "--trust" in capsys.readouterr().err
    assert has_run() == []
    assert run(*search, "--trust") == 0
    assert has_run() == ["wrap"]


def test_loading_exporting_reporting_and_a_registered_id_need_no_trust(code, receive):
    trained(f"{code}:pole", tiny(1, wrapper=[f"{code}:wrap"]), "run")
    trained("Pendulum-v1", tiny(1, env_args={"g": 9}, horizon=5), "plain")
    ran = receive()
    assert paceline.load("run").version == 1
    assert run("export", "run", "--out", "policy.h") == run("report", "run") == 0
    assert run("eval", "plain") == run("resume", "plain", "--steps", "56") == 0
    assert ran() == []


@pytest.mark.parametrize(
    "command",
    [
        ["eval", "run"],
        ["eval", "run", "--env", GAME],
        ["resume", "run", "--env", GAME, "--steps", "56"],
        ["eval", "own", "--opponent", "run"],
        ["tournament", "random", "run", "--episodes", "2"],
        ["train", GAME, "--self-play", "--eval-opponent", "run", "--eval-every", "1", "--steps", "1"],
    ],
    ids=" ".join,
)
def test_a_frozen_script_runs_only_on_request(command, code, receive, capsys):
    trained(GAME, tiny(1, sharing="none", frozen={"player_2": f"{code}:bot"}), "run")
    ran = receive()
    trained(GAME, tiny(1), "own")
    assert run(*command) == 2
    assert "the script" in capsys.readouterr().err
    assert ran() == []
    assert run(*command, "--trust") == 0
    assert ran() == ["bot"]


@pytest.mark.parametrize(
    ("entries", "settings"),
    [
        ({"env": "os:mkdir"}, {"env_args": {"path": "made"}}),
        ({"env": "godot/game"}, {}),
        ({"opponent": {"player_1": "os:mkdir"}}, {}),
        ({}, {"wrapper": ["os:mkdir"]}),
        ({}, {"env_args": {"path": "made"}}),
        ({}, {"eval_opponent": "os:mkdir"}),
        ({}, {"pool_opponent": ["os:mkdir"]}),
        ({}, {"ray": "127.0.0.1:9", "workers": 1}),
        ({}, {"track": "mlflow"}),
    ],
    ids=str,
)
def test_a_users_own_file_that_someone_has_changed_is_no_longer_theirs(entries, settings, code, capsys):
    folder = RunFolder(trained(f"{code}:pole", tiny(1, keep_checkpoints=1), "run").out)
    data = folder.read()
    changed = data | entries | {"config": data["config"] | settings}
    folder.checkpoint_file(1).write_bytes(serialization.encode(changed))
    folder.config_file.unlink()
    named = [] if entries.get("env") or "env_args" in settings else ["--env", f"{code}:pole"]
    assert run("resume", "run", *named) == 2
    assert "--trust" in capsys.readouterr().err
    assert not folder.path.with_name("made").exists()


def test_a_runs_script_is_its_own_file_from_any_folder_and_can_be_moved(code, tmp_path, monkeypatch):
    trained(GAME, tiny(1, self_play=True, eval_opponent="code/mine.py:bot"), "run")
    shutil.copytree("code", "elsewhere/code")
    monkeypatch.chdir("elsewhere")
    assert run("eval", "../run") == 0
    assert [str(file.parent) for file in tmp_path.rglob("bot.ran")] == [str(code.parent)]
    shutil.rmtree(code.parent)
    file = tmp_path / "run/config.toml"
    file.write_text(file.read_text().replace("/code/", "/elsewhere/code/"))
    assert (run("resume", "../run"), run("resume", "../run", "--trust"), run("eval", "../run")) == (2, 0, 0)


def test_a_secret_reset_option_is_given_again_as_one(capsys):
    trained("CartPole-v1", tiny(1, eval_reset_options={"token": "abc"})).policy().save("p.safetensors")
    assert run("eval", "p.safetensors") == 2
    assert "--reset-option token=" in capsys.readouterr().err
    assert run("eval", "p.safetensors", "--reset-option", "token=abc") == 0


def test_saving_someone_elses_policy_again_does_not_make_its_code_trusted(code, receive, monkeypatch):
    trained(f"{code}:pole", tiny(1), "run")
    ran = receive()
    paceline.load("run").save(code.with_name("policy.safetensors"))
    monkeypatch.chdir(code.parent)
    assert run("eval", "policy.safetensors") == 2
    assert ran() == []
    assert run("eval", "policy.safetensors", "--trust") == 0


def test_a_policy_file_has_no_secret_and_no_path_and_still_works_for_its_author(code, tmp_path, capsys):
    arguments = {"api_key": "hunter2", "table": str(tmp_path / "prices.csv"), "size": 3}
    trained(f"{code}:pole", tiny(1, env_args=arguments, wrapper=[f"{code}:wrap"])).policy().save(
        "p.safetensors"
    )
    for file in [tmp_path / "p.safetensors", *tmp_path.glob("author/.paceline/*")]:
        assert b"hunter2" not in file.read_bytes()
    assert str(tmp_path).encode() not in (tmp_path / "p.safetensors").read_bytes()
    assert run("eval", "p.safetensors") == 2
    assert "--env-arg api_key=" in capsys.readouterr().err
    assert run("eval", "p.safetensors", "--env-arg", "api_key=hunter2") == 0
    assert code.with_name("arguments.txt").read_text() == repr(arguments)


@pytest.mark.parametrize("name", ["report.html", "report.csv"])
def test_a_report_has_no_secret_and_no_path(name, code, tmp_path):
    for index in range(2):
        arguments = {"api_key": f"hunter{index}", "url": f"tcp://bob:hunter{index}@localhost", "size": index}
        parent = tmp_path / "run-0" if index else None
        trained(f"{code}:pole", tiny(1, env_args=arguments), f"run-{index}", init_from=parent)
    assert run("report", "run-0", "run-1", "--out", name) == 0
    text = (tmp_path / name).read_text("utf-8")
    assert "mine.py:pole" in text
    assert "hunter" not in text
    assert str(tmp_path) not in text


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("apiKey", "abc", "***"),
        ("HF_TOKEN", "abc", "***"),
        ("db_password", 123, "***"),
        ("API_KEY_2", "abc", "***"),
        ("token_prod", 99887766, "***"),
        ("passwords", ["a", "b"], ["***", "***"]),
        ("store", "sqlite:////home/bob/a.db", "sqlite:///***/a.db"),
        ("store", "postgres://bob:pa/ss@host/db", "postgres://***@host/db"),
        ("key", "sk-0123456789ab", "***"),
        ("auth", {"user": "bob", "code": "abc"}, {"user": "***", "code": "***"}),
        ("headers", {"Authorization": "abc", "Accept": "a"}, {"Authorization": "***", "Accept": "a"}),
        ("url", "https://bob:p@ss@host/a?page=1&key=abc", "https://***@host/a?page=1&key=***"),
        ("database", "host=a password=abc user=b", "host=a password=*** user=b"),
        ("command", ["sim", "--token", "abc", "--fast"], ["sim", "--token", "***", "--fast"]),
        ("command", "sim --api-key abc /home/bob/a.txt", "sim --api-key *** ***/a.txt"),
        ("env", "/home/bob smith/mine.py:Env", "mine.py:Env"),
        ("env", "godot/C:\\Users\\bob\\game.exe", "godot/***/game.exe"),
    ],
)
def test_secrets_and_folders_are_masked(name, value, expected):
    assert masked({name: value}) == {name: expected}


def test_ordinary_arguments_are_not_masked():
    arguments = {
        "max_tokens": 5,
        "pad_token": 0,
        "pin": 3,
        "tokens": ["x"],
        "key": "position",
        "use_auth": True,
        "author": "Bob",
    }
    arguments |= {"env": "ALE/Pong-v5", "url": "http://localhost:80/a@2?b=1", "map": ["S.#", "..G"]}
    assert masked(arguments) == arguments
    defaults = json.loads(json.dumps(vars(paceline.Config()), default=list))
    assert masked(defaults) == defaults
