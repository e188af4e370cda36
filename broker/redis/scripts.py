"""The Lua scripts, each named by its folder and file, as in "worker/pull".

Redis gives scripts no way to load a module. So the scripts that have the same flags in their first
line are sent as one bundle, with all the modules that they require. A call's first argument names
its script, and a module is run only when it is first asked for. A bundle for each script would
repeat the modules, which costs Redis about 20 MB.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
from redis.exceptions import NoScriptError

from ...config import QueueSettings
from ..keys import LAYOUT, Keys
from ..limits import limits_of
from ..tenants import FAILING_FROM, HALF_LIFE_MS
from .calls import Argument, Call, Command, T, raw

_BROKER = Path(__file__).parent.parent
_FILES = {
    file.relative_to(_BROKER).with_suffix("").as_posix().removeprefix("lua/"): file
    for file in _BROKER.rglob("*.lua")
}
NAMES = sorted(name for name in _FILES if not name.startswith("lib/"))
_REQUIRE = re.compile(r"require\('([^']+)'\)")
_COMMENT_LINE = re.compile(r"^ *--.*\n", re.MULTILINE)
_EXPORT = re.compile(r"^(?:function )?(\w+)\.(\w+)", re.MULTILINE)
_BUNDLE = """\
%s
local loaded, require = { %s }
local function module_of(name)
if false then
%s
end
end
function require(name)
  loaded[name] = loaded[name] or module_of(name)()
  return loaded[name]
end
return module_of(table.remove(ARGV, 1))()
"""
_encode = msgspec.msgpack.Encoder().encode


def script(
    name: str,
    keys: Keys,
    args: Mapping[str, object] | None = None,
    blobs: Iterable[Argument] = (),
    parse: Callable[[Any], T] = raw,
) -> Call[T]:
    """A call of a script. Bytes go among the `blobs`, since Redis's msgpack cannot read them."""
    start = "EVALSHA", _digest(_flags(name)), "2", keys.state, keys.absent, name
    return Call((*start, _encode(args or {}), *blobs), parse)


def name_of(command: Command) -> str | None:
    """The script that a command calls, if it calls one."""
    return str(command[5]) if command[:1] == ("EVALSHA",) else None


def first_unloaded(replies: list[Any]) -> int | None:
    """The place of the first script that Redis did not know, as happens after every restart."""
    return next((at for at, reply in enumerate(replies) if type(reply) is NoScriptError), None)


def loads() -> list[Command]:
    """The commands that load every script.

    So those of one round trip are missing together, and none runs before its turn and again.
    """
    return [("SCRIPT", "LOAD", _bundle(flags)) for flags in sorted(set(map(_flags, NAMES)))]


@cache
def _flags(name: str) -> str:
    with _FILES[name].open(encoding="utf-8") as file:
        return file.readline().strip()


@cache
def _bundle(flags: str) -> str:
    scripts = {name: _source(name).partition("\n")[2] for name in NAMES if _flags(name) == flags}
    modules: dict[str, str] = {}
    wanted = _REQUIRE.findall("".join(scripts.values()))
    while wanted:
        if (module := wanted.pop()) not in modules:
            modules[module] = _source(module)
            wanted += _REQUIRE.findall(modules[module])
    # Branches cost a call less than a table would, which makes a function for every module.
    branches = (
        f"elseif name == '{name}' then return function()\n{text}end\n"
        for name, text in (modules | scripts).items()
    )
    unloaded = ", ".join(f"['{name}'] = false" for name in modules)
    return _BUNDLE % (flags, unloaded, "".join(branches))


@cache
def _digest(flags: str) -> str:
    return hashlib.sha1(_bundle(flags).encode(), usedforsecurity=False).hexdigest()


@cache
def _source(name: str) -> str:
    if name == "constants":
        defaults = msgspec.json.encode(limits_of(QueueSettings())).decode()
        fading = f"HALF_LIFE_MS = {HALF_LIFE_MS}, FAILING_FROM = {FAILING_FROM}"
        return f"return {{ LAYOUT = '{LAYOUT}', DEFAULT_LIMITS = '{defaults}', {fading} }}\n"
    return _presized(_COMMENT_LINE.sub("", _FILES[name].read_text("utf-8")))


def _presized(source: str) -> str:
    """Make a module's table at its full size. Each call builds it, and growing it is costly."""
    exports = _EXPORT.findall(source)
    table = exports[0][0] if exports else ""
    fields = ", ".join(f"{field} = false" for _, field in exports)
    return source.replace(f"\nlocal {table} = {{}}\n", f"\nlocal {table} = {{ {fields} }}\n", 1)
