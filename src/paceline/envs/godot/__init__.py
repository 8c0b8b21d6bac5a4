"""Games that use the Godot RL Agents plugin, whose protocol is spoken directly."""
