"""The commands that train or prepare training: train, resume, serve, imitate, tune and check."""

import argparse
import dataclasses
import itertools
import re
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import paceline
from paceline.cli.output import quoted, require_cost_limit, say, show_result, stdout_to_stderr
from paceline.cli.parsing import (
    add_checkpoint_argument,
    add_settings,
    add_trust_argument,
    flag_of,
    given_config,
    given_settings,
)
from paceline.config import Config
from paceline.config.settings import FIELDS, Tag, decided, tagged
from paceline.config.values import checked, count, several
from paceline.errors import EnvError, InputError
from paceline.machine import in_bytes
from paceline.serving.settings import ServerSettings
from paceline.signals import sigterm_raises

if TYPE_CHECKING:
    from paceline.training.check import CheckResult

_TRAINING_FLAGS = ("out", "overwrite", "config", "init_from", "init_checkpoint", "exit_when_done", "json")
_IMITATE_RESULTS = (
    "clone_return",
    "teacher_return",
    "held_out_loss",
    "training_loss",
    "transitions",
    "clone_cost",
    "teacher_cost",
    "episodes",
)
_COLUMNS = ("observation_columns", "action_columns", "reward_column", "cost_column", "episode_column")
_TUNE_OPTIONS = ("space", "start", "trials", "jobs", "prune", "finalists", "final_seeds")
_AGENTS_NAMED = 6


def add_train_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "env",
        metavar="ENV",
        help="A Gymnasium or PettingZoo id, module:factory, file.py:factory, envpool/ID, godot/editor or "
        "godot/PATH.",
    )
    _add_run_arguments(parser)
    parser.add_argument(
        "--dataset",
        metavar="FILE.csv|MINARI_ID",
        help="For sac and dqn, earlier steps to learn from as well.",
    )
    _add_column_arguments(parser)
    parser.add_argument(
        "--seeds", metavar="N", nargs="+", help="Train these seeds in parallel, into DIR/seed-N."
    )
    add_trust_argument(parser)
    add_settings(parser)


def _add_column_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("columns of a CSV dataset").add_argument
    add(
        "--observation-columns",
        metavar="NAME",
        nargs="+",
        help="In order. Default: as --steps-csv names them.",
    )
    add("--action-columns", metavar="NAME", nargs="+", help="In order. Default: likewise.")
    add("--reward-column", metavar="NAME", help="What followed the row's action. =-NAME negates it.")
    add("--cost-column", metavar="NAME", help="The same, for --cost-limit.")
    add("--episode-column", metavar="NAME", help="A new episode begins wherever it changes.")


def _dataset(arguments: argparse.Namespace) -> Any:
    columns = {name: value for name in _COLUMNS if (value := getattr(arguments, name)) is not None}
    if columns and not arguments.dataset:
        raise InputError(f"--{next(iter(columns)).replace('_', '-')} needs --dataset FILE.csv.")
    return paceline.CsvLog(arguments.dataset, **columns) if columns else arguments.dataset


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", help="The run folder. Default: a new one under runs/.")
    parser.add_argument("--overwrite", action="store_true", help="Replace the run that is in that folder.")
    parser.add_argument("--config", metavar="FILE.toml", help="A settings file. Flags override it.")
    _add_parent_arguments(parser)
    parser.add_argument("--json", action="store_true", help="Print the last metrics as JSON.")


def _add_parent_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--init-from", metavar="RUN|FILE", help="Start from its network, weights and statistics.")
    add("--init-checkpoint", metavar="latest|best|N", help="Which checkpoint of that run, as for eval.")


