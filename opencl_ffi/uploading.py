"""Runs a plan on a device that has its own memory, and keeps there whatever cannot change."""

import hashlib
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from opencl_ffi import driver, stopwatch
from opencl_ffi.counters import count
from opencl_ffi.device import Device
from opencl_ffi.errors import DeviceError
from opencl_ffi.memory import FullError, memory_of
from opencl_ffi.owners import Owners
from opencl_ffi.pinned import Allocation
from opencl_ffi.plan import (
    Derived,
    Image,
    Operand,
    OperandSpec,
    Part,
    Plan,
    Result,
    Scratch,
    arguments_of,
    pick_layer,
)
from opencl_ffi.queue import Queue, queue_for
from opencl_ffi.replay import Replay
from opencl_ffi.sequence import Download, ReadySequence, as_bytes


class _Source:
    """An operand, part of one, image or derived buffer, and the operands that its contents depend on."""

    def __init__(self, runner: "UploadingRunner", argument: Any) -> None:
        self.argument, self.offset = argument, getattr(argument, "offset", 0)
        self.may_stay = False  # An operand that only feeds a derived buffer is not kept as well.
        self.form: Hashable = None  # This tells apart the images and derived buffers of the same operands.
        if isinstance(argument, Derived):
            inner = arguments_of(argument.launches)
            self.indices = sorted({arg.index for arg in inner if isinstance(arg, Operand | Image)})
            self.nbytes, self.sequence = argument.nbytes, runner.ready(argument.launches)
            recipe = (argument, [launch.program.source for launch in argument.launches])
            self.form = hashlib.sha256(repr(recipe).encode()).digest()
        elif isinstance(argument, Image):
            self.indices, self.form = [argument.index], (argument.width, argument.height)
            self.nbytes = 16 * argument.width * argument.height
        elif isinstance(argument, Part):
            self.indices, self.nbytes = [argument.whole.index], argument.nbytes  # type: ignore[union-attr]
        else:
            self.indices, self.nbytes = [argument.index], runner.operands[argument.index].nbytes
        # Where it goes if it may not stay. Plans share these buffers, so a model needs few.
        place = len(runner.sources) if isinstance(argument, Derived) else self.indices[0]
        shape = self.form if isinstance(argument, Image) else None
        self.slot: Hashable = (type(argument).__name__, place, self.offset, shape)


class UploadingRunner:
    """Uploads what the device lacks, launches, and reads the results back."""

    def __init__(
        self,
        device: Device,
        plan: Plan,
        operands: Sequence[OperandSpec],
        constant: Mapping[int, Callable[[], bool]],
        compared: Collection[int] = (),
    ) -> None:
        self.device, self.operands = device, operands
        self.queue: Queue = queue_for(device.handle)
        self.memory = memory_of(device)
        self.scratch_sizes = plan.scratch_sizes()
        self.sources: dict[Any, _Source] = {}
        self.sequence = self.ready(plan.launches)
        for argument in (argument for item in self.sequence.walk() for _, argument in item.per_call):
            if isinstance(argument, _Source):
                argument.may_stay = True
        self.owners = Owners(constant, compared)
        self.replay: Replay | None = None
        self.last_owners: list[int] = []  # their ids, which only decide whether a replay is worth trying
        self.needed = sum(plan.result_sizes) + sum(self.scratch_sizes.values())
        self.needed += sum(source.nbytes for source in self.sources.values())
        if self.needed > self.memory.capacity:
            raise self._too_full(f"it has room for {self.memory.capacity:,}")

    def ready(self, launches: Sequence[Any]) -> ReadySequence:
        """Prepares the launches, with a `_Source` in place of each argument that comes from operands."""
        sequence = ReadySequence(self.queue, launches)
        for item in sequence.walk():
            item.per_call = [(position, self._source(argument)) for position, argument in item.per_call]
        return sequence

    def _source(self, argument: Any) -> Any:
        if isinstance(getattr(argument, "whole", argument), Result | Scratch):
            return argument
        if argument not in self.sources:
            self.sources[argument] = _Source(self, argument)
        return self.sources[argument]

    def _too_full(self, cause: object) -> DeviceError:
        return DeviceError(
            f"One call needs {self.needed:,} bytes of memory on {self.device}, but {cause}. Use a smaller "
            'batch, split the weight, stop other programs on the device, or pass backend="reference".'
        )

    def __call__(
        self, results: Sequence[np.ndarray], operands: Sequence[np.ndarray], layer: np.ndarray | None
    ) -> None:
        cl = driver.pyopencl()
        with self.queue.lock:
            if self.owners.unasked:
                self.owners.ask(operands)
            # Other programs may hold memory that our count knows nothing of, so a failure gets a second
            # try on an empty device. After any failure, a buffer might hold only half of its upload.
            for is_last_try in (False, True):
                try:
                    if self.replay is None or not self.replay.run(results, operands):
                        self.replay = None
                        _Run(self, operands, layer).run(results)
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


