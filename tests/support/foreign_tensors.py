"""A stand-in for torch.Tensor, with the behaviour that a kernel's caller depends on."""


class TorchLike:
    """As in PyTorch, DLPack exports the memory alone and says nothing of the negative bit."""

    def __init__(self, memory, negative=False):
        self._memory, self._negative = memory, negative
        self.__dlpack__, self.__dlpack_device__ = memory.__dlpack__, memory.__dlpack_device__

    def is_neg(self):
        return self._negative

    def resolve_neg(self):
        return TorchLike(-self._memory) if self._negative else self

    def is_conj(self):
        return False

    def resolve_conj(self):
        return self
