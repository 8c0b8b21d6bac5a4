"""The report: its numbers, its grouping, and what a browser makes of it."""

import html
import json
import os
import re
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image, ImageColor

import paceline
from paceline.cli import main
from paceline.reporting import read_groups
from paceline.reporting.charts import MOST_POINTS, colour, curve_of
from paceline.runs.estimates import mean_interval
from paceline.runs.folder import RunFolder
from tests.games import Nim
from tests.probes import Probe, small, trained

HOSTILE = '<script>fetch("/stolen")</script><img src="/stolen">'

# The frame is the report as it is. The page around it only reads what the browser made of it.
VIEWER = """<link rel="icon" href="data:,"><body style="margin:0">
<iframe src="report.html" style="border:0;width:100vw;height:100vh"></iframe>
<script>onload = () => {
  const page = frames[0].document;
  document.title = JSON.stringify({
    text: page.body.innerText,
    loaders: page.querySelectorAll("script, [src], link:not([href^='data:'])").length,
    requests: frames[0].performance.getEntriesByType("resource").length,
    widths: [...page.querySelectorAll("figure")].map(each => each.querySelector(".curve").getBBox().width),
    overflows: page.documentElement.scrollWidth > frames[0].innerWidth,
  });
}</script>"""


def run_with(path, returns, **settings):
    """A real run folder, whose metrics are these returns."""
    paceline.Trainer("CartPole-v1", small(**settings), path).close()
    lines = [
        {"version": index, "env_steps": 100 * index, "elapsed_s": index / 2}
        | {"episodes": 10 * index, "episode_return": value}
        for index, value in enumerate(returns, 1)
    ]
    RunFolder(path).metrics_file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def set_times(path):
    """Let a run last ten seconds. By the clock, one that compiled kernels would dwarf the others."""
    file = RunFolder(path).metrics_file
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    for index, line in enumerate(lines, 1):
        line["elapsed_s"] = 10 * index / len(lines)
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))


def report(*runs, out):
    assert main(["report", *map(str, runs), "--out", str(out)]) == 0
    page = out.read_text("utf-8")
    assert not re.search(r"\b(nan|inf)\b", page)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def test_the_interval_is_near_the_normal_one_for_many_seeds():
    values = np.random.default_rng(1).normal(5, 2, 400)
    error = 1.96 * values.std() / 20
    assert mean_interval(values) == pytest.approx(
        [values.mean() + each for each in (0, -error, error)], abs=0.02
    )


def test_a_seed_counts_as_far_as_it_goes():
    curve = curve_of([(np.array([1, 3]), np.array([0, 4])), (np.arange(1, 5), np.full(4, 10.0))])
    assert curve.mean.tolist() == [5, 6, 7, 10]
    assert curve.complete == 3
    assert (curve.low[0], curve.high[0]) == pytest.approx((5 - 5 * 12.706, 5 + 5 * 12.706), abs=0.01)
    assert np.isnan([curve.low[3], curve.high[3]]).all()


def test_thinning_averages_and_does_not_alias():
    steps = np.arange(100 * MOST_POINTS)
    curve = curve_of([(steps, steps % 2.0)])
    assert curve.mean.tolist() == [0.5] * MOST_POINTS


def test_only_runs_of_one_label_that_differ_by_seed_alone_are_grouped(tmp_path):
    settings = {
        "a": {},
        "b": {"seed": 1, "checkpoint_every": 7},
        "again": {},
        "c": {"seed": 2, "gamma": 0.5},
        "d": {"label": "mine"},
        "e": {"label": "mine", "seed": 1},
    }
    paths = [run_with(tmp_path / name, [1], **each) for name, each in settings.items()]
    groups = read_groups([*paths, paths[0]])
    assert {group.name: [run.name for run in group.runs] for group in groups} == {
        "CartPole-v1 · gamma=0.99, adapt_discount=true (a)": ["a", "b"],
        "CartPole-v1 · gamma=0.99, adapt_discount=true (again)": ["again"],
        "CartPole-v1 · gamma=0.5, adapt_discount=false": ["c"],
        "mine": ["d", "e"],
    }


def test_scores_and_settings(tmp_path):
    for seed, last in enumerate([10, 20, 60]):
        run_with(tmp_path / f"out/seed-{seed}", [None, 1, last], seed=seed, label="three")
    other = run_with(tmp_path / "other", [5], label="one", env_args={"sutton_barto_reward": True})
    text = report(tmp_path / "out", other, out=tmp_path / "a.html")
    assert "three 3 30 [-35.72, 95.72] 300 1.5 s 200 one 1 5 100 0.5 s 200" in text
    assert "With 3 seeds, an interval holds the mean 95% of the time" in text
    assert "Those that differ. env_args.sutton_barto_reward three – one true Shared" in text


