"""The built-in handlers, by name. Adding one takes an entry here and its module in `models/`.

A module is named, not imported, so that settings and workers can read this without loading torch.
"""

from typing import NamedTuple


class BuiltIn(NamedTuple):
    """What the rest of jitney knows of a built-in handler without importing it."""

    target: str
    """As module:attribute: a handler class, or if it `generates`, what builds its engine."""
    generates: bool = False
    """Whether its tasks join and leave the batch at every step."""
    unbatched: bool = False
    """Whether it is async and gets each task alone, with `max_batch_size` calls at once."""
    pauses: bool = False
    """Whether other batches may run between the steps of a long one."""
    remote: bool = False
    """Whether a server does its work. It then uses no device itself, and gets the settings."""
    extra: str = "models"
    """The extra that installs what it imports."""
    default_model: str = ""
    """With this, or with `output_options` None, it derives its version from its model's files."""
    output_options: tuple[str, ...] | None = ()
    """The options that change its outputs, and so its version. None is all but the limits."""
    outputs_mix: bool = True
    """False if the outputs of two models must never meet, as with vectors or scores."""
    has_effects: bool = False
    """Whether each task must run though an equal one has, so that the cache does not apply."""
    gpu_batch_size: int | None = None
    """The default of `max_batch_size` if no instance is on a CPU."""
    oversize_advice: str = ""
    """What is added to the refusal of an input that is over `max_input_bytes`."""
    max_attempts: int = 3
    """What holds unless the queue sets its own."""
    max_backoff_s: float = 300
    """The longest wait between two attempts."""


HOW_TO_COMPRESS = (
    "; an hour of sound takes 11 MB after `ffmpeg -i talk.wav -ac 1 -b:a 24k talk.opus`"
)

BUILT_INS = {
    "embed": BuiltIn(
        "jitney.models.embed:Embed",
        default_model="sentence-transformers/all-MiniLM-L6-v2",
        # long_text is not among them: under each of its values, the vectors can be compared.
        output_options=("prompt", "prompt_name"),
        outputs_mix=False,
        gpu_batch_size=256,
    ),
    "rerank": BuiltIn(
        "jitney.models.rerank:Rerank",
        default_model="cross-encoder/ms-marco-MiniLM-L6-v2",
        outputs_mix=False,
        gpu_batch_size=64,
    ),
    "pipeline": BuiltIn(
        "jitney.models.pipeline:Pipeline",
        pauses=True,
        output_options=None,
        oversize_advice=HOW_TO_COMPRESS,
    ),
    "generate": BuiltIn(
        "jitney.models.generation:load_engine",
        generates=True,
        default_model="HuggingFaceTB/SmolLM2-135M-Instruct",
        output_options=("generation_config",),
    ),
    "proxy": BuiltIn("jitney.models.proxy:Proxy", unbatched=True, remote=True, extra="proxy"),
    "webhook": BuiltIn(
        "jitney.models.webhook:Webhook",
        unbatched=True,
        remote=True,
        extra="proxy",
        has_effects=True,
        max_attempts=118,  # With the backoff and its jitter, these last just over three days.
        max_backoff_s=3600,
    ),
}

_USERS_OWN = BuiltIn(target="")

NO_TOKEN_LIMIT = 2**31
"""The `max_tokens` that tells `generate` that the caller has set no limit.

It is this number because callers may send it, and the tasks that earlier releases stored have it.
"""


def traits_of(handler: str) -> BuiltIn:
    """The entry of a built-in handler. A user's own handler has the default of every trait."""
    return BUILT_INS.get(handler, _USERS_OWN)
