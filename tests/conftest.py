"""Generated cases are the same in every run, and are not timed: the first call may compile a kernel."""

from hypothesis import HealthCheck, settings

settings.register_profile(
    "paceline", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("paceline")
