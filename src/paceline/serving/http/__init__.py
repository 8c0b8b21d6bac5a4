"""The server's network layer: socket, connections, access control and routes."""
