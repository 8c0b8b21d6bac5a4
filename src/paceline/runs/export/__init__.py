"""A policy as one ONNX file: raw observations in, the environment's actions out."""

import logging
import os
from pathlib import Path

from paceline.errors import InputError, import_extra
from paceline.policy.policy import Policy
from paceline.runs.checkpoint import write_atomically

_OTHER_FORMATS = {
    *(".tflite", ".pb", ".h5", ".keras", ".pt", ".pth", ".ckpt", ".safetensors", ".npz", ".pkl", ".zip"),
    *(".mlmodel", ".mlpackage", ".engine", ".json", ".c", ".cpp", ".h", ".cs", ".gd", ".js", ".mjs", ".py"),
}


def export(policy: Policy, path: str | os.PathLike[str], *, critic: bool = False) -> None:
    """Write a policy as an ONNX file, with the output `value` too if `critic`.

    A file that is at `path` already is replaced only once the new one has acted like the policy.
    """
    target = Path(path)
    if target.is_dir():
        raise InputError(f"{target} is a folder. Name a file, such as {target / 'policy.onnx'}.")
    if target.suffix.lower() in _OTHER_FORMATS:
        raise InputError(
            f"Export writes ONNX, and cannot write {target.suffix}. Name a file that ends in .onnx."
        )
    if target.suffix.lower() != ".onnx":
        logging.getLogger("paceline").warning(f"{target} will hold ONNX, whatever its name says.")
    content = to_onnx(policy, critic=critic)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(target, content)
    except OSError as error:
        raise InputError(f"{target} cannot be written: {error.strerror}.") from error


def to_onnx(policy: Policy, *, critic: bool = False) -> bytes:
    """The file's content, which has been run in onnxruntime against the policy."""
    if not isinstance(policy, Policy):
        raise InputError(f"Export takes a policy, such as paceline.load(run) gives, not {policy!r:.80}.")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Else onnxruntime reports its use to Microsoft.
    building = import_extra("paceline.runs.export.building", "onnx", "Export")
    checking = import_extra("paceline.runs.export.checking", "onnx", "Export")
    content = building.build(policy._network, critic).SerializeToString()
    checking.check(content, policy._network, critic)
    return content
