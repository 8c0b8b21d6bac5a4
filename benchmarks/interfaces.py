"""The rate of work through each interface that users call. `features` compares them.

Each function takes a `Size`, does its work once to load the kernels, and returns the units that it then did
in a second. The unit is an environment step, unless its docstring names another.
"""

import contextlib
import io
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np

import paceline
from benchmarks.contestants.paceline import Laps
from benchmarks.drift import CompiledDrift, Drift
from benchmarks.stopwatch import Stopwatch
from paceline.cli import main

_PPO_STEPS, _OFF_POLICY_STEPS = 2_000_000, 300_000  # The budgets that the defaults follow.
_WHOLE_RUN_STEPS = 200_000


@dataclass(frozen=True)
class Size:
    sensors: int
    num_envs: int
    hidden: tuple[int, ...]
    agents: int
    seconds: float = 1.0
    """The least time that is measured."""

    def env(self, kind: str = "compiled", box: bool = False) -> Callable[[], object]:
        """Return a factory. The kinds but the first two are further forms of those."""
        compiled, python = (partial(each, self.sensors, box) for each in (CompiledDrift, Drift))
        return {
            "compiled": compiled,
            "python": python,
            "counted": lambda: gymnasium.wrappers.RecordEpisodeStatistics(compiled()),
            "keys": partial(python, keys=True),
            "goals": partial(python, goals=True),
            "agents": partial(_spread, self.agents),
        }[kind]

    def config(self, **settings: object) -> paceline.Config:
        own = {"steps": _PPO_STEPS, "num_envs": self.num_envs, "hidden": self.hidden}
        if settings.get("algo") in ("sac", "dqn"):
            own |= {"steps": _OFF_POLICY_STEPS, "learning_starts": 1}
        return paceline.Config(**{"seed": 0, "final_eval": False} | own | settings)


SIZES = {"small": Size(6, 8, (64, 64), 2), "large": Size(160, 64, (192, 192), 8)}


def _spread(agents: int) -> object:
    from paceline.envs.builtin.spread import Spread

    return Spread(N=agents)


def _rate(size: Size, work: Callable[[], int]) -> float:
    """`work` returns how many units it did."""
    stopwatch, done = Stopwatch(size.seconds), 0
    while not stopwatch.done:
        done += work()
        stopwatch.lap(done)
    return stopwatch.result()["steps_per_s"]


def _calls(size: Size, call: Callable[[], object], units: int = 1, together: int = 1) -> float:
    def work() -> int:
        for _ in range(together):
            call()
        return together * units

    return _rate(size, work)


def _env_for(size: Size, kind: str, settings: dict) -> Callable[[], object]:
    return size.env(kind, box=settings.get("algo") == "sac")


@contextlib.contextmanager
def _trained(size: Size, kind: str, **settings: object) -> Iterator[paceline.Trainer]:
    """Yield a trainer that has saved a very short run."""
    config = size.config(**{"steps": 2 * size.num_envs, "rollout_steps": 2, "workers": 0} | settings)
    with (
        tempfile.TemporaryDirectory() as folder,
        paceline.Trainer(_env_for(size, kind, settings), config, Path(folder, "run")) as trainer,
    ):
        trainer.train()
        yield trainer


def _policy(size: Size, kind: str, **settings: object) -> paceline.Policy:
    with _trained(size, kind, **settings) as trainer:
        return trainer.policy(latest=True)


def bare(size: Size, kind: str = "python") -> float:
    """The simulator alone, on one core."""
    env = size.env(kind)()
    actions = [env.action_space.sample() for _ in range(150)]

    def episode() -> int:
        env.reset(seed=0)
        for action in actions:
            env.step(action)
        return len(actions)

    return _rate(size, episode)


def trainer(
    size: Size, kind: str = "compiled", saves: bool = False, dataset: bool = False, **settings: object
) -> float:
    stopwatch, env = Stopwatch(size.seconds), _env_for(size, kind, settings)
    with tempfile.TemporaryDirectory() as folder:
        out, episodes = Path(folder, "run") if saves else None, _episodes(env) if dataset else None
        with paceline.Trainer(
            env, size.config(**settings), out, dataset=episodes, callbacks=[Laps(stopwatch)]
        ) as run:
            run.train()
    return stopwatch.result()["steps_per_s"]


def _episodes(env: Callable[[], object]) -> list[paceline.Trajectory]:
    fields = ("observations", "actions", "rewards", "ending", "final_observation")
    with paceline.Sampler(env, "random", num_envs=8) as sampler:
        segments = sampler.collect(episodes=10)
    return [paceline.Trajectory(**{name: getattr(each, name) for name in fields}) for each in segments]


def sampler(size: Size, kind: str = "compiled", **settings: object) -> float:
    policy, env = _policy(size, kind, **settings), _env_for(size, kind, settings)
    with paceline.Sampler(env, policy, num_envs=size.num_envs) as own:
        return _rate(size, lambda: own.collect(steps=256).env_steps)


