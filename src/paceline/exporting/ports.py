"""The names and shapes of an exported file's inputs and outputs."""

from dataclasses import dataclass

from paceline.policy import Snapshot
from paceline.spaces import MASK_KEY, Codec, Part

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Ports:
    observations: dict[str, Part]
    presence: dict[str, str]
    """For each list of entities, the input that holds 1 for each entity that is there."""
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
            ("action_mean", (action.num_continuous,), True),
            ("action_std", (action.num_continuous,), True),
            ("value", (), critic),
            ("critic_state_out", (memory,), critic),
        )
        extras = frozenset(inputs | outputs)
        taken = {"", *extras, *(codec.role for codec in (observation, action) if not codec.nested)}
        observations, actions = _named(observation, taken), _named(action, taken)
        presence, shapes = {}, Shapes()
        for name, part in observations.items():
            shapes[name] = (part.capacity, *part.entity_shape) if part.capacity else part.shape
            if part.capacity:
                presence[name] = _free_name(f"{name}_mask", observation, taken)
                shapes[presence[name]] = (part.capacity,)
        return Ports(
            observations,
            presence,
            actions,
            shapes | inputs,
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
        name = _free_name(name, codec, taken)
        if all(part.shape):
            parts[name] = part
    return parts


def _free_name(name: str, codec: Codec, taken: set[str]) -> str:
    while name in taken:
        name = f"{codec.role}.{name}"
    taken.add(name)
    return name
