"""The version of the installed package."""

from importlib.metadata import PackageNotFoundError, version

try:
    VERSION: str = version("jitney")
except PackageNotFoundError:  # The GPU check runs a checkout without installing it.
    VERSION = "unknown"
