"""Runs a plan on a device that has its own memory, and keeps there whatever cannot change.

An operand stays on the device only if it has an *owner*: an object that exists just as long as the
operand's bytes are certain to be the same. That is the record of a pinned array, or the `Contents` of a
constant of the calling executable. Everything else is uploaded on each call.
"""

import dataclasses
import functools
import hashlib
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from opencl_ffi import driver, stopwatch
from opencl_ffi.counters import count
from opencl_ffi.device import Device
from opencl_ffi.errors import DeviceError
from opencl_ffi.memory import Contents, Entry, FullError, contents_of, memory_of
from opencl_ffi.pinned import allocation_at
from opencl_ffi.plan import (
    Derived,
    Image,
    Launch,
    Operand,
    OperandSpec,
    Plan,
    Result,
    Scratch,
    arguments_of,
    pick_layer,
)
from opencl_ffi.queue import Queue, ReadyLaunch, queue_for

_LANDING_BYTES = 1 << 18


@functools.cache
def _landing(queue: Queue) -> np.ndarray:
    """Host memory that the device writes directly. A small result is back sooner through this."""
    cl = driver.pyopencl()
    buffer = cl.Buffer(queue.context, cl.mem_flags.ALLOC_HOST_PTR, _LANDING_BYTES)
    access = cl.map_flags.READ | cl.map_flags.WRITE
    return cl.enqueue_map_buffer(queue.commands, buffer, access, 0, (_LANDING_BYTES,), np.uint8)[0]


class _Source:
    """An operand, image or derived buffer, and the operands that its contents depend on."""

    def __init__(self, runner: "UploadingRunner", argument: Operand | Image | Derived) -> None:
        self.argument = argument
        self.may_stay = False  # what only a derived buffer needs passes through, or it would be held twice
        self.form: Hashable  # what is made of those operands
        if isinstance(argument, Derived):
            inner = arguments_of(argument.launches)
            self.indices = sorted({each.index for each in inner if isinstance(each, Operand | Image)})
            self.nbytes, self.steps = argument.nbytes, _Steps(runner, argument.launches)
            recipe = (argument, [launch.program.source for launch in argument.launches])
            self.form = hashlib.sha256(repr(recipe).encode()).digest()
        else:
            self.indices, self.nbytes = [argument.index], runner.operands[argument.index].nbytes
            self.form = (argument.width, argument.height) if isinstance(argument, Image) else None
        # Where it goes if it may not stay. Plans share these buffers, so a model needs few.
        place = len(runner.sources) if isinstance(argument, Derived) else argument.index
        self.slot: Hashable = (
            type(argument).__name__,
            place,
            self.form if isinstance(argument, Image) else None,
        )


class _Steps:
    """Ready launches, with a `_Source` in place of each argument that comes from operands."""

    def __init__(self, runner: "UploadingRunner", launches: Sequence[Launch]) -> None:
        self.launches = [ReadyLaunch(runner.queue, launch, {}) for launch in launches]
        for launch in self.launches:
            launch.per_call = [(position, runner.source(argument)) for position, argument in launch.per_call]

    def enqueue(self, commands: Any) -> list[Any]:
        return [launch.enqueue(commands) for launch in self.launches]


