"""The HTTP API: everything between a client's socket and the link to the engine."""
