"""Your own loop plays the episodes, and goes on playing while a Learner trains on them."""

import gymnasium

import paceline


def play(env, policy):
    observations, actions, rewards, log_probs = [], [], [], []
    (observation, _), terminated, truncated = env.reset(), False, False
    while not (terminated or truncated):
        response = policy.decide(policy.request(observation, deterministic=False))
        observations.append(observation)
        actions.append(int(response.actions[0, 0]))
        log_probs.append(response.log_probs[0])
        observation, reward, terminated, truncated, _ = env.step(actions[-1])
        rewards.append(reward)
    return paceline.Trajectory(
        observations=observations,
        actions=actions,
        rewards=rewards,
        log_probs=log_probs,
        ending="terminated" if terminated else "truncated",
        final_observation=observation,
        version=policy.version,
    )


with (
    gymnasium.make("CartPole-v1") as env,
    paceline.Learner(env.observation_space, env.action_space, update_steps=1000) as learner,
):
    env.reset(seed=0)  # Later episodes follow from this seed.
    update = None
    while learner.version < 15:
        learner.receive(play(env, learner.policy()))
        if update and (update.done() or learner.buffer().full):
            metrics, update = learner.apply(update)["default"], None
            print(f"Version {learner.version}: {metrics['rows']} steps at lag {metrics['lag']:.1f}")
        if learner.due:
            update = learner.update()
    print("Return:", paceline.evaluate(learner.policy(), "CartPole-v1").mean_return)
