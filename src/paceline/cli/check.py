"""paceline check"""

import argparse
from collections import defaultdict
from typing import TYPE_CHECKING

from paceline.cli.output import others_to_stderr, show, show_json
from paceline.cli.parsing import add_settings, given_settings
from paceline.config import Config
from paceline.machine import in_bytes

if TYPE_CHECKING:
    from paceline.training.check import Checkup

_SETTINGS = (
    *("algo", "seed", "env_args", "vector", "horizon", "frame_stack"),
    *("num_envs", "rollout_steps", "minibatch_size", "workers", "eval_every"),
    *("hidden", "activation", "recurrent", "recurrent_size", "backend", "device"),
    *("sharing", "policy_map", "frozen", "roster", "agent_identity", "self_play"),
)
_AGENTS_NAMED = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", metavar="ENV", help="The environment, as for train.")
    parser.add_argument("--config", metavar="FILE.toml", help="Settings. Flags go on top of them.")
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    add_settings(parser, _SETTINGS)


def run(arguments: argparse.Namespace) -> int:
    config = Config(**given_settings(arguments))
    with others_to_stderr():
        from paceline.training.check import check

        checkup = check(arguments.env, config)
    if arguments.json:
        show_json({"env": arguments.env} | checkup.to_dict())
    else:
        show("\n".join([arguments.env, *_facts(checkup), "", *_verdict(checkup)]))
    return 0 if checkup.ok else 1


def _facts(checkup: "Checkup") -> list[str]:
    rows, alike = [("algorithm", checkup.algo)] if checkup.algo else [], defaultdict(list)
    for agent, each in checkup.agents.items():
        actions = each["action_space"] + (", masked" if each.get("masked") else "")
        alike[each["policy"], each["observation_space"], actions].append(agent)
    for (policy, observations, actions), agents in alike.items():
        more = f" and {len(agents) - _AGENTS_NAMED} more" if len(agents) > _AGENTS_NAMED else ""
        rows.append(("agents", f"{', '.join(agents[:_AGENTS_NAMED])}{more} (policy {policy!r})"))
        rows += [("  observations", observations), ("  actions", actions)]
    for name, each in checkup.policies.items():
        rows.append(("policy", f"{name!r}: {each['parameters']:,} parameters, {each['backend']} back end"))
        rows.append(("  network", each["network"]))
    if checkup.memory_bytes:
        rows.append(
            ("memory", f"about {in_bytes(checkup.memory_bytes)} in training, besides the environments")
        )
    if play := checkup.random_play:
        means = f", return {play['mean_return']:.4g} on average" if play["episodes"] else ""
        rows.append(("random play", f"{play['episodes']:,} episodes in {play['steps']:,} steps{means}"))
        rows.append(("speed", f"{checkup.steps_per_s:,.0f} steps/s in the environment alone"))
    return [f"  {name:<16}{text}" for name, text in rows]


def _verdict(checkup: "Checkup") -> list[str]:
    lines = [f"{finding.level}: {finding.message}" for finding in checkup.findings]
    if not checkup.ok:
        return [*lines, "Training would fail. Mend the error and check again."]
    return [*lines, "Nothing found that would stop training." if lines else "No problems found."]
