"""paceline eval"""

import argparse
from functools import partial
from pathlib import Path
from statistics import fmean, pvariance
from typing import Any

from paceline.cli.output import say, show_result, stdout_to_stderr
from paceline.cli.parsing import add_checkpoint_argument, add_settings, given_settings
from paceline.config.values import checked, count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="The run folder, or a folder of seeds.")
    parser.add_argument("--env", metavar="ENV", help="Evaluate in this environment instead of the run's.")
    parser.add_argument("--episodes", metavar="N", default=10, help="Number of episodes. Default: 10.")
    add_checkpoint_argument(parser)
    parser.add_argument("--stochastic", action="store_true", help="Sample actions. Default: deterministic.")
    parser.add_argument("--opponent", metavar="random|RUN", help="Play each side in turn and count wins.")
    parser.add_argument("--video", metavar="FILE.gif", help="Record the first episode.")
    parser.add_argument("--render", action="store_true", help="Show the episodes as they are played.")
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    add_settings(parser, ("seed", "env_args", "wrapper", "horizon"))


def run(arguments: argparse.Namespace) -> None:
    with stdout_to_stderr():
        from paceline.runs.folder import RunFolder

        folder = RunFolder(arguments.run)
        runs = folder.runs()
        results = {each.path.name: _evaluate(each.path, arguments, each is runs[0]) for each in runs}
    result = results[folder.path.name] if runs == [folder] else _over_seeds(results)
    show_result(_as_text(result), result, arguments.json)


def _evaluate(path: Path, arguments: argparse.Namespace, first: bool) -> dict[str, Any]:
    from paceline.evaluation import video
    from paceline.evaluation.saved_run import SavedRun

    saved, settings = SavedRun.open(path, arguments.checkpoint), given_settings(arguments)
    episodes = checked("--episodes", count(), arguments.episodes)
    env_factory = saved.env_factory(
        arguments.env, settings.pop("env_args", None), settings.pop("wrapper", None)
    )
    settings.update(deterministic=not arguments.stochastic, opponent=arguments.opponent)
    if arguments.video and first:
        play_one = partial(saved.evaluate, episodes=1, **settings)
        frames = video.record(env_factory, Path(arguments.video).expanduser(), play_one)
        say(f"Wrote {arguments.video}: {frames:,} frames of {path}.")
    env_factory = video.on_screen(env_factory) if arguments.render else env_factory
    return saved.evaluate(env_factory, episodes, **settings).to_dict()


def _over_seeds(results: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Combine the results of all seeds. Each has played the same number of episodes."""
    runs = list(results.values())

    def merged(parts: list[dict[str, Any]]) -> dict[str, float]:
        means = [part["mean_return"] for part in parts]
        variance = fmean(part["std_return"] ** 2 for part in parts) + pvariance(means)
        return {"mean_return": fmean(means), "std_return": variance**0.5}

    total: dict[str, Any] = merged(runs) | {"mean_length": fmean(run["mean_length"] for run in runs)}
    total["returns"] = [each for run in runs for each in run["returns"]]
    for name in ("episodes", "wins", "draws", "losses"):
        if name in runs[0]:
            total[name] = sum(run[name] for run in runs)
    for kind in ("policies", "agents"):
        names = dict.fromkeys(name for run in runs for name in run[kind])
        total[kind] = {name: merged([run[kind][name] for run in runs if name in run[kind]]) for name in names}
    return total | {"runs": results}


def _as_text(result: dict[str, Any]) -> str:
    lines = [
        f"Mean return {result['mean_return']:.6g}, standard deviation {result['std_return']:.3g}, "
        f"over {result['episodes']} episodes of {result['mean_length']:.6g} steps on average."
    ]
    if "wins" in result:
        lines.append(f"{result['wins']} wins, {result['draws']} draws, {result['losses']} losses.")
    for kind, entries in (("policy", result["policies"]), ("agent", result["agents"])):
        if len(entries) > 1:
            lines += [f"  {kind} {name}: {each['mean_return']:.6g}" for name, each in entries.items()]
    lines += [f"  {name}: {each['mean_return']:.6g}" for name, each in result.get("runs", {}).items()]
    return "\n".join(lines)
