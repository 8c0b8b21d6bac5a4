"""`Trainer`, the loop, and the set-up and resume that it shares with `Server`."""
