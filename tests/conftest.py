from pathlib import Path

_GPU_TESTS = Path(__file__).parent / "runtime" / "cuda"


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` imports no other tests, so a machine with a GPU need not have Ray and the like."""
    if config.getoption("markexpr") == "gpu" and collection_path.name.startswith("test_"):
        return collection_path.parent != _GPU_TESTS or None
    return None
