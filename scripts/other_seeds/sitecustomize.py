"""Adds 1000 × TEST_SEED to the seed of every Config. Python imports it in each process under try-seeds."""

import os

from paceline import Config

check_settings = Config.__post_init__


def shift_seed(config):
    check_settings(config)
    if config.seed < 1000:  # Else it is a copy of a config that was shifted.
        object.__setattr__(config, "seed", config.seed + 1000 * int(os.environ["TEST_SEED"]))


Config.__post_init__ = shift_seed
