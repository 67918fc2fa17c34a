"""Small calls of every operator in `kf.ops`, which between them set each argument."""

import kernelfarm as kf

CALLS = [
    "attention(1, 2, 16, 16)",
    "attention(2, 2, 8, 16, key_length=24, causal=True, dtype='float16')",
    "avg_pool2d(1, 8, 12, 12)",
    "avg_pool2d(2, 3, 9, 11, 3, 2, 1, count_padding=False, dtype='float16')",
    "batch_matmul(3, 16, 32, 16)",
    "batch_matmul(2, 5, 7, 9, dtype='bfloat16')",
    "conv2d(1, 8, 14, 14, 16)",
    "conv2d(2, 4, 9, 11, 6, (3, 1), stride=2, pad=(1, 0), dilation=2, groups=2, dtype='int8')",
    "dense(16, 64, 32)",
    "dense(5, 24, 17, bias=False, activation='gelu', dtype='float16')",
    "dense(5, 24, 17, activation='relu')",
    "depthwise_conv2d(1, 16, 14, 14)",
    "depthwise_conv2d(2, 3, 9, 11, 5, stride=2, pad=2, dilation=(1, 2), dtype='float64')",
    "layer_norm(8, 64)",
    "layer_norm(3, 37, epsilon=1e-3, dtype='float16')",
    "matmul(64, 64, 64)",
    "matmul(32, 32, 32, dtype='float16')",
    "matmul(13, 37, 29, dtype='int8')",
    "max_pool2d(1, 8, 12, 12)",
    "max_pool2d(2, 3, 9, 11, 3, 2, 1, dtype='int8')",
    "quantized_matmul(16, 32, 32)",
    "quantized_matmul(5, 7, 9, scale=0.01, zero_point=3)",
    "reduce((16, 64))",
    "reduce((4, 5, 6), (0, 2), kind='max', dtype='int32')",
    "reduce((7, 9), None, kind='mean', dtype='float16')",
    "rms_norm(8, 64)",
    "rms_norm(3, 37, epsilon=1e-3, dtype='bfloat16')",
    "softmax(8, 64)",
    "softmax(3, 37, dtype='float16')",
    "transpose((32, 48))",
    "transpose((3, 4, 5), (1, 2, 0), dtype='int16')",
]


def operator_of(call):
    return call.partition("(")[0]


def workload_of(call):
    return eval(f"ops.{call}", {"ops": kf.ops})
