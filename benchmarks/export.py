"""Time one action of a 64x64 CartPole policy, exported as C and as ONNX.

The C header is compiled with `cc -O2` (or $CC) and no other flag, and called from C. The ONNX file runs in
onnxruntime from Python, on one thread, which is its fastest for one row, and is asked only for `action`. Both
go in turn through the same 1,000 observations, one at a time, and must choose the same actions.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import paceline
from benchmarks import options, process, report

_OBSERVATIONS = 1000
_C, _ONNX = "C", "onnxruntime from Python"
_PROGRAM = """\
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "policy.h"

static float observations[COUNT][POLICY_OBSERVATION_SIZE], actions[COUNT];
// Called through this pointer, the policy cannot be merged into the loop or left out.
static void (*volatile act)(const float *, const unsigned char *, float *, float *) = policy_act;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

int main(int count, char **arguments) {
    if (count != 2 || fread(observations, sizeof observations, 1, stdin) != 1) return 1;
    double calls = 0, start = now();
    do {
        for (int row = 0; row < COUNT; row++) act(observations[row], NULL, NULL, &actions[row]);
        calls += COUNT;
    } while (now() - start < atof(arguments[1]));
    printf("%f", 1e6 * (now() - start) / calls);
    for (int row = 0; row < COUNT; row++) printf(" %.0f", actions[row]);
    return 0;
}
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_seconds(parser)
    options.add_repeats(parser, default=3)


def run(args: argparse.Namespace) -> list[dict]:
    compiler = os.environ.get("CC", "cc")
    if not shutil.which(compiler):
        raise process.RunError(f"There is no C compiler {compiler!r}. Install one, or name yours in CC.")
    observations = np.random.default_rng(0).uniform(-0.2, 0.2, (_OBSERVATIONS, 4)).astype(np.float32)
    runs = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _prepare(folder, compiler)
        for repeat in range(1, args.repeats + 1):
            c_us, c_actions = _time_c(folder, observations, args.seconds)
            onnx_us, onnx_actions = _time_onnx(folder, observations, args.seconds)
            if np.mean(c_actions == onnx_actions) < 0.995:  # Rounding decides a near tie.
                raise process.RunError("The C header and the ONNX file choose different actions.")
            print(f"[{repeat}/{args.repeats}] {c_us:.2f} µs and {onnx_us:.2f} µs", file=sys.stderr)
            runs += [{"contestant": _C, "action_us": c_us}, {"contestant": _ONNX, "action_us": onnx_us}]
    own = {name: report.select(runs, contestant=name) for name in (_C, _ONNX)}
    rows = [
        [name, report.cell(each, "action_us", ".2f"), report.ratio(own[_ONNX], each, "action_us")]
        for name, each in own.items()
    ]
    report.print_table("One action of a 64x64 policy.", ["", "µs", "speed over onnxruntime"], rows)
    return runs


def _prepare(folder: Path, compiler: str) -> None:
    with paceline.Trainer("CartPole-v1", paceline.Config(steps=4096, workers=0, hidden=(64, 64))) as trainer:
        trainer.train()
        for file in ("policy.h", "policy.onnx"):
            paceline.export(trainer.policy(), folder / file)
    (folder / "timing.c").write_text(_PROGRAM)
    process.measure(
        [compiler, "-O2", f"-DCOUNT={_OBSERVATIONS}", "timing.c", "-o", "timing", "-lm"], cwd=folder
    )


def _time_c(folder: Path, observations: np.ndarray, seconds: float) -> tuple[float, np.ndarray]:
    output = subprocess.check_output([folder / "timing", str(seconds)], input=observations.tobytes())
    microseconds, *actions = map(float, output.split())
    return microseconds, np.array(actions)


def _time_onnx(folder: Path, observations: np.ndarray, seconds: float) -> tuple[float, np.ndarray]:
    import onnxruntime  # Only now, since export has turned its telemetry off.

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "policy.onnx", settings, ["CPUExecutionProvider"])
    names, feeds = ["action"], [{"observation": row[np.newaxis]} for row in observations]
    actions = np.ravel([session.run(names, feed) for feed in feeds])
    calls, start = 0, time.perf_counter()
    while not calls or time.perf_counter() - start < seconds:
        for feed in feeds:
            session.run(names, feed)
        calls += len(feeds)
    return 1e6 * (time.perf_counter() - start) / calls, actions
