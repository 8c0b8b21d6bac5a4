"""Loading policies from a run folder or a file. `load` imports no module that the run names."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from paceline.backends import BackendChoice
from paceline.config import Config
from paceline.envs.names import find_function
from paceline.errors import InputError, suggest
from paceline.policy import Policy
from paceline.policy.policy import load_kernels
from paceline.provenance import untrusted
from paceline.runs.folder import Which
from paceline.runs.format import Checkpoint, Players, read_checkpoint

_ON_CPU = BackendChoice(device="cpu")


def load(
    run: str | os.PathLike[str],
    policy: str | None = None,
    *,
    checkpoint: Which = None,
    backend: str = "auto",
    device: str = "cpu",
    encoder: Any = None,
    actor: Any = None,
    critic: Any = None,
) -> Policy:
    """Load a policy from a run folder or a file, with the kernels that it acts with.

    A policy that was trained with your own torch modules needs modules of the same shape again. The saved
    weights go into copies of them.

    Args:
        run: A run folder, `RUN@CHECKPOINT`, a checkpoint file, or a file that `Policy.save` wrote.
        policy: The name of the policy, or of one of its agents. Required if several policies were trained.
        checkpoint: For a run folder: "latest", "best" or a version number. Default: the one that the run's
            final evaluation chose, which is usually the latest.
        backend: "auto", "compiled" or "torch". With "auto", the compiled one is used where possible.
        device: The device of the torch backend: "cpu", "cuda", "mps" or "auto".
        encoder: Your own encoder module, if the policy was trained with one.
        actor: Your own actor module, if the policy was trained with one.
        critic: Your own critic module, if the policy was trained with one.

    Raises:
        InputError: The run, checkpoint or policy is missing or damaged, or the modules do not fit.
    """
    settings = Config(backend=backend, device=device)
    given = {"encoder": encoder, "actor": actor, "critic": critic}
    modules = {role: module for role, module in given.items() if module is not None}
    saved = read_checkpoint(*run_and_checkpoint(run, checkpoint))
    return policy_in(saved, policy, run, BackendChoice(settings.backend, settings.device, modules))


def policy_in(saved: Checkpoint, name: str | None, run: object, choice: BackendChoice = _ON_CPU) -> Policy:
    """Return a checkpoint's policy of that name or agent, with its kernels loaded. `run` is for errors."""
    name = _pick_policy(saved, name, run)
    policy = choice.policy(saved.snapshots[name], saved.metadata(name))
    load_kernels(policy)
    return policy


@dataclass(frozen=True)
class PlayerName:
    """`RUN`, `RUN@CHECKPOINT`, `RUN#POLICY` or `RUN@CHECKPOINT#POLICY`. RUN may be a file."""

    run: str
    which: Which = None
    policy: str | None = None

    @staticmethod
    def parse(text: str) -> "PlayerName | None":
        """Parse a run's name. Returns None for `random` and for a function, such as `file.py:function`."""
        if text == "random":
            return None
        if _exists(text) and not text.endswith(".py"):
            return PlayerName(text)
        if text.endswith(".py") or (":" in text and text.rpartition(":")[2].isidentifier()):
            return None
        # A folder's own name may hold either sign, as in "C# game".
        readings = []
        for rest, policy in _splits(text, "#"):
            readings += [PlayerName(run, which, policy) for run, which in _splits(rest, "@")]
        return next((reading for reading in readings if _exists(reading.run)), readings[-1])


def _splits(text: str, sign: str) -> list[tuple[str, str | None]]:
    """Return the whole text, and then its parts around the last `sign`, if a name can follow that."""
    before, found, after = text.rpartition(sign)
    return [(text, None), (before, after)] if found and not {os.sep, "#"} & set(after) else [(text, None)]


def _exists(path: str) -> bool:
    return os.path.lexists(os.path.expanduser(path))  # noqa: PTH111 - pathlib's raises for an unknown user


