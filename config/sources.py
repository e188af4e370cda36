"""Where values come from: a flag beats a variable, which beats .env, which beats jitney.toml.

In jitney.toml, a [queues.NAME] table beats the top level. An error names the setting and
the place where it was set.
"""

import difflib
import os
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_settings import BaseSettings, DotEnvSettingsSource, EnvSettingsSource

from .settings import ClientSettings, GatewaySettings, QueueSettings, Settings, check_name

_PREFIX = "jitney_"
_DOTENV = ".env"
_TOML = "jitney.toml"
_MEANT_FOR_US = re.compile(rf"[^#=]*?\b({_PREFIX}\w+)")
_PER_QUEUE = QueueSettings.model_fields.keys()
_GENERAL = {*Settings.model_fields, *GatewaySettings.model_fields} | _PER_QUEUE - {"handler"}
_SECRET = {
    name
    for group in (Settings, QueueSettings, GatewaySettings)
    for name, field in group.model_fields.items()
    if not field.repr
}

Group = TypeVar("Group", bound=BaseModel)


class ConfigError(ValueError):
    """A setting is wrong. The message is one line."""


@dataclass(frozen=True)
class WorkerConfig:
    settings: Settings
    queues: dict[str, QueueSettings]
    unknown_variables: list[str]


class _Layer(NamedTuple):
    place: str
    values: Mapping[str, Any]


def load(group: type[Group], **flags: Any) -> Group:
    """Read a server's group of settings. A flag of None is not given."""
    file = _Layer(_TOML, _read_toml())
    _check_keys(file, _GENERAL | {"queues"})
    return _build(group, [file, *_variables(), _arguments(flags)])


def load_client(redis_url: str | None = None) -> ClientSettings:
    """Unknown keys pass: a producer must not fail because its workers' jitney is newer."""
    layers = [_Layer(_TOML, _read_toml()), *_variables(), _arguments({"redis_url": redis_url})]
    return _build(ClientSettings, layers)


def load_worker(handlers: Sequence[str], flags: Mapping[str, Any]) -> WorkerConfig:
    """Read a worker's settings. With no `handlers`, it serves every queue in jitney.toml."""
    top = _read_toml()
    tables = top.pop("queues", {})
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise ConfigError(f"{_TOML}: write each queue as a table, [queues.NAME]")
    file = _Layer(_TOML, top)
    sections = {name: _Layer(f"{_TOML} [queues.{name}]", table) for name, table in tables.items()}
    variables = _variables()
    above = [*variables, _Layer("the command line", flags)]

    _check_keys(file, _GENERAL)
    for section in sections.values():
        _check_keys(section, _PER_QUEUE)

    queues = {}
    for name, handler in _choose_handlers(handlers, tables).items():
        section = sections.get(name, _Layer("", {}))
        chosen = _Layer("the command line", {"handler": handler})
        queues[name] = _build(QueueSettings, [file, section, *above, chosen])
    unknown = {key for layer in variables for key in layer.values} - _GENERAL
    return WorkerConfig(
        _build(Settings, [file, *above]), queues, sorted((_PREFIX + k).upper() for k in unknown)
    )


def _choose_handlers(specs: Sequence[str], tables: Mapping[str, Any]) -> dict[str, str]:
    chosen: dict[str, str] = {}
    for spec in specs or tables:
        name, equals, handler = spec.rpartition("=")
        if not equals and spec in tables:
            name, handler = spec, tables[spec].get("handler", spec)
        elif not equals:
            name = handler.rpartition(":")[2].rpartition(".")[2].lower()
        try:
            check_name(name, f"the queue name for {handler!r}")
        except ValueError as error:
            raise ConfigError(str(error)) from None
        if name in chosen:
            raise ConfigError(f"two handlers serve the queue {name!r}; name one as QUEUE=HANDLER")
        chosen[name] = handler
    if not chosen:
        raise ConfigError(
            f"name a handler, as in `jitney worker embed`, or add a [queues.NAME] table to {_TOML}"
        )
    return chosen


def _arguments(flags: Mapping[str, Any]) -> _Layer:
    return _Layer("the arguments", {k: value for k, value in flags.items() if value is not None})


def _read_toml() -> dict[str, Any]:
    if not os.path.isfile(_TOML):
        return {}
    try:
        return tomllib.loads(Path(_TOML).read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ConfigError(f"{_TOML} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise ConfigError(f"{_TOML}: {error}") from None


def _variables() -> list[_Layer]:
    try:
        dotenv = DotEnvSettingsSource(BaseSettings, _DOTENV, env_file_encoding="utf-8-sig")
        _check_dotenv(dotenv.env_vars)
    except UnicodeDecodeError:
        raise ConfigError(f"{_DOTENV} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise ConfigError(f"{_DOTENV}: {error}") from None
    return [
        _Layer(
            place,
            {
                key.removeprefix(_PREFIX): value
                for key, value in source.env_vars.items()
                if key.startswith(_PREFIX) and value
            },
        )
        for place, source in (
            (_DOTENV, dotenv),
            ("the environment", EnvSettingsSource(BaseSettings)),
        )
    ]


def _check_dotenv(read: Mapping[str, str | None]) -> None:
    """The parser passes over a broken line, and a default must not stand in for one of ours."""
    text = Path(_DOTENV).read_text(encoding="utf-8-sig") if os.path.isfile(_DOTENV) else ""
    values = "\0".join(filter(None, read.values())).lower()  # One may span lines.
    for number, line in enumerate(text.lower().split("\n"), 1):
        meant = _MEANT_FOR_US.match(line)
        if meant and meant[1] not in read and f"\n{meant[0]}" not in values:
            raise ConfigError(
                f"{_DOTENV}: line {number} cannot be read; "
                f"write {meant[1].upper()}=VALUE, and close any quote"
            )


def _check_keys(layer: _Layer, known: Iterable[str]) -> None:
    for key in layer.values.keys() - known:
        close = difflib.get_close_matches(key.lower(), list(known), n=1)
        hint = f"; did you mean {close[0]}?" if close else ""
        raise ConfigError(f"{layer.place}: {key!r} is not a setting here{hint}")


def _build(group: type[Group], layers: Sequence[_Layer]) -> Group:
    """Merge the layers, lowest first. `options` merges by key; any other value is replaced."""
    values: dict[str, Any] = {}
    places: dict[str, str] = {}
    try:
        for layer in layers:
            for key in layer.values.keys() & group.model_fields.keys():
                value, places[key] = layer.values[key], layer.place
                if key == "options":
                    value = values.get(key, {}) | QueueSettings(options=value).options
                values[key] = value
        return group.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        reason = fault["msg"].removeprefix("Value error, ")
        if not fault["loc"]:
            raise ConfigError(reason) from None
        key = str(fault["loc"][0])
        shown = "" if key in _SECRET else f" = {values[key]!r}"
        raise ConfigError(f"{places[key]}: {key}{shown}: {reason}") from None
