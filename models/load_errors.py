"""Says in one line why a model cannot be loaded.

The model libraries wrap most failures in a general error, which advises checking the name. The real
cause, such as a full disk, is then further down the chain of exceptions.
"""

import errno
import re
from json import JSONDecodeError
from pathlib import Path
from pickle import UnpicklingError

from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)
from safetensors import SafetensorError
from transformers import AutoTokenizer

from ..base.errors import first_line

_DESCRIPTIONS = ("config.json", "modules.json", "adapter_config.json")
"""A folder that holds a model has one of these files."""
_DISK_FAULTS = {
    errno.ENOSPC: "the disk is full; free some space, or set HF_HOME to a folder on another disk",
    errno.EDQUOT: "the disk quota is used up; free some space, or set HF_HOME to another folder",
    errno.EROFS: "the cache is read-only; set HF_HOME to a folder that this user can write to",
    errno.EACCES: "this user may not read or write one of its files",
}
_DAMAGE = (SafetensorError, UnpicklingError, JSONDecodeError, UnicodeDecodeError)
# transformers raises a plain ValueError for both, so only its words tell them from other faults.
_OTHER_KIND = re.compile(r"Unrecognized configuration class <class '[\w.]*?(\w+)Config'>")
_UNKNOWN_TYPE = re.compile(r"has model type `(.+?)` but Transformers does not recognize")
_QUOTED_ERROR = re.compile(r"See the original errors:.*?^([\w.]+Error: [^\n]+)", re.S | re.M)
"""A pipeline puts the tracebacks of its tries into its message, each with the first cause first."""


def why_not_loaded(name: str, kind: str, error: BaseException) -> str:
    """The cause of `error`, and what to do about it. `kind` is what is wanted, as in "a model"."""
    if str(error).startswith("Unrecognized processing class"):
        error = _tokeniser_error(name) or error
    chain = _chain(error)
    for cause in chain:
        if isinstance(cause, OSError) and cause.errno in _DISK_FAULTS:
            return f"{_DISK_FAULTS[cause.errno]} ({first_line(cause)})"
    if _find(chain, GatedRepoError):
        return "it is gated; accept its terms on the Hugging Face Hub, and set HF_TOKEN"
    if _names_no_model(name, chain):
        return (
            f"give {kind}'s folder, or its name on the Hugging Face Hub "
            "(a private model needs HF_TOKEN)"
        )
    if _find(chain, LocalEntryNotFoundError):
        answer = _find(chain, HfHubHTTPError) or chain[-1]
        return f"it is not in the cache, and the Hub did not deliver it ({first_line(answer)})"
    if damage := _find(chain, _DAMAGE):
        return f"one of its files is damaged; fetch or save it again ({first_line(damage)})"
    if missing := _find(chain, ImportError):
        return f"it needs a package that is not installed ({first_line(missing)})"
    if found := _OTHER_KIND.search(str(error)):
        return f"transformers cannot load its architecture, {found[1]}, as {kind}"
    if found := _UNKNOWN_TYPE.search(str(error)):
        return f"this version of transformers does not know its architecture, {found[1]}"
    return found[1] if (found := _QUOTED_ERROR.search(str(error))) else first_line(error)


def _tokeniser_error(name: str) -> Exception | None:
    """transformers tries each kind of processor in turn, and keeps none of their errors."""
    try:
        AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        return error
    return None


def _names_no_model(name: str, chain: list[BaseException]) -> bool:
    path = Path(name)
    if path.is_dir():
        return not any((path / file).exists() for file in _DESCRIPTIONS)
    # sentence-transformers raises a bare FileNotFoundError for what can only be a path.
    is_missing_path = type(chain[0]) is FileNotFoundError and chain[0].errno is None
    is_refused = any(
        isinstance(cause, HfHubHTTPError) and cause.response.status_code in (401, 403)
        for cause in chain
    )
    is_unknown = _find(chain, (RepositoryNotFoundError, HFValidationError)) is not None
    return is_missing_path or is_refused or is_unknown


def _chain(error: BaseException) -> list[BaseException]:
    """The error, and then each one that led to it."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain


def _find(
    chain: list[BaseException], kinds: type[BaseException] | tuple[type[BaseException], ...]
) -> BaseException | None:
    return next((cause for cause in chain if isinstance(cause, kinds)), None)
