#!/bin/sh
# Stands in for an exported build, with Debian's Godot 3: apt install godot3-server
exec godot3-server --path "$(dirname "$0")" "$@"
