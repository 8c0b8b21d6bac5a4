"""The learning algorithms, and what attaches to them. Nothing here steps an environment."""
