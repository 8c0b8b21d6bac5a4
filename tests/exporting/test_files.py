"""Which file export writes under which name, what it replaces, and the use that a file's comment shows."""

import re
import subprocess
import sys

import onnx
import pytest
from gymnasium import spaces
from torch import nn

import paceline
from paceline.cli import main
from paceline.exporting import to_onnx
from tests.exporting.engines import WARNINGS, godot, run
from tests.exporting.policies import FOES, MIXED, make_policy


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "run"
    with paceline.Trainer("CartPole-v1", paceline.Config(steps=1024, workers=0), folder) as trainer:
        trainer.train()
    return str(folder)


def test_source_code_needs_no_extra(trained, tmp_path):
    program = (
        "import sys; sys.modules.update(torch=None, onnx=None, onnxruntime=None);"
        "from paceline.cli import main;"
        "print([main(['export', sys.argv[1], '--out', file]) for file in sys.argv[2:]])"
    )
    files = ["a.h", "a.js", "a.mjs", "a.cs", "new/a.GD"]
    done = subprocess.run(
        [sys.executable, "-c", program, trained, *files, "a.onnx"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.stdout.endswith("[0, 0, 0, 0, 0, 2]\n")
    assert "needs the 'onnx' extra" in done.stderr
    signs = ["void a_act(", "export function act(", "export function act(", "class A\n", "static func act("]
    for file, sign in zip(files, signs, strict=True):
        assert sign in (tmp_path / file).read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--out policy.c", "cannot write .c. Name a file ending in .h, "),
        ("--out policy.lua", "use the command with --target onnx"),
        ("--out policy.h --critic", "The critic needs an .onnx file"),
        ("--out policy.gd --target godot-rl", "The target godot-rl needs an .onnx file"),
        ("--out policy.onnx --target godot-rl --critic", "no output for the critic"),
    ],
)
def test_the_command_refuses_what_it_cannot_write(trained, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    assert main(["export", trained, *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_onnx_can_still_have_any_name(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for flags in ("policy", "policy.bytes", "policy.v2 --target onnx", "godot.onnx --target godot-rl"):
        assert main(["export", trained, "--out", *flags.split()]) == 0
    paceline.export(paceline.load(trained), "policy.bin")
    with pytest.raises(paceline.InputError, match=r"cannot write \.best"):
        paceline.export(paceline.load(trained), "policy.best")
    first_inputs = {path.name: onnx.load(path).graph.input[0].name for path in tmp_path.iterdir()}
    usual = dict.fromkeys(["policy", "policy.bytes", "policy.v2", "policy.bin"], "observation")
    assert first_inputs == usual | {"godot.onnx": "obs"}


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda: make_policy(modules={"actor": nn.Linear(5, 3)}), "C# cannot hold your own actor module"),
        (lambda: make_policy(frame_stack=2), "no axis for the frames"),
    ],
)
def test_a_network_that_source_code_cannot_hold_is_refused_by_name(policy, message, tmp_path):
    with pytest.raises(paceline.InputError, match=message):
        paceline.export(policy(), tmp_path / "Policy.cs")
    assert not list(tmp_path.iterdir())


def test_only_an_earlier_export_is_replaced(tmp_path):
    policy, path = make_policy(), tmp_path / "player.gd"
    paceline.export(make_policy(MIXED), path)
    earlier = path.read_bytes()
    as_windows_saves_it = b"\xef\xbb\xbf" + earlier.replace(b"\n", b"\r\n").replace(b"\t", b"    ")
    for content in (earlier, as_windows_saves_it, to_onnx(policy), b""):
        path.write_bytes(content)
        paceline.export(policy, path)
        assert b"OBSERVATION_SIZE = 5" in path.read_bytes()
    for content in (b"extends Node\n", earlier + b"func mine():\n\tpass\n"):
        path.write_bytes(content)
        with pytest.raises(paceline.InputError, match="was not written by Paceline, or has been edited"):
            paceline.export(policy, path)
        assert path.read_bytes() == content
    (link := tmp_path / "link.gd").symlink_to(path)
    with pytest.raises(paceline.InputError, match="is a link"):
        paceline.export(policy, link)


def test_the_comment_gives_the_layout(tmp_path):
    observation = spaces.Dict([("z</script>\n", spaces.Box(0, 1, (2, 3))), ("foes", FOES), ("rest", MIXED)])
    policy = make_policy(observation, MIXED, roster=("red", "blue"), actor_identity=True, recurrent="gru")
    paceline.export(policy, path := tmp_path / "policy.js")
    for line in (
        "observation: 237 numbers",
        r'  [0..5] "z\u003c/script>\n": real, from 0 to 1, shape [2, 3], row by row',
        '  [6..37] "foes": 1 for each entity that is there',
        '  [38..229] "foes": 32 entities of the shape [2, 3]',
        '  [230] "rest"."gear": a choice, from -1 to 1',
        "  [236] the agent:",
        '    1 for "blue"',
        "  [3..6] the choices of action[3..4]",
        "memory: 6 numbers",
        '  [5] "tools".1: whole, from 0 to 9',
    ):
        assert f"\n// {line}" in path.read_text()


def usage(path, policy):
    """Export the policy, and return the lines of code in the file's comment."""
    paceline.export(policy, path)
    comment = re.findall(r"^(?://|#)(?: (.*))?$", path.read_text().split("\n\n")[0], re.MULTILINE)
    return "\n".join(comment).split("\n\n")[-2].splitlines()


@pytest.mark.parametrize("recurrent", [None, "lstm"])
def test_the_use_in_the_comment_runs_whatever_the_files_name(recurrent, tmp_path):
    policy = make_policy(action=spaces.Discrete(9, start=1), recurrent=recurrent)
    expected = str(policy.episode().act([0] * 5))

    first, *rest = usage(tmp_path / "2048 my-bot.v2.h", policy)
    assert len(rest) == 2 + bool(recurrent)
    body = "\n".join(rest)
    (tmp_path / "a.c").write_text(
        f"#include <stddef.h>\n{first}\nint a(void) {{\n{body}\nreturn (int)action[0]; }}\n"
    )
    (tmp_path / "b.c").write_text(
        f'#include <stdio.h>\n{first}\n{first}\nint a(void);\nint main(void) {{ printf("%d", a()); }}\n'
    )
    run("gcc", "-std=c99", "-O3", *WARNINGS, "a.c", "b.c", "-lm", cwd=tmp_path)
    assert run(str(tmp_path / "a.out"), cwd=tmp_path).stdout == expected

    lines = usage(tmp_path / "é $x.mjs", policy)
    (tmp_path / "main.mjs").write_text("\n".join([*lines, "console.log(action.join())"]))
    assert run("node", "main.mjs", cwd=tmp_path).stdout.strip() == expected

    body = "\n".join([*usage(tmp_path / "act.cs", policy), "System.Console.Write(action[0]);"])
    (tmp_path / "Main.cs").write_text(f"class Game {{ static void Main() {{\n{body}\n}} }}")
    run("mcs", "Main.cs", "act.cs", cwd=tmp_path)
    assert run("mono", "Main.exe", cwd=tmp_path).stdout == expected

    first, *rest = usage(tmp_path / "my bot.gd", policy)
    body = "\n\t".join(["func _init():", *rest, "print('action ', action[0])", "quit()"])
    sensor = "func get_observation():\n\treturn PoolRealArray([0, 0, 0, 0, 0])"
    (tmp_path / "main.gd").write_text(f"extends SceneTree\n{first}\n{sensor}\n{body}\n")
    assert f"action {expected}\n" in godot(tmp_path, "main.gd").stdout


def test_c_needs_only_math_and_has_no_state(tmp_path):
    paceline.export(make_policy(spaces.Dict(a=FOES, b=MIXED), MIXED, recurrent="gru"), tmp_path / "policy.h")
    assert re.findall("^#include.*", (tmp_path / "policy.h").read_text(), re.MULTILINE) == [
        "#include <math.h>"
    ]
    flags = ["-ffreestanding", "-fno-stack-protector", "-fkeep-inline-functions", "-fno-pic"]
    run("gcc", "-std=c99", *flags, "-x", "c", "-c", "policy.h", "-o", "policy.o", cwd=tmp_path)
    symbols = [line.split()[-2:] for line in run("nm", "policy.o", cwd=tmp_path).stdout.splitlines()]
    assert {name for kind, name in symbols if kind == "U"} == {"expf", "logf", "sqrtf", "cosf", "floorf"}
    assert {kind for kind, _ in symbols} == {"U", "t", "r"}  # Undefined, functions and read-only data.
