"""Networks in Numba kernels. With small networks a framework's per-call overhead dominates."""

from paceline.backends.compiled.backend import CompiledBackend
