"""`InferenceServer`: one forward pass for the requests of many threads and processes."""
