"""Combining many runs of an array's items into one, in a single pass with wide vectors.

A run starts at an item of a contiguous array, counted as if that were flat, and is as long as the result.
Numba would make a pass over the result for every few runs. Nothing here checks bounds.
"""

# mypy: allow-untyped-decorators

# Numba passes an intrinsic the type of every argument, including those that it does not inspect.
# ruff: noqa: ARG001

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from terrafit_support.jit import intrinsic

# The widest of these blocks that fits is used, and single items otherwise. LLVM divides a block among the
# machine's own registers, and the first fills enough of them to hide the latency of an addition.
BLOCK_BYTES = (256, 32)
COMBINER_BLOCK_BYTES = 64  # of each of several sums, which between them do the same
FAST_MATH = ["fast"]


@intrinsic
def add_weighted(_typing_context: Any, out: Any, values: Any, offset: Any, starts: Any, weights: Any) -> Any:
    """out[x] += Σ weights[n] values.flat[offset + starts[n] + x]. All the numbers are of one type."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        runs = ArrayEmitter(context, builder, signature, arguments)

        def step(total: Any, run_index: Any, position: Any) -> Any:
            run = runs.load(1, total.type, position, arguments[2], runs.load_item(3, run_index))
            term = builder.fmul(
                runs.broadcast(runs.load_item(4, run_index), total.type), run, flags=FAST_MATH
            )
            return builder.fadd(total, term, flags=FAST_MATH)

        runs.fold(3, step)

    return types.void(out, values, types.intp, starts, weights), emit


@intrinsic
def add_products(
    _typing_context: Any, out: Any, left: Any, left_offset: Any, right: Any, right_offset: Any, starts: Any
) -> Any:
    """out[x] += Σ left.flat[left_offset + starts[n, 0] + x] right.flat[right_offset + starts[n, 1] + x]."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        runs = ArrayEmitter(context, builder, signature, arguments)

        def step(total: Any, run_index: Any, position: Any) -> Any:
            first = builder.add(run_index, run_index)
            one = runs.load(1, total.type, position, arguments[2], runs.load_item(5, first))
            other = runs.load(3, total.type, position, arguments[4], runs.load_item(5, first, first.type(1)))
            return builder.fadd(total, builder.fmul(one, other, flags=FAST_MATH), flags=FAST_MATH)

        runs.fold(5, step)

    return types.void(out, left, types.intp, right, types.intp, starts), emit


@intrinsic
def add_weighted_differences(
    _typing_context: Any,
    out: Any,
    left: Any,
    left_offset: Any,
    right: Any,
    right_offset: Any,
    starts: Any,
    factors: Any,
) -> Any:
    """As `add_products`, with right.flat[j] replaced by factors.flat[j] (right.flat[j] - right.flat[i]).

    Here i is right_offset + x.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        runs = ArrayEmitter(context, builder, signature, arguments)

        def step(total: Any, run_index: Any, position: Any) -> Any:
            first = builder.add(run_index, run_index)
            neighbour = position, arguments[4], runs.load_item(5, first, first.type(1))
            one = runs.load(1, total.type, position, arguments[2], runs.load_item(5, first))
            # The difference is not reordered, since its exactness is the purpose.
            difference = builder.fsub(
                runs.load(3, total.type, *neighbour), runs.load(3, total.type, *neighbour[:2])
            )
            weight = builder.fmul(one, runs.load(6, total.type, *neighbour))
            return builder.fadd(
                total, builder.fmul(weight, difference, flags=["contract"]), flags=["contract"]
            )

        runs.fold(5, step)

    return types.void(out, left, types.intp, right, types.intp, starts, factors), emit


@intrinsic
def accumulate_max_abs(_typing_context: Any, out: Any, values: Any, offset: Any, starts: Any) -> Any:
    """out[x] = the largest of itself and each |values.flat[offset + starts[n] + x]|."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        runs = ArrayEmitter(context, builder, signature, arguments)

        def select_max(one: Any, other: Any) -> Any:
            return builder.select(builder.fcmp_ordered(">", one, other, flags=FAST_MATH), one, other)

        def step(total: Any, run_index: Any, position: Any) -> Any:
            run = runs.load(1, total.type, position, arguments[2], runs.load_item(3, run_index))
            return select_max(total, select_max(run, builder.fneg(run)))

        runs.fold(3, step)

    return types.void(out, values, types.intp, starts), emit


