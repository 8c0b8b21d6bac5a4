"""What would spoil training without stopping it. Training and `paceline check` both say these."""
