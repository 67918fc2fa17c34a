import pytest
from kernelfarm.compiler import extensions, intrinsics
from kernelfarm.compiler.lowering import PASSES
from kernelfarm.compiler.schedule.instruction import KINDS


@pytest.fixture
def forget_extensions():
    registries = [KINDS, intrinsics.INTRINSICS, extensions._modules]
    saved = [dict(registry) for registry in registries]
    passes = dict(PASSES.all)
    yield
    PASSES.all = passes
    for registry, content in zip(registries, saved, strict=True):
        registry.clear()
        registry.update(content)
