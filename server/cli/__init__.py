"""The `redpoll` command: serve, chat and bench."""
