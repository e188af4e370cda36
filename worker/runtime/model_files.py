"""Finds the files of a built-in handler's model, and derives its version from them."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from ..messages import Snapshot

_DESCRIPTIONS = (
    "adapter_config.json",
    "chat_template.jinja",
    "config.json",
    "config_sentence_transformers.json",
    "generation_config.json",
    "modules.json",
    "preprocessor_config.json",
    "processor_config.json",
    "sentence_bert_config.json",
    "tokenizer_config.json",
)
_WEIGHTS = (
    ("model.safetensors", "model-*.safetensors", "adapter_model.safetensors"),
    ("pytorch_model*.bin", "adapter_model.bin"),
)
_VOCABULARIES = (("tokenizer.json",), ("vocab.*", "merges.txt", "*.model"))
"""Here and above, the loaders read the first kind that is there, and may not download the other."""


def derive_version(folder: Path, options: Mapping[str, object]) -> str:
    """Twelve digits for the model in the folder.

    Only the files that decide the outputs count, so a copy in another folder has the same version.
    """
    files = {file.relative_to(folder).as_posix(): _digest(file) for file in _files(folder)}
    return hashlib.sha256(json.dumps([files, options], sort_keys=True).encode()).hexdigest()[:12]


def cached_snapshot(repositories: list[str]) -> Snapshot | None:
    """The latest revision of the first of these models that the Hub's cache has."""
    caches = os.getenv("SENTENCE_TRANSFORMERS_HOME"), None
    markers = "modules.json", "config.json", "adapter_config.json"
    for repository, cache, marker in product(repositories, caches, markers):
        if isinstance(found := try_to_load_from_cache(repository, marker, cache), str):
            folder = Path(found).parent.absolute()
            files = [file.relative_to(folder) for file in folder.rglob("*") if file.is_file()]
            return Snapshot(repository, str(folder), [file.as_posix() for file in files])
    return None


def _files(root: Path) -> Iterator[Path]:
    listing = root / "modules.json"
    modules = json.loads(listing.read_bytes()) if listing.exists() else []
    parts = {root / module["path"] for module in modules} - {root}
    routes = root.glob("*_[0-9]*_*") if (root / "router_config.json").exists() else ()
    for folder in {root, *parts, *routes, *(sub for part in parts for sub in part.glob("**/"))}:
        for kinds in ((_DESCRIPTIONS,), _WEIGHTS, _VOCABULARIES):
            found = ([file for name in kind for file in folder.glob(name)] for kind in kinds)
            yield from next(filter(None, found), [])


def _digest(file: Path) -> str:
    """The Hub's cache names a large file by its SHA-256, which saves reading it."""
    if re.fullmatch("[0-9a-f]{64}", stored := file.resolve().name):
        return stored
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
