"""What a target language must say about itself. All else is written once, for every language."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Language:
    """Text with a `$` is a `string.Template`. The defaults suit the languages that descend from C."""

    title: str
    name: Callable[[str], str] = lambda stem: ""
    """From the file's name without its suffix, to `$name` in `file`, `usage`, `symbol` and `random`."""
    file: str
    """All that follows the opening comment: `$body`, and the `$definitions` of its tables and functions.

    `$body` reads `observation`, `mask`, `memory` and `temperature`, and writes `memory` and `action`.
    The sizes are `$observation_size`, `$mask_size`, `$memory_size` and `$action_size`. The function
    `act` has the comment `$act_comment`, and samples at `$act_temperature` with `$act_random`.
    """
    usage: str
    """For the opening comment. `$file` is the quoted file name, and `$mask` and `$memory` are arguments."""
    new_memory: str
    """A line that declares a fresh `memory`. It stands for `$new_memory` in `usage`, if it is needed."""
    depth: int
    """The indentation of `$definitions`. That of `$body` is one more."""
    null: str = "null"
    symbol: str = "$stem"
    """The name of a table or function."""
    indent: str = "    "
    comment: str = "//"

    statement: str = "$text;"
    loop: str = "for (int $index = 0; $index < $count; $index++) {"
    branch: str = "if ($condition) {"
    end: str = "}"
    real: str = "float"
    integer: str = "int"
    variable: str = "$type $variable = $value"
    array: str = ""
    """Declares the `$size` numbers of `$variable` in the body. They are written before they are read."""
    array_definition: str = ""
    """What `array` needs among the definitions."""
    table: str
    """Defines `$symbol`, with `$size` `$values` of a `$type`."""
    table_types: tuple[str, str] = ("float", "int")
    function: str
    """Defines `$symbol`, which returns `$value` for its `$parameters`."""
    parameter: str = "float $variable"

    number_suffix: str = "f"
    doubles: bool = False
    """Whether tables are read as float64, so that a float32's shortest digits would give another number."""
    choice: str = "($condition ? $yes : $no)"
    both: str = "&&"
    either: str = "||"
    negation: str = "!"
    to_integer: str = "(int)($value)"
    to_real: str = "$value"
    whole_action: str = "$value"
    """An action's entry, from a real number that is whole."""
    functions: Mapping[str, str]
    """At least exp, log, sqrt, cos and floor. Those of `functions.py` that are missing here are defined."""
    random: str
    """A uniform number from 0 to 1, which may be either."""
    no_random: str = ""
    own_random: str = ""
    """`$act_random` if `act` takes the most likely action, and if it samples."""
    own_generator: str = ""
    """`$act_generator` if `act` samples: a definition that `own_random` needs."""
    missing: str = "$array == null"
    length: str = ""
    """Of an `$array`. A language without it gets no checks of the arguments."""
    fail: str = ""
    """A statement that ends the call with a quoted `$message`."""


def words_of(stem: str) -> list[str]:
    """The parts of a file's name that an identifier can be made of. The first begins with a letter."""
    words = re.findall("[A-Za-z0-9]+", stem)
    return words if words and words[0][0].isalpha() else ["policy", *words]
