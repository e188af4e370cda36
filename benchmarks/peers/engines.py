"""jitney beside inference engines, on a CPU, in float32, bfloat16 and 8 bits.

The engines need their own forms of a model, so these benchmarks always run the default ones.
"""

import secrets
from collections.abc import Iterator
from functools import partial
from typing import Any

from jitney.cli.sample import sentences

from ..figures import Figure, Target
from ..harness import EMBEDDING_MODEL, Run
from ..models.baselines import MODEL, workload
from .contenders import CONTENDERS
from .job import Job
from .judges import completed, lowest_cosine
from .runner import Runner
from .turns import best_against, chosen, field, of_each, take_turns

_OURS = ["jitney", "jitney-bfloat16", "jitney-int8"]
_INT8_EMBEDDERS = ["onnxruntime-int8", "ctranslate2-int8", "openvino-int8"]
_EMBEDDERS = [
    *_OURS,
    *("infinity", "onnxruntime", "ctranslate2", "openvino", "openvino-bfloat16"),
    *_INT8_EMBEDDERS,
]
_GENERATORS = [*_OURS, "llama.cpp", "llama.cpp-int8"]
_WRONG_BELOW = {"float32": 0.9999, "bfloat16": 0.99, "int8": 0.9}
"""Below this cosine, an engine is wrong, not just less exact."""
_COSINE_TARGETS = {"jitney-bfloat16": Target(0.9999), "jitney-int8": Target(0.99)}


def embeddings(run: Run) -> Iterator[Figure]:
    """Embeddings through `map`, beside engines that have no queue, in 5 rounds.

    all-MiniLM-L6-v2 embeds 512 sentences of 3 to 100 words from Python's documentation, in batches
    of 32. The engines sort all the texts by length first, and all but infinity run in-process. The
    cosine is that of the worst vector to `encode`'s. bfloat16 runs only on a CPU that has it. Each
    engine's settings are in its file in benchmarks/peers/contenders.
    """
    if not (names := chosen(run, _EMBEDDERS)):
        return
    texts = sentences((run.seed + 1) * run.texts)[-run.texts :]
    job = Job("embed", run.batch, model=EMBEDDING_MODEL, samples=sentences(1600)[-300:])
    with field(run, job, ["in-process", *names], warm_up=texts[:3]) as runners:
        reference = _warm_up(runners, texts)["in-process"]

        def turn(runner: Runner, _: int) -> dict[str, float]:
            cosines = []

            def judge(_: list[str], vectors: list[Any]) -> bool:
                cosines.append(lowest_cosine(vectors, reference))
                return cosines[0] >= _WRONG_BELOW[CONTENDERS[runner.name].dtype]

            return {"rate": len(texts) / runner.time(judge, "map", texts), "cosine": cosines[0]}

        rates, cosines = take_turns(runners, run.rounds or 5, turn).values()
    yield from of_each("embeddings", rates, "texts/s")
    for name, rounds in cosines.items():
        who, target = CONTENDERS[name].label, _COSINE_TARGETS.get(name)
        yield Figure("lowest cosine", [min(rounds)], target=target, who=who, digits=5)
    for what, ours, rivals, least in (
        ("embeddings, against `encode`", "jitney", ["in-process"], 1.25),
        ("embeddings in bfloat16, against float32", "jitney-bfloat16", ["jitney"], 1.4),
        ("embeddings in int8, against float32", "jitney-int8", ["jitney"], 1.3),
        ("embeddings in int8, against the fastest engine", "jitney-int8", _INT8_EMBEDDERS, 1.2),
    ):
        yield from best_against(what, rates, "texts/s", [ours], rivals, least)


def generation(run: Run) -> Iterator[Figure]:
    """Generation through the queue, beside llama.cpp's server built for this CPU, in 3 rounds.

    SmolLM2-135M-Instruct answers 16 requests greedily, first one at a time and then 8 at a time.
    Prompts have 8 to 128 tokens and outputs 6 to 48. The time includes reading the prompts, and no
    cache is warm. llama.cpp's 8 bits are Q8_0. bfloat16 runs only on a CPU that has it.
    """
    if not (names := chosen(run, _GENERATORS)):
        return
    requests = workload(16, shared_prefix=False, seed=run.seed)

    def salted() -> list[dict[str, Any]]:
        """No turn gains from what an earlier one left in a cache."""
        return [request | {"cache_salt": secrets.token_hex()} for request in requests]

    # jitney in float32 always runs, since its texts are the reference.
    job = Job("generate", 8, model=MODEL)
    with field(run, job, ["jitney", *names], warm_up=requests[:1]) as runners:
        reference = _warm_up(runners, salted())["jitney"]

        def turn(runner: Runner, _: int) -> dict[str, float]:
            tokens = []

            def judge(_: list[Any], outputs: list[Any]) -> bool:
                tokens.append(sum(output["output_tokens"] for output in outputs))
                return completed(reference, outputs, CONTENDERS[runner.name].dtype == "float32")

            timed = partial(runner.time, judge)
            alone, together = sum(timed("call", salted())), timed("map", salted())
            return {"alone": tokens[0] / alone, "together": tokens[1] / together}

        alone, together = take_turns(runners, run.rounds or 3, turn).values()
    yield from of_each("one at a time", alone, "tokens/s")
    yield from of_each("8 at a time", together, "tokens/s")
    for what, rates, ours, rival, least in (
        ("alone in float32, against llama.cpp", alone, ["jitney"], "llama.cpp", 0.9),
        ("at eight in float32, against llama.cpp", together, ["jitney"], "llama.cpp", 1.5),
        ("alone in int8, against float32", alone, ["jitney-int8"], "jitney", 1.5),
        ("alone in the best type, against 8-bit llama.cpp", alone, _OURS, "llama.cpp-int8", 0.9),
        ("at eight in the best type, against the same", together, _OURS, "llama.cpp-int8", 2),
    ):
        yield from best_against(what, rates, "tokens/s", ours, [rival], least)


def _warm_up(runners: list[Runner], inputs: list[Any]) -> dict[str, list[Any]]:
    """Each one's outputs in an untimed turn, so that none meets full batches first while timed."""
    outputs = {}
    for runner in runners:
        with runner.turn():
            outputs[runner.name], _ = runner.ask("map", inputs)
    return outputs
