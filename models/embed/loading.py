"""Loads a sentence-transformers model. A failure's first line says what to give instead."""

import torch
from sentence_transformers import SentenceTransformer


def load(name: str, device: str, dtype: str) -> SentenceTransformer:
    # Converting afterwards would also round what transformers keeps wide, such as RoPE's angles.
    options = None if dtype == "auto" else {"dtype": dtype}
    try:
        # On the CPU first, so that a bad device is not reported as a bad model.
        model = SentenceTransformer(name, device="cpu", model_kwargs=options)
    except (OSError, ValueError) as error:
        raise OSError(
            f"cannot load the model {name!r}: give a model's folder, or its name on the "
            f"Hugging Face Hub (a private model needs HF_TOKEN)\n{error}"
        ) from error
    if options and model.transformers_model is None:  # Static embeddings ignore the options.
        model.to(getattr(torch, dtype))
    model.to(device)
    model.eval()
    return model


def choose_prompt(model: SentenceTransformer, prompt: str | None, name: str | None) -> str | None:
    if prompt is not None:
        return prompt
    if name is None:
        name = model.default_prompt_name
    if name is None:
        return None
    if name not in model.prompts:
        raise ValueError(
            f"the model has no prompt named {name!r}: use one of {sorted(model.prompts)}, "
            "or give the text itself as the option prompt"
        )
    return model.prompts[name]


def reads_only_text(model: SentenceTransformer) -> bool:
    return model.modalities in (["text"], ["text", "message"])
