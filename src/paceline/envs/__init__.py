"""The receive/send protocol, an adapter per ecosystem, and finding an environment by name."""