class _Run:
    """One run of a plan, under the queue's lock."""

    def __init__(
        self, runner: UploadingRunner, arrays: Sequence[np.ndarray], layer: np.ndarray | None
    ) -> None:
        self.runner, self.memory, self.queue = runner, runner.memory, runner.queue
        self.arrays, self.layer = arrays, layer
        self.owners = [runner.owners.owner(index, array) for index, array in enumerate(arrays)]
        self.found: dict[_Source, Any] = {}
        self.held: list[Any] = []  # It keeps sub-buffers alive, and events, since dropping one waits for it.

    def run(self, results: Sequence[np.ndarray]) -> None:
        runner = self.runner
        self.memory.begin_call()
        outputs = [
            self._wrapped(as_bytes(result)) or self._working_buffer(Result(index), result.nbytes)
            for index, result in enumerate(results)
        ]
        self._launch(runner.sequence, outputs)
        ids, earlier = [id(owner) for owner in self.owners], runner.last_owners
        runner.last_owners = ids
        if ids == earlier and self.layer is None and not runner.device.host_alignment:
            self._prepare_replay(outputs)
        Download(self.queue, outputs, results).finish()
        if time := stopwatch.running:
            time(self.queue, runner.sequence.enqueue)

    def _prepare_replay(self, outputs: Sequence[Any]) -> None:
        changing = [source for source in self.found if any(self.owners[i] is None for i in source.indices)]
        if all(isinstance(source.argument, Operand | Part) for source in changing):
            entries = list(dict.fromkeys(self.memory.in_use))
            place = {id(ref().value): position for position, ref in enumerate(entries)}  # type: ignore[union-attr]
            uploads = [
                (source.indices[0], self._span(source), place[id(self.found[source])]) for source in changing
            ]
            owners = [owner and weakref.ref(owner) for owner in self.owners]
            runner, places = self.runner, [place[id(output)] for output in outputs]
            runner.replay = Replay(
                self.queue, runner.sequence, self.memory, runner.owners, entries, places, uploads, owners
            )

    def _launch(self, sequence: ReadySequence, outputs: Sequence[Any]) -> None:
        for item in sequence.walk():
            for position, argument in item.per_call:
                item.set_arg(position, self._buffer(argument, outputs))
        sequence.enqueue(self.queue.commands)
        count("launches", sequence.launch_count)

    def _buffer(self, argument: Any, outputs: Sequence[Any]) -> Any:
        if isinstance(argument, _Source):
            if argument not in self.found:
                self.found[argument] = self._fetch(argument)
            return self.found[argument]
        if isinstance(argument, Scratch):
            return self._working_buffer(argument.slot, self.runner.scratch_sizes[argument.slot])
        if isinstance(argument, Result):
            return outputs[argument.index]
        whole = self._buffer(argument.whole, outputs)
        if whole.hostbuf is None:
            return self.memory.part(
                getattr(argument.whole, "slot", argument.whole), argument.offset, argument.nbytes, self.runner
            )
        self.held.append(whole.get_sub_region(argument.offset, argument.nbytes))
        return self.held[-1]

    def _wrapped(self, data: np.ndarray) -> Any:
        """A buffer on this very memory, if the device can work there."""
        cl, alignment = driver.pyopencl(), self.runner.device.host_alignment
        if not alignment or data.ctypes.data % alignment:
            return None
        access = cl.mem_flags.READ_WRITE if data.flags.writeable else cl.mem_flags.READ_ONLY
        return cl.Buffer(self.queue.context, cl.mem_flags.USE_HOST_PTR | access, hostbuf=data)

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

    def _span(self, source: _Source) -> slice:
        start = self._start(source.indices[0]) + source.offset
        return slice(start, start + source.nbytes)

    def _fetch(self, source: _Source) -> Any:
        owners = [self.owners[index] for index in source.indices]
        stays = None not in owners
        if stays:  # Ids are safe in a key, since an owner's death removes the entry before its id is reused.
            starts = map(self._start, source.indices)
            lasting_key: Hashable = (source.form, source.offset, source.nbytes, *map(id, owners), *starts)
            if (value := self.memory.find(lasting_key, source.nbytes)) is not None:
                return value
            stays = source.may_stay
        if source.form is None and (wrapped := self._wrapped(self._data(source))):
            is_pinned = stays and isinstance(owners[0], Allocation)  # other memory is XLA's after this call
            return (
                self.memory.add(lasting_key, source.nbytes, lambda: wrapped, owners) if is_pinned else wrapped
            )
        key, owners = (lasting_key, owners) if stays else (source.slot, [])
        value = self.memory.find(key, source.nbytes)
        if value is None:
            value = self.memory.add(
                key, source.nbytes, lambda: self._create(source.argument, source.nbytes), owners
            )
        if isinstance(source.argument, Derived):
            self._launch(source.sequence, [value])
        else:
            self._upload(source, value)
        return value

    def _data(self, source: _Source) -> np.ndarray:
        return as_bytes(self.arrays[source.indices[0]])[self._span(source)]

    def _upload(self, source: _Source, value: Any) -> None:
        cl, commands, data = driver.pyopencl(), self.queue.commands, self._data(source)
        if isinstance(source.argument, Image):
            event = cl.enqueue_copy(
                commands, value, data, origin=(0, 0), region=value.shape, is_blocking=False
            )
        else:  # enqueue_copy would spend microseconds on choosing this function
            event = cl._cl._enqueue_write_buffer(commands, value, data, is_blocking=False)
        self.held.append(event)
        count("uploaded_bytes", data.nbytes)
