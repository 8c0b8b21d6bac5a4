"""Fast PPO, IPPO and MAPPO for any simulator."""

__version__ = "0.1.0"
