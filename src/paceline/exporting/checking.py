"""Verifies an exported graph in onnxruntime against the policy that it was made from."""

import numpy as np
import onnxruntime

from paceline.errors import InputError, PacelineError
from paceline.exporting.ports import Ports
from paceline.policy import Network, Snapshot, Statistics
from paceline.policy.actor import Request
from paceline.spaces import MASK_KEY, Array

_ROWS = 16
_ROWS_THAT_MAY_TIE = 2
_TOLERANCE = 1e-3
_GPU_TOLERANCE = 2e-2  # A GPU may multiply with 10 bits of mantissa.


def check(content: bytes, network: Network, critic: bool) -> None:
    """Raises unless every output of `building.build`'s model agrees with the network."""
    ports = Ports.of(network.snapshot, critic)
    inputs, expected = example(network, ports)
    verify(content, network, {name: inputs[name] for name in ports.inputs}, expected)


def verify(content: bytes, network: Network, inputs: dict[str, Array], expected: dict[str, Array]) -> None:
    """Raises unless each output of the model is as expected, in batches of two sizes."""
    try:
        found = _run(content, {name: array.astype(np.float32) for name, array in inputs.items()})
    except Exception as error:  # onnxruntime's errors have no common base class.
        raise _failure(network, f"onnxruntime cannot run it ({error!s:.400})") from error
    tolerance = _TOLERANCE if network.backend.device == "cpu" else _GPU_TOLERANCE
    for name in found:
        if not _agree(found[name], expected[name], tolerance):
            raise _failure(network, f"its output {name!r} differs from the policy's")


def _run(content: bytes, inputs: dict[str, Array]) -> dict[str, Array]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    batches = [
        session.run(None, {name: array[rows] for name, array in inputs.items()})
        for rows in (slice(1), slice(1, None))
    ]
    return {
        port.name: np.concatenate(each) for port, *each in zip(session.get_outputs(), *batches, strict=True)
    }


def _agree(found: Array, expected: Array, tolerance: float) -> bool:
    if found.shape != expected.shape:
        return False
    size = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0)
    if found.dtype.kind == "f":
        return np.allclose(found, expected, rtol=0, atol=tolerance * (1 + size))
    # The last bit decides a tie between two choices, and how a large integer is rounded.
    differing = ~np.isclose(found, expected, rtol=0, atol=size * 1e-5)
    return bool(differing.sum(axis=0).max() <= _ROWS_THAT_MAY_TIE)


def _failure(network: Network, problem: str) -> PacelineError:
    message = f"The ONNX graph was not written, because {problem}."
    if custom := network.snapshot.architecture.custom:
        return InputError(
            f"{message} Your {' or '.join(custom)} is traced, so it must compute with tensors alone: no "
            "branch on their values, no NumPy, and .shape[0] in place of len()."
        )
    return PacelineError(message)


def example(network: Network, ports: Ports) -> tuple[dict[str, Array], dict[str, Array]]:
    """Inputs like those that the policy was trained on, and the policy's outputs for them."""
    snapshot, generator = network.snapshot, np.random.default_rng(0)
    codec = snapshot.architecture.layout.action
    request = _request(snapshot, MASK_KEY in ports.extras, generator)
    states = _typical(snapshot.state_statistics, generator)
    outputs, memory = network.outputs(request)
    distribution = network.distribution(request.masks, outputs, memory)
    actions = codec.read_batch(network.sample(request, outputs, memory).actions)
    inputs = {
        MASK_KEY: request.masks,
        "agent_index": request.identities,
        "state_in": request.memory,
        "global_state": states,
        "critic_state_in": request.memory,
    }
    expected = {
        "state_out": memory,
        "action_log_probs": distribution.log_probs,
        "action_mean": distribution.mean,
        "action_std": distribution.std,
    }
    if "value" in ports.extras:
        predictions, expected["critic_state_out"] = network.predictions(request, states)
        expected["value"] = snapshot.return_statistics.unstandardize(predictions)
    inputs |= {name: part.view(request.observations) for name, part in ports.observations.items()}
    for name, flags in ports.presence.items():
        inputs[name], inputs[flags] = ports.observations[name].entities(request.observations)
    expected |= {name: codec.find(actions, part.path) for name, part in ports.actions.items()}
    return inputs, {name: each for name, each in expected.items() if each is not None}


def _request(snapshot: Snapshot, masked: bool, generator: np.random.Generator) -> Request:
    architecture = snapshot.architecture
    codec, action = architecture.layout.observation, architecture.layout.action
    rows = np.zeros((_ROWS, codec.width), np.float32)
    choices = codec.starts + generator.integers(np.maximum(codec.categories, 1), size=(_ROWS, codec.numbers))
    boxes = _typical(snapshot.observation_statistics, generator)
    rows[:, : codec.numbers] = np.where(codec.categories, choices, boxes)
    for part in codec.images:
        part.view(rows)[...] = generator.integers(
            part.space.low, part.space.high, (_ROWS, *part.shape), endpoint=True
        )
    for part in codec.sequences:
        part.entities(rows)[1][:] = np.arange(part.capacity) < generator.integers(
            part.capacity + 1, size=(_ROWS, 1)
        )
    masks = generator.random((_ROWS, action.logits)) < (0.5 if masked else 1)
    sizes = action.categories[action.categories > 0]
    legal = np.cumsum(sizes) - 1 - generator.integers(sizes, size=(_ROWS, len(sizes)))
    np.put_along_axis(masks, legal, True, axis=1)
    return Request(
        observations=rows,
        masks=masks,
        memory=generator.uniform(-1, 1, (_ROWS, architecture.memory_size)).astype(np.float32),
        keys=np.zeros(_ROWS, np.uint64),
        deterministic=np.ones(_ROWS, bool),
        identities=generator.integers(len(architecture.roster) or 1, size=_ROWS),
    )


def _typical(statistics: Statistics, generator: np.random.Generator) -> Array:
    noise = generator.standard_normal((_ROWS, len(statistics.mean)))
    return (statistics.mean + statistics.std * noise).astype(np.float32)
