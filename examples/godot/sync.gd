# The game's side of the Godot RL Agents protocol. It stands in for the plugin's Sync node, which needs Godot 4.
extends Node

var agents = []
var port = 11008
var action_repeat = 8

var _stream = StreamPeerTCP.new()
var _ticks = 0
var _answer = ""


func _ready():
	if _stream.connect_to_host("127.0.0.1", port) == OK:
		while _stream.get_status() == StreamPeerTCP.STATUS_CONNECTING:
			OS.delay_msec(1)
	if _stream.get_status() != StreamPeerTCP.STATUS_CONNECTED:
		printerr("No trainer listens on port %d." % port)
		_quit(1)
		return
	_stream.set_no_delay(true)


func _physics_process(_delta):
	if _ticks % action_repeat == 0:
		if _answer != "":
			_send_observations()
		_obey()
	_ticks += 1


# Reads messages until one of them needs the game to run.
func _obey():
	while true:
		var message = _receive()
		match message["type"]:
			"env_info":
				_send({
					"type": "env_info",
					"n_agents": agents.size(),
					"observation_space": _from_each("get_obs_space"),
					"action_space": _from_each("get_action_space"),
				})
			"reset":
				for agent in agents:
					agent.needs_reset = true
				_answer = "reset"
				return
			"action":
				for index in agents.size():
					agents[index].set_action(message["action"][index])
				_answer = "step"
				return
			"close":
				_quit(0)
				return


func _send_observations():
	var message = {"type": _answer, "obs": _from_each("get_obs"), "info": _from_each("get_info")}
	message["reward"] = []
	message["done"] = []
	for agent in agents:
		message["reward"].append(agent.reward)
		message["done"].append(agent.done)
		agent.reward = 0.0
		agent.done = false
	_send(message)


func _from_each(method):
	var values = []
	for agent in agents:
		values.append(agent.call(method))
	return values


func _send(message):
	_stream.put_utf8_string(JSON.print(message))


func _receive():
	var length = _stream.get_data(4)
	if length[0] != OK:
		return {"type": "close"}
	var bytes = length[1]
	return parse_json(_stream.get_utf8_string(bytes[0] | bytes[1] << 8 | bytes[2] << 16 | bytes[3] << 24))


func _quit(status):
	set_physics_process(false)
	get_tree().quit(status)
