"""Where values come from: a flag beats a variable, which beats .env, which beats jitney.toml.

The files in secrets_dir rank between the last two. In jitney.toml, a [queues.NAME] table beats the
top level. An error names the setting and the place where it was set.

pydantic-settings reads the environment and the secret files, but the layers are merged here. Its
own merging forgets where a value came from, so an error could not name the place. Its .env source
skips a broken line, so an unclosed quote in JITNEY_REDIS_URL would leave the default in force, and
its TOML source refuses a byte order mark. tests/config/test_sources.py has a case of each.
"""

import difflib
import os
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from dotenv.main import resolve_variables
from dotenv.parser import Binding, parse_stream
from pydantic import BaseModel, ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource

from ..base.errors import JitneyError
from ..base.host import nvidia
from ..base.names import check_name
from .applicability import unused_settings, with_shared_arguments
from .built_ins import traits_of
from .secret_files import list_secrets, read_secret
from .settings import ClientSettings, GatewaySettings, QueueSettings, Settings

_PREFIX = "jitney_"
_DOTENV = ".env"
_TOML = "jitney.toml"
_OUR_NAME = re.compile(rf"[^#=]*?\b({_PREFIX}\w+)", re.IGNORECASE)
"""Matches text that has a JITNEY_ name before any = or #."""
_PER_QUEUE = QueueSettings.model_fields.keys()
_GENERAL = {*Settings.model_fields, *GatewaySettings.model_fields} | _PER_QUEUE - {"handler"}
_SECRET = {
    name
    for group in (Settings, QueueSettings, GatewaySettings)
    for name, field in group.model_fields.items()
    if not field.repr
}

Group = TypeVar("Group", bound=BaseModel)


class ConfigError(JitneyError, ValueError):
    """A setting is wrong. The message is one line."""


@dataclass(frozen=True)
class WorkerConfig:
    """All that a worker is configured with: its own settings, and those of each of its queues."""

    settings: Settings
    queues: dict[str, QueueSettings]
    unknown_variables: list[str]


class _Layer(NamedTuple):
    """The values from one source of settings, and that source's name for error messages."""

    place: str
    values: Mapping[str, Any]
    is_secret: bool = False


def load(group: type[Group], **flags: Any) -> Group:
    """Read a server's group of settings. A flag of None is not given."""
    file = _Layer(_TOML, _read_toml())
    _check_keys(file, _GENERAL | {"queues"})
    above = [*_variables(), _arguments(flags)]
    return _build(group, [file, *_secrets([file, *above], group), *above])


def load_client(redis_url: str | None = None) -> ClientSettings:
    """Unknown keys pass: a producer must not fail because its workers' jitney is newer."""
    file = _Layer(_TOML, _read_toml())
    above = [*_variables(), _arguments({"redis_url": redis_url})]
    return _build(ClientSettings, [file, *_secrets([file, *above], ClientSettings), *above])


def load_worker(
    handlers: Sequence[str], flags: Mapping[str, Any], place: str = "the command line"
) -> WorkerConfig:
    """Read a worker's settings. With no `handlers`, it serves every queue in jitney.toml."""
    top = _read_toml()
    tables = top.pop("queues", {})
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise ConfigError(f"{_TOML}: write each queue as a table, [queues.NAME]")
    file = _Layer(_TOML, top)
    sections = {name: _Layer(f"{_TOML} [queues.{name}]", table) for name, table in tables.items()}
    variables = _variables()
    above = [*variables, _Layer(place, flags)]

    _check_keys(file, _GENERAL)
    _check_keys(above[-1], _GENERAL)
    for section in sections.values():
        _check_keys(section, _PER_QUEUE)
    above[:0] = _secrets([file, *above], Settings, QueueSettings)

    queues = {}
    for name, handler in _choose_handlers(handlers, tables).items():
        section = sections.get(name, _Layer("", {}))
        chosen = _Layer("the command line", {"handler": handler})
        queues[name] = _suited_to_gpus(_build(QueueSettings, [file, section, *above, chosen]))
    if unused := next(unused_settings(queues, sections, above[-1]), None):
        raise ConfigError(unused)
    queues = with_shared_arguments(queues, sections, above[-1])
    settings = _build(Settings, [file, *above])
    return WorkerConfig(settings, queues, unknown_variables(settings.secrets_dir))


