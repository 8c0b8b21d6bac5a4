"""Runs exported source files in real compilers and engines, many policies to one process.

A driver reads a call from each line of calls.txt: the policy's number, `reset`, the temperature, and then the
observation and the mask, each after its length or as -1. It prints "action ..." or "error MESSAGE".
Before that, it prints "check N" with the result of each policy's own check.
"""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

import paceline

DRIVERS = Path(__file__).with_name("drivers")
WARNINGS = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-Wconversion", "-Wdouble-promotion", "-Wshadow"]
SANITIZERS = [
    "-fsanitize=address,undefined,float-cast-overflow,float-divide-by-zero",
    "-fno-sanitize-recover",
]


@dataclass
class Call:
    observation: list | None
    mask: list | None = None
    reset: int = 0
    """1 for a new memory, 0 for that of the call before, and -1 for none."""
    temperature: float = 0


def run(*command, cwd, env=None):
    """The output of a program. The test is skipped if that is not installed."""
    if not shutil.which(command[0]):
        pytest.skip(f"This needs {command[0]}, which scripts/install-test-programs installs.")
    done = subprocess.run(command, cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done


def _c(folder, files, compiler=("gcc", "-std=c99", *SANITIZERS)):
    entries = [
        f"{{{name}_act, {name}_sample, {name}_check, {name.upper()}_MEMORY_SIZE, {name.upper()}_ACTION_SIZE}}"
        for name in (Path(file).stem for file in files)
    ]
    includes = "".join(f'#include "{file}"\n' for file in files)
    (folder / "cases.h").write_text(f"{includes}static const Case CASES[] = {{{', '.join(entries)}}};\n")
    run(*compiler, *WARNINGS, "driver.c", "-o", "driver", "-lm", cwd=folder)
    # The leak checker needs ptrace, which containers often forbid.
    return run(str(folder / "driver"), cwd=folder, env={"ASAN_OPTIONS": "detect_leaks=0"}).stdout


def _cpp(folder, files):
    return _c(folder, files, ("g++", "-x", "c++", "-std=c++11", "-O2"))


def _javascript(folder, files):
    return run("node", "driver.mjs", *files, cwd=folder).stdout


def _csharp(folder, files):
    run(
        "mcs",
        "-langversion:4",
        "-checked",
        "-warn:4",
        "-warnaserror",
        "-t:library",
        "-out:policies.dll",
        *files,
        cwd=folder,
    )
    run("mcs", "-out:driver.exe", "-r:policies.dll", "Driver.cs", cwd=folder)
    return run("mono", "driver.exe", *(Path(file).stem.title() for file in files), cwd=folder).stdout


def _gdscript(folder, files):
    (folder / "policies.txt").write_text("\n".join(files))
    done = godot(folder, "driver.gd")
    messages = iter(re.findall(r"ERROR: call: (.*)", re.sub(r"\x1b\[.*?m", "", done.stderr), re.M))
    return re.sub("^error$", lambda _: f"error {next(messages)}", done.stdout, flags=re.M)


def godot(folder, script):
    """Run a script, with the engine's own files kept in the folder too."""
    (folder / "project.godot").touch()
    home = dict.fromkeys(("HOME", "XDG_DATA_HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME"), str(folder))
    done = run("godot3-server", "--path", str(folder), "--script", script, cwd=folder, env=home)
    assert "SCRIPT ERROR" not in done.stderr, done.stderr
    return done


ENGINES = {
    "C": (".h", _c),
    "C++": (".h", _cpp),
    "JavaScript": (".mjs", _javascript),
    "C#": (".cs", _csharp),
    "GDScript": (".gd", _gdscript),
}


def answers(engine, folder, cases, damage=None):
    """For each (policy, calls), the answer to each call: the words of the action, or an error's message.

    Every file must pass its own check or, if `damage` has changed its text, fail it.
    """
    suffix, execute = ENGINES[engine]
    shutil.copytree(DRIVERS, folder, dirs_exist_ok=True)
    files, lines = [f"policy{index}{suffix}" for index in range(len(cases))], []
    for index, (policy, calls) in enumerate(cases):
        paceline.export(policy, folder / files[index])
        if damage:
            (folder / files[index]).write_text(damage((folder / files[index]).read_text()))
        for call in calls:
            numbers = [index, call.reset, call.temperature, *_counted(call.observation), *_counted(call.mask)]
            lines.append(" ".join(f"{float(each):.17g}" for each in numbers).replace("nan", "NaN"))
    (folder / "calls.txt").write_text("\n".join(lines) + "\n")
    output = execute(folder, files)
    assert [wrong != "0" for wrong in re.findall(r"^check (\d+)", output, re.M)] == [bool(damage)] * len(
        cases
    )
    replies = re.findall("^(action|error) (.*)", output, re.M)
    assert len(replies) == len(lines)
    found = iter(text.split() if kind == "action" else text for kind, text in replies)
    return [[next(found) for _ in calls] for _, calls in cases]


def _counted(values):
    return [-1] if values is None else [len(values), *values]
