# Answers the calls in calls.txt, as engines.py describes. policies.txt names the policies' files.
extends SceneTree

func lines(path):
	var file = File.new()
	file.open(path, File.READ)
	return file.get_as_text().split("\n", false)

func list(numbers):
	var count = numbers.pop_back()
	if count < 0:
		return null
	var values = []
	for _index in range(count):
		values.append(numbers.pop_back())
	return values

func _init():
	var policies = []
	for path in lines("res://policies.txt"):
		policies.append(load("res://" + path))
		print("check %d" % policies.back().check())
	var rng = RandomNumberGenerator.new()
	rng.seed = 1
	var memory = null
	for line in lines("res://calls.txt"):
		var numbers = []
		for word in line.split(" "):
			numbers.push_front(NAN if word == "NaN" else float(word))
		var policy = policies[int(numbers.pop_back())]
		var reset = numbers.pop_back()
		if reset != 0:
			memory = [] if reset > 0 else null
		var temperature = numbers.pop_back()
		var observation = list(numbers)
		var mask = list(numbers)
		var action = []
		if temperature == 0:
			action = policy.act(observation, mask, memory)
		else:
			action = policy.sample(observation, mask, memory, temperature, rng)
		var text = "action"
		for entry in action:
			text += " %d" % entry if typeof(entry) == TYPE_INT else " %.12f" % entry
		print(text if action else "error")
	quit()
