"""A vector type for Numba, a few machine registers wide.

LLVM's auto-vectorizer does not keep a block of a matrix product in registers; explicit vectors do.
LLVM lowers them to the instructions that the CPU has. Any operand after the first may be a scalar,
which is broadcast to all lanes.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from distlearn.backends.cpu.compiler import get_cpu_features

# Four vectors must fill half the registers: 16 of AVX-512's 32, or 8 of AVX2's 16.
REGISTER_BYTES, VECTOR_BYTES = (64, 256) if "+avx512f" in get_cpu_features() else (32, 64)

# A short vector leaves fewer lanes unused on a row of a few dozen columns.
SHORT_VECTOR_BYTES = min(VECTOR_BYTES, 128)

INT32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any, byte_count: int) -> None:
        self.dtype = dtype
        self.lane_count = 8 * byte_count // dtype.bitwidth
        super().__init__(f"Vector({dtype} x {self.lane_count})")


@register_model(Vector)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lane_count))


def _emit_address(context: Any, builder: Any, signature: Any, arguments: Any, target: Any) -> Any:
    """Return a pointer to the type `target` at `array[index]`, the first two arguments.

    The last axis of `array` must be contiguous.
    """
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, arguments[0])
    *leading_indices, last_index = (
        context.cast(builder, builder.extract_value(arguments[1], axis), axis_type, types.intp)
        for axis, axis_type in enumerate(index_type)
    )
    address = builder.bitcast(array.data, ir.IntType(8).as_pointer())
    for axis, index in enumerate(leading_indices):
        stride = builder.extract_value(array.strides, axis)
        address = builder.gep(address, [builder.mul(index, stride)])
    address = builder.gep(builder.bitcast(address, array.data.type), [last_index])
    return builder.bitcast(address, target.as_pointer())


def define_vector_size(byte_count: int) -> tuple[Any, Any, Any]:
    """Return the intrinsics that depend on the vector size."""

    @intrinsic
    def get_lane_count(_: Any, array: Any) -> Any:
        """Return how many elements of `array` one vector holds."""
        count = Vector(array.dtype, byte_count).lane_count
        return types.intp(array), lambda context, *_: context.get_constant(types.intp, count)

    @intrinsic
    def create_zero_vector(_: Any, array: Any) -> Any:
        """Return zeros of the element type of `array`."""
        vector = Vector(array.dtype, byte_count)
        return vector(array), lambda context, *_: context.get_value_type(vector)(None)

    @intrinsic
    def load_vector(_: Any, array: Any, index: Any) -> Any:
        """Load the vector that starts at `array[index]`, for a tuple `index`, unchecked."""
        vector = Vector(array.dtype, byte_count)

        def emit_load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            target = context.get_value_type(vector)
            address = _emit_address(context, builder, signature, arguments, target)
            return builder.load(address, align=array.dtype.bitwidth // 8)

        return vector(array, index), emit_load

    return get_lane_count, create_zero_vector, load_vector


get_lane_count, create_zero_vector, load_vector = define_vector_size(VECTOR_BYTES)
get_register_lane_count, create_zero_register, load_register = define_vector_size(REGISTER_BYTES)
get_short_lane_count, _, load_short_vector = define_vector_size(SHORT_VECTOR_BYTES)


@intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def emit_store(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _emit_address(context, builder, signature, arguments, arguments[2].type)
        builder.store(arguments[2], address, align=array.dtype.bitwidth // 8)

    return (types.void(array, index, vector), emit_store) if vector.dtype == array.dtype else None


def _call_llvm(builder: Any, name: str, return_type: Any, *operands: Any) -> Any:
    signature = ir.FunctionType(return_type, [operand.type for operand in operands])
    return builder.call(builder.module.declare_intrinsic(f"llvm.{name}", (), signature), operands)


@intrinsic
def prefetch_element(_: Any, array: Any, index: Any) -> Any:
    """Start to load `array[index]` into the L2 cache. `index` may be out of bounds."""

    def emit_prefetch(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _emit_address(context, builder, signature, arguments, ir.IntType(8))
        is_write, locality, is_data = map(INT32, (0, 2, 1))
        _call_llvm(builder, "prefetch.p0", ir.VoidType(), address, is_write, locality, is_data)

    return types.void(array, index), emit_prefetch


def _shuffle_lanes(builder: Any, value: Any, indices: list[int]) -> Any:
    return builder.shuffle_vector(value, value, ir.VectorType(INT32, len(indices))(indices))


def _lower_lanewise(emit_operation: Callable[..., Any]) -> Callable[..., Any]:
    """Return a code generator that broadcasts scalars, then calls `emit_operation` on vectors."""

    def emit_lanewise(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector, operands = signature.return_type, []
        for value, value_type in zip(arguments, signature.args, strict=True):
            if value_type != vector:
                scalar = context.cast(builder, value, value_type, vector.dtype)
                value = builder.insert_element(arguments[0].type(ir.Undefined), scalar, INT32(0))
                value = _shuffle_lanes(builder, value, [0] * vector.lane_count)
            operands.append(value)
        return emit_operation(builder, *operands)

    return emit_lanewise


def _call_lanewise(builder: Any, name: str, *vectors: Any) -> Any:
    vector_type = vectors[0].type
    suffix = f"v{vector_type.count}{vector_type.element.intrinsic_name}"
    return _call_llvm(builder, f"{name}.{suffix}", vector_type, *vectors)


def _lower_llvm_function(name: str) -> Callable[..., Any]:
    return _lower_lanewise(lambda builder, *vectors: _call_lanewise(builder, name, *vectors))


def _emit_select(builder: Any, a: Any, b: Any, if_less: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), if_less, otherwise)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a·b + c."""
    return a(a, b, c), _lower_llvm_function("fmuladd")


