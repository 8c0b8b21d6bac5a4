"""Where a sampler runs: inline, in a thread, in a process or on Ray, and what happens when it is lost."""
