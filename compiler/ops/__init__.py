"""kf.ops: a catalogue of workloads over kf.nn. Each function has a default for every argument.

Stored records are found by these workloads' structural hashes, and traces name their stages and loops, so
none of those may change.
"""

from .normalization import layer_norm, rms_norm, softmax
from .products import attention, batch_matmul, dense, matmul, quantized_matmul
from .shapes import reduce, transpose
from .windows import avg_pool2d, conv2d, depthwise_conv2d, max_pool2d

__all__ = [
    "attention",
    "avg_pool2d",
    "batch_matmul",
    "conv2d",
    "dense",
    "depthwise_conv2d",
    "layer_norm",
    "matmul",
    "max_pool2d",
    "quantized_matmul",
    "reduce",
    "rms_norm",
    "softmax",
    "transpose",
]
