"""C99 that is also C++, as one header."""

from paceline.exporting.source.language import Language, words_of

_FILE = """\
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

#endif
"""

_USAGE = """\
#include $file
float observation[$observation_size] = {0}, action[$action_size];$new_memory
${name}_act(observation, $mask, $memory, action);

To sample: ${name}_sample(observation, $mask, $memory, action, temperature, &rng), with unsigned long rng.
"""

C = Language(
    title="C",
    no_random="unsigned long rng = 0;",
    own_random="static unsigned long rng = 0;  // To choose the seed, call the function above.",
    name=lambda stem: "_".join(words_of(stem)),
    file=_FILE,
    usage=_USAGE,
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
