// Answers the calls in calls.txt, as engines.py describes. cases.h has the policies and their table.
#include <stdio.h>
#include <stdlib.h>

typedef struct {
    void (*act)(const float *, const unsigned char *, float *, float *);
    void (*sample)(const float *, const unsigned char *, float *, float *, float, unsigned long *);
    int (*check)(void);
    int memory_size, action_size;
} Case;

#include "cases.h"

static FILE *calls;

static float next(void) {
    float value;
    if (fscanf(calls, "%f", &value) != 1) exit(1);
    return value;
}

// Every array is on the heap at its exact size, so that the address sanitizer sees any step outside it.
static float *floats(int count) { return count > 0 ? (float *)calloc((size_t)count, sizeof(float)) : NULL; }

int main(void) {
    float *memory = NULL;
    unsigned long rng = 1;
    int index;
    for (size_t i = 0; i < sizeof CASES / sizeof *CASES; i++) printf("check %d\n", CASES[i].check());
    calls = fopen("calls.txt", "r");
    while (fscanf(calls, "%d", &index) == 1) {
        const Case *policy = &CASES[index];
        if (next() > 0) {
            free(memory);
            memory = floats(policy->memory_size);
        }
        float temperature = next(), *action = floats(policy->action_size);
        int size = (int)next();
        float *observation = floats(size);
        for (int i = 0; i < size; i++) observation[i] = next();
        size = (int)next();
        unsigned char *mask = size > 0 ? (unsigned char *)malloc((size_t)size) : NULL;
        for (int i = 0; i < size; i++) mask[i] = next() > 0;
        if (temperature > 0) policy->sample(observation, mask, memory, action, temperature, &rng);
        else policy->act(observation, mask, memory, action);
        printf("action");
        for (int i = 0; i < policy->action_size; i++) printf(" %.9g", (double)action[i]);
        printf("\n");
        free(observation), free(mask), free(action);
    }
    free(memory);
    return fclose(calls);
}
