"""Explicit SIMD vectors for Numba.

Numba's auto-vectorizer does not keep a tile of accumulators in registers. Kernels do so with
``Vector`` values: load one from an array, apply ``+ - *`` and ``fma`` (scalars broadcast), and
store it. Loads and stores run along the last axis and check no bounds.

``emit_*`` functions generate LLVM IR; ``lower`` functions are Numba's code generation callbacks.
"""

import operator
import platform
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy.typing import DTypeLike

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
REGISTER_BYTES = 64 if "+avx512f" in _FEATURES else 32 if "+avx" in _FEATURES else 16
# Every 64-bit ARM has NEON, but LLVM may not list it among the host's features.
_HAS_NEON = "+neon" in _FEATURES or platform.machine().lower() in ("arm64", "aarch64")
HAS_FEW_REGISTERS = "+avx512f" not in _FEATURES and not _HAS_NEON  # 16 instead of 32
# A panel is the widest vector of which four fit in the registers beside their operands.
PANEL_REGISTERS = 2 if HAS_FEW_REGISTERS else 4
INT16_PAIR = types.uint32  # two signed 16-bit integers
# Scales integer dot products that are accumulated as floats. This makes the accumulation an FMA;
# an addition would compete with the integer conversion for the same execution units.
PAIR_FACTOR = 0.5
_INT32 = ir.IntType(32)


def get_register_width(dtype: DTypeLike) -> int:
    """Return the number of ``dtype`` elements in one register."""
    return REGISTER_BYTES // np.dtype(dtype).itemsize


class Vector(types.Type):
    """Numba type of ``count`` elements that occupy ``register_count`` registers."""

    def __init__(self, dtype: Any, register_count: int) -> None:
        self.dtype = dtype
        self.register_count = register_count
        self.count = register_count * REGISTER_BYTES * 8 // dtype.bitwidth
        super().__init__(f"Vector({dtype}, {self.count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element_type = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element_type, vector.count))


def emit_call(builder: Any, name: str, return_type: Any, *operands: Any) -> Any:
    """Emit a call of the LLVM intrinsic ``name``."""
    prototype = ir.FunctionType(return_type, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), operands)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Emit a * b + c."""
    name = f"llvm.fmuladd.v{a.type.count}{a.type.element.intrinsic_name}"
    return emit_call(builder, name, a.type, a, b, c)


def emit_pointer(context: Any, builder: Any, signature: Any, arguments: Any, pointee: Any) -> Any:
    """Emit the address of ``array[index]``, the first two arguments, as a ``pointee`` pointer."""
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, arguments[0])
    indices = [(arguments[1], index_type)]
    if isinstance(index_type, types.BaseTuple):
        indices = list(zip(cgutils.unpack_tuple(builder, arguments[1]), index_type, strict=True))
    index = [context.cast(builder, *typed_index, types.intp) for typed_index in indices]
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, index)
    return builder.bitcast(pointer, pointee.as_pointer())


def _emit_shuffle(builder: Any, value: Any, indices: Sequence[int]) -> Any:
    return builder.shuffle_vector(value, value, ir.VectorType(_INT32, len(indices))(list(indices)))


def _emit_deinterleave(builder: Any, value: Any) -> list[Any]:
    """Emit the even elements and the odd elements."""
    return [_emit_shuffle(builder, value, range(start, value.type.count, 2)) for start in (0, 1)]


def _emit_broadcast(context: Any, builder: Any, value: Any, source: Any, target: Vector) -> Any:
    """Repeat a scalar or a narrower vector of type ``source`` to the width of ``target``."""
    if isinstance(source, Vector):
        return _emit_shuffle(builder, value, [i % source.count for i in range(target.count)])
    scalar = context.cast(builder, value, source, target.dtype)
    vector = builder.insert_element(context.get_value_type(target)(None), scalar, _INT32(0))
    return _emit_shuffle(builder, vector, [0] * target.count)


def _emit_operands(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """Broadcast every argument to the return type."""
    operands = zip(arguments, signature.args, strict=True)
    return [_emit_broadcast(context, builder, *x, signature.return_type) for x in operands]


def _find_widest(*operand_types: Any) -> Any:
    vectors = [operand for operand in operand_types if isinstance(operand, Vector)]
    return max(vectors, key=lambda vector: vector.count, default=None)


def _define_operator(function: Any, instruction: str) -> None:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = _emit_operands(context, builder, signature, arguments)
        return getattr(builder, instruction)(*operands)

    type_callable(function)(lambda context: lambda left, right: _find_widest(left, right))
    for operand_types in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *operand_types)(lower)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")


@intrinsic
def fma(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a * b + c. For ``INT16_PAIR`` elements, a * b is the dot product of each pair."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if not (isinstance(a, Vector) and a.dtype == INT16_PAIR):
            return emit_fma(builder, *_emit_operands(context, builder, signature, arguments))
        # LLVM selects a single instruction (pmaddwd on x86) for this exact pattern.
        pairs = arguments[0], _emit_broadcast(context, builder, arguments[1], b, a)
        int16s, int32s = (ir.VectorType(ir.IntType(bits), 2 * a.count) for bits in (16, 32))
        products = builder.mul(*(builder.sext(builder.bitcast(x, int16s), int32s) for x in pairs))
        dot_products, total = builder.add(*_emit_deinterleave(builder, products)), arguments[2]
        if c.dtype == types.int32:
            return builder.add(total, dot_products)
        factor = total.type([ir.FloatType()(PAIR_FACTOR)] * c.count)
        return emit_fma(builder, builder.sitofp(dot_products, total.type), factor, total)

    return _find_widest(c, a, b)(a, b, c), lower


def _lower_load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Load a vector, and widen the array's elements to those of the return type."""
    dtype, vector = signature.args[0].dtype, signature.return_type
    storage_type = ir.VectorType(context.get_value_type(dtype), vector.count)
    result_type = context.get_value_type(vector)
    value = builder.load(
        emit_pointer(context, builder, signature, arguments, storage_type), align=1
    )
    if dtype == vector.dtype:
        return value
    if vector.dtype != INT16_PAIR:
        return builder.sitofp(value, result_type)
    int8s, int16s = (ir.VectorType(ir.IntType(bits), 2 * vector.count) for bits in (8, 16))
    return builder.bitcast(builder.sext(builder.bitcast(value, int8s), int16s), result_type)


