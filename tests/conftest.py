import signal
from pathlib import Path

_GPU_TESTS = Path(__file__).parent / "runtime" / "cuda"


def pytest_configure():
    """A shell starts `make test &` with SIGINT ignored, which the programs under test would inherit."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` imports no other tests, so a machine with a GPU need not have Ray and the like."""
    if config.getoption("markexpr") == "gpu" and collection_path.name.startswith("test_"):
        return collection_path.parent != _GPU_TESTS or None
    return None
