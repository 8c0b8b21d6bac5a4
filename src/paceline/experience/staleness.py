"""The rule for when data is too stale to train on."""


def is_fresh(acted: int, learning: int, max_lag: int) -> bool:
    """Whether the version `learning` may train on what the version `acted` collected."""
    return learning - acted <= max_lag