class UploadingRunner:
    """Uploads what the device lacks, launches, and reads the result back."""

    def __init__(
        self,
        device: Device,
        plan: Plan,
        operands: Sequence[OperandSpec],
        constant: Mapping[int, Callable[[], bool]],
    ) -> None:
        self.device, self.operands = device, operands
        self.queue: Queue = queue_for(device.handle)
        self.memory = memory_of(device)
        self.scratch_sizes = plan.scratch_sizes()
        self.sources: dict[Any, _Source] = {}
        self.steps = _Steps(self, plan.launches)
        for argument in (argument for launch in plan.launches for argument in launch.args):
            if argument in self.sources:
                self.sources[argument].may_stay = True
        self.constants: dict[int, Contents] = {}
        self._unasked = dict(constant)
        self.replay: _Replay | None = None
        self.last_owners: list[int] = []  # their ids, which only decide whether a replay is worth trying
        self.needed = plan.result.size * plan.result.dtype.itemsize + sum(self.scratch_sizes.values())
        self.needed += sum(source.nbytes for source in self.sources.values())
        if self.needed > self.memory.capacity:
            raise self._too_full(f"it has room for {self.memory.capacity:,}")

    def source(self, argument: Any) -> Any:
        if isinstance(argument, Result | Scratch):
            return argument
        if argument not in self.sources:
            self.sources[argument] = _Source(self, argument)
        return self.sources[argument]

    def owner(self, index: int, array: np.ndarray) -> Any:
        allocation = allocation_at(array.ctypes.data)
        if allocation is not None and allocation.nbytes == array.nbytes:
            return allocation
        return self.constants.get(index)

    def _too_full(self, cause: object) -> DeviceError:
        return DeviceError(
            f"One op needs {self.needed:,} bytes of memory on {self.device}, but {cause}. Use a smaller "
            'batch, split the weight, stop other programs on the device, or pass backend="reference".'
        )

    def __call__(self, result: np.ndarray, operands: Sequence[np.ndarray], layer: np.ndarray | None) -> None:
        cl = driver.pyopencl()
        with self.queue.lock:
            while self._unasked:
                index, is_constant = self._unasked.popitem()
                if is_constant():
                    self.constants[index] = contents_of(operands[index])
            # Other programs may hold memory that our count knows nothing of, so a failure gets a second
            # try on an empty device. After any failure, a buffer might hold only half of its upload.
            for is_last_try in (False, True):
                try:
                    if self.replay is None or not self.replay.run(self, result, operands):
                        self.replay = None
                        _Call(self, operands, layer).run(result)
                    return
                except BaseException as error:
                    self.replay = None
                    self.memory.clear()
                    self.queue.commands.finish()  # XLA must not get back buffers that the device still reads
                    if not isinstance(error, FullError | cl.Error):
                        raise
                    if is_last_try and isinstance(error, FullError | cl.MemoryError):
                        raise self._too_full(f"the device is full ({error})") from error
                    if is_last_try:
                        raise DeviceError(
                            f"{self.device} could not run a kernel: {error}. `mnnjax.tune` picks kernels "
                            'that work on it, and backend="reference" needs none.'
                        ) from error


@dataclasses.dataclass
class _Replay:
    """Repeats a call whose kernels still have their arguments. It refers to nothing strongly.

    Looking up weights takes as long as a small kernel. So once two calls in a row have had the same ones,
    the next launches at once, checks while the device works, and drops its result if they have changed.
    That saves more than a tenth of a one-row call.
    """

    entries: list[weakref.ref[Entry]]
    output: int  # a position in `entries`
    uploads: list[tuple[int, int]]  # an operand, and the position of its buffer
    owners: list[weakref.ref[Any] | None]

    def run(self, runner: UploadingRunner, result: np.ndarray, operands: Sequence[np.ndarray]) -> bool:
        entries: list[Any] = [ref() for ref in self.entries]
        if None in entries or stopwatch.running:
            return False
        write, queue = driver.pyopencl()._cl._enqueue_write_buffer, runner.queue
        events = [
            write(queue.commands, entries[at].value, _bytes(operands[index]), is_blocking=False)
            for index, at in self.uploads
        ]
        events += runner.steps.enqueue(queue.commands)
        reading = _start_read(queue, entries[self.output].value, result)
        runner.memory.begin_call(entries)
        owners = [runner.owner(index, array) for index, array in enumerate(operands)]
        is_same = all(
            (owner and weakref.ref(owner)) is ref for owner, ref in zip(owners, self.owners, strict=True)
        )
        if is_same:  # otherwise the ordinary call that follows counts this work
            count("launches", len(runner.steps.launches))
            count("uploaded_bytes", sum(operands[index].nbytes for index, _ in self.uploads))
        _finish_read(reading, result)
        return is_same


