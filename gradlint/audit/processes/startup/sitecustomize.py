"""Python imports this as it starts, in each child of `gradlint run`. It must parse in any version of Python."""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if entry != _here]

if sys.version_info >= (3, 7):  # noqa: UP036
    from importlib.machinery import SourceFileLoader

    # It is loaded by its path, because this interpreter may not have gradlint.
    _loader = SourceFileLoader("_gradlint_bootstrap", os.path.join(os.path.dirname(_here), "bootstrap.py"))
    _bootstrap = type(sys)(_loader.name)
    _bootstrap.__file__ = _loader.path
    _loader.exec_module(_bootstrap)
    _bootstrap.start_in_child("gradlint.audit.processes.child")

# The program's own sitecustomize takes the place of this one. If it has none, Python ignores the ImportError.
del sys.modules["sitecustomize"]
__import__("sitecustomize")
