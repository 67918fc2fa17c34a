"""Making PyTorch's tensors and finding their memory, on any of its devices."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..dtypes import DType

CPU = torch.device("cpu")
#: Takes a shape, strides and a dtype. Inductor allocates with it too: it is much quicker than `torch.empty`.
allocate = torch._C._dynamo.guards._empty_strided_cpu


def layout(shape: tuple[int, ...], dtype: DType) -> tuple[Any, ...]:
    """The arguments of `allocate` for a dense tensor."""
    return shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), getattr(torch, dtype)


def allocate_on(
    device: torch.device, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> Any:
    if device == CPU:
        return allocate(shape, strides, dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def device_of(values: Sequence[Any]) -> torch.device:
    """Where work on these belongs: on the first GPU that holds one of them, or else on the CPU."""
    return next((each.device for each in values if isinstance(each, torch.Tensor) and each.is_cuda), CPU)


def current_stream(device: torch.device) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


def _address_from_storage(tensor: torch.Tensor) -> int:
    return int(torch._C._data_address(tensor) + tensor.storage_offset() * tensor.element_size())


#: Unlike `data_ptr`, it does not count as a write. A GPU's machine may have a PyTorch without the method.
address_of: Callable[[Any], int] = getattr(torch.Tensor, "const_data_ptr", _address_from_storage)
