"""Runs a plan inside XLA's own program, with JAX on CUDA.

NVIDIA's OpenCL driver only compiles. Each launch becomes a PTX kernel that XLA loads and starts like one
of its own: on its stream, on its buffers, and in its command buffers. So nothing of ours runs in a call,
and an executable needs no other state of this process.
"""

import concurrent.futures
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from opencl_ffi import ptx
from opencl_ffi.counters import count
from opencl_ffi.errors import DeviceError
from opencl_ffi.plan import Constant, Derived, Launch, Operand, OperandSpec, Plan, Program, Result, Scratch

_TARGET = "__gpu$xla.gpu.ptx"
_ALIGNMENT = 16  # of the widest load
_MOST_GROUPS = (2**31 - 1, 2**16 - 1, 2**16 - 1)

_PLACES = Program("""
kernel void places(global int* y, int base) {
  const size_t row = get_global_id(2) * get_global_size(1) + get_global_id(1);
  const size_t group_row = get_group_id(2) * get_num_groups(1) + get_group_id(1);
  const size_t group = group_row * get_num_groups(0) + get_group_id(0);
  y[row * get_global_size(0) + get_global_id(0)] = base + group * get_num_groups(2) + get_global_offset(0);
}""")

_specialized = functools.lru_cache(maxsize=1024)(ptx.specialized)


def is_jax_device(handle: Any) -> bool:
    """Whether JAX computes, through CUDA, on a GPU of this OpenCL device's model."""
    return (
        "NVIDIA" in handle.platform.name
        and jax.default_backend() == "gpu"
        and jax.local_devices()[0].device_kind == handle.name.strip()
    )


def _three(sizes: Sequence[int]) -> tuple[int, ...]:
    return (*sizes, 1, 1)[:3]


