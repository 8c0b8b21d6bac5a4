# Plays with an exported policy in place of a trainer, and prints how it went.
extends Node

const EPISODES = 200

var agents = []
var action_repeat = 8
var policy

var _ticks = 0
var _episodes = 0
var _coins = 0
var _rewards = 0.0


func _ready():
	for agent in agents:
		agent.needs_reset = true


func _physics_process(_delta):
	_ticks += 1
	if _ticks % action_repeat != 0:
		return
	for agent in agents:
		_count(agent)
		# The action is flat, in the order of get_action_space.
		var action = policy.act(agent.get_obs()["obs"])
		agent.set_action({"thrust": [action[0], action[1]], "grab": action[2]})
	if _episodes >= EPISODES:
		print("Grabbed %d of %d coins, mean return %.2f" % [_coins, _episodes, _rewards / _episodes])
		set_physics_process(false)
		get_tree().quit()


func _count(agent):
	if agent.done:
		_episodes += 1
		_coins += int(agent.get_info()["is_success"])
		_rewards += agent.reward
		agent.reward = 0.0
		agent.done = false