def test_seeds_that_lag_behind_are_named_and_not_scored(tmp_path):
    for seed, returns in enumerate([[0, 0, 0, 10], [0, 0, 0, 10], [0], [], [0, 40]]):
        run_with(tmp_path / f"seed-{seed}", returns, seed=seed, steps=400, target_return=30)
    text = report(tmp_path, out=tmp_path / "a.html")
    assert "CartPole-v1 3 20 [" in text
    assert re.findall(r"Not counted: (\S+) has trained for (\d+) steps", text) == [
        ("seed-2", "100"),
        ("seed-3", "0"),
    ]


def test_seeds_that_all_score_the_same_get_no_interval(tmp_path):
    for seed in range(3):
        run_with(tmp_path / f"seed-{seed}", [500], seed=seed)
    assert "CartPole-v1 3 500 100" in report(tmp_path, out=tmp_path / "a.html")


def test_runs_that_may_be_of_different_tasks_are_not_pooled(tmp_path):
    for seed, name in enumerate("ab"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "task.py").write_text("from tests.probes import Probe\n")
        trained(f"{tmp_path / name}/task.py:Probe", tmp_path / f"file-{name}", seed=seed)
        trained(partial(Probe, 3 + seed), tmp_path / f"python-{name}", seed=seed)
        trained(Probe, tmp_path / f"label-{name}", seed=seed, label="one")
        trained(Probe, tmp_path / f"folder/seed-{seed}", seed=seed)
    paths = [
        path for kind in ("file", "python", "label", "folder") for path in sorted(tmp_path.glob(f"{kind}*"))
    ]
    assert [len(group.runs) for group in read_groups(paths)] == [1, 1, 1, 1, 2, 2]


def test_one_run_shows_its_settings_and_how_it_was_evaluated(tmp_path):
    env = partial(Probe, info=lambda step: {"is_success": True, "reach": step})
    trained(env, tmp_path / "sampled", eval_every=16, eval_stochastic=True, log_info=["reach"], label="one")
    text = report(tmp_path / "sampled", out=tmp_path / "a.html")
    assert "Evaluation samples its actions" in text
    assert re.search("Evaluation one Success rate .* reach Its mean in info", text)
    assert "learning_rate" in text
    assert "<details" not in (tmp_path / "a.html").read_text("utf-8")
    trained(env, tmp_path / "plain", eval_every=16)
    text = report(tmp_path / "sampled", tmp_path / "plain", out=tmp_path / "a.html")
    assert "deterministic actions, except in one." in text


def test_time_is_weighed_by_each_updates_length(tmp_path):
    lines = [
        {"version": 1, "env_steps": 1, "elapsed_s": 1, "time_env": 1, "time_act": 0, "time_learn": 0},
        {
            "version": 2,
            "env_steps": 2,
            "elapsed_s": 10,
            "time_env": 0,
            "time_act": 1 / 3,
            "time_learn": 2 / 3,
        },
    ]
    RunFolder(run_with(tmp_path, [])).metrics_file.write_text("\n".join(map(json.dumps, lines)))
    assert "10% 30% 60%" in report(tmp_path, out=tmp_path / "a.html")


@pytest.mark.parametrize("returns", [[], [None], [0], [7, 7], [1e-300, 2e-300], [-1e30, float("nan"), 1e30]])
def test_odd_metrics_still_give_a_page(tmp_path, returns):
    folder = RunFolder(run_with(tmp_path, returns))
    with folder.metrics_file.open("a") as file:
        file.write('{"version": 9}\n{"version": 10, "env_st')
    folder.config_file.unlink()
    text = report(tmp_path, out=tmp_path / "a.html")
    assert ("No episode has ended yet" in text) == (returns in ([], [None]))


def test_a_run_in_progress(tmp_path):
    texts = []

    class Reporter(paceline.Callback):
        def on_update(self, trainer, metrics):
            texts.append(report(tmp_path, out=tmp_path / "a.html"))

    trained(Probe, tmp_path, [Reporter()])
    assert [text.split()[-1] for text in texts] == ["50%", "100%"]


def test_findings_are_shown_once_for_a_group_and_not_for_a_healthy_run(tmp_path):
    curves = [[*range(50), *[0] * 50], [*range(50), *[0] * 50], [*range(30), *[30] * 70]]
    for seed, returns in enumerate(curves):
        run_with(tmp_path / f"out/seed-{seed}", returns, seed=seed)
    text = report(tmp_path / "out", out=tmp_path / "a.html")
    assert text.count("The return fell from its best") == 1
    assert "In 2 of 3 seeds. The figures are those of seed-0." in text
    assert "Findings" not in report(tmp_path / "out/seed-2", out=tmp_path / "a.html")


