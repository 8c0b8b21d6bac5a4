"""The syntax of each language that a policy can be exported to. All else is written once, for all of them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Language:
    """A language's syntax. Text with a `$` is a `string.Template`. The defaults suit the C family."""

    title: str
    name: Callable[[str], str] = lambda stem: ""
    """Turns the file's stem into the `$name` of `file`, `usage`, `symbol` and `random`."""
    file: str
    """All that follows the opening comment: `$body`, and the `$definitions` of its tables and functions.

    `$body` reads `observation`, `mask`, `memory` and `temperature`, and writes `memory` and `action`.
    The sizes are `$observation_size`, `$mask_size`, `$memory_size` and `$action_size`. The function
    `act` has the comment `$act_comment`, and samples at `$act_temperature` with `$act_random`.
    The function `check` plays the `$tests` rows of the tables `$test_observations` and `$test_masks` in one
    episode, and holds each action to `$test_actions` within `$test_tolerances`.
    """
    check: str = "check()"
    """How to call that."""
    usage: str
    """The example in the opening comment. `$file` is the quoted name. `$mask` and `$memory` are arguments."""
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
    """A definition outside the body that `array` needs, if any."""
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
    """Converts a whole real number to an entry of the action."""
    functions: Mapping[str, str]
    """The built-in functions: at least exp, log, sqrt, cos and floor. `code.py` defines any others."""
    random: str
    """A uniform number from 0 to 1, both included."""
    no_random: str = ""
    own_random: str = ""
    """`$act_random` if `act` takes the most likely action, and if it samples."""
    own_generator: str = ""
    """`$act_generator` if `act` samples: a definition that `own_random` needs."""
    missing: str = "$array == null"
    length: str = ""
    """The length of `$array`. A language without it gets no checks of the arguments."""
    fail: str = ""
    """A statement that ends the call with a quoted `$message`."""


def _words_of(stem: str) -> list[str]:
    """The parts of a file's name that an identifier can be made of. The first begins with a letter."""
    words = re.findall("[A-Za-z0-9]+", stem)
    return words if words and words[0][0].isalpha() else ["policy", *words]


# C99 that is also C++, as one header.

_C_FILE = """\
#ifndef PACELINE_${NAME}_H
#define PACELINE_${NAME}_H

#include <math.h>

#define ${NAME}_OBSERVATION_SIZE $observation_size
#define ${NAME}_MASK_SIZE $mask_size
#define ${NAME}_MEMORY_SIZE $memory_size
#define ${NAME}_ACTION_SIZE $action_size

$definitions

// Advances a 32-bit counter, and hashes it to a number from 0 to 1.
static inline float ${name}_random(unsigned long *rng) {
    unsigned long bits = *rng = (*rng + 0x9E3779B9UL) & 0xFFFFFFFFUL;
    bits = ((bits ^ (bits >> 16)) * 0x85EBCA6BUL) & 0xFFFFFFFFUL;
    bits = ((bits ^ (bits >> 13)) * 0xC2B2AE35UL) & 0xFFFFFFFFUL;
    return (float)((bits ^ (bits >> 16)) >> 8) / 16777216.0f;
}

// Samples an action. Start *rng at any seed. Its arrays take $array_bytes bytes of the stack.
static inline void ${name}_sample(const float *observation, const unsigned char *mask, float *memory,
        float *action, float temperature, unsigned long *rng) {
    (void)mask;
    (void)memory;

$body
}

// $act_comment
static inline void ${name}_act(const float *observation, const unsigned char *mask, float *memory,
        float *action) {
    $act_random
    ${name}_sample(observation, mask, memory, action, $act_temperature.0f, &rng);
}

// $check_comment
static inline int ${name}_check(void) {
    float memory[$memory_room], action[$action_size];
    unsigned char mask[$mask_room];
    unsigned long rng = 0;
    int wrong = 0;
    for (int i = 0; i < $memory_room; i++) memory[i] = 0;
    for (int test = 0; test < $tests; test++) {
        for (int i = 0; i < $mask_room; i++) mask[i] = (unsigned char)$test_masks[test * $mask_room + i];
        ${name}_sample($test_observations + test * $observation_size, mask, memory, action, 0.0f, &rng);
        for (int i = 0; i < $action_size; i++) {
            float error = action[i] - $test_actions[test * $action_size + i];
            wrong += !(error <= $test_tolerances[i] && -error <= $test_tolerances[i]);
        }
    }
    return wrong;
}

#endif
"""

_C_USAGE = """\
#include $file
float observation[$observation_size] = {0}, action[$action_size];$new_memory
${name}_act(observation, $mask, $memory, action);

To sample: ${name}_sample(observation, $mask, $memory, action, temperature, &rng), with unsigned long rng.
"""

