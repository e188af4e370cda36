"""The rule that one output holds one model version, under `mixed_versions = refuse`.

A queue that refuses mixed versions puts the word STAGE=VERSION into each successful result, as its
field `exclusive_version`. STAGE counts the stages that follow, so it is 0 unless the result goes on
in a chain, whose final result has those words in `earlier_versions`. The results of one output must
agree at every stage. A job has no client to check that, so lua/lib/jobs/versions.lua does.
"""

from collections.abc import Mapping

from .errors import ModelVersionChanged

OWN_FIELD, EARLIER_FIELD = "exclusive_version", "earlier_versions"


def version_word(version: str, later_stages: int = 0) -> str:
    return f"{later_stages}={version}"


class OneVersion:
    """The version that one output holds at each stage. The first result to state one sets it."""

    def __init__(self, words: str = "") -> None:
        self.words = words
        """What it holds so far, from which a later run can go on."""
        self._agreed: tuple[str, str] = ("", "")

    def check(self, fields: Mapping[str, str]) -> None:
        """Take a result into the output, or raise ModelVersionChanged."""
        stated = fields.get(OWN_FIELD, ""), fields.get(EARLIER_FIELD, "")
        if stated == self._agreed:
            return
        stages = dict(_pairs(self.words))
        for stage, version in _pairs(" ".join(stated)):
            if (held := stages.setdefault(stage, version)) != version:
                where = "" if stage == "0" else " at an earlier stage of the chain"
                raise ModelVersionChanged(
                    f"the model version has changed from {held or 'none'} to {version or 'none'}"
                    f"{where}, and mixed_versions is refuse, so one output cannot hold both"
                )
        self._agreed, self.words = stated, " ".join(map("=".join, stages.items()))


def _pairs(words: str) -> list[tuple[str, str]]:
    return [word.partition("=")[::2] for word in words.split()]
