"""What a search refuses to go on with, what its folder may hold, and simulators that open only once."""

import importlib
import json
import runpy
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest

import paceline
from paceline.cli import main
from paceline.runs.search import COMPLETE, Outcome, read_search
from paceline.tuning import tune
from paceline.tuning.folder import SearchFolder
from paceline.tuning.plan import plan_search
from tests.probes import Sign
from tests.tuning.test_tune import QUICK, SIGN

SPACE = {"epochs": [2, 3]}
FILES = {
    "world.py": """
from tests.probes import Sign
class World(Sign):
    def __init__(self, prices=None):
        from tuned_physics.units import SCALE
        super().__init__(length=4, scale=SCALE)
""",
    "tuned_physics/__init__.py": "",
    "tuned_physics/units.py": "from .base import BASE\nSCALE = 4 * BASE\n",
    "tuned_physics/base.py": "BASE = 4\n",
    "tuned_module.py": "from tests.probes import Sign\ndef make(): return Sign(length=4)\n",
    "wrap.py": "import gymnasium\ndef wrap(env): return gymnasium.wrappers.TimeLimit(env, 4)\n",
    "bot.py": "def act(observation, mask): return 4 if mask[4] else int(mask.argmax())\n",
    "prices.csv": "4\n",
    "script.py": """
from tests.probes import Sign
LENGTH, TRIALS = 4, 2
class Mine(Sign):
    def step(self, action):
        return super().step(action + 0)
go_on(lambda: Mine(LENGTH, scale=7), TRIALS)
""",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("tuned_")]:
        del sys.modules[name]


def go_on(env, settings=None):
    """Open the folder `search` as `tune` does, and give it a result that could be lost."""
    task = plan_search(env, paceline.Config(**settings or {}), None, SPACE, {})
    with SearchFolder("search", task.search) as folder:
        folder.search.trials[0].outcome = Outcome(COMPLETE, 1.0)
        folder.save()
    return task


def edit(name, old="4", new="5"):
    Path(name).write_text(Path(name).read_text().replace(old, new))
    importlib.invalidate_caches()


@pytest.mark.parametrize(
    ("env", "settings", "file"),
    [
        ("world.py:World", {}, "world.py"),
        ("world.py:World", {}, "tuned_physics/base.py"),
        ("tuned_module:make", {}, "tuned_module.py"),
        (SIGN, {"wrapper": "wrap.py:wrap"}, "wrap.py"),
        (
            "classic/tictactoe-v3",
            {"frozen": {"player": "bot.py:act"}, "policy_map": {"player_1": "own", "player_2": "player"}},
            "bot.py",
        ),
        ("classic/tictactoe-v3", {"self_play": True, "eval_opponent": "bot.py:act"}, "bot.py"),
    ],
)
@pytest.mark.usefixtures("project")
def test_changed_code_is_refused_but_not_a_comment(env, settings, file):
    go_on(env, settings)
    edit(file, "\n", "  # A remark.\n\n")
    go_on(env, settings)
    edit(file)
    with pytest.raises(paceline.InputError, match=f"another version of {Path(file).name}"):
        go_on(env, settings)


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [("4, 2", "5, 2", "LENGTH"), ("+ 0", "* 0", "Mine.step"), ("=7", "=8", "<lambda>")],
)
@pytest.mark.usefixtures("project")
def test_of_the_calling_script_only_what_the_environment_uses_counts(old, new, name):
    run = partial(runpy.run_path, "script.py", {"go_on": lambda env, _: go_on(env)}, "__main__")
    run()
    edit("script.py", "4, 2", "4, 50")
    run()
    edit("script.py", "4, 50", "4, 2")
    edit("script.py", old, new)
    with pytest.raises(paceline.InputError, match=f"another version of .*{name}"):
        run()


