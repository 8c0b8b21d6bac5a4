"""A policy as one ONNX file: raw observations in, the environment's actions out."""

import os
from pathlib import Path

from paceline.errors import InputError, import_extra, logger
from paceline.policy import Policy, network_of
from paceline.serialization import write_atomically

_OTHER_FORMATS = {
    *(".tflite", ".pb", ".h5", ".keras", ".pt", ".pth", ".ckpt", ".safetensors", ".npz", ".pkl", ".zip"),
    *(".mlmodel", ".mlpackage", ".engine", ".json", ".c", ".cpp", ".h", ".cs", ".gd", ".js", ".mjs", ".py"),
}


def export(policy: Policy, path: str | os.PathLike[str], *, critic: bool = False) -> None:
    """Export a policy as an ONNX file. Needs the `onnx` extra.

    The graph is first run in onnxruntime, and is written only if its outputs match the policy's.

    Args:
        policy: The policy, from `paceline.load` or `Trainer.policy`.
        path: The file to write, normally ending in `.onnx`. An existing file is replaced.
        critic: Also export the critic, as the output `value`.

    Raises:
        InputError: The path cannot be written or names another format, the extra is missing, or your own
            module cannot be traced.
        PacelineError: The graph's outputs differ from the policy's.
    """
    target = Path(path)
    if target.is_dir():
        raise InputError(f"{target} is a folder. Name a file, such as {target / 'policy.onnx'}.")
    if target.suffix.lower() in _OTHER_FORMATS:
        raise InputError(
            f"Export writes ONNX, and cannot write {target.suffix}. Name a file that ends in .onnx."
        )
    if target.suffix.lower() != ".onnx":
        logger.warning(f"{target} will hold ONNX, whatever its name says.")
    content = to_onnx(policy, critic=critic)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(target, content)
    except OSError as error:
        raise InputError(f"{target} cannot be written: {error.strerror}.") from error


def to_onnx(policy: Policy, *, critic: bool = False) -> bytes:
    """The content of the ONNX file, verified against the policy in onnxruntime."""
    if not isinstance(policy, Policy):
        raise InputError(f"Export takes a policy, such as paceline.load(run) gives, not {policy!r:.80}.")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Else onnxruntime reports its use to Microsoft.
    building = import_extra("paceline.exporting.building", "onnx", "Export")
    checking = import_extra("paceline.exporting.checking", "onnx", "Export")
    content = building.build(network_of(policy), critic).SerializeToString()
    checking.check(content, network_of(policy), critic)
    return content
