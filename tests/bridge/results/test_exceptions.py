import sys
import types

import pytest

from jitney.bridge.results.canvas import rebuild_exception


@pytest.mark.parametrize(
    ("module", "name"),
    [("unloaded", "Error"), ("lazy", "Error"), ("os", "getcwd"), ("builtins", "SystemExit")],
)
def test_a_stored_exception_imports_and_calls_nothing(tmp_path, monkeypatch, module, name):
    (tmp_path / "unloaded.py").write_text("class Error(Exception): pass")
    monkeypatch.syspath_prepend(tmp_path)
    lazy = types.ModuleType("lazy")
    lazy.__getattr__ = lambda name: getattr(__import__("unloaded"), name)
    monkeypatch.setitem(sys.modules, "lazy", lazy)

    error = rebuild_exception({"exc_module": module, "exc_type": name, "exc_message": ["tea", 3]})
    assert isinstance(error, Exception)
    assert (type(error).__module__, type(error).__name__, error.args) == (module, name, ("tea", 3))
    assert "unloaded" not in sys.modules