def _parent_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return --init-from and --init-checkpoint as arguments of `Trainer`, if they were given."""
    given = {"init_from": arguments.init_from, "init_checkpoint": arguments.init_checkpoint}
    return {name: value for name, value in given.items() if value is not None}


def run_train(arguments: argparse.Namespace) -> None:
    config = given_config(arguments)
    out = _out_folder(arguments, arguments.env)
    options = {"overwrite": arguments.overwrite, "trust": arguments.trust, **_parent_options(arguments)}
    options["dataset"] = _dataset(arguments)
    if arguments.seeds:
        _run_seeds(arguments, config, Path(out).expanduser(), options)
        return
    with stdout_to_stderr():
        from paceline.runs.folder import RunFolder

        if RunFolder(out).seed_runs():
            raise InputError(f"{out} holds runs of several seeds. Add --seeds, or choose another folder.")
        trainer = paceline.Trainer(arguments.env, config, out, progress=True, **options)
    _train_and_report(trainer, arguments.json)


def _run_seeds(arguments: argparse.Namespace, config: Config, out: Path, options: dict[str, Any]) -> None:
    seeds = checked("--seeds", several(count(0)), arguments.seeds)
    if "seed" in arguments:
        raise InputError("Give --seed or --seeds, not both.")
    if len(set(seeds)) < len(seeds):
        raise InputError(f"--seeds names a seed twice: {' '.join(arguments.seeds)}.")
    from paceline.cli.seeds import create_seeds, train_seeds

    train_seeds(
        create_seeds(arguments.env, config, seeds, out, **options), None, {}, arguments.json, trust=True
    )


def _out_folder(arguments: argparse.Namespace, env: str) -> str | Path:
    """Return the run folder: --out, or else a new folder named after the environment."""
    if arguments.out:
        return arguments.out
    if arguments.overwrite:
        say("--overwrite has no effect without --out: the run gets a new folder.")
    name = re.sub(r"[^\w.-]+", "-", re.split(r"[/\\]", env)[-1].replace(".py:", "-")).strip("-.") or "run"
    candidates = (Path("runs", name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    return next(path for path in candidates if not path.exists())


def _train_and_report(trainer: "paceline.Trainer", as_json: bool) -> None:
    steps_before = trainer.env_steps
    run = quoted(trainer.out)
    try:
        with trainer, stdout_to_stderr():
            metrics = trainer.train()
    except (KeyboardInterrupt, SystemExit):
        say(f"Stopped and saved at {trainer.env_steps:,} steps. To resume: paceline resume {run}")
        raise
    except EnvError:
        say(f"Saved at {trainer.env_steps:,} steps. To resume: paceline resume {run}")
        raise
    if trainer.env_steps == steps_before >= trainer.config.steps:
        text = f"{trainer.out} has finished its {steps_before:,} steps. To train it further, raise --steps."
    else:
        text = f"Saved to {trainer.out} after {trainer.env_steps:,} steps. To try it: paceline eval {run}"
    final = {"final_evaluation": trainer.final_evaluation} if trainer.final_evaluation else {}
    show_result(text, {"run": str(trainer.out)} | metrics | final, as_json)
    require_cost_limit(trainer)


def add_resume_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="The run folder, or a folder of seeds.")
    parser.add_argument("--env", metavar="ENV", help="The environment, if it has moved or came from Python.")
    parser.add_argument("--json", action="store_true", help="Print the last metrics as JSON.")
    add_trust_argument(parser)
    add_settings(parser, tagged(Tag.RESUMABLE))
    _add_server_arguments(parser)


def run_resume(arguments: argparse.Namespace) -> None:
    from paceline.runs.folder import RunFolder

    changes = given_settings(arguments)
    folder = RunFolder(arguments.run)
    if folder.exists and not folder.about().get("env") and "serve" in folder.newest_intact()[0]:
        _resume_server(arguments, changes)
        return
    _refuse_server_arguments(arguments)
    if (runs := folder.runs()) != [folder]:
        from paceline.cli.seeds import train_seeds

        train_seeds(runs, arguments.env, changes, arguments.json, arguments.trust)
        return
    with stdout_to_stderr():
        trainer = paceline.Trainer.resume(
            arguments.run, arguments.env, progress=True, trust=arguments.trust, **changes
        )
    _train_and_report(trainer, arguments.json)


def add_serve_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run",
        metavar="RUN",
        nargs="?",
        help="A run, RUN@CHECKPOINT or policy file to serve, not train.",
    )
    add_checkpoint_argument(parser)
    parser.add_argument("--watch", action="store_true", help="Load each new checkpoint of RUN.")
    parser.add_argument("--spaces", metavar="FILE.json", help="Train on simulators with these spaces.")
    _add_run_arguments(parser)
    _add_server_arguments(parser)
    add_settings(parser)


def _add_server_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--exit-when-done", action="store_true", help="Stop serving when training ends.")
    add_settings(parser, of=ServerSettings)


def run_serve(arguments: argparse.Namespace) -> None:
    settings = given_settings(arguments, ServerSettings)
    _check_serve_mode(arguments)
    if arguments.spaces:
        out = _out_folder(arguments, Path(arguments.spaces).stem)
        options = {"overwrite": arguments.overwrite, "progress": True, **_parent_options(arguments)}
        _train_server(
            paceline.Server(arguments.spaces, given_config(arguments), out, **options, **settings),
            arguments,
        )
    else:
        options = {"checkpoint": arguments.checkpoint, "watch": arguments.watch}
        server = paceline.Server.load(arguments.run, **options, **settings)
        with sigterm_raises(), server:
            say(f"Serving version {server.version} of {arguments.run} at {server.url}")
            server.wait()


def _resume_server(arguments: argparse.Namespace, changes: dict[str, Any]) -> None:
    if arguments.env:
        raise InputError(f"{arguments.run} was trained by paceline serve, so --env does not apply.")
    settings = given_settings(arguments, ServerSettings)
    _train_server(
        paceline.Server.resume(arguments.run, progress=True, trust=arguments.trust, **changes, **settings),
        arguments,
    )


def _refuse_server_arguments(arguments: argparse.Namespace) -> None:
    if flags := _given_flags(arguments, ServerSettings, "exit_when_done"):
        raise InputError(f"{flags[0]} is only for runs trained by paceline serve, not for {arguments.run}.")


def _check_serve_mode(arguments: argparse.Namespace) -> None:
    if bool(arguments.spaces) == bool(arguments.run):
        raise InputError("Give either --spaces FILE.json, to train, or a RUN, to serve its policies.")
    if arguments.spaces and (arguments.watch or arguments.checkpoint is not None):
        raise InputError("--watch and --checkpoint need a RUN, and cannot be combined with --spaces.")
    if arguments.run and (flags := _given_flags(arguments, Config, *_TRAINING_FLAGS)):
        raise InputError(
            f"{flags[0]} is for training, and serve RUN does not train. Use paceline resume RUN."
        )


def _given_flags(
    arguments: argparse.Namespace, settings_class: type[Config | ServerSettings], *others: str
) -> list[str]:
    """Return the flags that were given, among those of the class's fields and `others`."""
    flags = [flag_of(field) for field in dataclasses.fields(settings_class) if field.name in arguments]
    return flags + [f"--{name.replace('_', '-')}" for name in others if getattr(arguments, name)]


