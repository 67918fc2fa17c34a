"""PyTorch, for the tests that need it. Without it, importing this skips them, or in CI fails them."""

import importlib.util
import os

import pytest


def require(package):
    if importlib.util.find_spec(package) is None:
        reason = f"{package} is not installed: pip install -c constraints.txt '.[torch-tests]'"
        if os.environ.get("KERNELFARM_REQUIRE_TOOLS"):
            pytest.fail(reason)
        pytest.skip(reason, allow_module_level=True)
    return importlib.import_module(package)


torch = require("torch")
