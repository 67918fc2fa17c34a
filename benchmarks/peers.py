"""The benchmark's rows: each a workload, and every way that OpenBLAS or onnxruntime can compute it."""

import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import kernelfarm as kf
import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

Call = Callable[[], np.ndarray]
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Row:
    workload: kf.Workload
    #: ONNX nodes that compute "result" from the workload's inputs.
    nodes: list = field(default_factory=list)
    blas: bool = False

    def peers(self, arrays: Arrays, expected: np.ndarray, threads: int) -> Iterator[tuple[str, Call]]:
        # onnxruntime folds a bias into its kernels only if it is constant, so it may have that too.
        constant = {each.name for each in self.workload.inputs if each.constant or each.name == "bias"}
        if self.blas:
            result = np.empty_like(expected)
            yield "OpenBLAS", lambda: np.matmul(*arrays.values(), out=result)
        # Its highest level adds a blocked layout for convolutions, which is not always a gain.
        for level in ("ALL", "EXTENDED") if self.nodes[0].op_type == "Conv" else ("ALL",):
            yield "onnxruntime", Session(self.nodes, arrays, constant, expected, threads, level)
        if self.nodes[0].op_type == "MatMulInteger":
            # The same product from unsigned operands with zero points, which some processors run faster.
            zero = np.array(128, np.uint8)
            for names in (["A"], ["A", "B"]):
                shifted = {name: (arrays[name].astype(np.int16) + 128).astype(np.uint8) for name in names}
                zeros = {f"{name}_zero": zero for name in names}
                nodes = [node("MatMulInteger", f"A B {' '.join(zeros)}")]
                yield (
                    "onnxruntime",
                    Session(nodes, arrays | shifted | zeros, set(zeros), expected, threads, "ALL"),
                )


class Session:
    """A call of onnxruntime. Bound buffers spare it an allocation and a conversion each time."""

    def __init__(
        self, nodes: list, arrays: Arrays, constant: set[str], like: np.ndarray, threads: int, level: str
    ) -> None:
        def describe(name: str, array: np.ndarray) -> object:
            return helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
            )

        self._fed = {name: array for name, array in arrays.items() if name not in constant}
        weights = [numpy_helper.from_array(arrays[name], name) for name in constant]
        inputs = [describe(name, array) for name, array in self._fed.items()]
        graph = helper.make_graph(nodes, "row", inputs, [describe("result", like)], weights)
        self._model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
        self._options = options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}")
        self._runner = self._load()
        self._binding, self._result = self._runner.io_binding(), aligned(np.empty_like(like))
        for name, array in self._fed.items():
            self._binding.bind_cpu_input(name, array)
        self._binding.bind_output("result", "cpu", 0, like.dtype, like.shape, self._result.ctypes.data)

    def __call__(self) -> np.ndarray:
        self._runner.run_with_iobinding(self._binding)
        return self._result

    def conversion_share(self) -> float:
        """The share of its time, by its own profiler, that goes to converting between NCHW and NCHWc.

        Inside a network it would pay that once, and not for each layer.
        """
        with tempfile.TemporaryDirectory() as folder:
            self._options.enable_profiling, self._options.profile_file_prefix = True, f"{folder}/profile"
            runner = self._load()
            for _ in range(31):
                runner.run(None, self._fed)
            events = json.loads(Path(runner.end_profiling()).read_text())
        samples = defaultdict(list)
        for event in events:
            if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
                samples[event["name"], event["args"]["op_name"]].append(event["dur"])
        medians = [(operator, statistics.median(times)) for (_, operator), times in samples.items()]
        converting = sum(time for operator, time in medians if operator.startswith("Reorder"))
        return converting / sum(time for _, time in medians)

    def _load(self) -> onnxruntime.InferenceSession:
        return onnxruntime.InferenceSession(
            self._model.SerializeToString(), self._options, ["CPUExecutionProvider"]
        )


