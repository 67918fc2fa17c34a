"""What the standard's schemas say of a node: its legal form, its outputs' shapes and its function body."""

from collections.abc import Sequence
from typing import Any

import onnx

from ...compiler.language.tensor import Tensor
from ...runtime.dtypes import DType
from . import limits
from .builder import GraphBuilder, empty, size_of
from .reading import ELEMENT_TYPES, dtype_of
from .registry import refuse
from .values import EmptyOptional, Value


def check_node(schema: onnx.defs.OpSchema, node: onnx.NodeProto, inputs: Sequence[Value | None]) -> None:
    """Refuse what the language would let pass: it promotes dtypes, and one function serves all opsets."""
    for attribute in node.attribute:
        if attribute.name not in schema.attributes:
            refuse(f"it has no attribute {attribute.name!r} at this opset.")
    if len(inputs) > schema.max_input:
        refuse(f"it has {len(inputs)} inputs, but takes at most {schema.max_input} at this opset.")
    formals = schema.inputs
    dtypes: dict[str, DType] = {}
    for position, value in enumerate(inputs):
        formal = formals[min(position, len(formals) - 1)]
        if not isinstance(value, Tensor) or not formal.is_homogeneous:
            continue
        if (first := dtypes.setdefault(formal.type_str, value.dtype)) is not value.dtype:
            refuse(f"its inputs must have one element type, but have {first} and {value.dtype}.")


def _type(value: Value | None) -> onnx.TypeProto:
    if value is None or isinstance(value, EmptyOptional):
        return onnx.TypeProto()
    if isinstance(value, list):
        element_type = ELEMENT_TYPES[value[0].dtype] if value else onnx.TensorProto.UNDEFINED
        return onnx.helper.make_sequence_type_proto(onnx.helper.make_tensor_type_proto(element_type, None))
    dtype = value.dtype.numpy if isinstance(value, Tensor) else value.dtype
    shape = [extent if isinstance(extent, int) else str(extent) for extent in value.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(dtype), shape)


def empty_outputs(
    builder: GraphBuilder, schema: onnx.defs.OpSchema, node: onnx.NodeProto, inputs: Sequence[Value | None]
) -> tuple[Tensor, ...] | None:
    """The node's outputs, if ONNX's shape inference finds that none of them has any elements."""
    given = {name: value for name, value in zip(node.input, inputs, strict=True) if value is not None}
    constants = {
        name: onnx.numpy_helper.from_array(builder.value(value))
        for name, value in given.items()
        if isinstance(value, Tensor) and size_of(value) <= limits.LIST_LENGTH and builder.is_constant(value)
        if not value.sizes
    }
    types = {name: _type(value) for name, value in given.items()}
    opsets = [onnx.helper.make_opsetid(schema.domain, schema.since_version)]
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, constants, None, opsets)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return None
    outputs, sizes = (
        [],
        {str(extent): extent for each in given.values() for extent in getattr(each, "shape", ())},
    )
    for name in node.output:
        found = inferred.get(name, onnx.TypeProto()).tensor_type
        shape = [
            each.dim_value if each.HasField("dim_value") else sizes.get(each.dim_param, -1)
            for each in found.shape.dim
        ]
        if 0 not in shape or -1 in shape:
            return None
        outputs.append(empty(shape, dtype_of(found.elem_type)))
    return tuple(outputs)


def function_body(
    schema: Any, node: onnx.NodeProto, inputs: Sequence[Value | None], opset: int
) -> onnx.FunctionProto:
    """The standard's definition of a node in other operators, with its attributes' defaults."""
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((each for each in versions if each <= opset), default=min(versions))
    if schema.has_context_dependent_function:
        types = [_type(value).SerializeToString() for value in inputs]
        content = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), types
        )
    else:
        content = schema.get_function_with_opset_version(version)
    if not content:
        refuse("the standard has no definition of it in other operators for these inputs and attributes.")
    body = onnx.FunctionProto.FromString(content)
    for name, attribute in schema.attributes.items():
        if attribute.default_value.type:
            body.attribute_proto.append(attribute.default_value)
            body.attribute_proto[-1].name = name
    return body