def make_run_combiner(terms: Sequence[tuple[int, int, int, float]], stride: int = 1) -> Any:
    """Return mix(out, targets, values, starts, length), which makes several runs from several others.

    For each term (m, n, shift, weight), out.flat[targets[m] + x] gets weight * values.flat[starts[n] + shift
    + stride * x]. Each run is read once, and the sums replace what was in `out`. The read goes up to
    `stride - 1` items past the last one that is used.
    """

    def mix(_typing_context: Any, out: Any, targets: Any, values: Any, starts: Any, length: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            runs, index_type = ArrayEmitter(context, builder, signature, arguments), arguments[4].type
            for vector, _, position in runs.iterate_blocks(arguments[4], [COMBINER_BLOCK_BYTES]):
                sums: dict[int, Any] = {}
                for target, source, shift, weight in terms:
                    offsets = runs.load_item(3, index_type(source)), builder.mul(position, index_type(stride))
                    wide = ir.VectorType(vector.element, stride * vector.count)
                    run = runs.load(2, wide, *offsets, index_type(shift - shift % stride))
                    run = runs.shuffle(run, run, range(shift % stride, wide.count, stride))
                    term = builder.fmul(run, vector([weight] * vector.count), flags=FAST_MATH)
                    sums[target] = (
                        builder.fadd(sums[target], term, flags=FAST_MATH) if target in sums else term
                    )
                for target, total in sums.items():
                    runs.store(total, runs.load_item(1, index_type(target)), position)

        return types.void(out, targets, values, starts, types.intp), emit

    return intrinsic(mix)


class ArrayEmitter:
    """Emits code for one call. An `array` is identified by its argument index, and `out` is argument 0."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self.builder, self.arrays = builder, {}
        for index, (argument_type, value) in enumerate(zip(signature.args, arguments, strict=True)):
            if isinstance(argument_type, types.Array):
                if argument_type.layout != "C":
                    raise TypeError(f"Runs need contiguous arrays, and argument {index} is {argument_type}.")
                self.arrays[index] = context.make_array(argument_type)(context, builder, value)
        self.element_type, self.element_bytes = (
            context.get_data_type(signature.args[0].dtype),
            signature.args[0].dtype.bitwidth // 8,
        )

    def load_item(self, array: int, *offsets: Any) -> Any:
        """Load the element of `array` at the sum of `offsets`."""
        return self.builder.load(self._get_pointer(array, offsets))

    def load(self, array: int, vector: Any, *offsets: Any) -> Any:
        """Load a value of type `vector` from `array` at the sum of `offsets`."""
        pointer = self.builder.bitcast(self._get_pointer(array, offsets), vector.as_pointer())
        return self.builder.load(pointer, align=1)

    def broadcast(self, value: Any, vector: Any) -> Any:
        """Return a value of type `vector` with `value` in every lane."""
        one = self.builder.insert_element(vector(ir.Undefined), value, ir.IntType(32)(0))
        return self.builder.shuffle_vector(one, one, ir.VectorType(ir.IntType(32), vector.count)(None))

    def store(self, values: Any, *offsets: Any) -> None:
        """Store the vector `values` in `out` at the sum of `offsets`."""
        target = self.builder.bitcast(self._get_pointer(0, offsets), values.type.as_pointer())
        self.builder.store(values, target, align=self.element_bytes)

    def accumulate(self, array: int, values: Any, *offsets: Any) -> None:
        """Add the vector `values` to `array` at the sum of `offsets`."""
        target = self.builder.bitcast(self._get_pointer(array, offsets), values.type.as_pointer())
        total = self.builder.fadd(
            self.builder.load(target, align=self.element_bytes), values, flags=FAST_MATH
        )
        self.builder.store(total, target, align=self.element_bytes)

    def shuffle(self, one: Any, other: Any, lanes: Sequence[int]) -> Any:
        """Return a vector of the `lanes` of `one` and `other`, which are numbered consecutively."""
        return self.builder.shuffle_vector(one, other, ir.VectorType(ir.IntType(32), len(lanes))(list(lanes)))

    def get_size(self, array: int, axis: int) -> Any:
        """Return the length of `array` along `axis`."""
        return self.builder.extract_value(self.arrays[array].shape, axis)

    def iterate_blocks(self, length: Any, sizes: Sequence[int]) -> Iterator[tuple[Any, Any, Any]]:
        """Emit a loop over `length` for each of `sizes`, and yield its vector type, nominal start and start.

        The last block is moved back to fit, so it starts before its nominal start.
        """
        builder, index_type, wider_fits = self.builder, length.type, cgutils.false_bit
        for lanes in [*(size // self.element_bytes for size in sizes), 1]:
            fits, last = (
                builder.icmp_signed(">=", length, index_type(lanes)),
                builder.sub(length, index_type(lanes)),
            )
            with (
                builder.if_then(builder.and_(fits, builder.not_(wider_fits))),
                cgutils.for_range_slice(builder, index_type(0), length, index_type(lanes)) as (
                    nominal_start,
                    _,
                ),
            ):
                position = builder.select(builder.icmp_signed("<", nominal_start, last), nominal_start, last)
                yield ir.VectorType(self.element_type, lanes), nominal_start, position
            wider_fits = fits

    def fold(self, starts: int, step: Callable[[Any, Any, Any], Any]) -> None:
        """Replace each block of `out` by `step`(block, run index, block start), for each run in `starts`."""
        builder, count = self.builder, self.get_size(starts, 0)
        for vector, nominal_start, position in self.iterate_blocks(self.arrays[0].nitems, BLOCK_BYTES):
            builder.store(
                previous := self.load(0, vector, position), total := cgutils.alloca_once(builder, vector)
            )
            with cgutils.for_range(builder, count) as loop:
                builder.store(step(builder.load(total), loop.index, position), total)
            index_vector = ir.VectorType(ir.IntType(32), vector.count)
            overlap = self.broadcast(
                builder.trunc(builder.sub(nominal_start, position), index_vector.element), index_vector
            )
            is_new = builder.icmp_signed(">=", index_vector(list(range(vector.count))), overlap)
            self.store(builder.select(is_new, builder.load(total), previous), position)

    def _get_pointer(self, array: int, offsets: Any) -> Any:
        pointer = self.arrays[array].data
        for step in offsets:
            pointer = self.builder.gep(pointer, [step])
        return pointer