@intrinsic
def rint(_: Any, a: Any) -> Any:
    return a(a), _lower_llvm_function("rint")


@intrinsic
def fabs(_: Any, a: Any) -> Any:
    return a(a), _lower_llvm_function("fabs")


@intrinsic
def sqrt(_: Any, a: Any) -> Any:
    return a(a), _lower_llvm_function("sqrt")


@intrinsic
def copysign(_: Any, a: Any, b: Any) -> Any:
    return a(a, b), _lower_llvm_function("copysign")


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    return a(a, b), _lower_lanewise(lambda builder, a, b: _emit_select(builder, a, b, b, a))


@intrinsic
def reciprocal(_: Any, a: Any) -> Any:
    return a(a), _lower_lanewise(lambda builder, a: builder.fdiv(a.type([1.0] * a.type.count), a))


@intrinsic
def select_if_less(_: Any, a: Any, b: Any, if_less: Any, otherwise: Any) -> Any:
    """Return `if_less` in the lanes where a < b, and `otherwise` in the others."""
    return a(a, b, if_less, otherwise), _lower_lanewise(_emit_select)


@intrinsic
def select_by_precision(_: Any, vector: Any, single: Any, double: Any) -> Any:
    """Return `single` for a vector of float32 and `double` otherwise, at compile time."""
    index, result = (1, single) if vector.dtype == types.float32 else (2, double)
    return result(vector, single, double), lambda context, builder, _, arguments: arguments[index]


@intrinsic
def build_power_of_two(_: Any, exponent: Any) -> Any:
    """Return 2ⁿ for integral n within the exponent range of the type, built from its bits."""
    bit_count, lane_count = exponent.dtype.bitwidth, exponent.lane_count
    bias, mantissa_bits = {32: (127, 23), 64: (1023, 52)}[bit_count]
    integers = ir.VectorType(ir.IntType(bit_count), lane_count)

    def emit_power(builder: Any, n: Any) -> Any:
        biased = builder.add(builder.fptosi(n, integers), integers([bias] * lane_count))
        return builder.bitcast(builder.shl(biased, integers([mantissa_bits] * lane_count)), n.type)

    return exponent(exponent), _lower_lanewise(emit_power)


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    """Return the pairwise sum of the lanes."""

    def emit_sum(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (value,) = arguments
        while half := value.type.count // 2:
            low = _shuffle_lanes(builder, value, list(range(half)))
            value = builder.fadd(low, _shuffle_lanes(builder, value, list(range(half, 2 * half))))
        return builder.extract_element(value, INT32(0))

    return vector.dtype(vector), emit_sum


@intrinsic
def apply_hadamard(_: Any, vector: Any) -> Any:
    """Return the unnormalized Walsh–Hadamard transform of the lanes, in Sylvester's order."""

    def emit_transform(builder: Any, value: Any) -> Any:
        lanes = range(vector.lane_count)
        for stage in range(vector.lane_count.bit_length() - 1):
            stride = 1 << stage
            swapped = _shuffle_lanes(builder, value, [lane ^ stride for lane in lanes])
            signs = value.type([-1.0 if lane & stride else 1.0 for lane in lanes])
            value = _call_lanewise(builder, "fmuladd", value, signs, swapped)
        return value

    return vector(vector), _lower_lanewise(emit_transform)


def _define_operator(symbol: Callable[..., Any], emit_operation: Callable[..., Any]) -> None:
    # Lowered directly, because `overload` would compile a function for each pair of operand types.
    type_callable(symbol)(lambda _: lambda a, b: a if isinstance(a, Vector) else None)
    lower_builtin(symbol, Vector, types.Any)(_lower_lanewise(emit_operation))


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
