"""The limits on a request. docs/api.md lists them."""

MAX_BODY_BYTES = 16 << 20
MAX_BODY_BYTES_IN_ALL = 128 << 20  # of the requests in progress
MAX_JSON_VALUES = 1_200_000  # enough for 2,048 inputs of 512 ids
MAX_JSON_STRINGS = 250_000  # keys too
MAX_JSON_CONTAINERS = 200_000
MAX_HEADER_BYTES = 64 << 10
CHOICES_PER_REQUEST = 8  # on average, in a full queue
MAX_CHOICES = 128  # prompts times n
MAX_INPUTS = 2048  # to embed or to rank
MAX_STOPS = 32
MAX_STOP_LENGTH = 1000
MAX_MESSAGES = 10_000  # also parts, and calls, in one
MAX_FREE_FORM_BYTES = 64 << 10  # of chat_template_kwargs, and of metadata
CHARACTERS_PER_TOKEN = 32  # of the context, in a prompt or an input
LONG_TEXT = 1 << 18  # characters that are allowed whatever the context
MAX_TOOLS = 128
MAX_SCHEMA_BYTES = 128 << 10  # of the output format, and of all tools together
MAX_SCHEMA_OBJECTS = 2000
MAX_SCHEMA_DEPTH = 48  # of the JSON that spells it
MAX_TOKENIZED = 1 << 19  # characters or ids; tiktoken fails on twice as much whitespace
MAX_INSPECTED = 256  # tokens
MAX_INSPECTIONS = 8  # in progress
MAX_STORED_BYTES = 128 << 20
STORED_SECONDS = 24 * 3600