def test_exploration_gradients_and_a_callbacks_metrics_are_charted(tmp_path):
    class Thermometer(paceline.Callback):
        def on_metrics(self, trainer, metrics):
            return {"temperature": metrics["version"]}

    trained("Pendulum-v1", tmp_path, [Thermometer()])
    text = report(tmp_path, out=tmp_path / "a.html")
    for title in ("Action deviation", "Saturated actions", "Critic's gradient norm", "temperature"):
        assert title in text
    assert "Entropy fraction" not in text


def test_a_long_run_gives_a_small_page(tmp_path):
    assert main(["report", str(run_with(tmp_path, np.arange(20_000.0).tolist()))]) == 0
    assert (tmp_path / "report.html").stat().st_size < 30_000


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing"], "There is no run folder"),
        (["run", "--out", "run/metrics.jsonl"], "ends in .html"),
        (["run", "--out", "run/run.json/a.html"], "Cannot write"),
    ],
)
def test_bad_input(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_with("run", [1])
    assert main(["report", *arguments]) == 2
    assert words in capsys.readouterr().err
    assert [each.name for each in tmp_path.iterdir()] == ["run"]


@pytest.fixture
def chromium(tmp_path):
    program = next(filter(None, map(shutil.which, ("chromium", "google-chrome", "chromium-browser"))), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Chromium is not on PATH.")
    flags = [
        *("--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"),
        *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    return lambda *more: subprocess.run([program, *flags, *more], capture_output=True, check=True).stdout


def test_in_a_browser_it_draws_fetches_nothing_and_shows_names_as_text(chromium, tmp_path):
    for seed in (0, 1):
        trained("CartPole-v1", tmp_path / f"out/seed-{seed}", steps=320, seed=seed, eval_every=160)
    game = partial(Nim, names=("<i>", "</svg>"))
    trained(game, tmp_path / "<script>", label=HOSTILE, log_info=("stones",))
    for run in ("out/seed-0", "out/seed-1", "<script>"):
        set_times(tmp_path / run)
    report(tmp_path / "out", tmp_path / "<script>", out=tmp_path / "report.html")
    (tmp_path / "viewer.html").write_text(VIEWER)
    requested = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requested.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, picture = f"http://127.0.0.1:{server.server_port}/viewer.html", tmp_path / "page.png"
        try:
            dom = chromium("--window-size=1200,1600", "--dump-dom", f"--screenshot={picture}", url).decode()
        finally:
            server.shutdown()

    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))
    assert requested == ["/viewer.html", "/report.html"]
    assert (seen["loaders"], seen["requests"], seen["overflows"]) == (0, 0, False)
    assert {HOSTILE, "<script>", "<i>", "</svg>"} <= set(re.split(r"\s*[\t\n]\s*", seen["text"]))
    for title in (
        "by steps",
        "by time",
        "KL",
        "Clip fraction",
        "Entropy",
        "Explained variance",
        "Lag",
        "stones",
    ):
        assert title in seen["text"]
    assert len(seen["widths"]) == 20
    assert min(seen["widths"]) > 20
    with Image.open(picture) as image:
        pixels = np.array(image.convert("RGB"), int)[:, 200:]  # Right of the legends' swatches.
    assert (abs(pixels - ImageColor.getrgb(colour(0))).max(axis=2) < 30).sum() > 500


def test_agents_that_come_and_go_add_no_columns(tmp_path):
    file = RunFolder(run_with(tmp_path, range(50))).metrics_file
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    for line in lines:
        line["agents"] = {f"bot_{line['version']}": {"episode_return": 1}}
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    (group,) = read_groups([tmp_path])
    assert group.keys == [("version",), ("env_steps",), ("elapsed_s",), ("episodes",), ("episode_return",)]


def test_a_pattern_skips_folders_that_are_not_runs(tmp_path, capsys):
    trained(Probe, tmp_path / "single")
    trained(Probe, tmp_path / "seeds/seed-1", seed=1)
    (tmp_path / "plots").mkdir()
    out = ["--out", str(tmp_path / "report.html")]
    assert main(["report", str(tmp_path / "*"), *out]) == 0
    printed = capsys.readouterr()
    assert "with 2 runs" in printed.out
    assert f"Skipping {tmp_path / 'plots'}" in printed.err
    assert main(["report", str(tmp_path / "single"), str(tmp_path / "plots"), *out]) == 2
    assert main(["report", str(tmp_path / "p*"), *out]) == 2
