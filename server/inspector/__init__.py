"""The process behind /v1/inspect."""
