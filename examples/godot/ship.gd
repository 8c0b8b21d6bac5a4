# A ship flies to a coin and grabs it. Its methods are named like those of the plugin's AIController.
extends Node

const THRUST = 6.0
const DRAG = 2.0
const REACH = 0.15
const SECONDS = 4.0

var reward = 0.0
var done = false
var needs_reset = false

var _position = Vector2()
var _velocity = Vector2()
var _coin = Vector2()
var _thrust = Vector2()
var _grabbing = false
var _time = 0.0
var _info = {}


func get_obs_space():
	return {"obs": {"size": [4], "space": "box"}}


func get_action_space():
	return {
		"thrust": {"size": 2, "action_type": "continuous"},
		"grab": {"size": 2, "action_type": "discrete"},
	}


func get_obs():
	var to_coin = _coin - _position
	return {"obs": [to_coin.x, to_coin.y, _velocity.x, _velocity.y]}


func get_info():
	var info = _info
	_info = {}
	return info


func set_action(action):
	_thrust = Vector2(action["thrust"][0], action["thrust"][1])
	_grabbing = int(action["grab"]) == 1


func _physics_process(delta):
	if needs_reset:
		_reset()
		return
	var before = _position.distance_to(_coin)
	_velocity += (THRUST * _thrust - DRAG * _velocity) * delta
	_position += _velocity * delta
	_time += delta
	var distance = _position.distance_to(_coin)
	reward += before - distance - 0.2 * delta
	if _grabbing and distance < REACH:
		reward += 1.0
		_finish({"is_success": true})
	elif _time >= SECONDS:
		_finish({"is_success": false, "TimeLimit.truncated": true, "terminal_observation": get_obs()})


func _finish(info):
	done = true
	_info = info
	_reset()


func _reset():
	needs_reset = false
	_position = Vector2()
	_velocity = Vector2()
	_thrust = Vector2()
	_grabbing = false
	_time = 0.0
	_coin = Vector2(1, 0).rotated(rand_range(0, TAU))
