"""Training on games that use the Godot RL Agents plugin, without the plugin's Python package."""
