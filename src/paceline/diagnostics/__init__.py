"""Problems that harm training without stopping it: checks of an environment, and a run's health."""
