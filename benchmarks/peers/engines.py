"""jitney beside inference engines, on a CPU, in float32 and in 8 bits.

The engines need their own forms of a model, so these workloads always run the default ones.
"""

import secrets
from functools import partial
from typing import Any

from jitney.cli.sample import sentences

from ..generation_baselines import MODEL, workload
from .contenders import CONTENDERS
from .figures import Figures
from .job import Job
from .judges import completed, lowest_cosine
from .runner import Runner
from .turns import Plan, field, take_turns

_EMBEDDERS = [
    *("in-process", "jitney", "jitney-bfloat16", "jitney-int8", "infinity"),
    *("openvino", "openvino-bfloat16", "openvino-int8"),
    *("onnxruntime", "onnxruntime-int8", "ctranslate2", "ctranslate2-int8"),
]
_GENERATORS = ["jitney", "jitney-bfloat16", "jitney-int8", "llama.cpp", "llama.cpp-int8"]
_LEAST_COSINE = {"float32": 0.9999, "bfloat16": 0.99, "int8": 0.9}
"""Below this, an engine is wrong, not just less exact."""


def embeddings(plan: Plan) -> Figures:
    if set(plan.contenders).isdisjoint(_EMBEDDERS):
        return {}
    texts = sentences(plan.texts)
    job = Job("embed", plan.batch, model=Plan._field_defaults["model"])
    job = job._replace(samples=sentences(1600)[-300:])
    with field(plan, job, _EMBEDDERS, warm_up=texts[:3]) as runners:
        reference = _warm_up(runners, texts)["in-process"]

        def turn(runner: Runner, _: int) -> dict[str, float]:
            cosines = []

            def judge(_: list[str], vectors: list[Any]) -> bool:
                cosines.append(lowest_cosine(vectors, reference))
                return cosines[0] >= _LEAST_COSINE[CONTENDERS[runner.name].dtype]

            return {"engines": len(texts) / runner.time(judge, "map", texts), "cosine": cosines[0]}

        return take_turns(runners, plan.rounds or 5, turn)


def generation(plan: Plan) -> Figures:
    if set(plan.contenders).isdisjoint(_GENERATORS):
        return {}
    # jitney in float32 always runs, since its texts are the reference.
    plan = plan._replace(contenders=["jitney", *plan.contenders])
    requests = workload(16, shared_prefix=False)

    def salted() -> list[dict[str, Any]]:
        """No turn gains from what an earlier one left in a cache."""
        return [request | {"cache_salt": secrets.token_hex()} for request in requests]

    with field(plan, Job("generate", 8, model=MODEL), _GENERATORS, warm_up=requests[:1]) as runners:
        reference = _warm_up(runners, salted())["jitney"]

        def turn(runner: Runner, _: int) -> dict[str, float]:
            tokens = []

            def judge(_: list[Any], outputs: list[Any]) -> bool:
                tokens.append(sum(output["output_tokens"] for output in outputs))
                return completed(reference, outputs, CONTENDERS[runner.name].dtype == "float32")

            timed = partial(runner.time, judge)
            alone, together = sum(timed("call", salted())), timed("map", salted())
            return {"alone": tokens[0] / alone, "together": tokens[1] / together}

        return take_turns(runners, plan.rounds or 3, turn)


def _warm_up(runners: list[Runner], inputs: list[Any]) -> dict[str, list[Any]]:
    """Each one's outputs in an untimed turn, so that none meets full batches first while timed."""
    outputs = {}
    for runner in runners:
        with runner.turn():
            outputs[runner.name], _ = runner.ask("map", inputs)
    return outputs
