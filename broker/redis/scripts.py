"""The Lua scripts, each named by its folder and file, as in "worker/pull".

Redis gives scripts no way to load a module. So each script is sent as a bundle of itself and all
the modules that it requires, with a `require` that runs a module when it is first asked for.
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
from .calls import Argument, Call, Command, T, raw

_FILES = {f"{f.parent.name}/{f.stem}": f for f in Path(__file__).parent.parent.rglob("*.lua")}
NAMES = [name for name in _FILES if not name.startswith("lib/")]
_REQUIRE = re.compile(r"require\('([^']+)'\)")
_COMMENT_LINE = re.compile(r"^ *--.*\n", re.MULTILINE)
_EXPORT = re.compile(r"^(?:function )?(\w+)\.(\w+)", re.MULTILINE)
_LOADER = """\
local require
local modules = {
%s}
local loaded = { %s }
function require(name)
  loaded[name] = loaded[name] or modules[name]()
  return loaded[name]
end
"""
_encode = msgspec.msgpack.Encoder().encode
_names_by_digest: dict[Argument, str] = {}


def script(
    name: str,
    keys: Keys,
    args: Mapping[str, object] | None = None,
    blobs: Iterable[Argument] = (),
    parse: Callable[[Any], T] = raw,
) -> Call[T]:
    """A call of a script. Bytes go among the `blobs`, since Redis's msgpack cannot read them."""
    named = _encode(args or {})
    return Call(("EVALSHA", _digest(name), "2", keys.state, keys.absent, named, *blobs), parse)


def name_of(command: Command) -> str | None:
    """The script that a command calls, if it calls one."""
    return _names_by_digest.get(command[1]) if command[:1] == ("EVALSHA",) else None


def first_unloaded(replies: list[Any]) -> int | None:
    """The place of the first script that Redis did not know, as happens after every restart."""
    return next((at for at, reply in enumerate(replies) if type(reply) is NoScriptError), None)


def loads_for(commands: Iterable[Command]) -> list[Command]:
    """The commands that load the scripts which these call, and all others of their folders.

    The scripts of one round trip lie in one folder. So they are missing together, and none runs
    before its turn and then once more.
    """
    folders = {name.partition("/")[0] for name in map(name_of, commands) if name}
    return [("SCRIPT", "LOAD", bundle(name)) for name in NAMES if name.partition("/")[0] in folders]


@cache
def bundle(name: str) -> str:
    shebang, _, main = _source(name).partition("\n")
    modules: dict[str, str] = {}
    wanted = _REQUIRE.findall(main)
    while wanted:
        if (module := wanted.pop()) not in modules:
            modules[module] = _source(module)
            wanted += _REQUIRE.findall(modules[module])
    definitions = "".join(f"['{one}'] = function()\n{text}end,\n" for one, text in modules.items())
    unloaded = ", ".join(f"['{one}'] = false" for one in modules)
    return f"{shebang}\n{_LOADER % (definitions, unloaded)}{main}"


@cache
def _digest(name: str) -> str:
    digest = hashlib.sha1(bundle(name).encode(), usedforsecurity=False).hexdigest()
    _names_by_digest[digest] = name
    return digest


@cache
def _source(name: str) -> str:
    if name == "constants":
        defaults = msgspec.json.encode(limits_of(QueueSettings())).decode()
        return f"return {{ LAYOUT = '{LAYOUT}', DEFAULT_LIMITS = '{defaults}' }}\n"
    return _presized(_COMMENT_LINE.sub("", _FILES[name].read_text("utf-8")))


def _presized(source: str) -> str:
    """Make a module's table at its full size. Each call builds it, and growing it costs the most."""
    exports = _EXPORT.findall(source)
    table = exports[0][0] if exports else ""
    fields = ", ".join(f"{field} = false" for _, field in exports)
    return source.replace(f"\nlocal {table} = {{}}\n", f"\nlocal {table} = {{ {fields} }}\n", 1)
