"""The compiled environments that come with Paceline. Each is one file, to read or to copy."""
