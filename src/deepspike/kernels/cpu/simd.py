"""A vector of 16 float32 lanes for Numba, with ordinary operators.

LLVM maps it to one AVX-512 register, two AVX2 or four NEON, so no loop depends on the auto-vectoriser.
Arithmetic is strict IEEE: nothing is reordered or contracted, and NaN is kept. A comparison gives 1.0 or
0.0 in each lane. In memory, uint16 arrays hold bfloat16 and uint8 arrays hold whole numbers.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import models, overload, register_model

# Callers leave out an intrinsic's first argument, which type checkers cannot know.
intrinsic: Callable[[Any], Any] = extending.intrinsic

LANES = 16
FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(ir.IntType(32), LANES)
_HALVES = ir.VectorType(ir.IntType(16), LANES)

# Of the CPU that Numba compiles for, which its cache is keyed by.
_, _NAME, _LISTED = cpu_target.target_context.codegen().magic_tuple()
_FEATURES = _LISTED.split(",")
IS_AMD = _NAME.startswith("znver")
HAS_AVX512 = {"+avx512bw", "+avx512vl"} <= {*_FEATURES}
"""Whether there are 32 registers of a whole vector each, and loads and stores under a mask."""
HAS_BFLOAT16 = HAS_AVX512 and "+avx512bf16" in _FEATURES
HAS_VNNI = HAS_AVX512 and "+avx512vnni" in _FEATURES


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


_vector = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


def repeated(builder: Any, scalar: Any) -> Any:
    """Emit a vector with `scalar` in every lane."""
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, WORDS(0))


def _as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    return value if kind == _vector else repeated(builder, context.cast(builder, value, kind, types.float32))


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    """Emit a call of LLVM's intrinsic `name`, which gives the type `result`."""
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), values)


def call_llvm(builder: Any, name: str, *values: Any) -> Any:
    return call(builder, f"{name}.v{LANES}f32", FLOATS, *values)


