import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.runtime.cpu.running import CpuInvocation
from kernelfarm.runtime.cpu.streaming import StreamedCalls


@pytest.mark.parametrize("is_packed", [True, False])
def test_each_call_reads_the_next_copy_of_the_constants_and_the_same_activations(is_packed):
    workload = kf.ops.dense(4, 32, 16, bias=False)
    module = kf.compile(workload, threads=1) if is_packed else kf.build(workload)
    assert bool(module.kernels[0].prepared_bytes) == is_packed
    data, weight, output = (np.ones(shape, np.float32) for shape in ((4, 16), (32, 16), (4, 32)))
    calls = StreamedCalls(CpuInvocation(module, [data, weight], [output]), 3 * weight.nbytes)
    copies = calls._prepared if is_packed else calls._constants[1]
    copies.view(np.float32)[1] *= 2
    results = []
    for value in (1, 1, 1, 10, 10):
        data.fill(value)
        assert calls.time(1) > 0
        results += np.unique(output).tolist()
    assert results == [16, 32, 16, 160, 320]
