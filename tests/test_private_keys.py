"""Only support/layout.py and its audit name private keys, so that a layout can change."""

import ast
import re
from fnmatch import fnmatch

import pytest

from support.rig import TESTS

_MAY_KNOW = ("support/layout*.py", "support/celery_layout.py", "test_private_keys.py")
# A reply stream is public unless its name begins with a brace. An f-string's fields appear as X.
_PRIVATE_KEY = re.compile(r"jitney:\{[^{}]*\}:(?!tasks(?![\w:])|results(?![\w:])|results:(?!\{))")


def strings_in(source):
    tree = ast.parse(source)
    parts = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            parts.update(node.values)
            yield "".join(one.value if type(one) is ast.Constant else "X" for one in node.values)
        elif isinstance(node, ast.Constant) and node not in parts:
            yield str(node.value)


def private_keys_in(source):
    return [text for text in strings_in(source) if _PRIVATE_KEY.search(text)]


def test_no_other_file_names_a_private_key():
    sources = {path.relative_to(TESTS).as_posix(): path.read_text() for path in TESTS.rglob("*.py")}
    found = {
        name: keys
        for name, source in sources.items()
        if "jitney:" in source and not any(fnmatch(name, pattern) for pattern in _MAY_KNOW)
        if (keys := private_keys_in(source))
    }
    assert not found, "give each a name that says what it means, in support/layout.py"


@pytest.mark.parametrize(
    "source",
    [
        '"jitney:{q}:inputs"',
        'b"jitney:{q}:task:doc"',
        'f"jitney:{{{queue}}}:task:{task.id}"',
        'f"jitney:{{q}}:{kind}"',
        '"jitney:{q}:" + name',
        '"jitney:{q}:results:{celery}"',
    ],
)
def test_a_private_key_is_found(source):
    assert private_keys_in(source)


@pytest.mark.parametrize(
    "source",
    ['"jitney:{q}:tasks"', '"jitney:{q}:results"', 'f"jitney:{{{queue}}}:results:{reply_to}"'],
)
def test_a_public_stream_is_let_through(source):
    assert not private_keys_in(source)
