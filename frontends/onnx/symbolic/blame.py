"""Finding which run-time sizes keep a node from being imported."""

from collections.abc import Callable, Mapping, Sequence

from ....compiler.language.linear import Linear, SizeVariable
from ....compiler.language.sizes import extent_form, extent_of, with_sizes
from ....compiler.language.specializing import specialize
from ....compiler.language.tensor import Tensor, producers_first
from ..builder import GraphBuilder
from ..values import Value


def remedy(
    builder: GraphBuilder,
    inputs: Mapping[str, Value | None],
    succeeds: Callable[[dict[str, Value | None]], bool],
) -> str:
    """Advice on the size to fix, if the node `succeeds` on its inputs with that size at its usual value."""
    tensors = [each for each in inputs.values() if isinstance(each, Tensor)]
    behind = producers_first(each for each in tensors if not builder.reads_inputs(each))
    sizes = list(dict.fromkeys(size for each in (*tensors, *behind) for size in each.sizes))

    def fixed(chosen: Sequence[SizeVariable]) -> dict[str, Value | None]:
        copies = specialize(behind, {each.name: each.usual for each in chosen})
        values = {each: Linear.of(each.usual) for each in chosen}
        for tensor in (each for each in tensors if each not in copies):
            shape = tuple(extent_of(with_sizes(extent_form(extent), values)) for extent in tensor.shape)
            copies[tensor] = Tensor(tensor.name, shape, tensor.dtype)
        return {name: copies[each] if isinstance(each, Tensor) else each for name, each in inputs.items()}

    for chosen in [[each] for each in sizes] + [sizes] * (len(sizes) > 1):
        if succeeds(fixed(chosen)):
            names, option = (
                " and ".join(each.name for each in chosen),
                {each.name: each.usual for each in chosen},
            )
            return f"\nThis node cannot take {names} as a run-time size. Fix it, as in sizes={option!r}."
    return ""
