"""Running collectors inline, in threads, in processes or on Ray, and restarting those that are lost."""
