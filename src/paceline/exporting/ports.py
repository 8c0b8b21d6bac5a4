"""The names and shapes of an exported file's inputs and outputs."""

from dataclasses import dataclass

from paceline.policy import Snapshot
from paceline.spaces import MASK_KEY, Codec, Part

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Ports:
    observations: dict[str, Part]
    actions: dict[str, Part]
    inputs: Shapes
    """Every input's shape after the batch axis, the observation's parts first. Likewise `outputs`."""
    outputs: Shapes
    extras: frozenset[str]
    """The inputs and outputs other than the parts of the observation and action. Their names are fixed."""

    @staticmethod
    def of(snapshot: Snapshot, critic: bool) -> "Ports":
        architecture = snapshot.architecture
        observation, action = architecture.layout.observation, architecture.layout.action
        memory = architecture.memory_size
        identified = architecture.actor_identity or critic
        inputs = _present(
            (MASK_KEY, (action.logits,), snapshot.masked or observation.has_mask),
            ("agent_index", (), identified and bool(architecture.roster)),
            ("state_in", (memory,), True),
            ("global_state", (architecture.state_size,), critic),
            ("critic_state_in", (memory,), critic),
        )
        outputs = _present(
            ("state_out", (memory,), True),
            ("action_log_probs", (action.logits,), True),
            ("action_mean", (action.gaussians,), True),
            ("action_std", (action.gaussians,), True),
            ("value", (), critic),
            ("critic_state_out", (memory,), critic),
        )
        extras = frozenset(inputs | outputs)
        taken = {"", *extras, *(codec.role for codec in (observation, action) if not codec.nested)}
        observations, actions = _named(observation, taken), _named(action, taken)
        return Ports(
            observations,
            actions,
            {name: part.shape for name, part in observations.items()} | inputs,
            {name: part.shape for name, part in actions.items()} | outputs,
            extras,
        )


def _present(*ports: tuple[str, tuple[int, ...], bool]) -> Shapes:
    return {name: shape for name, shape, applies in ports if applies and all(shape)}


def _named(codec: Codec, taken: set[str]) -> dict[str, Part]:
    """Name each part by its path. "observation." or "action." prefixes a Tuple's index or a taken name."""
    if not codec.nested:
        return {codec.role: codec.parts[0]}
    parts = {}
    for part in codec.parts:
        name = ".".join(map(str, part.path if isinstance(part.path[0], str) else (codec.role, *part.path)))
        while name in taken:
            name = f"{codec.role}.{name}"
        taken.add(name)
        if all(part.shape):
            parts[name] = part
    return parts
