"""Playing environments with policies: the sampler, the agent-to-policy map and the inference server."""
