"""GDScript that Godot 3 and Godot 4 read alike, as a script of static functions."""

from paceline.exporting.source.language import Language

_FILE = """\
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
"""

_USAGE = """\
const Policy = preload($file)
var observation = get_observation()$new_memory
var action = Policy.act(observation, $mask, $memory)

To sample: Policy.sample(observation, $mask, $memory, temperature).
"""

GDSCRIPT = Language(
    title="GDScript",
    file=_FILE,
    usage=_USAGE,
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
