"""Problems that harm training without stopping it. Training and `paceline check` both report them."""
