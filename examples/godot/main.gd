# Sixteen ships, steered by a trainer or, with --policy=FILE.gd, by an exported policy. See docs/godot.md.
extends Node

const Pilot = preload("res://pilot.gd")
const Ship = preload("res://ship.gd")
const Sync = preload("res://sync.gd")
const SHIPS = 16


func _ready():
	var arguments = _arguments()
	var speedup = float(arguments.get("speedup", 1))
	Engine.iterations_per_second = int(60 * speedup)
	Engine.time_scale = speedup
	seed(int(arguments.get("env_seed", 1)))

	var driver
	if arguments.has("policy"):
		driver = Pilot.new()
		driver.policy = load(arguments["policy"])
		if driver.policy == null:
			printerr("Cannot load %s. Give a path that is absolute, or within this project." % arguments["policy"])
			driver.free()
			get_tree().quit(1)
			return
	else:
		driver = Sync.new()
		driver.port = int(arguments.get("port", driver.port))
	driver.action_repeat = int(arguments.get("action_repeat", driver.action_repeat))
	for _index in SHIPS:
		driver.agents.append(Ship.new())
	add_child(driver)
	for ship in driver.agents:
		add_child(ship)


func _arguments():
	var arguments = {}
	for argument in OS.get_cmdline_args():
		var parts = argument.trim_prefix("--").split("=", true, 1)
		if parts.size() == 2:
			arguments[parts[0]] = parts[1]
	return arguments
