import pytest


@pytest.fixture(autouse=True)
def fresh_dynamo_and_cache(tmp_path, monkeypatch):
    from support.pytorch import torch

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def builds(monkeypatch):
    """The modules that the back end has compiled. A segment that falls back on eager mode fails the test."""
    from kernelfarm.tuner.pytorch.options import BackendOptions
    from kernelfarm.tuner.pytorch.subgraph import Subgraph

    modules, build = [], BackendOptions.build

    def noting(*arguments, **named):
        modules.append(build(*arguments, **named))
        return modules[-1]

    monkeypatch.setattr(BackendOptions, "build", noting)
    monkeypatch.setattr(Subgraph, "run_eagerly", lambda *_: pytest.fail("a segment ran in PyTorch"))
    return modules