def _train_server(server: "paceline.Server", arguments: argparse.Namespace) -> None:
    with sigterm_raises(), server:
        try:
            say(f"Training {server.out} from version {server.version} at {server.url}")
            metrics = server.train()
        except (KeyboardInterrupt, SystemExit):
            command = f"paceline resume {quoted(server.out)}"
            say(f"Stopped and saved at {server.env_steps:,} steps. To resume: {command}")
            raise
        text = f"Saved to {server.out} after {server.env_steps:,} steps."
        show_result(text, {"run": str(server.out)} | metrics, arguments.json)
        if not arguments.exit_when_done:
            say(f"Training is over. Serving version {server.version} until Ctrl-C.")
            server.wait()


def add_imitate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", metavar="ENV", help="The environment, as for train.")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--teacher",
        metavar="FILE.py:FUNCTION|RUN",
        help="A function from an observation to an action, or a run. It labels --steps, 50k by default.",
    )
    source.add_argument("--dataset", metavar="FILE.csv|MINARI_ID", help="A log, or a Minari dataset.")
    _add_column_arguments(parser)
    add_trust_argument(parser)
    parser.add_argument("--out", metavar="DIR", help="The run folder. Default: a new one under runs/.")
    parser.add_argument("--overwrite", action="store_true", help="Replace the run that is in that folder.")
    parser.add_argument("--config", metavar="FILE.toml", help="A settings file. Flags override it.")
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    add_settings(parser, tagged(Tag.IMITATION))


