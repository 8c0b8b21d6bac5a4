"""MLPs in Numba kernels. With small networks a framework's cost per call is nearly the whole cost."""

from paceline.backends.compiled.backend import CompiledBackend

__all__ = ["CompiledBackend"]
