"""What Dynamo calls with each graph that it captures. pyproject.toml registers it as "kernelfarm"."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.fx import GraphModule

from ...frontends.pytorch.expansion import tensors_in
from .options import BackendOptions
from .splitting import split


def compile_graph(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """AOTAutograd turns the graph into pure ATen operators, and itself writes to and views the inputs."""
    checked = BackendOptions.parse(options or {}, mode)
    results = [node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes]
    if any(each.grad_fn for each in tensors_in(results)):
        _warn_of_gradients()
        return graph.forward
    inference = functools.partial(_compile_inference, checked)
    # A gradient can also flow through a write to an input, which only AOTAutograd sees.
    capture = aot_autograd(fw_compiler=_leave_forward, bw_compiler=_leave, inference_compiler=inference)
    return capture(graph, example_inputs)


def _warn_of_gradients() -> None:
    warnings.warn(
        "kernelfarm compiles for inference, so this graph runs in PyTorch: it needs gradients. "
        "Call the module under torch.no_grad() or torch.inference_mode().",
        stacklevel=1,
    )


def _leave(graph: GraphModule, example_inputs: Sequence[Any]) -> Any:
    return make_boxed_func(graph.forward)


def _leave_forward(graph: GraphModule, example_inputs: Sequence[Any]) -> Any:
    _warn_of_gradients()
    return _leave(graph, example_inputs)


def _compile_inference(options: BackendOptions, graph: GraphModule, example_inputs: Sequence[Any]) -> Any:
    metadata = TracingContext.get().fw_metadata
    assert metadata is not None
    placeholders = graph.graph.find_nodes(op="placeholder")
    # Dynamo calls an input static if it is a parameter, a buffer or another attribute of a module.
    weights = {
        placeholders[position]
        for position in metadata.static_input_indices
        if not metadata.input_info[position].mutates_data
    }
    compiled, unsupported = split(graph, weights, options)
    # The layer that `to_torch()` gives is compiled already.
    unsupported.pop("kernelfarm.call.default", None)
    if unsupported:
        lines = [f"  {operator}" + f": {cause}" * bool(cause) for operator, cause in unsupported.items()]
        warnings.warn("\n".join(["kernelfarm leaves these operators to PyTorch:", *lines]), stacklevel=1)
    return make_boxed_func(compiled.forward)