def aligned(array: np.ndarray) -> np.ndarray:
    """A copy that starts on a cache line. Every contender gets such arrays."""
    raw = np.empty(array.nbytes + 64, np.uint8)
    copy = raw[-raw.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def node(kind: str, inputs: str, output: str = "result", **attributes: object) -> object:
    return helper.make_node(kind, inputs.split(), [output], **attributes)


def matmul(m: int, n: int, k: int) -> Row:
    return Row(kf.ops.matmul(m, n, k), [node("MatMul", "A B")], blas=True)


def convolution(channels: int, size: int, filters: int, kernel: int, stride: int) -> Row:
    workload = kf.ops.conv2d(1, channels, size, size, filters, kernel, stride, kernel // 2)
    return Row(workload, [node("Conv", "data weight", strides=[stride] * 2, pads=[kernel // 2] * 4)])


def dense_gelu(m: int, n: int, k: int) -> Row:
    nodes = [node("Gemm", "data weight bias", "sum", transB=1), node("Gelu", "sum")]
    return Row(kf.ops.dense(m, n, k, activation="gelu"), nodes)


def depthwise(channels: int, size: int, kernel: int, stride: int) -> Row:
    workload = kf.ops.depthwise_conv2d(1, channels, size, size, kernel, stride, kernel // 2)
    attributes = {"strides": [stride] * 2, "pads": [kernel // 2] * 4, "group": channels}
    return Row(workload, [node("Conv", "data weight", **attributes)])


def softmax(m: int, n: int) -> Row:
    return Row(kf.ops.softmax(m, n), [node("Softmax", "data")])


def layer_norm(m: int, n: int) -> Row:
    return Row(kf.ops.layer_norm(m, n), [node("LayerNormalization", "data weight bias")])


def batch_matmul(batch: int, m: int, n: int, k: int) -> Row:
    return Row(kf.ops.batch_matmul(batch, m, n, k), [node("MatMul", "A B")], blas=True)


def int8_matmul(m: int, n: int, k: int) -> Row:
    return Row(kf.ops.matmul(m, n, k, dtype="int8"), [node("MatMulInteger", "A B")])


ROWS = {
    "matmul 128³": matmul(128, 128, 128),
    "matmul 512³": matmul(512, 512, 512),
    "matmul 1024³": matmul(1024, 1024, 1024),
    "matmul (1000, 1001, 999)": matmul(1000, 1001, 999),
    "matmul (128, 3072, 768)": matmul(128, 3072, 768),
    "matmul (1, 4096, 4096)": matmul(1, 4096, 4096),
    "batch matmul 12x(128, 128, 64)": batch_matmul(12, 128, 128, 64),
    "dense + bias + GELU (128, 3072, 768)": dense_gelu(128, 3072, 768),
    "conv 7x7/2, 3x224² to 64": convolution(3, 224, 64, 7, 2),
    "conv 3x3, 64x56² to 64": convolution(64, 56, 64, 3, 1),
    "conv 3x3/2, 128x28² to 256": convolution(128, 28, 256, 3, 2),
    "conv 3x3, 512x7² to 512": convolution(512, 7, 512, 3, 1),
    "conv 1x1/2, 64x56² to 128": convolution(64, 56, 128, 1, 2),
    "depthwise 3x3, 144x56²": depthwise(144, 56, 3, 1),
    "softmax 1024²": softmax(1024, 1024),
    "layer norm 1024²": layer_norm(1024, 1024),
    "int8 matmul 512³": int8_matmul(512, 512, 512),
}

# A check that the rules carry over to other shapes.
OTHER_ROWS = {
    "matmul (67, 331, 1543)": matmul(67, 331, 1543),
    "matmul (4096, 24, 200)": matmul(4096, 24, 200),
    "matmul (2048, 1, 2048)": matmul(2048, 1, 2048),
    "batch matmul 32x(49, 49, 32)": batch_matmul(32, 49, 49, 32),
    "dense + bias + GELU (7, 1000, 2048)": dense_gelu(7, 1000, 2048),
    "conv 5x5, 24x35² to 40": convolution(24, 35, 40, 5, 1),
    "conv 1x1, 256x14² to 1024": convolution(256, 14, 1024, 1, 1),
    "depthwise 5x5/2, 240x28²": depthwise(240, 28, 5, 2),
    "softmax (3000, 77)": softmax(3000, 77),
    "layer norm (197, 768)": layer_norm(197, 768),
    "int8 matmul (100, 770, 333)": int8_matmul(100, 770, 333),
}
