"""The error that an operator sees."""


class StartupError(Exception):
    """Serving cannot start. The message is one line that names the cause."""
