"""paceline resume"""

import argparse

import paceline
from paceline.cli import serve
from paceline.cli.output import stdout_to_stderr
from paceline.cli.parsing import add_settings, add_trust_argument, given_settings
from paceline.cli.train import train_and_report
from paceline.config.settings import Tag, tagged


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="The run folder, or a folder of seeds.")
    parser.add_argument("--env", metavar="ENV", help="The environment, if it has moved or came from Python.")
    parser.add_argument("--json", action="store_true", help="Print the last metrics as JSON.")
    add_trust_argument(parser)
    add_settings(parser, tagged(Tag.RESUMABLE))
    serve.add_server_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from paceline.runs.folder import RunFolder

    changes, folder = given_settings(arguments), RunFolder(arguments.run)
    if folder.exists and not folder.about().get("env") and "serve" in folder.newest_intact()[0]:
        serve.resume(arguments, changes)
        return
    serve.refuse_server_arguments(arguments)
    if (runs := folder.runs()) != [folder]:
        from paceline.cli.seeds import train_seeds

        train_seeds(runs, arguments.env, changes, arguments.json, arguments.trust)
        return
    with stdout_to_stderr():
        trainer = paceline.Trainer.resume(
            arguments.run, arguments.env, progress=True, trust=arguments.trust, **changes
        )
    train_and_report(trainer, arguments.json)
