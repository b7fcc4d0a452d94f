"""An imported model, which runs its graph and writes it back with other weights."""

import abc
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._compress.schemes import Adapted, Layer, Scheme
from mnnjax._formats.atomic_write import replacing
from mnnjax._formats.checked_file import CHUNK, Source
from mnnjax._formats.contents import UnsupportedLayer
from mnnjax._formats.graph.imported_graph import ImportedGraph, OpenInput, UniqueNames
from mnnjax._formats.graph.instructions import InstructionError, deciding_shapes, live_instructions, run_all
from mnnjax._formats.graph.number_types import Typed, as_array, cast
from mnnjax._ops.resource import is_resource
from mnnjax._params.weights import Weights, restore

LARGEST_FILE = 2**31 - 1  # bytes; FlatBuffers and protobuf both end there


def _as_jax_has_it(declared: OpenInput) -> jax.ShapeDtypeStruct | OpenInput:
    kind = OpenInput if {None, ...} & set(declared.shape) else jax.ShapeDtypeStruct
    return kind(declared.shape, jax.dtypes.canonicalize_dtype(declared.dtype))


def _byte_chunks(array: Any) -> list[np.ndarray]:
    data = np.ravel(np.asarray(array)).view("u1")
    return np.split(data, range(CHUNK, data.size, CHUNK))


def _is_same(first: Any, second: Any) -> bool:
    """Whether two trees have the same structure, types and bits."""
    structures: list[Any] = [jax.tree.structure(tree) for tree in (first, second)]
    return structures[0] == structures[1] and all(
        one.dtype == other.dtype and all(map(np.array_equal, _byte_chunks(one), _byte_chunks(other)))
        for one, other in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    )


def _generality(dtype: np.dtype) -> int:
    """Ranks types so that an input takes those of its own rank and below."""
    kinds = (jnp.bool_, jnp.integer, jnp.floating)
    return next((rank for rank, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind)), len(kinds))