def _bytes_type(nbytes: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((nbytes,), np.uint8)


class _Stager:
    """Turns launches into XLA's operations. What a launch may write is its result, and the next's operand."""

    def __init__(
        self,
        ptx_of: Callable[[Program], str],
        plan: Plan,
        specs: Sequence[OperandSpec],
        arrays: Sequence[jax.Array],
        layer: jax.Array | None,
    ) -> None:
        self.ptx_of, self.layer = ptx_of, layer
        self.scratch_sizes = plan.scratch_sizes()
        self.aliases: dict[Any, Any] = {Operand(operand): Result(result) for result, operand in plan.aliases}
        self.stacks: dict[Any, OperandSpec] = {}
        self.readable: dict[Any, Any] = {}
        for index, (spec, array) in enumerate(zip(specs, arrays, strict=True)):
            if spec.layers and spec.nbytes % _ALIGNMENT:
                array = jax.lax.dynamic_index_in_dim(array, layer, keepdims=False)
            elif spec.layers:
                self.stacks[Operand(index)] = spec
            self.readable[Operand(index)] = array

    def _read(self, argument: Any) -> Any:
        if argument not in self.readable:
            if isinstance(argument, Constant):
                # XLA would launch a kernel to fill a constant whose bytes are all the same.
                self.readable[argument] = np.frombuffer(argument.data + b"\0\1", np.uint8)
            elif isinstance(argument, Derived):
                self.readable[argument] = self.result_of(argument.launches, _bytes_type(argument.nbytes))
            else:
                raise DeviceError(f"{argument} cannot be passed inside XLA's program, which has no images.")
        return self.readable[argument]

    def result_of(self, launches: Sequence[Launch], result: Any) -> Any:
        leaves, structure = jax.tree.flatten(result)
        types: dict[Any, Any] = {Result(index): leaf for index, leaf in enumerate(leaves)}
        types |= {Scratch(0, slot): _bytes_type(n) for slot, n in self.scratch_sizes.items()}
        written = {alias: self.readable[operand] for operand, alias in self.aliases.items()}
        for launch in launches:
            written |= self._launch(launch, types, written)
        return jax.tree.unflatten(structure, [written[Result(index)] for index in range(len(leaves))])

    def _launch(self, launch: Launch, types: dict[Any, Any], written: dict[Any, jax.Array]) -> dict[Any, Any]:
        args = [Scratch(0, arg.slot) if isinstance(arg, Scratch) else arg for arg in launch.args]
        buffers = list(
            dict.fromkeys(self.aliases.get(arg, arg) for arg in args if not isinstance(arg, np.generic))
        )
        inputs, outputs = (
            [arg for arg in buffers if arg not in types],
            [arg for arg in buffers if arg in types],
        )
        operands = [self._read(arg) for arg in inputs]
        layer_buffer = len(operands) if any(arg in self.stacks for arg in args) else None
        operands += [] if layer_buffer is None else [self.layer]
        updated = [arg for arg in outputs if arg in written]
        aliases = {len(operands) + index: outputs.index(arg) for index, arg in enumerate(updated)}
        operands += [written[arg] for arg in updated]

        def packed(argument: Any) -> ptx.Pointer | bytes:
            if isinstance(argument, np.generic):
                return argument.tobytes()
            buffer, stack = self.aliases.get(argument, argument), self.stacks.get(argument, OperandSpec(0))
            # XLA passes the operands, and then the results.
            index = len(operands) + outputs.index(buffer) if buffer in outputs else inputs.index(buffer)
            return ptx.Pointer(index, stack.layers, stack.nbytes)

        block = _three(launch.local_size)
        grid = tuple(size // group for size, group in zip(_three(launch.global_size), block, strict=True))
        if any(groups > most for groups, most in zip(grid, _MOST_GROUPS, strict=True)):
            raise DeviceError(f"Kernel {launch.kernel!r} has {grid} groups, but CUDA allows {_MOST_GROUPS}.")
        text = _specialized(
            self.ptx_of(launch.program),
            launch.kernel,
            tuple(map(packed, args)),
            buffers=len(operands) + len(outputs),
            layer_buffer=layer_buffer,
            groups=grid,
        )
        count("launches")
        results = _ptx_call(
            text, launch.kernel, grid, block, operands, [types[arg] for arg in outputs], aliases
        )
        return dict(zip(outputs, results, strict=True))


def _ptx_call(
    text: str,
    kernel: str,
    grid: Sequence[int],
    block: Sequence[int],
    operands: Sequence[Any],
    results: Sequence[jax.ShapeDtypeStruct],
    aliases: dict[int, int],
) -> Sequence[jax.Array]:
    sizes = {"shared_mem_bytes": 0}  # beyond what the PTX declares
    for axis, groups, items in zip("xyz", grid, block, strict=True):
        sizes |= {f"grid_{axis}": groups, f"block_{axis}": items}
    call = jax.ffi.ffi_call(_TARGET, results, vmap_method="sequential", input_output_aliases=aliases)
    numbers = {name: np.int32(size) for name, size in sizes.items()}
    return call(*operands, name=kernel, kernel_type="ptx", kernel_data=text, **numbers)


def stage(
    ptx_of: Callable[[Program], str],
    plan: Plan,
    specs: Sequence[OperandSpec],
    arrays: Sequence[jax.Array],
    layer: jax.Array | None,
) -> Any:
    """Adds `plan` to the computation that is being traced."""
    return _Stager(ptx_of, plan, specs, arrays, layer).result_of(plan.launches, plan.result)


@functools.cache
def check_route(ptx_of: Callable[[Program], str]) -> None:
    """Raises `DeviceError` unless this XLA runs this driver's PTX, with every item in its right place."""
    launch = Launch(_PLACES, "places", (4, 3, 5), (2, 1, 1), (Result(), np.int32(-7)))
    plan = Plan((launch,), jax.ShapeDtypeStruct((60,), np.int32))
    run = jax.jit(lambda: stage(ptx_of, plan, (), (), None))
    try:
        with concurrent.futures.ThreadPoolExecutor(1) as outside_any_trace:
            got = outside_any_trace.submit(lambda: np.asarray(run())).result()
    except jax.errors.JaxRuntimeError as error:
        raise DeviceError(f"XLA does not take its PTX ({error})") from error
    if (got != np.arange(60) // 2 * 5 - 7).any():
        raise DeviceError("its PTX gives a wrong result inside XLA's program")
