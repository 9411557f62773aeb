"""The engine, and everything between it and a client."""
