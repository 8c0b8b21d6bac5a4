"""The manual's code and the examples run, and the manual matches the product.

CONTRIBUTING.md says how a page's code blocks are run.
"""

import importlib.util
import re
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
import tomllib
import types
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pytest

import paceline
from paceline.cli import build_parser, main
from paceline.runs.settings_file import read_values

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
INDEX = (ROOT / "docs/index.md").read_text("utf-8")
GUIDES = re.findall(r"^- \[.*?\]\((.+?)\.md\)", INDEX.partition("## Reference")[0], re.MULTILINE)
NUMBER = r"-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?"
PROGRAMS = {"tutorial": "cc", "export": "cc", "external-simulators": "curl", "godot": "godot3-server"}

# Where a page's output shows that it has learned, and the least that each such number may be.
PAGE_SCORES = {
    "README": (r"Mean return ([\d.]+)", 475),
    "tutorial": (r"^runs/parking +(-\S+)", -8),  # Random play gets about -39.
    "compiled-envs": (r"^Return.*: (\S+)", -4.5),  # About -18.
    "environments": (r"Mean return (-[\d.]+)", -5),
    "custom-loops": (r"^Return: (\S+)", 100),
    "imitation": (r"and the clone (\d+)", 400),
    "off-policy": (r"Mean return (-[\d.]+)", -400),  # About -1,200.
    "godot": (r"coins, mean return (\S+)", 1.6),  # About -1.5.
    "self-play": (r"At temperature 0 it wins (\d+)", 150),  # Of 200.
    "watching": (r"with a return of (\d+)", 100),
}
PAGE_OUTPUTS = {
    "compiled-envs": "With 7 matches it takes 3",
    "plant": "runs/heater is better than examples/water_heater.py:thermostat",
    "many-agents": "runs/spread is better than random",
}

# The example of Ray Tune needs a cluster, and runs in workers/test_ray.py.
EXAMPLES = [path for path in sorted(ROOT.glob("examples/*.py")) if path.stem != "ray_tune"]

# Where an example prints its score, and the least that it may be. Random play gets about 22 on CartPole.
SCORES = {
    "batched_simulator": (r"Return after training: (\S+)", -4),
    "battery": (r"doing nothing: 0.00\nWith the policy: (\S+)", 5),
    "curriculum": (r"Distance 32 is mastered .*\nReturn at the full distance: (\S+)", 1),
    "export_onnx": (r"got the return (\d+)", 475),
    "external_client": (r"played itself, it gets (\d+)", 75),  # What it learns from depends on timing.
    "inference_server": (r"Returns: \[(.*)\]", 200),
    "learner": (r"Return: (\S+)", 100),  # Here too.
    "own_network": (r"mean_return=([\d.]+)", 400),
    "sampler": (r"The script's returns: \[(.*)\]", 475),
    "self_play": (r"After: (\d+) wins", 140),
    "tracker_callback": (r"return (\S+)\n\Z", 150),
}
# What the others print when they have learned their task.
OUTPUTS = {
    "many_agents": r"(Door (\d): .* takes door \2\.\n){3}",
    "own_environment": r"It takes [34]\.\d steps .*\nFrom \d to (\d):.* \1\n",
    "water_heater": r"(.* pays 3\.\d+ .*\n){2}The policy pays [12]\.\d+ .* with [012]\.\d+ cold",
    "recurrent": r"(The cue was (\d), and the policy said \2\.\n){4}",
}


class Block(NamedTuple):
    lead: str
    """The text between the previous block and this one."""
    language: str
    code: str


def blocks_of(text):
    parts = re.split(r"^```(\w*)\n(.*?)^```\n", text, flags=re.DOTALL | re.MULTILINE)
    found = zip(parts[:-1:3], parts[1::3], parts[2::3], strict=True)
    return [Block(lead.strip(), language, code) for lead, language, code in found]


def commands_of(block):
    return block.code.replace("\\\n", " ").splitlines()


def is_shown(line, output):
    """Whether the output has the line, apart from its numbers and the width of its spaces."""
    shown, printed = (" ".join(re.sub(NUMBER, "0", text).split()) for text in (line, output))
    return shown in printed