def async_sampler(size: Size, kind: str = "compiled") -> float:
    own = paceline.Sampler(size.env(kind), _policy(size, kind), num_envs=size.num_envs)
    with paceline.AsyncSampler(own, 256) as background:
        return _rate(size, lambda: sum(background.get().env_steps for _ in range(size.num_envs)))


def learner(size: Size, kind: str = "compiled", **settings: object) -> float:
    """A `Sampler` and a `Learner` in turn."""
    factory = _env_for(size, kind, settings)
    env = factory()
    with (
        paceline.Learner(env.observation_space, env.action_space, size.config(**settings)) as own,
        paceline.Sampler(factory, own.policy(), num_envs=size.num_envs) as games,
    ):

        def update() -> int:
            rollout = games.collect(steps=own.config.rollout_steps)
            for segment in rollout:
                own.receive(segment)
            own.apply(own.update())
            games.set_policy(own.policy())
            return rollout.env_steps

        return _rate(size, update)


def evaluation(size: Size, kind: str = "compiled", **settings: object) -> float:
    policy, env = _policy(size, kind, **settings), _env_for(size, kind, settings)
    episodes = 100 if kind != "compiled" else 1000
    return _rate(size, lambda: round(episodes * paceline.evaluate(policy, env, episodes).mean_length))


def acting(size: Size, kind: str = "python", in_episode: bool = False, **settings: object) -> float:
    policy = _policy(size, kind, **settings)
    observation, _ = _env_for(size, kind, settings)().reset(seed=0)
    return _calls(size, partial((policy.episode() if in_episode else policy).act, observation), together=200)


def batch_acting(size: Size) -> float:
    """Counts each of 256 observations a call."""
    observations = np.zeros((256, size.sensors), np.float32)
    return _calls(size, partial(_policy(size, "python").act_batch, observations), len(observations), 10)


def served(size: Size, is_local: bool = False, **settings: object) -> float:
    """One client in this process plays, while the server trains."""
    env = _env_for(size, "python", settings)()
    spaces = {"observation": env.observation_space, "action": env.action_space}
    with paceline.Server(spaces, size.config(**settings), port=0) as server:
        training = threading.Thread(target=server.train)
        training.start()
        try:
            with paceline.Client(server.url) as client:
                return _rate(
                    size, lambda: _play(env, client.local_episode() if is_local else client.episode())
                )
        finally:
            server.stop()
            training.join()


def _play(env: gymnasium.Env, episode: object) -> int:
    observation, _ = env.reset()
    steps, reward, truncated = 0, 0.0, False
    while not truncated:
        observation, reward, _, truncated, _ = env.step(episode.step(observation, reward))
        steps += 1
    episode.end(observation, reward, terminated=False)
    return steps


def _command(*arguments: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as messages:
        if main(list(map(str, arguments))):
            raise RuntimeError(messages.getvalue())


def whole_run(size: Size, command: str | None = None) -> float:
    """A run from its set-up to its end, without the imports: by `Trainer`, `train`, or 8 runs of `tune`."""
    steps, name = _WHOLE_RUN_STEPS * 8 // max(size.num_envs // 2, 8), "benchmarks.drift:CompiledDrift"
    flags = ["--env-arg", f"sensors={size.sensors}", "--steps", steps, "--num-envs", size.num_envs]
    flags += ["--hidden", *size.hidden, "--no-final-eval"]

    def work() -> int:
        with tempfile.TemporaryDirectory() as folder:
            if command is None:
                with paceline.Trainer(size.env(), size.config(steps=steps)) as run:
                    run.train()
            elif command == "train":
                _command("train", name, *flags, "--out", Path(folder, "run"))
            else:
                (file := Path(folder, "space.toml")).write_text("learning_rate = [1e-4, 3e-4, 1e-3, 3e-3]")
                space = ["--space", file, "--finalists", 1, "--final-seeds", 2, "--no-prune"]
                _command("tune", name, *flags, "--trials", 4, *space, "--out", Path(folder, "search"))
                return 8 * steps
        return steps

    work()
    started = time.perf_counter()
    return work() / (time.perf_counter() - started)


def imitation(size: Size, from_dataset: bool = False) -> float:
    """Counts the labels. A dataset's get 10 epochs in all, and a teacher's one in each of 10 rounds."""
    env, config = size.env("python"), size.config(steps=12_000, epochs=1, eval_episodes=1)
    source = {"dataset": _episodes(env)} if from_dataset else {"teacher": lambda observation: 2}
    return _rate(size, lambda: paceline.imitate(env, config, **source).transitions)


def stored(size: Size, action: str = "load", **settings: object) -> float:
    """Counts the times that a short run is loaded, resumed, reported on, or exported to a suffix."""
    with _trained(replace(size, num_envs=8), "python", **settings) as run:
        folder = run.out
        run.close()
        work = {
            "load": partial(paceline.load, folder),
            "resume": lambda: paceline.Trainer.resume(
                folder, _env_for(size, "python", settings), steps=100
            ).close(),
            "report": partial(_command, "report", folder, "--out", folder / "report.html"),
        }.get(action, partial(paceline.export, paceline.load(folder), folder / f"policy{action}"))
        return _calls(size, work)
