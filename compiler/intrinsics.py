"""Dot-product instructions, declared as data. `tensorize` uses the first that fits."""

from dataclasses import dataclass, replace

import numpy as np

from ..runtime.dtypes import DType
from ..runtime.errors import ArgumentError
from ..runtime.targets.target import Target
from .extensions import note_extension
from .language.expression import Expression, Operation
from .language.magnitudes import magnitude
from .language.tensor import Tensor
from .language.tf32 import unrounded

OTHER_SIGN = {DType.INT8: DType.UINT8, DType.UINT8: DType.INT8}
#: A matrix tile (AMX) has this many rows, of this many bytes.
TILE_ROWS, TILE_BYTES = 16, 64


@dataclass(frozen=True, kw_only=True)
class DotProduct:
    """For each of `lanes` int32 results, sums the products of `group` neighbouring elements of two vectors.

    The LLVM function `symbol` takes the two vectors, after the running totals if it `accumulates`. It must be
    exact, up to wrapping in 32 bits.
    """

    name: str
    symbol: str
    architecture: str
    features: tuple[str, ...]
    lanes: int
    group: int
    operands: tuple[str, str]
    accumulates: bool
    #: Where `symbol` only sums pairs, in 16 bits that saturate, the function that multiplies and sums pairs
    #: of those. Such an intrinsic is used only for products that are provably small.
    widening: str | None = None

    def takes(self, first: DType, second: DType) -> bool:
        """Whether each dtype converts to its operand's without loss."""
        return all(
            np.can_cast(given.numpy, wanted)
            for given, wanted in zip((first, second), self.operands, strict=True)
        )


def _x86(
    name: str, stem: str, features: dict[int, tuple[str, ...]], operands: tuple[str, str]
) -> list[DotProduct]:
    return [
        DotProduct(
            name=f"{name}_{bits}",
            symbol=f"llvm.x86.avx512.{stem}.{bits}",
            architecture="x86_64",
            features=needed,
            lanes=bits // 32,
            group=4 // DType(operands[0]).bytes,
            operands=operands,
            accumulates=True,
        )
        for bits, needed in features.items()
    ]


def _multiply_add_words(bits: int, feature: str, symbol: str) -> DotProduct:
    return DotProduct(
        name=f"pmaddwd_{bits}",
        symbol=symbol,
        architecture="x86_64",
        features=(feature,),
        lanes=bits // 32,
        group=2,
        operands=("int16", "int16"),
        accumulates=False,
    )


def _multiply_add_bytes(words: DotProduct, symbol: str) -> DotProduct:
    name, operands = f"pmaddubsw_{words.lanes * 32}", ("uint8", "int8")
    return replace(words, name=name, symbol=symbol, group=4, operands=operands, widening=words.symbol)


def _arm(name: str, feature: str, operands: tuple[str, str]) -> DotProduct:
    return DotProduct(
        name=name,
        symbol=f"llvm.aarch64.neon.{name}.v4i32.v16i8",
        architecture="aarch64",
        features=(feature,),
        lanes=4,
        group=4,
        operands=operands,
        accumulates=True,
    )


_VNNI: dict[int, tuple[str, ...]] = {512: ("avx512vnni",), 256: ("avxvnni",)}
_WORDS_512 = _multiply_add_words(512, "avx512bw", "llvm.x86.avx512.pmaddw.d.512")
_WORDS_256 = _multiply_add_words(256, "avx2", "llvm.x86.avx2.pmadd.wd")
# Two products of this size still fit in 16 bits.
_LARGEST_SMALL_PRODUCT = 2**14 - 1

# The fastest come first.
INTRINSICS = {
    intrinsic.name: intrinsic
    for intrinsic in (
        *_x86("vnni_bytes", "vpdpbusd", _VNNI, ("uint8", "int8")),
        *_x86("vnni_words", "vpdpwssd", _VNNI, ("int16", "int16")),
        _multiply_add_bytes(_WORDS_512, "llvm.x86.avx512.pmaddubs.w.512"),
        _multiply_add_bytes(_WORDS_256, "llvm.x86.avx2.pmadd.ub.sw"),
        _WORDS_512,
        _WORDS_256,
        _multiply_add_words(128, "sse2", "llvm.x86.sse2.pmadd.wd"),
        _arm("sdot", "dotprod", ("int8", "int8")),
        _arm("udot", "dotprod", ("uint8", "uint8")),
        _arm("usdot", "i8mm", ("uint8", "int8")),
    )
}