def run_imitate(arguments: argparse.Namespace) -> None:
    config = given_config(arguments)
    out = _out_folder(arguments, arguments.env)
    with stdout_to_stderr():
        from paceline.envs.names import find_function
        from paceline.runs.loading import PlayerName

        teacher = arguments.teacher
        if teacher and not ((name := PlayerName.parse(teacher)) and Path(name.run).expanduser().exists()):
            teacher = find_function(teacher, "A teacher that is no run")
        options = {"dataset": _dataset(arguments), "overwrite": arguments.overwrite, "trust": arguments.trust}
        result = paceline.imitate(arguments.env, config, out, teacher=teacher, **options)
    held_out = "unknown" if result.held_out_loss is None else f"{result.held_out_loss:.3g}"
    train = ["paceline", "train", arguments.env, "--init-from", out, *_flags_to_repeat(config)]
    text = (
        f"{_clone_scores(result, 'teacher' if teacher else 'dataset')}\n"
        f"Held-out loss {held_out}, training loss {result.training_loss:.3g}, "
        f"from {result.transitions:,} transitions.\n"
        f"Saved to {out}. To improve it: {' '.join(map(quoted, train))}"
    )
    show_result(
        text, {"run": str(out)} | {name: getattr(result, name) for name in _IMITATE_RESULTS}, arguments.json
    )


def _clone_scores(result: "paceline.Imitation", source: str) -> str:
    if result.clone_return is None:
        return "The clone has not been played."
    sentences = []
    for what, own, theirs in (
        ("return", result.clone_return, result.teacher_return),
        ("cost", result.clone_cost, result.teacher_cost),
    ):
        if own is not None:
            beside = "" if theirs is None else f", and the {source}'s is {theirs:.6g}"
            sentences.append(f"The clone's {what} is {own:.6g}{beside}.")
    return " ".join([*sentences, f"That is from {result.episodes} episodes."])


def _flags_to_repeat(config: Config) -> list[str]:
    """Return the flags that `--init-from` does not bring: how the environment is opened, and who plays it."""
    flags = []
    if not config.compile_env:
        flags.append("--no-compile-env")
    if config.sharing != "auto":
        flags += ["--sharing", config.sharing]
    for agent, policy in config.policy_map.items():
        flags += ["--policy-map", f"{agent}={policy}"]
    if config.roster:
        flags += ["--roster", *config.roster]
    return flags


def add_tune_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A setting that you give stays fixed in every trial. --steps is per trial (default: 1M)."
    parser.add_argument("env", metavar="ENV", help="The environment, as for paceline train.")
    add = parser.add_argument
    add("--out", metavar="DIR", required=True, help="The search's folder. The same command continues it.")
    add("--trials", metavar="N", help="Trials in all. Default: 50, or no limit with --max-seconds.")
    add("--max-seconds", metavar="X", dest="search_seconds", help="Time for the whole search.")
    add("--space", metavar="FILE.toml", help="What to search. Default: a space for the task's kind.")
    add("--config", metavar="FILE.toml", help="Settings that stay fixed. Flags override it.")
    add("--start", metavar="FILE.toml", help="Settings for the first trial, which may still be searched.")
    add("--jobs", metavar="N", help="Trials that run at once. Default: one per core; 1 with --num-envs 1.")
    add(
        "--prune",
        action=argparse.BooleanOptionalAction,
        help="Stop weak trials early. Default: on, without a cost limit.",
    )
    add("--finalists", metavar="N", help="Best trials that are run again, beside the first. Default: 3.")
    add("--final-seeds", metavar="N", help="Fresh seeds for each finalist. Default: 4.")
    _add_parent_arguments(parser)
    add_trust_argument(parser)
    add("--json", action="store_true", help="Print the result as JSON.")
    add_settings(parser, FIELDS.keys() - {"max_seconds"})


