"""Loads a sentence-transformers model. A failure's first line says what to give instead."""

from sentence_transformers import SentenceTransformer


def load(name: str, device: str) -> SentenceTransformer:
    try:
        # On the CPU first, so that a bad device is not reported as a bad model.
        model = SentenceTransformer(name, device="cpu")
    except (OSError, ValueError) as error:
        raise OSError(
            f"cannot load the model {name!r}: give a model's folder, or its name on the "
            f"Hugging Face Hub (a private model needs HF_TOKEN)\n{error}"
        ) from error
    model.to(device)
    model.eval()
    return model
