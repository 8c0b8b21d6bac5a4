"""Install each peer with pip in a virtual environment of its own, since their requirements conflict.

The environments are kept in `benchmarks/.peers/`, or in the folder that PACELINE_PEERS names.
"""

import os
import sys
from pathlib import Path

from benchmarks import process

_SHARED = ("psutil", "threadpoolctl")
_TORCH = "torch==2.13.0"
_SIMULATORS = ("box2d==2.3.10", "pygame-ce==2.5.8", "mujoco==4.2.0", "imageio")
_PARTICLES = ("pettingzoo==1.28.0", "mpe2==1.2.0")

REQUIREMENTS = {
    "sb3": (_TORCH, "stable-baselines3==2.9.2", "sb3-contrib==2.9.2", "gymnasium==1.4.0", *_SIMULATORS),
    "sbx": (
        _TORCH,
        "sbx-rl==0.28.0",
        "stable-baselines3==2.9.2",
        "jax==0.10.2",
        "gymnasium==1.4.0",
        *_SIMULATORS,
    ),
    "rllib": (_TORCH, "ray[rllib]==2.61.0", *_SIMULATORS, *_PARTICLES),
    "torchrl": (_TORCH, "torchrl==0.15.0", "tensordict==0.15.7", "gymnasium==1.4.0", *_PARTICLES),
    "sample-factory": (_TORCH, "sample-factory==2.1.1"),
    "rejax": ("rejax==0.1.3", "gymnax==1.1.0", "jax==0.10.2"),
    "rltools": ("rltools==2.2.1", "mkl==2025.3.1", "mkl-include==2025.3.1", "numpy"),
}


def interpreter(name: str) -> Path:
    """Return the Python that runs a contestant. A peer is installed on first use and when its pins change."""
    if name not in REQUIREMENTS:
        return Path(sys.executable)
    folder = Path(os.environ.get("PACELINE_PEERS", Path(__file__).parent / ".peers")).resolve() / name
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    requirements = (*_SHARED, *REQUIREMENTS[name])
    receipt = folder / "installed.txt"
    if not receipt.exists() or tuple(receipt.read_text().split()) != requirements:
        print(f"Installing {name} in {folder}", file=sys.stderr)
        process.measure([sys.executable, "-m", "venv", folder])
        process.measure([python, "-m", "pip", "install", *requirements], timeout_s=3600)
        receipt.write_text("\n".join(requirements))
    return python
