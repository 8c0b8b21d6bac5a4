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


def python(*arguments, cwd):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_readmes_python_solves_cartpole(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    action, mean_return = python("-c", code, cwd=tmp_path).split()
    assert action in ("0", "1")
    assert float(mean_return) >= 475


def test_the_python_of_the_page_on_compiled_environments_learns(tmp_path):
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/compiled-envs.md").read_text("utf-8"), re.DOTALL
    )
    (tmp_path / "page.py").write_text("\n".join(blocks), "utf-8")
    ported, original, nim = python("page.py", cwd=tmp_path).splitlines()
    assert min(float(ported), float(original)) > -4.5  # Random play gets about -18.
    assert nim == "With 7 matches it takes 3"


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_gets_its_result_from_any_folder_and_leaves_nothing(example, tmp_path):
    output = python(example, cwd=tmp_path)
    if example.stem in OUTPUTS:
        assert re.search(OUTPUTS[example.stem], output), output
    else:
        pattern, least = SCORES[example.stem]
        (scores,) = re.findall(pattern, output)
        assert min(map(float, scores.split(","))) >= least, output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.toml")), ids=lambda path: path.stem)
def test_a_shipped_config_changes_the_defaults(path):
    assert paceline.Config(**paceline.config.read_settings(path)) != paceline.Config()


def test_every_command_in_the_manual_parses():
    text = "\n".join(page.read_text("utf-8") for page in PAGES).replace("\\\n", " ")
    commands = re.findall(r"^paceline (\w+ [^#&|>\n]*)", text, re.MULTILINE)
    assert len(commands) > 10
    for command in commands:
        if not re.search(r"[\[…]", command):  # Not a synopsis.
            build_parser().parse_args(shlex.split(command))


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_settings_page_is_current():
    script = runpy.run_path(ROOT / "scripts" / "settings_page.py")
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "Run scripts/settings_page.py."
