"""The README's code and the examples run, and the manual matches the product."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import paceline
from paceline.cli import build_parser

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))


def python(*arguments, cwd):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_readmes_python_solves_cartpole(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    action, mean_return = python("-c", code, cwd=tmp_path).split()
    assert action in ("0", "1")
    assert float(mean_return) >= 475


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_runs_from_any_folder_and_leaves_nothing(example, tmp_path):
    assert python(example, cwd=tmp_path).strip()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.toml")), ids=lambda path: path.stem)
def test_a_shipped_config_changes_the_defaults(path):
    assert paceline.Config(**paceline.config.read_settings(path)) != paceline.Config()


def test_every_command_in_the_manual_parses():
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    commands = re.findall(r"^paceline (\w+ [^#&|>\n]*)", text, re.MULTILINE)
    assert len(commands) > 10
    for command in commands:
        if not re.search(r"[\[…]", command):  # Not a synopsis.
            build_parser().parse_args(shlex.split(command))


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_settings_page_is_current():
    script = runpy.run_path(ROOT / "scripts" / "settings_page.py")
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "Run scripts/settings_page.py."
