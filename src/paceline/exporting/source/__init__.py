"""A policy as one file of source code that needs no library.

`program.py` writes the function once, through `Code`. A `Language` holds only syntax.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from paceline.errors import InputError
from paceline.exporting.source.code import Code, fill, quoted
from paceline.exporting.source.interface import Interface
from paceline.exporting.source.languages import CSHARP, GDSCRIPT, JAVASCRIPT, C, Language
from paceline.exporting.source.program import write_body
from paceline.exporting.source.vectors import test_vectors
from paceline.policy import Network
from paceline.provenance import stamp

LANGUAGES = {".h": C, ".js": JAVASCRIPT, ".mjs": JAVASCRIPT, ".cs": CSHARP, ".gd": GDSCRIPT}
_CHECK = "Plays a few made-up steps, and returns how many numbers differ from what Paceline computed."
_SAMPLES = "Samples an action, since training measured that this policy should."


def to_source(
    network: Network, language: Language, path: Path, origin: Mapping[str, Any], wrappers: Sequence[str]
) -> bytes:
    """The content of the source file for `path`. Its functions or its class are named after that file."""
    if subject := network.snapshot.architecture.torch_only:
        raise InputError(f"{language.title} cannot hold {subject}. Export this policy as .onnx.")
    interface = Interface(network.snapshot)
    name = language.name(path.stem)
    code = Code(language, name)
    write_body(code, network, interface)
    facts = {f"{array}_size": size for array, size in interface.sizes.items()} | {"name": name}
    vectors = test_vectors(network, interface)
    tables = {f"test_{kind}": code.table(f"test_{kind}", values) for kind, values in vectors.items()}
    facts |= {f"{array}_room": max(size, 1) for array, size in interface.sizes.items()}
    samples = network.snapshot.stochastic
    has_memory = bool(interface.sizes["memory"])
    new_memory = f"\n{fill(language.new_memory, **facts)}  {language.comment} Once for each episode."
    usage = fill(
        language.usage,
        **facts,
        file=quoted(path.name),
        relative_file=quoted(f"./{path.name}"),
        mask="mask" if interface.needs_mask else language.null,
        memory="memory" if has_memory else language.null,
        new_memory=new_memory if has_memory else "",
    )
    lines = [
        f"Version {network.snapshot.version} of a policy, with its normalisation inside.",
        *(f"{name}: {quoted(value)}" for name, value in origin.items()),
        *(f"It was trained inside the wrapper {quoted(name)}, which is not in here." for name in wrappers),
        "",
        *interface.describe(language.null),
        "",
        *usage.splitlines(),
        "A temperature of 1 samples as in training, and 0 takes the most likely action.",
        f"To test it on your target, call {fill(language.check, name=name)}. It returns 0 if all is well.",
    ]
    comment = "".join(f"{language.comment} {line}".rstrip() + "\n" for line in lines)
    rest = fill(
        language.file,
        **facts,
        **tables,
        tests=len(vectors["actions"]),
        check_comment=_CHECK,
        NAME=name.upper(),
        act_comment=_SAMPLES if samples else "Takes the most likely action.",
        act_temperature=int(samples),
        act_random=language.own_random if samples else language.no_random,
        act_generator=language.own_generator if samples else "",
        array_bytes=4 * code.array_numbers,
        definitions=code.definitions,
        body=code.body,
    )
    content = f"{comment}\n{rest}".encode("ascii")
    return f"{language.comment} {stamp('export', content)}\n".encode() + content