def run_and_checkpoint(
    run: str | os.PathLike[str], checkpoint: Which
) -> tuple[str | os.PathLike[str], Which]:
    """Return the two parts of `RUN@CHECKPOINT`, or else the arguments as they are."""
    name = PlayerName.parse(str(run))
    if name is None or name.policy is not None or name.run == str(run):
        return run, checkpoint
    if checkpoint is not None:
        raise InputError(f"{run} names a checkpoint already, so leave out the checkpoint {checkpoint!r}.")
    return name.run, name.which


def load_named(text: str, role: str | None = None) -> Any:
    """Return the Policy, function or "random" that an opponent's name stands for.

    Of a run with several policies, it is that of the agent or policy `role`, unless the name chooses one.
    """
    if (name := PlayerName.parse(text)) is None:
        return text if text == "random" else find_function(text, "A scripted opponent")
    saved, policy = read_checkpoint(name.run, name.which), name.policy
    if policy is None and len(saved.learning) > 1:
        if role not in saved.snapshots and role not in saved.info.agent_policies:
            choices = " or ".join(f"{text}#{each}" for each in saved.learning)
            raise InputError(f"{text} has several policies, and none for {role!r}. Write {choices}.")
        policy = role
    return policy_in(saved, policy, name.run)


def load_opponent(opponent: Any, trust: bool = False) -> Any:
    """Return what a name stands for, and anything else as it is. A run gives a dict of its players."""
    if not isinstance(opponent, str | os.PathLike):
        return opponent
    text = os.fspath(opponent)
    players = read_players(text, trust)
    return load_players(players) if players else load_named(text)


def read_players(text: str, trust: bool = False) -> Players | None:
    """Return the players of the run that `text` names, by agent if they differ. None if it names no run."""
    if (name := PlayerName.parse(text)) is None:
        return None
    saved = read_checkpoint(name.run, name.which, trust)
    if name.policy:
        return {name.policy: saved.snapshots[_pick_policy(saved, name.policy, name.run)]}
    players: Players = {**saved.snapshots, **scripts_of(saved, text)}
    seats = saved.info.agent_policies
    if len(players) == 1 or not seats:
        return players
    if missing := [agent for agent, policy in seats.items() if policy not in players]:
        raise InputError(
            f"{text} used a policy from Python for {missing[0]!r}, and a run folder holds no code."
        )
    return {agent: players[policy] for agent, policy in seats.items()}


def load_players(players: Players) -> dict[str, Any]:
    """Make policies of the networks, and import the scripts. Agents that shared a player still do."""
    loaded = {
        player: load_named(player) if isinstance(player, str) else _ON_CPU.policy(player)
        for player in dict.fromkeys(players.values())
    }
    return {name: loaded[player] for name, player in players.items()}


def scripts_of(saved: Checkpoint, run: object) -> dict[str, str]:
    """Return the names of the frozen policies that have no weights, if they may be imported."""
    scripts = {name: text for name, text in saved.config.frozen.items() if name not in saved.snapshots}
    check_scripts(saved, run, scripts.values())
    return scripts


def check_scripts(saved: Checkpoint, run: object, players: Iterable[object]) -> None:
    """Raise InputError if one of these players is a script, and the run is someone else's."""
    scripts = [each for each in players if isinstance(each, str) and each != "random"]
    if scripts and not saved.info.is_own:
        raise untrusted(run, f"the script {scripts[0]}")


def _pick_policy(checkpoint: Checkpoint, name: str | None, run: object) -> str:
    snapshots, learning = checkpoint.snapshots, checkpoint.learning
    if name is None:
        if len(learning) > 1:
            raise InputError(f"{run} has several policies. Name one of {', '.join(map(repr, learning))}.")
        return next(iter(learning))
    chosen = name if name in snapshots else checkpoint.info.agent_policies.get(name)
    if chosen not in snapshots:
        raise InputError(f"{run} has no policy {name!r}.{suggest(name, snapshots)}")
    return chosen
