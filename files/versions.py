"""Keeps an output file to one model version, over all the runs that write it."""

from collections.abc import Mapping
from pathlib import Path

from ..base.versions import OneVersion, version_word
from .writers.formats import is_npy


class OutputVersion:
    """The records say which version made them. What they cannot say is in OUTPUT.versions.

    That is the version of a .npy file, and those of a chain's earlier stages. The file stays when
    the run has finished, since a later run may add rows.
    """

    def __init__(self, output: Path) -> None:
        self._path = output.with_name(output.name + ".versions")
        self._is_in_records = not is_npy(output)
        self._version = OneVersion()
        self._stored = ""

    def begin(self, has_outputs: bool, recorded: str) -> None:
        """`recorded` is the version in the last successful record that earlier runs have left."""
        if not has_outputs:
            self._path.unlink(missing_ok=True)
        stored = self._path.read_text(errors="replace") if self._path.exists() else ""
        self._version = OneVersion(stored or (recorded and version_word(recorded)))
        self._stored = self._version.words

    def check(self, fields: Mapping[str, str]) -> None:
        """Call this before a result is written. Raises ModelVersionChanged."""
        self._version.check(fields)
        if (words := self._version.words) != self._stored:
            self._stored, recorded = words, fields.get("model_version")
            if not (self._is_in_records and recorded and words == version_word(recorded)):
                self._path.write_text(words + "\n")
