"""The limits on a request. docs/api.md lists them."""

MAX_BODY_BYTES = 16 << 20
MAX_CHOICES = 128  # prompts times n
MAX_STOPS = 32
MAX_STOP_LENGTH = 1000
MAX_MESSAGES = 10_000