class _Call:
    """One run of a plan, under the queue's lock."""

    def __init__(
        self, runner: UploadingRunner, arrays: Sequence[np.ndarray], layer: np.ndarray | None
    ) -> None:
        self.runner, self.memory, self.queue = runner, runner.memory, runner.queue
        self.arrays, self.layer = arrays, layer
        self.owners = [runner.owner(index, array) for index, array in enumerate(arrays)]
        self.found: dict[_Source, Any] = {}
        self.uploads: list[Any] = []  # pyopencl waits for an upload when its event is dropped

    def run(self, result: np.ndarray) -> None:
        runner = self.runner
        self.memory.begin_call()
        output = self._working_buffer(Result, result.nbytes)
        self._launch(runner.steps, output)
        ids, earlier = [id(owner) for owner in self.owners], runner.last_owners
        runner.last_owners = ids
        if ids == earlier and self.layer is None:
            self._prepare_replay(output)
        _finish_read(_start_read(self.queue, output, result), result)
        if watch := stopwatch.running:
            watch.time(self.queue, runner.steps.enqueue)

    def _prepare_replay(self, output: Any) -> None:
        changing = [source for source in self.found if any(self.owners[i] is None for i in source.indices)]
        if all(isinstance(source.argument, Operand) for source in changing):
            place = {id(ref().value): position for position, ref in enumerate(self.memory.in_use)}  # type: ignore[union-attr]
            uploads = [(source.indices[0], place[id(self.found[source])]) for source in changing]
            owners = [owner and weakref.ref(owner) for owner in self.owners]
            self.runner.replay = _Replay(self.memory.in_use, place[id(output)], uploads, owners)

    def _launch(self, steps: _Steps, output: Any) -> None:
        for launch in steps.launches:
            for position, argument in launch.per_call:
                if isinstance(argument, _Source):
                    if argument not in self.found:
                        self.found[argument] = self._fetch(argument)
                    value = self.found[argument]
                elif isinstance(argument, Scratch):
                    value = self._working_buffer(argument.slot, self.runner.scratch_sizes[argument.slot])
                else:
                    value = output
                launch.kernel.set_arg(position, value)
        count("launches", len(steps.enqueue(self.queue.commands)))

    def _working_buffer(self, key: Hashable, nbytes: int) -> Any:
        buffer = self.memory.find(key, nbytes)
        return self.memory.add(key, nbytes, lambda: self._create(None, nbytes)) if buffer is None else buffer

    def _create(self, argument: Any, nbytes: int) -> Any:
        cl, context = driver.pyopencl(), self.queue.context
        if not isinstance(argument, Image):
            return cl.Buffer(context, cl.mem_flags.READ_WRITE, nbytes)
        pixel = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.UNSIGNED_INT32)
        return cl.create_image(context, cl.mem_flags.READ_ONLY, pixel, (argument.width, argument.height))

    def _start(self, index: int) -> int:
        """The first of the operand's bytes that kernels see."""
        spec = self.runner.operands[index]
        return (
            spec.nbytes * pick_layer(self.layer, spec.layers) if self.layer is not None and spec.layers else 0
        )

    def _fetch(self, source: _Source) -> Any:
        owners = [self.owners[index] for index in source.indices]
        stays = None not in owners
        if stays:  # an id is not reused before its object's death has removed the entry
            lasting_key: Hashable = (
                source.form,
                source.nbytes,
                *map(id, owners),
                *map(self._start, source.indices),
            )
            if (value := self.memory.find(lasting_key, source.nbytes)) is not None:
                return value
            stays = source.may_stay
        key, owners = (lasting_key, owners) if stays else (source.slot, [])
        value = self.memory.find(key, source.nbytes)
        if value is None:
            value = self.memory.add(
                key, source.nbytes, lambda: self._create(source.argument, source.nbytes), owners
            )
        if isinstance(source.argument, Derived):
            self._launch(source.steps, value)
        else:
            self._upload(source.argument, value)
        return value

    def _upload(self, argument: Operand | Image, value: Any) -> None:
        cl, commands, start = driver.pyopencl(), self.queue.commands, self._start(argument.index)
        data = _bytes(self.arrays[argument.index])[
            start : start + self.runner.operands[argument.index].nbytes
        ]
        if isinstance(argument, Image):
            event = cl.enqueue_copy(
                commands, value, data, origin=(0, 0), region=value.shape, is_blocking=False
            )
        else:  # enqueue_copy would spend microseconds on choosing this function
            event = cl._cl._enqueue_write_buffer(commands, value, data, is_blocking=False)
        self.uploads.append(event)
        count("uploaded_bytes", data.nbytes)


def _bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _start_read(queue: Queue, output: Any, result: np.ndarray) -> tuple[Any, np.ndarray]:
    target = _landing(queue)[: result.nbytes] if result.nbytes <= _LANDING_BYTES else _bytes(result)
    event = driver.pyopencl()._cl._enqueue_read_buffer(queue.commands, output, target, is_blocking=False)
    queue.commands.flush()
    return event, target


def _finish_read(reading: tuple[Any, np.ndarray], result: np.ndarray) -> None:
    event, target = reading
    event.wait()
    if result.nbytes <= _LANDING_BYTES:
        _bytes(result)[:] = target