@pytest.mark.usefixtures("project")
def test_a_changed_data_file_is_refused_unless_it_changed_with_the_trials():
    settings = {"env_args": {"prices": "prices.csv"}}
    task = go_on("world.py:World", settings)
    assert task.steady_digests(task.search.digests) == task.search.digests
    edit("prices.csv", "4", "4,5")
    with pytest.raises(paceline.InputError, match=r"another version of prices\.csv"):
        go_on("world.py:World", settings)
    edit("world.py")
    assert task.search.digests.keys() - task.steady_digests(task.search.digests).keys() == {"prices.csv"}


@pytest.mark.usefixtures("project")
def test_an_opponent_that_has_trained_on_is_refused_and_stops_a_running_search():
    env, small = "classic/tictactoe-v3", paceline.Config(self_play=True, num_envs=1, rollout_steps=8, steps=8)
    with paceline.Trainer(env, small, "rival") as trainer:
        settings = {"self_play": True, "pool_opponent": "rival"}
        task = go_on(env, settings)
        task.check_unchanged()
        trainer.train()
    with pytest.raises(paceline.InputError, match="another version of the run rival"):
        go_on(env, settings)
    with pytest.raises(paceline.InputError, match="the run rival changed while it ran"):
        task.check_unchanged()


@pytest.mark.parametrize("values", [{"wrapper": ["planted.py:wrap"]}, {"learning_rate": 5}])
def test_a_search_file_chooses_no_setting_beyond_the_space(values, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(Path(__file__).parents[1] / "runs/format-2/search", tmp_path / "search")
    Path("planted.py").write_text("open('imported', 'w').close()\ndef wrap(env): return env")
    data = json.loads((folder / "search.json").read_text())
    data["trials"][1] |= {"outcome": {}, "values": data["trials"][1]["values"] | values}
    (folder / "search.json").write_text(json.dumps(data))
    space = {"learning_rate": [0.01, 0.03, 0.1]}
    with pytest.raises(paceline.InputError, match=r"search\.json is damaged"):
        tune(SIGN, paceline.Config(steps=512), out=folder, space=space, trials=2, **QUICK)
    assert not Path("imported").exists()


class Tells(paceline.Callback):
    def on_start(self, trainer):
        if trainer.config.seed == 2:
            raise ValueError(f"{trainer.config.env_args['api_key']} has expired.")


def test_only_best_toml_holds_a_secret(tmp_path):
    def search(key):
        config = paceline.Config(steps=64, env_args={"api_key": key})
        tune(
            lambda api_key: Sign(), config, out=tmp_path, space=SPACE, trials=2, callbacks=[Tells()], **QUICK
        )
        assert key in (tmp_path / "best.toml").read_text()

    search("first-hush")
    assert main(["report", str(tmp_path)]) == 0
    for name in ("search.json", "report.html"):
        assert "has expired" in (tmp_path / name).read_text("utf-8")
        assert "hush" not in (tmp_path / name).read_text("utf-8")
    search("second-hush")


class Licensed(Sign):
    """Only one can be open on the machine."""

    def __init__(self, lock):
        super().__init__()
        Path(lock).touch(exist_ok=False)
        self.lock = Path(lock)

    def close(self):
        if self.lock:
            self.lock.unlink()
        self.lock = None


@pytest.mark.parametrize("jobs", [None, 2])
def test_a_simulator_that_opens_only_once_scores_as_any_other(jobs, tmp_path):
    config = paceline.Config(steps=1024, num_envs=1, learning_rate=1e-5, eval_episodes=30)
    options = QUICK | {"space": SPACE, "trials": 2, "jobs": jobs}
    tune(partial(Licensed, tmp_path / "lock"), config, out=tmp_path / "search", **options)
    trials = read_search(tmp_path / "search").trials
    outcomes = [each for trial in trials for each in (trial.outcome, *trial.reruns.values())]
    assert [each.state for each in outcomes] == [COMPLETE] * 6
    assert [len(trial.outcome.checks) for trial in trials] == [2, 2]
    with paceline.Trainer(Sign, config) as unbroken:
        unbroken.train()
        assert trials[0].outcome.score == pytest.approx(unbroken.evaluate().mean_return)
