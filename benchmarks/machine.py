"""What a figure depends on besides the code: the hardware, the packages and the BLAS kernel."""

import os
import platform
from importlib import metadata
from pathlib import Path

import psutil
import threadpoolctl

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

_PACKAGES = (
    *("paceline", "stable-baselines3", "sbx-rl", "ray", "torchrl", "sample-factory"),
    *("rejax", "gymnax", "rltools", "mkl"),
    *("numba", "torch", "jax", "numpy", "gymnasium", "mujoco", "box2d", "pettingzoo", "mpe2"),
)


def hardware() -> dict:
    return {
        "cpu": _cpu_name(),
        "cores": CORES,
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    }


def software() -> dict:
    """Describe the calling process. Call it after the work, when the libraries are loaded."""
    installed = {package.name.lower().replace("_", "-"): package for package in metadata.distributions()}
    kernels = {
        f"{pool['internal_api']} {pool['version']} ({pool.get('architecture', 'default')} kernel)"
        for pool in threadpoolctl.threadpool_info()
        if pool["user_api"] == "blas"
    }
    return {
        "versions": {name: installed[name].version for name in _PACKAGES if name in installed},
        "blas": sorted(kernels),
    }


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