C = Language(
    title="C",
    check="${name}_check()",
    no_random="unsigned long rng = 0;",
    own_random="static unsigned long rng = 0;  // To choose the seed, call the function above.",
    name=lambda stem: "_".join(_words_of(stem)),
    file=_C_FILE,
    usage=_C_USAGE,
    new_memory="float memory[$memory_size] = {0};",
    depth=0,
    null="NULL",
    symbol="${name}_$stem",
    array="float $variable[$size]",
    table="static const $type $symbol[$size] = {\n$values\n};",
    function="static inline float $symbol($parameters) { return $value; }",
    to_real="(float)$value",
    functions={name: f"{name}f" for name in ("exp", "log", "sqrt", "cos", "floor")},
    random="${name}_random(rng)",
    missing="!$array",
)


# C# 4, as one static class that needs only the namespace System.

# A class cannot have the name of one of its members, and must not hide the namespace that it uses.
_CSHARP_TAKEN = {
    "Act",
    "Sample",
    "Check",
    "ObservationSize",
    "MaskSize",
    "MemorySize",
    "ActionSize",
    "System",
}

_CSHARP_FILE = """\
// <auto-generated/>
public static class $name
{
    public const int ObservationSize = $observation_size;
    public const int MaskSize = $mask_size;
    public const int MemorySize = $memory_size;
    public const int ActionSize = $action_size;

$definitions

    // Samples an action. With an array as `action`, it fills that and allocates nothing.
    public static float[] Sample(float[] observation, bool[] mask, float[] memory, float temperature,
        System.Random random, float[] action = null)
    {
        if (random == null && temperature > 0) {
            throw new System.ArgumentNullException("random");
        }
        action = action ?? new float[ActionSize];
        if (action.Length != ActionSize) {
            throw new System.ArgumentException("action must have the length $action_size.");
        }

$body
        return action;
    }

$act_generator    // $act_comment
    public static float[] Act(float[] observation, bool[] mask = null, float[] memory = null,
        float[] action = null)
    {
        return Sample(observation, mask, memory, $act_temperature, $act_random, action);
    }

    // $check_comment
    public static int Check()
    {
        float[] observation = new float[ObservationSize], memory = new float[MemorySize];
        bool[] mask = new bool[MaskSize];
        int wrong = 0;
        for (int test = 0; test < $tests; test++) {
            System.Array.Copy($test_observations, test * ObservationSize, observation, 0, ObservationSize);
            for (int i = 0; i < mask.Length; i++) mask[i] = $test_masks[test * MaskSize + i] != 0;
            float[] action = Sample(observation, mask, memory, 0, null);
            for (int i = 0; i < ActionSize; i++) {
                float error = System.Math.Abs(action[i] - $test_actions[test * ActionSize + i]);
                wrong += error <= $test_tolerances[i] ? 0 : 1;
            }
        }
        return wrong;
    }
}
"""

_CSHARP_USAGE = """\
float[] observation = new float[$name.ObservationSize];
float[] action = new float[$name.ActionSize];$new_memory
$name.Act(observation, $mask, $memory, action);

To sample: $name.Sample(observation, $mask, $memory, temperature, random), with a System.Random.
"""


def _csharp_class_name(stem: str) -> str:
    name = "".join(word[0].upper() + word[1:] for word in _words_of(stem))
    return f"{name}Policy" if name in _CSHARP_TAKEN else name


CSHARP = Language(
    title="C#",
    check="$name.Check()",
    no_random="null",
    own_generator="    [System.ThreadStatic] static System.Random ownRandom;\n\n",
    own_random="ownRandom ?? (ownRandom = new System.Random(System.Guid.NewGuid().GetHashCode()))",
    name=_csharp_class_name,
    file=_CSHARP_FILE,
    usage=_CSHARP_USAGE,
    new_memory="float[] memory = new float[$name.MemorySize];",
    depth=1,
    array="float[] $variable = ${variable}Kept ?? (${variable}Kept = new float[$size])",
    array_definition="[System.ThreadStatic] static float[] ${variable}Kept;",
    table="static readonly $type[] $symbol = {\n$values\n};",
    function="static float $symbol($parameters) { return $value; }",
    functions={
        name: f"(float)System.Math.{name.title()}" for name in ("exp", "log", "sqrt", "cos", "floor", "tanh")
    },
    random="(float)random.NextDouble()",
    length="$array.Length",
    fail="throw new System.ArgumentException($message)",
)


# GDScript that Godot 3 and Godot 4 read alike, as a script of static functions.

