"""Who runs which workload, and with which setting.

A setting is the keyword arguments of the contestant's `train`, whose module gives the reason for it. These
come from short trials on two cores. `python -m benchmarks peer-settings` shows whether others are faster on a
machine.
"""

from dataclasses import dataclass, field

from benchmarks.machine import CORES
from benchmarks.workloads import COMPILED_IDS, WORKLOADS


@dataclass(frozen=True)
class Contestant:
    label: str
    module: str
    """Its module in `benchmarks.contestants`."""
    settings: dict[str, dict]
    """The setting for each workload that it runs."""
    alternatives: dict[str, tuple] = field(default_factory=dict)
    """The values that `peer-settings` tries for each part of a setting."""
    time_share: float = 1.0
    """The part of `--seconds` that it is timed for."""


_SINGLE_AGENT = [name for name, workload in WORKLOADS.items() if not workload.multi_agent]
_MANY_ENVS = [name for name, workload in WORKLOADS.items() if workload.num_envs > 1]
_COMPILED = [
    name
    for name, workload in WORKLOADS.items()
    if workload.env_id in COMPILED_IDS and not workload.native_vector
]
_GYMNAX = [name for name, workload in WORKLOADS.items() if workload.env_id in ("CartPole-v1", "Pendulum-v1")]
_ALGOS = dict.fromkeys(_SINGLE_AGENT, "ppo") | {"spread-ippo": "ippo", "spread-mappo": "mappo"}
_SAC = [name for name, workload in WORKLOADS.items() if workload.sac_hidden]
_ALGOS |= dict.fromkeys(_SAC, "sac")
_WORKERS = max(count for count in (1, 2, 4, 8, 16) if count <= CORES)  # these share 16 environments equally
_THREADS = {"threads": (1, CORES)}
_SUBPROCESSES = {"subprocesses": (False, True)}

CONTESTANTS = {
    "paceline": Contestant("Paceline", "paceline", {name: {"algo": algo} for name, algo in _ALGOS.items()}),
    "paceline-compiled": Contestant(
        "Paceline, compiled environment",
        "paceline",
        {name: {"algo": _ALGOS[name], "compiled": True} for name in _COMPILED},
    ),
    "rejax": Contestant(
        "rejax",
        "rejax",
        {
            name: {
                "cores": 1 if name.startswith(("classic", "wide", "sac-small")) else CORES,
                "generator": "rbg",
            }
            for name in _GYMNAX
        },
        {"cores": (1, CORES), "generator": ("threefry2x32", "rbg")},
    ),
    "rltools": Contestant(
        "RLtools",
        "rltools",
        {"pendulum": {"mkl": True, "threads": 1, "fast_tanh": True}}
        | {name: {"mkl": True, "threads": 1} for name in _SAC},
        _THREADS | {"mkl": (False, True), "fast_tanh": (False, True)},
    ),
    "sb3": Contestant(
        "SB3",
        "sb3",
        {
            "classic": {"threads": 1},
            "cheetah": {"threads": 1},
            "lander": {"threads": 1, "subprocesses": False},
            "wide": {"threads": CORES, "subprocesses": False},
            "wide-native": {"threads": CORES},
            "sac-small": {"threads": 1},
            "sac-standard": {"threads": CORES},
        },
        _THREADS | _SUBPROCESSES,
    ),
    "sbx": Contestant(
        "SBX",
        "sbx",
        {
            "classic": {},
            "cheetah": {},
            "lander": {"subprocesses": False},
            "wide": {"subprocesses": False},
            "wide-native": {},
            "sac-small": {"train_freq": 16},
            "sac-standard": {"train_freq": 16},
        },
        _SUBPROCESSES | {"train_freq": (1, 16, 256)},
    ),
    "rllib": Contestant(
        "RLlib",
        "rllib",
        {
            "classic": {"threads": 1},
            "cheetah": {"threads": 1},
            "lander": {"threads": 1, "runners": _WORKERS},
            "wide": {"threads": 1, "runners": 0},
            "wide-native": {"threads": 1, "runners": 0},
            "spread-ippo": {"threads": 1, "runners": _WORKERS},
        },
        _THREADS | {"runners": (0, _WORKERS)},
    ),
    "torchrl": Contestant(
        "TorchRL",
        "torchrl",
        {"spread-mappo": {"threads": 1, "collectors": _WORKERS}},
        _THREADS | {"collectors": (0, _WORKERS)},
    ),
    "sample-factory": Contestant(
        "Sample Factory",
        "sample_factory",
        {"wide": {"workers": max(_WORKERS // 2, 1), "asynchronous": True, "batched": True}},
        {"workers": (0, 1, _WORKERS), "asynchronous": (False, True), "batched": (False, True)},
    ),
    "bare": Contestant(
        "bare, one core", "bare", {name: {"processes": 1} for name in WORKLOADS}, time_share=0.25
    ),
    "bare-all": Contestant(
        "bare, all cores", "bare", {name: {"processes": CORES} for name in _MANY_ENVS}, time_share=0.25
    ),
}
