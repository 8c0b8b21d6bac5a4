"""paceline check"""

import argparse
from collections import defaultdict
from typing import TYPE_CHECKING

from paceline.cli.output import show_result, stdout_to_stderr
from paceline.cli.parsing import add_settings, given_config
from paceline.machine import in_bytes

if TYPE_CHECKING:
    from paceline.training.check import CheckResult

_AGENTS_NAMED = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", metavar="ENV", help="The environment, as for train.")
    parser.add_argument(
        "--config", metavar="FILE.toml", help="A settings file. The flags of train override it."
    )
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    add_settings(parser, in_help=False)


def run(arguments: argparse.Namespace) -> int:
    config = given_config(arguments)
    with stdout_to_stderr():
        from paceline.training.check import check

        result = check(arguments.env, config)
    text = "\n".join([arguments.env, *_summary(result), "", *_verdict(result)])
    show_result(text, {"env": arguments.env} | result.to_dict(), arguments.json)
    return 0 if result.ok else 1


def _summary(result: "CheckResult") -> list[str]:
    rows = [("algorithm", result.algo)] if result.algo else []
    alike = defaultdict(list)
    for agent, each in result.agents.items():
        actions = each["action_space"] + (", masked" if each.get("masked") else "")
        alike[each["policy"], each["observation_space"], actions].append(agent)
    for (policy, observations, actions), agents in alike.items():
        more = f" and {len(agents) - _AGENTS_NAMED} more" if len(agents) > _AGENTS_NAMED else ""
        rows.append(("agents", f"{', '.join(agents[:_AGENTS_NAMED])}{more} (policy {policy!r})"))
        rows += [("  observations", observations), ("  actions", actions)]
    for name, each in result.policies.items():
        rows.append(("policy", f"{name!r}: {each['parameters']:,} parameters, {each['backend']} backend"))
        rows.append(("  network", each["network"]))
    if result.memory_bytes:
        rows.append(
            ("memory", f"about {in_bytes(result.memory_bytes)} in training, besides the environments")
        )
    if play := result.random_play:
        means = f", return {play['mean_return']:.4g} on average" if play["episodes"] else ""
        rows.append(("random play", f"{play['episodes']:,} episodes in {play['steps']:,} steps{means}"))
        rows.append(("speed", f"{result.steps_per_s:,.0f} steps/s in the environment alone"))
    return [f"  {name:<16}{text}" for name, text in rows]


def _verdict(result: "CheckResult") -> list[str]:
    lines = [f"{finding.level}: {finding.message}" for finding in result.findings]
    if not result.ok:
        return [*lines, "Training would fail. Fix the error and check again."]
    return [*lines, "Nothing found that would stop training." if lines else "No problems found."]
