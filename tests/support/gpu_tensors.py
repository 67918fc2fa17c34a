"""PyTorch's tensors on the GPU of the `gpu` fixture, as far as a build of PyTorch for the CPU allows."""

import contextlib
import types

import pytest
from kernelfarm.runtime.cuda.driver import open_gpu
from kernelfarm.runtime.pytorch import memory

from support.gpus import double
from support.pytorch import torch


class OnStandIn(torch.Tensor):
    """A tensor of the CPU over the test double's memory, which says that it is on a GPU."""

    is_cuda, is_cpu, device = True, False, torch.device("cuda", 0)

    def cpu(self):
        return self.clone().as_subclass(torch.Tensor)

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), named=None):
        if function in (torch.Tensor.clone, torch.Tensor.copy_):
            double().find(StandInCuda.stream_now, "stream").finish()
        return super().__torch_function__(function, types, arguments, named)


class StandInCuda:
    stream_now = 0

    def empty_strided(self, shape, strides, *, dtype, device):
        count = torch.empty(shape, dtype=dtype).nbytes
        start = double().memory.allocate(count + 1)
        block = torch.from_numpy(double().memory.bytes[start : start + count])
        return block.view(dtype).as_strided(shape, strides).as_subclass(OnStandIn)

    def put(self, tensor):
        return self.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=None).copy_(
            tensor
        )

    @contextlib.contextmanager
    def new_stream(self):
        with open_gpu(0).current():
            stream = open_gpu(0).new_stream()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(StandInCuda, "stream_now", int(stream))
            yield


def on_real_gpu():
    if not torch.cuda.is_available():
        pytest.skip(f"PyTorch {torch.__version__} cannot use the GPU")

    def new_stream():
        torch.cuda.synchronize()
        return torch.cuda.stream(torch.cuda.Stream())

    return types.SimpleNamespace(put=torch.Tensor.cuda, new_stream=new_stream)


def on_stand_in(monkeypatch):
    open_gpu(0)
    cuda, address_of, empty_strided = StandInCuda(), memory.address_of, torch.empty_strided

    def allocate(*arguments, **named):
        is_for_gpu = named.get("device") == OnStandIn.device
        return (cuda.empty_strided if is_for_gpu else empty_strided)(*arguments, **named)

    monkeypatch.setattr(
        memory, "address_of", lambda each: address_of(each) - double().memory.bytes.ctypes.data
    )
    monkeypatch.setattr(memory, "current_stream", lambda device: StandInCuda.stream_now)
    monkeypatch.setattr(torch, "empty_strided", allocate)
    monkeypatch.setattr("kernelfarm.runtime.pytorch.layer._PLAIN_TYPES", {torch.Tensor, OnStandIn})
    monkeypatch.setattr("kernelfarm.runtime.pytorch.layer.viewer", lambda: None)
    return cuda
