"""Multi-agent environments for the contestants that cannot make them from an id."""


def make_parallel(env_id: str):
    """Make a PettingZoo parallel environment. PettingZoo is imported here since most peers lack it."""
    import mpe2  # noqa: F401 (registers the particle environments)
    import pettingzoo

    return pettingzoo.make("parallel", env_id)
