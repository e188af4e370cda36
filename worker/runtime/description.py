"""What an instance tells its worker of the handler that it has loaded."""

import site
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path

from ..messages import Load, Snapshot


def model_name(load: Load) -> str:
    """The folder or the Hub's name of a built-in's model, or "" if the handler loads none."""
    if ":" in load.handler:
        return ""
    from ...config.built_ins import traits_of

    built_in = traits_of(load.handler)
    if not built_in.default_model and built_in.output_options is not None:
        return ""
    return str(load.arguments.get("model") or built_in.default_model)


def loaded_snapshot(load: Load) -> Snapshot | None:
    """The files from the Hub that a built-in has just loaded. None for a model in a folder."""
    if load.snapshot or not (name := model_name(load)) or Path(name).is_dir():
        return load.snapshot
    from ...config.built_ins import traits_of
    from .model_files import cached_snapshot

    # A name with no owner is looked for under that of the default model first.
    owner = traits_of(load.handler).default_model.partition("/")[0]
    return cached_snapshot([name] if "/" in name or not owner else [f"{owner}/{name}", name])


def model_version(load: Load, warn: Callable[[str], None]) -> str:
    """The version that the settings give, or else that of a built-in's files, or else ""."""
    if load.model_version or not (name := model_name(load)):
        return load.model_version
    from ...config.built_ins import traits_of
    from .model_files import derive_version

    snapshot = loaded_snapshot(load)
    if not (folder := Path(snapshot.folder if snapshot else name)).is_dir():
        warn(f"the files of {name} were not found, so it has no version; set model_version")
        return ""
    keys = traits_of(load.handler).output_options
    if keys is None:
        keys = tuple(load.arguments.keys() - {"model", "dtype", "max_pixels", "max_seconds"})
    options = {key: load.arguments.get(key) for key in keys}
    return derive_version(folder, {key: one for key, one in options.items() if one is not None})


def source_folders(load: Load) -> list[str]:
    """The folders of the handler's own module, and of all loaded ones that are not installed."""
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    own = load.handler.partition(":")[0]
    folders = set()
    for name, module in list(sys.modules.items()):
        file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        is_ours = name == "__main__" or name.partition(".")[0] == "jitney"
        if name == own or not (is_ours or any(map(file.is_relative_to, installed))):
            folders |= {str(file.parent.absolute())} if file.is_file() else set()
    return sorted(folders)