_GDSCRIPT_FILE = """\
const OBSERVATION_SIZE = $observation_size
const MASK_SIZE = $mask_size
const MEMORY_SIZE = $memory_size
const ACTION_SIZE = $action_size

$definitions

static func _random(rng) -> float:
\treturn randf() if rng == null else rng.randf()

# GDScript cannot compare or multiply a bool with a number.
static func _numbers(values) -> Array:
\tvar numbers: Array = []
\tfor value in values:
\t\tnumbers.append(float(value) if typeof(value) == TYPE_BOOL else value)
\treturn numbers

# Samples an action. `rng` is a RandomNumberGenerator, or null for the global one.
# Bad arguments give an error and an empty Array.
static func sample(observation, mask = null, memory = null, temperature: float = 1.0, rng = null) -> Array:
\tif memory != null and typeof(memory) != TYPE_ARRAY:
\t\tpush_error("memory must be a plain Array.")
\t\treturn []
\tif memory != null and len(memory) == 0:
\t\tfor _entry in range(MEMORY_SIZE):
\t\t\tmemory.append(0.0)
\tif observation != null:
\t\tobservation = _numbers(observation)
\tvar action: Array = []
\taction.resize(ACTION_SIZE)

$body
\treturn action

# $act_comment
static func act(observation, mask = null, memory = null) -> Array:
\treturn sample(observation, mask, memory, $act_temperature.0)

# $check_comment
static func check() -> int:
\tvar memory: Array = []
\tvar wrong: int = 0
\tfor test in range($tests):
\t\tvar observation: Array = []
\t\tvar mask: Array = []
\t\tfor i in range(OBSERVATION_SIZE):
\t\t\tobservation.append($test_observations[test * OBSERVATION_SIZE + i])
\t\tfor i in range(MASK_SIZE):
\t\t\tmask.append($test_masks[test * MASK_SIZE + i] != 0)
\t\tvar action: Array = sample(observation, mask, memory, 0.0)
\t\tfor i in range(ACTION_SIZE):
\t\t\tif not abs(action[i] - $test_actions[test * ACTION_SIZE + i]) <= $test_tolerances[i]:
\t\t\t\twrong += 1
\treturn wrong
"""

_GDSCRIPT_USAGE = """\
const Policy = preload($file)
var observation = get_observation()$new_memory
var action = Policy.act(observation, $mask, $memory)

To sample: Policy.sample(observation, $mask, $memory, temperature).
"""

GDSCRIPT = Language(
    title="GDScript",
    file=_GDSCRIPT_FILE,
    usage=_GDSCRIPT_USAGE,
    new_memory="var memory = []",
    depth=0,
    symbol="_$stem",
    indent="\t",
    comment="#",
    statement="$text",
    loop="for $index in range($count):",
    branch="if $condition:",
    end="",
    variable="var $variable: $type = $value",
    array="var $variable: Array = []\n$variable.resize($size)",
    table="const $symbol = [\n$values\n]",
    function="static func $symbol($parameters) -> float:\n\treturn $value",
    parameter="$variable: float",
    number_suffix="",
    doubles=True,
    choice="($yes if $condition else $no)",
    both="and",
    either="or",
    negation="not ",
    to_integer="int($value)",
    whole_action="int($value)",
    functions={name: name for name in ("exp", "log", "sqrt", "cos", "floor", "tanh", "min", "max")},
    random="_random(rng)",
    length="len($array)",
    fail="push_error($message)\nreturn []",
)


# JavaScript, as an ES module.

_JAVASCRIPT_FILE = """\
export const OBSERVATION_SIZE = $observation_size;
export const MASK_SIZE = $mask_size;
export const MEMORY_SIZE = $memory_size;
export const ACTION_SIZE = $action_size;

$definitions

// Samples an action. `random` gives numbers from 0 to 1.
export function sample(observation, mask, memory, temperature = 1, random = Math.random) {
  if (Array.isArray(memory) && memory.length === 0) {
    memory.length = MEMORY_SIZE;
    memory.fill(0);
  }
  const action = new Array(ACTION_SIZE);

$body
  return action;
}

// $act_comment
export function act(observation, mask, memory) {
  return sample(observation, mask, memory, $act_temperature);
}

// $check_comment
export function check() {
  const row = (table, size, test) => table.subarray(test * size, (test + 1) * size);
  const memory = [];
  let wrong = 0;
  for (let test = 0; test < $tests; test++) {
    const observation = row($test_observations, OBSERVATION_SIZE, test);
    const action = sample(observation, row($test_masks, MASK_SIZE, test), memory, 0);
    const expected = row($test_actions, ACTION_SIZE, test);
    wrong += action.filter((value, i) => !(Math.abs(value - expected[i]) <= $test_tolerances[i])).length;
  }
  return wrong;
}
"""

_JAVASCRIPT_USAGE = """\
import * as policy from $relative_file;
const observation = new Array($observation_size).fill(0);$new_memory
const action = policy.act(observation, $mask, $memory);

To sample: policy.sample(observation, $mask, $memory, temperature).
"""

JAVASCRIPT = Language(
    title="JavaScript",
    file=_JAVASCRIPT_FILE,
    usage=_JAVASCRIPT_USAGE,
    new_memory="const memory = [];",
    depth=0,
    indent="  ",
    loop="for (let $index = 0; $index < $count; $index++) {",
    variable="let $variable = $value",
    array_definition="const $variable = new Float32Array($size);",
    table="const $symbol = new $type([\n$values\n]);",
    table_types=("Float32Array", "Int32Array"),
    function="const $symbol = ($parameters) => $value;",
    parameter="$variable",
    number_suffix="",
    to_integer="Math.trunc($value)",
    functions={name: f"Math.{name}" for name in ("exp", "log", "sqrt", "cos", "floor", "tanh", "min", "max")},
    random="random()",
    length="$array.length",
    fail="throw new RangeError($message)",
)
