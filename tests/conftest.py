import re
import signal
from pathlib import Path

import pytest
from support.gpus import cuda, gpu, is_gpu_expected, real_cuda, real_gpu, stand_in, stand_in_cuda  # noqa: F401

_TESTS = Path(__file__).parent
_USES_A_GPU = re.compile(r"real_gpu|mark\.gpu|def test_\w+\([^)]*\b(gpu|cuda)\b")
# These start no agent, except in the two files that are named below.
_WITHOUT_A_LAB = (
    "compiler",
    "frontends",
    "tuner/search",
    "tuner/spaces",
    "runtime/pytorch",
    "runtime/targets",
    "devices/backends/bare/test_architectures.py",
)


def pytest_configure():
    """A shell starts `make test &` with SIGINT ignored, which the programs under test would inherit."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Agents on one host divide its cores among them, so the tests that may start one run in turn."""
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            is_apart = any(item.path.is_relative_to(_TESTS / each) for each in _WITHOUT_A_LAB)
            if not is_apart or item.path.name in ("test_manual.py", "test_refusals.py"):
                item.add_marker(pytest.mark.xdist_group("lab"))


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` and `-k stand_in` import no other tests, so a GPU's machine need not have Ray and the like."""
    is_for_gpu = config.getoption("markexpr") == "gpu" or config.getoption("keyword") == "stand_in"
    if is_for_gpu and collection_path.name.startswith("test_"):
        return not (collection_path.is_dir() or _USES_A_GPU.search(collection_path.read_text())) or None
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return _fail_if_skipped(report) if item.get_closest_marker("gpu") else report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    return _fail_if_skipped(report) if collector.config.getoption("markexpr") == "gpu" else report


def _fail_if_skipped(report):
    if report.skipped and not hasattr(report, "wasxfail") and is_gpu_expected():
        report.outcome = "failed"
        report.longrepr = f"Where there is a GPU, its tests must run. {report.longrepr[-1]}"
    return report
