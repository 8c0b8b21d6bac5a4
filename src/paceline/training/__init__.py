"""Learning: PPO's update, the learner, the trainer, evaluation and self-play."""