class Model(abc.ABC):
    """A graph from `import_model`.

    Attributes:
        inputs: A `shape` and a `dtype` by name, in the order that `apply` takes them. An open size is None.
        outputs: The names of the outputs, in the file's order.
    """

    _SUFFIX: ClassVar[str]
    _WIDTHS: tuple[int, ...] = (3, 4, 5, 6, 7, 8)  # the bits that the format holds without padding

    def __init__(self, source: Source, graph: ImportedGraph) -> None:
        if not graph.outputs:
            raise source.damaged("its graph has no outputs")
        self.inputs = {name: _as_jax_has_it(declared) for name, (_, declared) in graph.inputs.items()}
        self.outputs = tuple(graph.outputs)
        self._source, self._graph = source, graph
        self._instructions = live_instructions(graph.instructions, graph.outputs.values())
        used = set(graph.outputs.values()).union(*(instruction.inputs for instruction in self._instructions))
        fixed = deciding_shapes(self._instructions, [key for key, _ in graph.inputs.values()])
        self._constants: dict[Hashable, Typed] = {}
        self._keys: dict[str, Hashable] = {}  # of the parameters, by name
        names = UniqueNames()
        for key, stored in graph.stored.items():
            if key in used and stored.read and (key in fixed or not stored.read_weight):
                self._constants[key] = Typed.of(stored.read())
            elif key in used:
                self._keys[names.fresh(stored.name)] = key

    def __repr__(self) -> str:
        return f"Model({str(self._source.path)!r}, inputs={list(self.inputs)}, outputs={list(self.outputs)})"

    def _read_param(self, name: str) -> Any:
        read = self._graph.stored[self._keys[name]].read_weight
        assert read
        try:
            return read()
        except UnsupportedLayer as reason:
            raise self._source.error(f"layer {name!r} cannot be imported: {reason}.") from None

    def _read_params(self) -> dict[str, Any]:
        return {name: self._read_param(name) for name in self._keys}

    def _checked_params(self, op: str, params: Any) -> dict[str, Any]:
        if not isinstance(params, Mapping):
            raise TypeError(f"{op}: params is a {type(params).__name__}. Pass the dict from import_model.")
        if wrong := sorted(params.keys() ^ self._keys.keys(), key=str):
            fault = "lacks" if wrong[0] in self._keys else "has the unknown"
            raise ValueError(f"{op}: params {fault} {wrong[0]!r}. Pass those that came with {self}.")
        weights = Weights.of(op, dict(params))
        params = weights.fill(weights.values)  # without aliases
        for name, key in self._keys.items():
            shape = getattr(params[name], "shape", None)
            if is_resource(params[name]):  # A recurrent layer has a stack, with one for each direction.
                shape = params[name].stack_shape + shape
            if shape != self._graph.stored[key].shape:
                raise ValueError(
                    f"{op}: params[{name!r}] has shape {shape}, but the file's has "
                    f"{self._graph.stored[key].shape}. Pass those that came with {self}."
                )
        return params

    @abc.abstractmethod
    def _takes_shape(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether the format's own runtime takes this shape for the input."""

    def _checked_input(self, name: str, value: Any) -> Typed:
        declared, dtype = self.inputs[name], self._graph.inputs[name][1].dtype
        value = value if isinstance(value, jax.Array) else np.asarray(value)
        if not self._takes_shape(name, value.shape) or _generality(value.dtype) > _generality(dtype):
            raise ValueError(
                f"apply: the input {name!r} is {value.dtype}{list(value.shape)}, but {self._source.path} "
                f"takes {declared.dtype}{list(declared.shape)}. Lay it out so; for more items than that, "
                "use jax.vmap."
            )
        converted = cast(Typed.of(value), dtype)
        may_wrap = isinstance(value, np.ndarray) and dtype.kind in "iu"
        if may_wrap and (changed := converted.held != value).any():
            raise ValueError(
                f"apply: the input {name!r} holds {value[changed][0]}, but {self._source.path} takes "
                f"{dtype}, which cannot, with or without jax_enable_x64. Pass numbers in its range."
            )
        return Typed(as_array(converted), dtype)

    def apply(self, params: Mapping[str, Any], /, *inputs: Any, **named: Any) -> dict[str, jax.Array]:
        """Runs the graph on inputs in the order of `self.inputs`, or by name, and gives outputs by name.

        It is ordinary JAX, and unpacks any resource. `accelerate(model.apply)` runs those on the kernels.
        """
        given = dict(zip(self.inputs, inputs, strict=False)) | named
        if len(inputs) + len(named) != len(self.inputs) or given.keys() != self.inputs.keys():
            raise TypeError(
                f"apply: expected params and the inputs {list(self.inputs)}, but got {len(inputs)} in order "
                f"and {list(named)} by name."
            )
        values = dict(self._constants)
        for name, value in self._checked_params("apply", params).items():
            array = restore(value) if is_resource(value) else jnp.asarray(value)
            values[self._keys[name]] = Typed(array, self._graph.stored[self._keys[name]].dtype)
        for name, (key, _) in self._graph.inputs.items():
            values[key] = self._checked_input(name, given[name])
        try:
            results = run_all(self._instructions, values, list(self._graph.outputs.values()))
        except InstructionError as error:
            raise self._source.error(
                f"{error}. Check the inputs' shapes; if they are right, the file is damaged or uses this "
                "operator in a way that is not covered."
            ) from error.__cause__
        return dict(zip(self.outputs, map(as_array, results), strict=True))

    @abc.abstractmethod
    def _nearest_scheme(self, key: Hashable, layer: Layer, scheme: Scheme) -> Scheme | None:
        """The scheme like this one whose result the format can hold for a layer."""

    def exportable(self, scheme: Scheme) -> Callable[[Layer], Scheme | None]:
        """Gives `compress` a scheme function that adapts `scheme` to what the file's format can hold."""
        if not isinstance(scheme, Scheme):
            raise TypeError(f"exportable: scheme={scheme!r} must be a scheme, such as Quant(bits=4).")

        def adapt(layer: Layer, chosen: Scheme) -> Scheme | None:
            return self._nearest_scheme(self._keys[layer.path], layer, chosen._without_levels())

        return Adapted(scheme, adapt, self._WIDTHS)

    @abc.abstractmethod
    def _refusal(self, key: Hashable, value: Any) -> str | None:
        """Why the format cannot hold this in place of a stored weight, and what it can hold."""

    @abc.abstractmethod
    def _write(self, stream: BinaryIO, changed: Mapping[Any, Any]) -> None:
        """Writes the file again, with these weights in place of its own."""

    def _is_changed(self, name: str, value: Any) -> bool:
        if is_resource(value) and self._graph.stored[self._keys[name]].read:  # it was an array
            return True
        return not _is_same(value, self._read_param(name))


def write_model(path: Path, model: Model, small: Any) -> None:
    if path.suffix.lower() != model._SUFFIX:
        raise ValueError(
            f"export_model: {model} is written in the format that it came from, so {path} must end in "
            f"{model._SUFFIX}."
        )
    params = model._checked_params("export_model", small)
    if any(isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(params)):
        raise ValueError("export_model: the parameters have no values. Call it outside jit, on real ones.")
    if model._source.is_modified():
        raise model._source.error("the file has changed since it was imported. Import it again.")
    changed = {name: value for name, value in params.items() if model._is_changed(name, value)}
    refusals = {name: model._refusal(model._keys[name], value) for name, value in changed.items()}
    for name in (name for name, value in changed.items() if getattr(value, "levels", None)):
        refusals[name] = "the format has only evenly spaced codes. Leave out `levels`."
    if lines := [f"\n  {name!r}: {reason}" for name, reason in refusals.items() if reason]:
        raise ValueError(
            f"export_model: {model._SUFFIX} cannot hold {len(lines)} of the layers exactly. Compress with "
            f"scheme=model.exportable(scheme), or as follows.{''.join(lines[:20])}"
        )
    with replacing("export_model", path) as draft, draft.open("r+b") as stream:
        model._write(stream, {model._keys[name]: value for name, value in changed.items()})


def check_file_size(size: int) -> None:
    if size > LARGEST_FILE:
        raise ValueError(
            "export_model: the file would pass 2 GB, the most that its format holds in one piece. Compress "
            "more of the layers, or to fewer bits."
        )
