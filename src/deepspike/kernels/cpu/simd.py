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
from numba.extending import models, overload, register_model

# Callers leave out an intrinsic's first argument, which type checkers cannot know.
intrinsic: Callable[[Any], Any] = extending.intrinsic

LANES = 16
FLOATS = ir.VectorType(ir.FloatType(), LANES)
_WORDS = ir.VectorType(ir.IntType(32), LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


_vector = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


def _as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == _vector:
        return value
    scalar = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(FLOATS(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _WORDS(0))


def call_llvm(builder: Any, name: str, *values: Any) -> Any:
    signature = ir.FunctionType(FLOATS, [FLOATS] * len(values))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{LANES}f32")
    return builder.call(function, values)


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


def _decode(builder: Any, stored: Any, dtype: Any) -> Any:
    if dtype == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(stored, _WORDS), _WORDS(16)), FLOATS)
    return builder.uitofp(stored, FLOATS) if dtype == types.uint8 else stored


def _encode(builder: Any, value: Any, dtype: Any, stored_type: Any) -> Any:
    if dtype == types.uint16:
        bits = builder.bitcast(value, _WORDS)
        odd = builder.and_(builder.lshr(bits, _WORDS(16)), _WORDS(1))
        nearest_even = builder.lshr(builder.add(bits, builder.add(odd, _WORDS(0x7FFF))), _WORDS(16))
        is_nan = builder.fcmp_unordered("uno", value, value)
        return builder.trunc(builder.select(is_nan, _WORDS(0x7FC0), nearest_even), stored_type)
    if dtype == types.uint8:
        return builder.trunc(builder.fptosi(call_llvm(builder, "rint", value), _WORDS), stored_type)
    return value


def address(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    """A pointer to the vector that starts at element `index` of a contiguous array."""
    data = context.make_array(array_type)(context, builder, array).data
    stored_type = ir.VectorType(context.get_data_type(array_type.dtype), LANES)
    return builder.bitcast(builder.gep(data, [index]), stored_type.as_pointer())


def _access(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Emit a load, or with a fourth value a store. A partial vector goes through a buffer on the stack."""
    array, index, count, *written = values
    dtype = signature.args[0].dtype
    pointer = address(context, builder, signature.args[0], array, index)
    stored_type = ir.VectorType(context.get_data_type(dtype), LANES)
    buffer, result = cgutils.alloca_once(builder, stored_type), cgutils.alloca_once(builder, stored_type)
    stored = _encode(builder, written[0], dtype, stored_type) if written else stored_type(0)
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, part):
        with whole:
            if written:
                builder.store(stored, pointer, align=1)
            else:
                builder.store(builder.load(pointer, align=1), result)
        with part:
            builder.store(stored, buffer)
            target, source = (pointer, buffer) if written else (buffer, pointer)
            cgutils.raw_memcpy(builder, target, source, count, dtype.bitwidth // 8)
            builder.store(builder.load(buffer), result)
    return context.get_dummy_value() if written else _decode(builder, builder.load(result), dtype)


@intrinsic
def load(_: Any, array: Any, index: Any, count: Any) -> Any:
    """Up to `count` elements from flat `index`; the other lanes are 0."""
    return _vector(array, types.intp, types.intp), _access


@intrinsic
def store(_: Any, array: Any, index: Any, count: Any, value: Any) -> Any:
    """Write up to `count` lanes of `value` at flat `index`, rounding to the array's type."""
    return types.void(array, types.intp, types.intp, _vector), _access


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to fetch the cache line at flat `index`, which need not exist."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word, bytes_at = ir.IntType(32), ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [bytes_at, word, word, word])
        pointer = builder.bitcast(address(context, builder, signature.args[0], *values), bytes_at)
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, word(0), word(2), word(1)])
        return context.get_dummy_value()

    return types.void(array, types.intp), generate
