"""JavaScript, as an ES module."""

from paceline.exporting.source.language import Language

_FILE = """\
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
"""

_USAGE = """\
import * as policy from $relative_file;
const observation = new Array($observation_size).fill(0);$new_memory
const action = policy.act(observation, $mask, $memory);

To sample: policy.sample(observation, $mask, $memory, temperature).
"""

JAVASCRIPT = Language(
    title="JavaScript",
    file=_FILE,
    usage=_USAGE,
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
