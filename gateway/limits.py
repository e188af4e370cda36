"""The gateway's fixed limits. docs/reliability.md says what happens past each."""

MAX_INPUTS = 10_000
"""In a batch."""
MAX_TEXTS = 2048
"""To embed or to continue, in one request."""
MAX_MESSAGES = 10_000
MAX_ITEMS = 65_536
"""JSON values in a body, not counting those inside a task's input."""
MAX_OPTION_BYTES = 1024
"""Of a name in a request, such as a model's or a prompt's."""
MAX_REPEATED_BYTES = 4 * 2**20
"""The copies of `stop`, a schema, an embedding's `prompt` and the like in later tasks."""
MAX_CHOICES = 128
"""OpenAI's `n`."""
MAX_ECHOED_BYTES = 64 * 2**10
"""Of each setting that an answer of /v1/responses repeats, such as its tools."""

SMALL_BODY_BYTES = 64 * 2**10
"""A body up to this size is parsed at once, and a larger one in its turn."""
TURNS = 2
HELD_BYTES, HELD_BODIES = 256 * 2**20, 8
"""All bodies in flight may take so many bytes, or so many times max_body_bytes if that is more."""
RESERVE_BYTES = 32 * 2**20
"""Room beyond that for small bodies, so that large ones cannot keep them out."""
UPLOAD_PAUSE_S, UPLOAD_S = 30.0, 600.0
"""The pause is also how long a gateway may be silent while it creates a batch."""

FIRST_BYTE_S = 12.0
"""How long a stream's status waits for its first piece. Load balancers cut a silent connection."""
MAX_HEADER_BYTES, HEADERS_S = 64 * 2**10, 30.0
OWN_FILES = 512
"""The open files that callers' connections must leave to the gateway itself."""

MAX_FILE_BYTES = 200 * 2**20
FILE_PAGE_BYTES = 2**18 - 64
"""Just under one of the sizes that Redis allocates, so that a page wastes no memory."""
MAX_BATCH_REQUESTS, MAX_BATCH_TEXTS = 50_000, 1_000_000
"""In one file for OpenAI's Batch API."""

MAX_ANSWER_BYTES = 256 * 2**20
"""The outputs that one answer gathers, as Redis holds them."""
MAX_MESSAGE_CHARACTERS, MAX_QUOTED_CHARACTERS = 600, 100
