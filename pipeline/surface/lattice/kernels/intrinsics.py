"""LLVM intrinsics for the inner loops that Numba does not emit: short vectors and prefetching."""

# Numba requires an intrinsic's signature to list every argument.
# ruff: noqa: ARG001
# Numba's code generation interface has no type annotations.
# mypy: allow-untyped-decorators

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from pipeline.surface.lattice.kernels.basis import BASIS_BATCH_SIZE
from terrafit_support.jit import intrinsic
from terrafit_support.simd import FAST_MATH, ArrayEmitter

NODE_SUMS = 32  # a node's 4 x 7 entries of the stencil, in rows of 8

TRANSPOSE_SIDE = 8


@intrinsic
def prefetch(_typing_context: Any, array: Any, item: Any) -> Any:
    """Prefetch the flat index `item` of a contiguous `array` into the L2 cache. Any index is safe."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data, flag = context.make_array(array)(context, builder, arguments[0]).data, ir.IntType(32)
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [address.type, flag, flag, flag])
        fetch = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(fetch, [address, flag(0), flag(2), flag(1)])

    return types.void(array, types.intp), emit


@intrinsic
def add_transposed(
    _typing_context: Any, target: Any, first: Any, step: Any, count: Any, source: Any, start: Any, stride: Any
) -> Any:
    """target.flat[first + i step + j] += source.flat[start + j stride + i], for i < count ≤ 8 and j < 8."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _, first, step, count, _, start, stride = arguments
        arrays, lanes = ArrayEmitter(context, builder, signature, arguments), range(TRANSPOSE_SIDE)
        vector = ir.VectorType(arrays.element_type, TRANSPOSE_SIDE)
        rows = [arrays.load(4, vector, start, builder.mul(stride.type(j), stride)) for j in lanes]
        # Each stage swaps one bit of the row index with that bit of the lane index.
        for bit in (1, 2, 4):
            rows = [
                arrays.shuffle(
                    rows[i & ~bit],
                    rows[i | bit],
                    [(j & ~bit | i & bit) + len(lanes) * bool(j & bit) for j in lanes],
                )
                for i in lanes
            ]
        for i, row in enumerate(rows):
            with builder.if_then(builder.icmp_signed("<", count.type(i), count)):
                arrays.accumulate(0, row, first, builder.mul(step.type(i), step))

    return types.void(target, *[types.intp] * 3, source, types.intp, types.intp), emit


@intrinsic
def add_cell_products(
    _typing_context: Any, ring: Any, w: Any, weighted: Any, i: Any, j: Any, start: Any, stop: Any
) -> Any:
    """Add the products of points `start` to `stop`, which lie in cell (i, j), having summed them first.

    ring[(i + ay) & 3, j + ax, 8 (by - ay) + 3 - ax + bx] += Σ w[4 ay + ax, p] weighted[p, 4 by + bx]
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        arrays, (i, j, start, stop) = ArrayEmitter(context, builder, signature, arguments), arguments[3:]
        vector, index = ir.VectorType(arrays.element_type, 16), i.type
        sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in range(16)]
        with cgutils.for_range(builder, stop, start) as loop:
            row = arrays.load(2, vector, builder.mul(loop.index, index(16)))
            for node, total in enumerate(sums):
                scalar = arrays.load_item(1, index(node * BASIS_BATCH_SIZE), loop.index)
                product = builder.fmul(arrays.broadcast(scalar, vector), row, flags=FAST_MATH)
                builder.store(builder.fadd(builder.load(total), product, flags=FAST_MATH), total)
        for node, total in enumerate(sums):
            ay, ax = divmod(node, 4)
            ring_row = builder.mul(builder.and_(builder.add(i, index(ay)), index(3)), arrays.get_size(0, 1))
            record = builder.mul(builder.add(ring_row, builder.add(j, index(ax))), index(NODE_SUMS))
            # One vector holds two rows of the stencil. Lane 16 is a zero.
            for dy in range(0, 4 - ay, 2):
                nodes = [(ay + dy + lane // 8, lane % 8 - 3 + ax) for lane in range(16)]
                lanes = [4 * by + bx if by < 4 and 0 <= bx < 4 else 16 for by, bx in nodes]
                arrays.accumulate(
                    0, arrays.shuffle(builder.load(total), vector(None), lanes), record, index(8 * dy)
                )

    return types.void(ring, w, weighted, *[types.intp] * 4), emit


@intrinsic
def add_cell_heights(
    _typing_context: Any, rhs: Any, weights: Any, weighted: Any, z: Any, i: Any, j: Any, start: Any, stop: Any
) -> Any:
    """Add the heights and weights of points `start` to `stop`, in double precision.

    rhs[i + by, j + bx] += Σ z[p] weighted[p, 4 by + bx], and `weights` gets the same sum without z.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        arrays, (i, j, start, stop) = ArrayEmitter(context, builder, signature, arguments), arguments[4:]
        vector, index = ir.VectorType(ir.DoubleType(), 16), i.type
        sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in range(2)]
        with cgutils.for_range(builder, stop, start) as loop:
            row_type = ir.VectorType(context.get_data_type(weighted.dtype), 16)
            row = builder.fpext(arrays.load(2, row_type, builder.mul(loop.index, index(16))), vector)
            heights = builder.fmul(
                arrays.broadcast(arrays.load_item(3, loop.index), vector), row, flags=FAST_MATH
            )
            for total, term in zip(sums, (heights, row), strict=True):
                builder.store(builder.fadd(builder.load(total), term, flags=FAST_MATH), total)
        for array, total in enumerate(map(builder.load, sums)):
            for by in range(4):
                offset = builder.mul(builder.add(i, index(by)), arrays.get_size(0, 1))
                arrays.accumulate(array, arrays.shuffle(total, total, range(4 * by, 4 * by + 4)), offset, j)

    return types.void(rhs, weights, weighted, z, *[types.intp] * 4), emit


@intrinsic
def sum_window_products(_typing_context: Any, stencil: Any, values: Any, start: Any) -> Any:
    """Return Σ stencil.flat[8 i + j] values.flat[start + i width + j], for i < 7 and j < 8."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        arrays, index = ArrayEmitter(context, builder, signature, arguments), arguments[2].type
        vector = ir.VectorType(arrays.element_type, 8)
        total = vector(None)
        for i in range(7):
            row = arrays.load(1, vector, arguments[2], builder.mul(index(i), arrays.get_size(1, 1)))
            total = builder.fadd(
                total,
                builder.fmul(arrays.load(0, vector, index(8 * i)), row, flags=FAST_MATH),
                flags=FAST_MATH,
            )
        for half in (4, 2, 1):
            low, high = (arrays.shuffle(total, total, range(first, first + half)) for first in (0, half))
            total = builder.fadd(low, high)
        return builder.extract_element(total, index(0))

    return stencil.dtype(stencil, values, types.intp), emit
