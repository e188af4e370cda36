"""The rule that one output holds one model version. Redis's copy of it gets the same cases."""

import pytest

from jitney import ModelVersionChanged
from jitney.base.versions import OneVersion
from support.versions import AGREEING, CONFLICTING


@pytest.mark.parametrize("results", AGREEING.values(), ids=AGREEING)
def test_results_that_agree_are_taken(results):
    version = OneVersion()
    for fields in results:
        version.check(fields)
    words = {word for fields in results for word in " ".join(fields.values()).split()}
    assert set(version.words.split()) == {word for word in words if "=" in word}


@pytest.mark.parametrize(("first", "second", "told"), CONFLICTING.values(), ids=CONFLICTING)
def test_a_later_run_goes_on_from_the_words_of_an_earlier_one(first, second, told):
    earlier = OneVersion()
    earlier.check(first)
    with pytest.raises(ModelVersionChanged, match=told):
        OneVersion(earlier.words).check(second)
