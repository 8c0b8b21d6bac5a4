"""Parts for the user's own training loop: `Sampler`, `Buffer` and `Learner`."""