def create_loader(register_count: int = 0, count: int = 0) -> Callable[..., Any]:
    """Create ``load(array, index)`` for ``register_count`` registers or ``count`` elements."""

    def load(typing_context: Any, array: Any, index: Any) -> Any:
        vector = Vector(array.dtype, register_count or count // Vector(array.dtype, 1).count)
        return vector(array, index), _lower_load

    return intrinsic(load)


def create_weight_loader(register_count: int) -> Callable[..., Any]:
    """Create ``load(array, index, like)``, which widens the elements to the dtype of ``like``."""

    def load(typing_context: Any, array: Any, index: Any, like: Any) -> Any:
        return Vector(like.dtype, register_count)(array, index, like), _lower_load

    return intrinsic(load)


load, load_weights = create_loader(1), create_weight_loader(PANEL_REGISTERS)


def _create_store(reduce_registers: bool) -> Callable[..., Any]:
    """Create ``store(array, index, vector)``, which converts integers to the array's floats."""

    def store(typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            value = arguments[2]
            if vector != target:
                value = builder.sitofp(value, context.get_value_type(target))
            while reduce_registers and value.type.count > vector.register_count:
                value = builder.fadd(*_emit_deinterleave(builder, value))
            pointer = emit_pointer(context, builder, signature, arguments, value.type)
            builder.store(value, pointer, align=1)

        target = Vector(array.dtype, vector.register_count)
        return (types.void(array, index, vector), lower) if target.count == vector.count else None

    return intrinsic(store)


# store_sums writes one element per register: the sum of that register's elements.
store, store_sums = _create_store(reduce_registers=False), _create_store(reduce_registers=True)


@intrinsic
def concatenate(typing_context: Any, a: Any, b: Any) -> Any:
    """Concatenate two vectors of the same type."""
    mask = ir.VectorType(_INT32, 2 * a.count)(list(range(2 * a.count)))
    signature = Vector(a.dtype, 2 * a.register_count)(a, b)
    return signature, lambda context, builder, _, vectors: builder.shuffle_vector(*vectors, mask)


@intrinsic(prefer_literal=True)
def swap_elements(typing_context: Any, vector: Any, distance: Any) -> Any:
    """Exchange the elements that are ``distance`` apart, which is a literal power of two."""
    indices = [(i ^ distance.literal_value) % vector.count for i in range(vector.count)]
    signature = vector(vector, distance)
    return signature, lambda context, builder, _, args: _emit_shuffle(builder, args[0], indices)


def _lower_zeros(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return context.get_value_type(signature.return_type)(None)


@intrinsic
def zero_like(typing_context: Any, vector: Any) -> Any:
    """Return zeros of the type of ``vector``."""
    return vector(vector), _lower_zeros


@intrinsic
def create_accumulator(typing_context: Any, weights: Any, like: Any) -> Any:
    """Return a zero panel for sums of ``load_weights`` products: int32 for int8 pairs, or float."""
    dtype = {types.uint16: types.int32, INT16_PAIR: types.float32}.get(weights.dtype, like.dtype)
    return Vector(dtype, PANEL_REGISTERS)(weights, like), _lower_zeros


@intrinsic
def get_width(typing_context: Any, array: Any) -> Any:
    """Return ``register_width(array.dtype)`` as a compile-time constant."""
    count = Vector(array.dtype, 1).count
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, count)