class Reader:
    """Follows a page in the current folder. It stays in this process where it can, which saves seconds."""

    def __init__(self, capfd, servers):
        self.capfd, self.servers, self.output = capfd, servers, ""

    def follow(self, text, namespace):
        printed = ""
        for block in blocks_of(text):
            needs = re.search(r"<!-- needs: (\w+) -->$", block.lead)
            if re.search(r"<!-- not run: .+ -->$", block.lead):
                continue
            if needs and not importlib.util.find_spec(needs[1]):
                continue
            if file := re.search(r"\bas\s`([\w.]+)`:$", block.lead):
                Path(file[1]).write_text(block.code, "utf-8")
            elif block.language == "python":
                source = Path(f"block_{len(list(Path().glob('block_*')))}.py").absolute()
                source.write_text(block.code, "utf-8")  # For tracebacks, and for what reads its own source.
                exec(compile(block.code, source, "exec"), namespace)
            elif block.language == "sh":
                for command in commands_of(block):
                    self.run(command)
            else:
                assert block.language == "text", f"Nothing runs this block:\n{block.code}"
                if not block.lead:
                    assert [line for line in block.code.splitlines() if not is_shown(line, printed)] == [], (
                        printed
                    )
            printed = "".join(self.capfd.readouterr())
            self.output += printed

    def run(self, command):
        program, *arguments = shlex.split(command, comments=True)
        if program == "pip":
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"][
                "optional-dependencies"
            ]
            assert set(re.findall(r"\.\[(\w+)\]", command)) <= extras.keys()
        elif program == "paceline" and arguments[-1] == "&":
            self.serve(arguments[:-1])
        elif program == "paceline":
            assert main(arguments) == 0, command
        elif program == "python":
            runpy.run_path(*arguments, run_name="__main__")
        else:
            subprocess.run(command, shell=True, check=True)

    def serve(self, arguments):
        command = [sys.executable, "-m", "paceline", *arguments]
        server = self.servers.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        self.servers.callback(server.terminate)
        assert any("http://" in line for line in server.stderr), "The server did not start."


@pytest.fixture
def script(tmp_path, monkeypatch):
    """The variables of a script that runs in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    for name in ("XDG_DATA_HOME", "XDG_CONFIG_HOME"):  # Godot writes there.
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))
    yield vars(sys.modules["__main__"])
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.learns
@pytest.mark.parametrize("name", ["README", *GUIDES])
def test_a_page_runs_from_top_to_bottom(name, script, capfd):
    if name in PROGRAMS and not shutil.which(PROGRAMS[name]):
        pytest.skip(f"{PROGRAMS[name]} is not installed")
    text = (ROOT / ("README.md" if name == "README" else f"docs/{name}.md")).read_text("utf-8")
    shutil.copytree(ROOT / "examples", "examples")
    with ExitStack() as servers:
        reader = Reader(capfd, servers)
        reader.follow(text.replace("8765", str(free_port())), script)
    print(reader.output)
    assert PAGE_OUTPUTS.get(name, "") in reader.output
    if name in PAGE_SCORES:
        pattern, least = PAGE_SCORES[name]
        assert min(map(float, re.findall(pattern, reader.output, re.MULTILINE))) >= least


@pytest.mark.parametrize("name", [name for name in GUIDES if name != "tutorial"])
def test_a_guide_opens_with_an_example_that_runs(name):
    first = blocks_of((ROOT / f"docs/{name}.md").read_text("utf-8"))[0]
    assert len(first.lead.splitlines()) < 12
    assert first.language != "text"
    assert "<!--" not in first.lead


@pytest.mark.learns
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_gets_its_result_from_any_folder_and_leaves_nothing(example, script, tmp_path, capfd):
    if example.stem == "inference_server":  # It spawns a process, which imports the script.
        subprocess.run([sys.executable, example], check=True)
    else:
        exec(compile(example.read_bytes(), example, "exec"), script)
    output = capfd.readouterr().out
    if example.stem in OUTPUTS:
        assert re.search(OUTPUTS[example.stem], output), output
    else:
        pattern, least = SCORES[example.stem]
        (scores,) = re.findall(pattern, output)
        assert min(map(float, scores.split(","))) >= least, output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.toml")), ids=lambda path: path.stem)
def test_a_shipped_config_changes_the_defaults(path):
    assert paceline.Config(**read_values(path)) != paceline.Config()


def test_every_command_in_the_manual_parses():
    blocks = [block for page in PAGES for block in blocks_of(page.read_text("utf-8"))]
    commands = [each for block in blocks for each in commands_of(block) if each.startswith("paceline ")]
    assert len(commands) > 40
    for command in commands:
        build_parser().parse_args(shlex.split(command.removesuffix("&"), comments=True)[1:])


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        file = page.parent / target if target else page
        assert file.exists()
        assert not anchor or anchor in anchors_of(file)


def test_the_index_lists_every_page_and_the_api_reference_every_name():
    assert {page.name for page in ROOT.glob("docs/*.md")} == {"index.md", *re.findall(r"\]\((.+?)\)", INDEX)}
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in paceline.__all__ if f"`{name}`" not in reference] == []


def test_the_changelogs_newest_release_is_this_version():
    releases = re.findall(r"^## (\d.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.MULTILINE)
    assert releases[0] == paceline.__version__


@pytest.mark.parametrize("name", ["settings_page.py", "commands_page.py"])
def test_a_generated_page_is_current(name):
    script = runpy.run_path(ROOT / "scripts" / name)
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), f"Run scripts/{name}."
