"""The limits on a request. docs/api.md lists them."""

KIB = 1024
MIB = 1024 * KIB
HOUR = 3600

# HTTP and JSON
MAX_HEADER_BYTES = 64 * KIB
MAX_BODY_BYTES = 16 * MIB
MAX_BODY_BYTES_IN_ALL = 128 * MIB  # of the requests in progress
MAX_JSON_VALUES = 1_200_000  # enough for 2,048 inputs of 512 ids
MAX_JSON_STRINGS = 250_000  # keys too
MAX_JSON_CONTAINERS = 200_000
MAX_FREE_FORM_BYTES = 64 * KIB  # of chat_template_kwargs, and of metadata

# Prompts, inputs and choices
CHOICES_PER_REQUEST = 8  # on average, in a full queue
MAX_CHOICES = 128  # prompts times n
MAX_INPUTS = 2048  # to embed or to rank
MAX_STOPS = 32
MAX_STOP_LENGTH = 1000
MAX_MESSAGES = 10_000  # also the parts, and the calls, in one message
MAX_CHARACTERS_PER_TOKEN = 32  # in a prompt or an input, for each token of the context
CHARACTERS_ALWAYS_ALLOWED = 2**18  # however short the context

# Tools and output formats
MAX_TOOLS = 128
MAX_SCHEMA_BYTES = 128 * KIB  # of the output format, and of all tools together
MAX_SCHEMA_OBJECTS = 2000
MAX_SCHEMA_DEPTH = 48  # of the JSON that spells it

# Single routes
MAX_TOKENIZED = 2**19  # characters or ids; tiktoken fails on twice as much whitespace
MAX_INSPECTED = 256  # tokens
MAX_INSPECTIONS = 8  # in progress
MAX_STORED_BYTES = 128 * MIB  # of all stored responses
STORED_SECONDS = 24 * HOUR
