"""Generated cases are the same in every run, and are not timed: the first call may compile a kernel."""

import os

from hypothesis import HealthCheck, settings

from paceline import jit

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Else onnxruntime reports to Microsoft once it is imported.
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "offline"}

jit._Announcer.announced = True  # Else its notice lands in the log of whichever test compiles first.

settings.register_profile(
    "paceline", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("paceline")
