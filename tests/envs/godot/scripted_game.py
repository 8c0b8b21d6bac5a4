"""A program that speaks the plugin's protocol as a game does, and misbehaves on request.

An agent observes its number, its episode and its step, and earns 1 a step. It imports no packages.
"""

import json
import os
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

ACTIONS = {"turn": {"size": 3, "action_type": "discrete"}, "push": {"size": 1, "action_type": "continuous"}}


def parsed(text):
    try:
        return json.loads(text)
    except ValueError:
        return text


flags = {key[2:]: parsed(value) for key, _, value in (each.partition("=") for each in sys.argv[1:])}
lengths = flags.get("lengths", [2, 3])
policies = flags.get("policies", ["shared_policy"] * len(lengths))
agents = range(len(lengths))
episodes, steps = [0 for _ in agents], [0 for _ in agents]
log = Path(sys.argv[0]).with_name(f"{os.getpid()}.log").open("w", buffering=1)
print(json.dumps(sys.argv[1:]), file=log)


def observe(agent):
    """Agents of the policy "wide" see one number more."""
    observation = {"obs": [agent, episodes[agent], steps[agent]] + [9] * (policies[agent] == "wide")}
    return observation | flags.get("also_sees", {})


def env_info():
    sizes = [{"obs": {"size": [len(observe(agent)["obs"])], "space": "box"}} for agent in agents]
    message = {"type": "env_info", "n_agents": len(lengths)}
    if flags.get("old"):
        return message | {"observation_space": sizes[0], "action_space": ACTIONS}
    message["observation_space"] = [each | flags.get("also_declares", {}) for each in sizes]
    message |= {"action_space": [ACTIONS for _ in agents], "agent_policy_names": policies}
    return message | flags.get("env_info", {})


def reset():
    for agent in agents:
        episodes[agent], steps[agent] = episodes[agent] + 1, 0
    return {"type": "reset", "obs": list(map(observe, agents))}


def step():
    dones, infos = [], []
    for agent in agents:
        steps[agent] += 1
        dones.append(steps[agent] == lengths[agent])
        infos.append(dict(flags.get("info", {})))
        if dones[-1] and "truncated" in flags.get("tells", ()):
            infos[-1]["TimeLimit.truncated"] = True
        if dones[-1] and "final" in flags.get("tells", ()):
            infos[-1]["terminal_observation"] = observe(agent)
        if dones[-1] and not flags.get("waits"):
            episodes[agent], steps[agent] = episodes[agent] + 1, 0
    message = {
        "type": "step",
        "obs": list(map(observe, agents)),
        "reward": [1 for _ in agents],
        "done": dones,
    }
    return message if flags.get("old") else message | {"info": infos}


def frame(body):
    return struct.pack("<I", len(body)) + body


def misbehave(fault):
    print("\x1b[31mSomething broke", file=sys.stderr, flush=True)
    if fault == "exit":
        sys.exit(3)
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if "alive" in flags:  # The game and a child of it hold this pipe for as long as they live.
        with Path(flags["alive"]).open("w") as pipe:
            subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"], stdout=pipe)
            print("hanging", file=pipe, flush=True)
            signal.pause()
    signal.pause()


def meet():
    """Neither of two games answers before the other has been asked."""
    with Path(flags["meeting"]).open("rw"[flags["port"] % 2]):
        pass


def main():
    if flags.get("at") == 0:
        misbehave(flags["fault"])
    connection = socket.create_connection(("127.0.0.1", flags["port"]))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    incoming, actions, answered_early = connection.makefile("rb"), 0, False
    while header := incoming.read(4):
        text = incoming.read(*struct.unpack("<I", header)).decode()
        print(text, file=log)
        kind = json.loads(text)["type"]
        actions += kind == "action"
        if kind == "close" and flags.get("fault") == "stay":
            misbehave("hang")
        if kind == "close":
            return
        if kind == "handshake" or (kind == "reset" and answered_early):
            continue
        if kind == "action" and actions == 1 and "meeting" in flags:
            meet()
        answer = {"env_info": env_info, "reset": reset, "action": step}[kind]()
        data = frame(json.dumps(answer).encode())
        if kind == "env_info" and flags.get("frames") == "joined":
            data, answered_early = data + frame(json.dumps(reset()).encode()), True
        if kind == "action" and actions == flags.get("at"):
            if "fault" in flags:
                misbehave(flags["fault"])
            data = frame(json.dumps(answer | flags.get("change", {})).encode())
            data = bytes(flags.get("bytes", data))
        size = 3 if flags.get("frames") == "split" else len(data)
        for start in range(0, len(data), size):
            connection.sendall(data[start : start + size])


main()