def _lanewise(emit: Callable[..., Any], arity: int) -> Any:
    """A Numba function of vectors or numbers, from `emit(builder, *vectors)`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_as_vector(context, builder, *pair) for pair in pairs))

    typers = {
        1: lambda _, a: (_vector(a), generate),
        2: lambda _, a, b: (_vector(a, b), generate),
        3: lambda _, a, b, c: (_vector(a, b, c), generate),
    }
    return intrinsic(typers[arity])


def _define_operator(symbol: Any, emit: Callable[..., Any]) -> None:
    function = _lanewise(emit, 2)
    overload(symbol)(lambda a, b: (lambda a, b: function(a, b)) if _vector in (a, b) else None)


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(symbol, a, b), FLOATS(1), FLOATS(0))


for _symbol, _emit in {
    operator.add: ir.IRBuilder.fadd,
    operator.sub: ir.IRBuilder.fsub,
    operator.mul: ir.IRBuilder.fmul,
    operator.truediv: ir.IRBuilder.fdiv,
    operator.eq: _comparison("=="),
    operator.ge: _comparison(">="),
    operator.gt: _comparison(">"),
    operator.le: _comparison("<="),
    operator.lt: _comparison("<"),
}.items():
    _define_operator(_symbol, _emit)

splat = _lanewise(lambda builder, a: a, 1)
absolute = _lanewise(lambda builder, a: call_llvm(builder, "fabs", a), 1)
floor = _lanewise(lambda builder, a: call_llvm(builder, "floor", a), 1)
round_even = _lanewise(lambda builder, a: call_llvm(builder, "rint", a), 1)
multiply_add = _lanewise(lambda builder, a, b, c: call_llvm(builder, "fmuladd", a, b, c), 3)
where = _lanewise(lambda builder, mask, a, b: builder.select(builder.fcmp_ordered(">", mask, FLOATS(0)), a, b), 3)


def _decode(builder: Any, stored: Any) -> Any:
    if stored.type == _HALVES:
        return builder.bitcast(builder.shl(builder.zext(stored, WORDS), WORDS(16)), FLOATS)
    return stored if stored.type == FLOATS else builder.uitofp(stored, FLOATS)


def to_bfloat16(builder: Any, value: Any) -> Any:
    """Emit the 16 bits of each lane's nearest bfloat16. The hardware's own conversion flushes denormals to zero."""
    if HAS_BFLOAT16:
        return call(builder, "x86.avx512bf16.cvtneps2bf16.512", _HALVES, value)
    bits = builder.bitcast(value, WORDS)
    odd = builder.and_(builder.lshr(bits, WORDS(16)), WORDS(1))
    nearest_even = builder.lshr(builder.add(bits, builder.add(odd, WORDS(0x7FFF))), WORDS(16))
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.trunc(builder.select(is_nan, WORDS(0x7FC0), nearest_even), _HALVES)


def _encode(builder: Any, value: Any, stored_type: Any) -> Any:
    if stored_type == _HALVES:
        return to_bfloat16(builder, value)
    if stored_type == FLOATS:
        return value
    return builder.trunc(builder.fptosi(call_llvm(builder, "rint", value), WORDS), stored_type)


def address(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    """A pointer to the vector that starts at element `index` of a contiguous array."""
    data = context.make_array(array_type)(context, builder, array).data
    stored_type = ir.VectorType(context.get_data_type(array_type.dtype), LANES)
    return builder.bitcast(builder.gep(data, [index]), stored_type.as_pointer())


def lanes_below(builder: Any, count: Any) -> Any:
    """Emit the mask of the first `count` lanes."""
    return builder.icmp_signed("<", WORDS(list(range(LANES))), repeated(builder, builder.trunc(count, WORDS.element)))


def _masked(name: str, stored_type: Any) -> str:
    return f"masked.{name}.v{LANES}{stored_type.element.intrinsic_name}.p0"


def read(builder: Any, pointer: Any, kind: Any, mask: Any = None) -> Any:
    """Emit a load of a vector of type `kind`, as floats. Lanes outside `mask` are 0, and are not touched."""
    if mask is None:
        return _decode(builder, builder.load(pointer, align=1))
    return _decode(builder, call(builder, _masked("load", kind), kind, pointer, WORDS.element(1), mask, kind(None)))


def write(builder: Any, value: Any, pointer: Any, kind: Any, mask: Any = None) -> None:
    """Emit the store that matches `read`."""
    stored = _encode(builder, value, kind)
    if mask is None:
        builder.store(stored, pointer, align=1)
    else:
        call(builder, _masked("store", kind), ir.VoidType(), stored, pointer, WORDS.element(1), mask)


def _access(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Emit a load, or with a fourth value a store. Without masks, a partial vector goes through the stack."""
    array, index, count, *written = values
    dtype = signature.args[0].dtype
    pointer = address(context, builder, signature.args[0], array, index)
    kind = ir.VectorType(context.get_data_type(dtype), LANES)
    buffer, result = cgutils.alloca_once(builder, kind), cgutils.alloca_once(builder, FLOATS)

    def move(place: Any, mask: Any = None) -> None:
        if written:
            write(builder, written[0], place, kind, mask)
        else:
            builder.store(read(builder, place, kind, mask), result)

    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, part):
        with whole:
            move(pointer)
        with part:
            if HAS_AVX512:
                move(pointer, lanes_below(builder, count))
            elif written:
                move(buffer)
                cgutils.raw_memcpy(builder, pointer, buffer, count, dtype.bitwidth // 8)
            else:
                builder.store(kind(None), buffer)
                cgutils.raw_memcpy(builder, buffer, pointer, count, dtype.bitwidth // 8)
                move(buffer)
    return context.get_dummy_value() if written else builder.load(result)


@intrinsic
def load(_: Any, array: Any, index: Any, count: Any) -> Any:
    """Up to `count` elements from flat `index`; the other lanes are 0."""
    return _vector(array, types.intp, types.intp), _access


@intrinsic
def store(_: Any, array: Any, index: Any, count: Any, value: Any) -> Any:
    """Write up to `count` lanes of `value` at flat `index`, rounding to the array's type."""
    return types.void(array, types.intp, types.intp, _vector), _access


def fetch(builder: Any, pointer: Any) -> None:
    """Emit a prefetch into the second-level cache."""
    word = WORDS.element
    bytes_at = builder.bitcast(pointer, ir.IntType(8).as_pointer())
    call(builder, "prefetch.p0", ir.VoidType(), bytes_at, word(0), word(2), word(1))


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to fetch the cache line at flat `index`, which need not exist."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        fetch(builder, address(context, builder, signature.args[0], *values))
        return context.get_dummy_value()

    return types.void(array, types.intp), generate
