"""A script is its file, behind lua/lib/queue.lua and the libraries that its "uses:" line names."""

import re
from importlib import resources

_FOLDER = resources.files(__package__) / "lua"
_FUNCTION = re.compile(r"^local function (\w+)\(.*?^end\n", re.MULTILINE | re.DOTALL)
"""So a top-level function must close with an `end` that stands alone, at the margin."""


def names() -> list[str]:
    files = (file.name for file in _FOLDER.iterdir())
    return [name.removesuffix(".lua") for name in files if name.endswith(".lua")]


def bundle(name: str, constants: str) -> str:
    shebang, body = (_FOLDER / f"{name}.lua").read_text("utf-8").split("\n", 1)
    uses = re.search(r"^-- uses: (.*)", body, re.MULTILINE)
    libraries = [
        (_FOLDER / "lib" / f"{library}.lua").read_text("utf-8")
        for library in ["queue", *(uses[1].split() if uses else [])]
    ]
    return _without_unused("\n".join([shebang, constants, *libraries, body]))


def _without_unused(source: str) -> str:
    """Lua builds every function anew at each call of a script, whether or not it is used."""
    source = re.sub(r"^ *--.*\n", "", source, flags=re.MULTILINE)
    # A function can only be used below its definition, so one pass from the end finds them all.
    for function in reversed(list(_FUNCTION.finditer(source))):
        if not re.search(rf"{function[1]}\b", source[function.end() :]):
            source = source[: function.start()] + source[function.end() :]
    return source
