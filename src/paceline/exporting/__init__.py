"""A policy as one file of ONNX or source code: raw observations in, the environment's actions out."""

import os
from pathlib import Path
from types import ModuleType
from typing import Any

from paceline.errors import InputError, import_extra, logger
from paceline.exporting.source import LANGUAGES, to_source
from paceline.policy import Policy, metadata_of, network_of
from paceline.policy.policy import acting
from paceline.provenance import OutputKind, has_stamp, output_file
from paceline.sharing import masked

# Suffixes that get ONNX. Unity reads a model from a .bytes file.
_ONNX_SUFFIXES = (".onnx", ".bytes", ".bin", "")
_OTHER_FORMATS = {
    *(".tflite", ".pb", ".h5", ".keras", ".pt", ".pth", ".ckpt", ".safetensors", ".npz", ".pkl", ".zip"),
    *(".mlmodel", ".mlpackage", ".engine", ".json", ".c", ".cpp", ".hpp", ".ts", ".py"),
}
_ONNX_PRODUCER = b"\x12\x08paceline"  # It follows the first two bytes of a model that Paceline wrote.


def export(
    policy: Policy,
    path: str | os.PathLike[str],
    *,
    critic: bool = False,
    deterministic: bool | None = None,
    overwrite: bool = False,
) -> None:
    """Export a policy as ONNX or as source code, by the file's suffix.

    `.h` is C, `.js` and `.mjs` JavaScript, `.cs` C# and `.gd` GDScript. `.onnx` needs the `onnx` extra: the
    graph is first run in onnxruntime, and is written only if its outputs match the policy's. `.bytes`,
    `.bin` and no suffix also get ONNX, with a warning.

    Args:
        policy: The policy, from `paceline.load` or `Trainer.policy`.
        path: The file to write. An earlier export there is replaced.
        critic: Also export the critic, as the output `value`. Only ONNX can hold it.
        deterministic: Whether the file takes the most likely actions, or samples. Default: the policy's way.
        overwrite: Also replace a file that Paceline did not write, or that has been edited since.

    Raises:
        InputError: The path cannot be written or names another format, the extra is missing, the format
            cannot hold the network, or your own module cannot be traced.
        PacelineError: The graph's outputs differ from the policy's.
    """
    write_policy(policy, Path(path), None, deterministic, critic=critic, overwrite=overwrite)


def write_policy(
    policy: Policy,
    path: Path,
    target: str | None = None,
    deterministic: bool | None = None,
    *,
    critic: bool = False,
    overwrite: bool = False,
) -> str:
    """Write the file, and return the name of its format.

    `target` is "onnx", "godot-rl" or "godot-rl-logits", or None to go by the suffix.
    """
    _check_is_policy(policy)
    metadata_of(policy).check_may_ship()
    policy = acting(policy, deterministic)
    path = path.expanduser()
    if language := LANGUAGES.get(path.suffix.lower()):
        if target or critic:
            option = f"The target {target}" if target else "The critic"
            raise InputError(f"{option} needs an .onnx file, but {path} would hold {language.title}.")
        title = language.title
        content = to_source(network_of(policy), language, path, _origin(policy), _wrappers(policy))
    else:
        if not target:
            _check_onnx_suffix(path)
        title = "ONNX"
        if target in (None, "onnx"):
            content = to_onnx(policy, critic=critic)
        else:
            content = _to_godot_rl(policy, critic, reads_logits=target == "godot-rl-logits")
    with output_file(path, overwrite, OutputKind(_is_export)) as file:
        file.write(content)
    if wrappers := _wrappers(policy):
        logger.warning(
            f"The policy was trained inside {', '.join(wrappers)}. {path} holds no wrapper, so the program "
            "that runs it must do the same to observations and actions."
        )
    return title


def to_onnx(policy: Policy, *, critic: bool = False) -> bytes:
    """Return the content of the ONNX file, verified against the policy in onnxruntime."""
    _check_is_policy(policy)
    onnx_model = _onnx_module("onnx_model")
    network = network_of(policy)
    wrappers = _wrappers(policy)
    content = onnx_model.build(network, critic, wrappers, samples=False).SerializeToString()
    onnx_model.check(content, network, critic)
    if policy.deterministic:
        return content
    return onnx_model.build(network, critic, wrappers, samples=True).SerializeToString()


def _to_godot_rl(policy: Policy, critic: bool, reads_logits: bool) -> bytes:
    if critic:
        raise InputError("The target godot-rl has no output for the critic.")
    return _onnx_module("godot_rl").to_godot_rl(policy, reads_logits)


def _check_is_policy(policy: object) -> None:
    if not isinstance(policy, Policy):
        raise InputError(f"Export takes a policy, such as paceline.load(run) gives, not {policy!r:.80}.")


def _origin(policy: Policy) -> dict[str, Any]:
    """Return what is known of where the policy was trained, masked for sharing."""
    metadata = metadata_of(policy)
    config = metadata.config
    facts = {
        "run": metadata.run,
        "label": config.label,
        "environment": metadata.env,
        "arguments": config.env_args,
    }
    return masked({name: value for name, value in facts.items() if value})


def _wrappers(policy: Policy) -> list[str]:
    """Return the names of the wrappers that the policy was trained inside, masked for sharing."""
    return masked(metadata_of(policy).config.wrapper)


def _onnx_module(name: str) -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Else onnxruntime reports its use to Microsoft.
    return import_extra(f"paceline.exporting.{name}", "onnx", "Export to ONNX")


def _check_onnx_suffix(path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix not in _ONNX_SUFFIXES:
        hint = (
            ""
            if suffix in _OTHER_FORMATS
            else " For ONNX under this name, use the command with --target onnx."
        )
        known = ", ".join(LANGUAGES)
        raise InputError(f"Export cannot write {path.suffix}. Name a file ending in {known} or .onnx.{hint}")
    if suffix != ".onnx":
        logger.warning(f"{path} will hold ONNX, whatever its name says.")


def _is_export(path: Path) -> bool:
    """Return True if the file is unedited exported source code, or an ONNX model from Paceline."""
    content = path.read_bytes()
    return has_stamp("export", content) or content[2:].startswith(_ONNX_PRODUCER)