def run_tune(arguments: argparse.Namespace) -> None:
    config = given_config(arguments)
    config = config.replace(**decided(config))  # All settings of a run's config.toml stay fixed too.
    options = {name: value for name in _TUNE_OPTIONS if (value := getattr(arguments, name)) is not None}
    try:
        with stdout_to_stderr():
            from paceline.tuning import tune

            result = tune(
                arguments.env,
                config,
                out=arguments.out,
                max_seconds=arguments.search_seconds,
                progress=True,
                trust=arguments.trust,
                **options,
                **_parent_options(arguments),
            )
    except (KeyboardInterrupt, SystemExit):
        say("Stopped. The finished trials are saved, and the same command continues the search.")
        raise
    best = result.out / "best.toml"
    train = f"paceline train {quoted(arguments.env)} --config {quoted(best)}"
    for name, value in _parent_options(arguments).items():
        train += f" --{name.replace('_', '-')} {quoted(value)}"
    if arguments.trust:
        train += " --trust"
    text = (
        f"{result.summary}\n"
        f"To train with trial {result.trial}'s settings: {train}\n"
        f"To see all trials: paceline report {quoted(result.out)}"
    )
    data = {"search": str(result.out), "config": str(best), "trial": result.trial}
    show_result(text, data | {"improved": result.improved, "summary": result.summary}, arguments.json)


def add_check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", metavar="ENV", help="The environment, as for train.")
    parser.add_argument(
        "--config", metavar="FILE.toml", help="A settings file. The flags of train override it."
    )
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    add_settings(parser, in_help=False)


def run_check(arguments: argparse.Namespace) -> int:
    config = given_config(arguments)
    with stdout_to_stderr():
        from paceline.training.check import check

        result = check(arguments.env, config)
    text = "\n".join([arguments.env, *_check_summary(result), "", *_check_verdict(result)])
    show_result(text, {"env": arguments.env} | result.to_dict(), arguments.json)
    return 0 if result.ok else 1


def _check_summary(result: "CheckResult") -> list[str]:
    rows = [("algorithm", result.algo)] if result.algo else []
    alike = defaultdict(list)
    for agent, facts in result.agents.items():
        actions = facts["action_space"] + (", masked" if facts.get("masked") else "")
        alike[facts["policy"], facts["observation_space"], actions].append(agent)
    for (policy, observations, actions), agents in alike.items():
        more = f" and {len(agents) - _AGENTS_NAMED} more" if len(agents) > _AGENTS_NAMED else ""
        rows.append(("agents", f"{', '.join(agents[:_AGENTS_NAMED])}{more} (policy {policy!r})"))
        rows += [("  observations", observations), ("  actions", actions)]
    for name, facts in result.policies.items():
        rows.append(("policy", f"{name!r}: {facts['parameters']:,} parameters, {facts['backend']} backend"))
        rows.append(("  network", facts["network"]))
    if result.memory_bytes:
        rows.append(
            ("memory", f"about {in_bytes(result.memory_bytes)} in training, besides the environments")
        )
    if play := result.random_play:
        means = f", return {play['mean_return']:.4g} on average" if play["episodes"] else ""
        rows.append(("random play", f"{play['episodes']:,} episodes in {play['steps']:,} steps{means}"))
        rows.append(("speed", f"{result.steps_per_s:,.0f} steps/s in the environment alone"))
    if result.advice:
        rows.append(("suggestion", result.advice))
    return [f"  {name:<16}{text}" for name, text in rows]


def _check_verdict(result: "CheckResult") -> list[str]:
    lines = [f"{finding.level}: {finding.message}" for finding in result.findings]
    if not result.ok:
        return [*lines, "Training would fail. Fix the error and check again."]
    return [*lines, "Nothing found that would stop training." if lines else "No problems found."]