def register_intrinsic(intrinsic: DotProduct) -> None:
    """Offer a dot-product instruction to `tensorize`, and so to the tuner."""
    if INTRINSICS.setdefault(intrinsic.name, intrinsic) != intrinsic:
        raise ArgumentError(f"there is already an intrinsic called {intrinsic.name}.")
    note_extension()


def available(target: Target, first: DType, second: DType, *, small: bool = False) -> list[DotProduct]:
    """The intrinsics that the target has and that take these dtypes, in one order or the other.

    With `small`, the products are too small to saturate, so the intrinsics that could do so count too.
    """
    return [
        intrinsic
        for intrinsic in INTRINSICS.values()
        if intrinsic.architecture == target.architecture
        and all(map(target.has, intrinsic.features))
        and (intrinsic.takes(first, second) or intrinsic.takes(second, first))
        and (small or not intrinsic.widening)
    ]


def available_for(target: Target, term: Expression | None) -> list[DotProduct]:
    """The intrinsics that can sum this term."""
    if term is None or (factors := factors_of(term)) is None:
        return []
    return available(target, factors[0].dtype, factors[1].dtype, small=is_small_product(term))


def is_small_product(term: Expression | None) -> bool:
    factors = None if term is None else factors_of(term)
    return factors is not None and are_small(*map(magnitude, factors))


def are_small(first: int, second: int) -> bool:
    """Whether two products of factors of these magnitudes have a sum that fits in 16 bits."""
    return first * second <= _LARGEST_SMALL_PRODUCT


def factors_of(term: Expression) -> tuple[Expression, Expression] | None:
    """The two sides of an int32 product, each as it was before any widening."""
    if not (isinstance(term, Operation) and term.name == "multiply" and term.dtype is DType.INT32):
        return None
    first, second = term.operands
    return _narrowest(first), _narrowest(second)


def sum_factors(tensor: Tensor) -> tuple[Expression, ...]:
    """The two factors of a stage that sums int32 products; nothing for any other stage."""
    is_sum = tensor.reduction and tensor.reduction.kind == "sum"
    return (factors_of(tensor.expressions[0]) or ()) if is_sum else ()


def half_factors_of(term: Expression) -> tuple[Expression, Expression] | None:
    """The two sides of a float32 product, if both were widened from the same kind of half float."""
    match term:
        case Operation(
            name="multiply",
            dtype=DType.FLOAT32,
            operands=(Operation(name="cast", operands=(first,)), Operation(name="cast", operands=(second,))),
        ) if first.dtype is second.dtype and first.dtype in (DType.FLOAT16, DType.BFLOAT16):
            return first, second
    return None


def matrix_factors_of(term: Expression) -> tuple[Expression, Expression] | None:
    """The two sides of a product that tensor cores take: half floats, 8-bit integers, or float32 as TF32."""
    if factors := factors_of(term):
        return factors if all(each.dtype in OTHER_SIGN for each in factors) else None
    if isinstance(term, Operation) and term.name == "multiply":
        first, second = map(unrounded, term.operands)
        if first is not None and second is not None:
            return first, second
    return half_factors_of(term)


def tile_product(term: Expression) -> tuple[str, Expression, Expression] | None:
    """The AMX instruction that sums such products, and their two sides."""
    if (halves := half_factors_of(term)) and halves[0].dtype is DType.BFLOAT16:
        return "tdpbf16ps", *halves
    if (factors := factors_of(term)) and all(each.dtype in OTHER_SIGN for each in factors):
        return f"tdpb{''.join('s' if each.dtype.is_signed else 'u' for each in factors)}d", *factors
    return None


def _narrowest(factor: Expression) -> Expression:
    while (
        isinstance(factor, Operation)
        and factor.name == "cast"
        and factor.operands[0].dtype.is_integer
        and np.can_cast(factor.operands[0].dtype.numpy, factor.dtype.numpy)
    ):
        factor = factor.operands[0]
    return factor