def unknown_variables(secrets_dir: Path | None = None) -> list[str]:
    """The variables, and then the secret files, that have our prefix and name no setting."""
    unknown = {key for layer in _variables() for key in layer.values} - _GENERAL
    files = list_secrets(secrets_dir, _PREFIX) if secrets_dir else {}
    names = sorted((_PREFIX + key).upper() for key in unknown)
    return names + [str(file) for key, file in files.items() if key not in _GENERAL]


def _suited_to_gpus(queue: QueueSettings) -> QueueSettings:
    """A GPU needs larger batches than a CPU to be kept busy."""
    size = traits_of(queue.handler).gpu_batch_size
    if size is None or "max_batch_size" in queue.model_fields_set:
        return queue
    devices = queue.instances or nvidia.default_devices(require_gpu=False)[0]
    return queue if "cpu" in devices else queue.model_copy(update={"max_batch_size": size})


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
    """The JITNEY_ variables of .env and of the environment, in any case. An empty one is unset."""
    layers, environment = [], EnvSettingsSource(BaseSettings).env_vars
    for place, variables in ((_DOTENV, _read_dotenv()), ("the environment", environment)):
        ours = {
            name.lower().removeprefix(_PREFIX): value
            for name, value in variables.items()
            if name.lower().startswith(_PREFIX) and value
        }
        layers.append(_Layer(place, ours))
    return layers


def _secrets(layers: Sequence[_Layer], *groups: type[BaseModel]) -> list[_Layer]:
    """A layer for each file in the secrets_dir that `layers` name, if the groups have its setting.

    Other files are not opened, so a producer needs no right to read the gateway's keys.
    """
    naming = [layer for layer in layers if "secrets_dir" in layer.values]
    if not naming:
        return []
    folder = naming[-1].values["secrets_dir"]
    place = f"{naming[-1].place}: secrets_dir = {folder!r}"
    if not (folder and isinstance(folder, str)):
        raise ConfigError(f"{place}: it must be the path of a folder")
    wanted = {key for group in groups for key in group.model_fields} & _GENERAL - {"secrets_dir"}
    secrets = []
    try:
        for key, file in list_secrets(Path(folder), _PREFIX).items():
            if key in wanted:
                place = str(file)
                secrets.append(_Layer(place, {key: read_secret(file)}, is_secret=True))
    except ValueError as error:
        raise ConfigError(f"{place}: {error}") from None
    return secrets


def _read_dotenv() -> Mapping[str, str | None]:
    try:
        with open(_DOTENV, encoding="utf-8-sig") as file:
            statements = list(parse_stream(file))
    except (FileNotFoundError, IsADirectoryError):  # A virtual environment may be named .env.
        return {}
    except UnicodeDecodeError:
        raise ConfigError(f"{_DOTENV} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise ConfigError(f"{_DOTENV}: {error}") from None
    for statement in statements:
        _check_statement(statement)
    return resolve_variables([(s.key, s.value) for s in statements if s.key], override=True)


def _check_statement(statement: Binding) -> None:
    """Stop on a broken JITNEY_ line of .env, since a default must not stand in for its value.

    The parser accepts almost any key, so one such as $env:JITNEY_MODEL counts as broken too.
    Another program's broken line is ignored.
    """
    in_key = _OUR_NAME.match(statement.key or "")
    if statement.error or (in_key and in_key[1] != statement.key):
        text, first_line = statement.original
        for number, line in enumerate(text.split("\n"), first_line):
            if name := _OUR_NAME.match(line):
                raise ConfigError(
                    f"{_DOTENV}: line {number} cannot be read; "
                    f"write {name[1].upper()}=VALUE, and close any quote"
                )


def _check_keys(layer: _Layer, known: Iterable[str]) -> None:
    for key in layer.values.keys() - known:
        close = difflib.get_close_matches(key.lower(), list(known), n=1)
        hint = f"; did you mean {close[0]}?" if close else ""
        raise ConfigError(f"{layer.place}: {key!r} is not a setting here{hint}")


def _build(group: type[Group], layers: Sequence[_Layer]) -> Group:
    """Merge the layers, lowest first. `options` merges by key; any other value is replaced."""
    values: dict[str, Any] = {}
    origins: dict[str, _Layer] = {}
    try:
        for layer in layers:
            for key in layer.values.keys() & group.model_fields.keys():
                value, origins[key] = layer.values[key], layer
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
        shown = "" if key in _SECRET or origins[key].is_secret else f" = {values[key]!r}"
        raise ConfigError(f"{origins[key].place}: {key}{shown}: {reason}") from None
