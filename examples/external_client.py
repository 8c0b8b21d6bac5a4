"""A simulator that drives its own episodes: first the server acts, and then the client does.

The server would usually be `paceline serve --spaces spaces.json` in another process.
"""

import threading

import gymnasium

import paceline


def play(env, episode):
    (observation, _), reward, terminated, truncated = env.reset(), 0.0, False, False
    while not (terminated or truncated):
        action = episode.step(observation, reward)
        observation, reward, terminated, truncated, _ = env.step(action)
    return episode.end(observation, reward, terminated=terminated)["return"]


def main():
    env = gymnasium.make("CartPole-v1")
    env.reset(seed=0)  # Later episodes follow from this seed.
    spaces = {"observation": env.observation_space, "action": env.action_space}
    config = paceline.Config(steps=15_000, rollout_steps=64)
    with paceline.Server(spaces, config, port=0) as server, paceline.Client(server.url) as client:
        training = threading.Thread(target=server.train, daemon=True)
        training.start()
        print(f"The server acts, and gets a return of {play(env, client.episode()):.0f}.")
        while training.is_alive():
            play(env, client.local_episode())
        score = play(env, client.episode(training=False))
        print(f"After {server.env_steps:,} steps that the client played itself, it gets {score:.0f}.")


if __name__ == "__main__":
    main()
