"""Replaces the weights in a parameter tree with resources, and back."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from mnnjax._compress.auto.search import AutoSearch
from mnnjax._compress.batches import fitting, read_calibration
from mnnjax._compress.calibration.segments import JitCache
from mnnjax._compress.calibration.sequence import SequentialPass, check_weights, pack_in_sequence
from mnnjax._compress.calibration.streams import SegmentedModel, Streams
from mnnjax._compress.calibration.without_data import fit_to_made_up_inputs, widen_small_layers
from mnnjax._compress.int8.calibrate import pack_with_grids
from mnnjax._compress.measuring.warning import example_error, warn_if_wrecked
from mnnjax._compress.packer import Packer, make_packers, pack_all
from mnnjax._compress.schemes import Adapted, Layer, Quant, Scheme, check_scheme
from mnnjax._graph.program import check_function, float_program
from mnnjax._graph.usage import usage_of
from mnnjax._ops.resource import is_resource
from mnnjax._params.skeleton import is_array
from mnnjax._params.weights import Weights, is_matrix, restore


def check_moments(op: str, moments: Any) -> None:
    if not isinstance(moments, Mapping | None):
        raise TypeError(f"{op}: moments is a {type(moments).__name__}. Pass the result of calibrate.")


def _check_not_module_and_input(apply: Any, params: Any, has_inputs: bool) -> None:
    """Refuses `compress(module, x)`, which would take the input for the parameters.

    A function may hold arrays too, and one matrix may be all its parameters. It then has inputs as well.
    """
    holds_weights = not isinstance(apply, functools.partial) and any(map(is_matrix, jax.tree.leaves(apply)))
    if holds_weights and is_array(params) and not (has_inputs and is_matrix(params)):
        raise TypeError(
            f"compress: expected a function and its parameters, but got the module {type(apply).__name__} "
            f"and an array of shape {params.shape}. Pass the module as the parameters, as in "
            "compress(lambda model, x: model(x), model, x)."
        )


def _warn_of_arrays(weights: Weights, packed: set[str]) -> None:
    pairs = zip(weights.paths, weights.values, strict=True)
    sizes = {path: value.size * value.dtype.itemsize for path, value in pairs if is_matrix(value)}
    left = {path: size for path, size in sizes.items() if path not in packed}
    if not packed:
        warnings.warn("compress: no weight was packed. mnnjax.summary says why.", stacklevel=3)
    elif (share := sum(left.values()) / sum(sizes.values())) > 0.5:
        warnings.warn(
            f"compress: {share:.0%} of the weights' bytes stay arrays, of which the largest is "
            f"{max(left, key=left.__getitem__)!r}. mnnjax.summary says why.",
            stacklevel=3,
        )


def _finish(weights: Weights, packers: Iterable[Packer]) -> Any:
    resources = {}
    for packer in packers:
        resources[packer.path] = packer.resource()
        packer.packed.clear()  # A stack has copied them.
    return weights.replace(resources)


def compress(
    apply: Callable[..., Any],
    params: Any,
    *example_args: Any,
    scheme: Scheme | Callable[[Layer], Scheme | None] = Quant(8),  # noqa: B008
    moments: Mapping[str, Any] | None = None,
    calibration: Iterable[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Any:
    """Returns `params` with resources in place of its weights, for `accelerate(apply)`.

    It traces `apply(params, *example_args, **kwargs)` to learn how each weight is used. An array found at
    several paths is packed once, with a leafless alias at the other paths.

    A scheme is always followed. If it prunes, rounds inputs or keeps under 8 bits, the result is tried on the
    first items of the example arguments or on the last batches of `calibration`, and a warning gives the
    error if the outputs are wrecked. Zeros and shapes are no inputs to try it on.

    Args:
        apply: Any JAX function. Leaves and arguments that are not arrays are static.
        params: Any pytree, such as a dict, a Flax state or an Equinox module. It is not changed.
        example_args: Arrays or `jax.ShapeDtypeStruct`s. The result also serves other batch and image sizes.
            With `calibration`, the default is its first batch.
        scheme: `Dense()`, `Strassen()`, `Sparse(sparsity)`, `Quant(bits)`, `Int8()` or `Auto()`, each of
            which leaves some layers alone. Or a function from a `Layer` to a scheme or None, which is
            followed exactly. The default, 8 bits, loses little with data or without.
        moments: From `calibrate`. With them, `Quant` and `Sparse` lose much less accuracy.
        calibration: Two or more batches, as for `calibrate`, in place of `moments`. It loses less still:
            each layer is fitted to the inputs that the compressed layers before it give, and makes up
            for their errors. The last quarter of the batches decides how far, and on those the result is
            never clearly worse than without data. Memory holds a few layers' inputs for all batches, twice.
            `Int8` takes the ranges of its grids from them.
        kwargs: Keyword arguments for `apply`.
        progress: Shows the time left, as a bar on a terminal and as lines in a log.

    Example:
        >>> import numpy as np
        >>> params, x = {"w": np.ones((64, 32), np.float32)}, np.ones((1, 32), np.float32)
        >>> compress(lambda params, x: x @ params["w"].T, params, x)["w"].layout
        'OI'
    """
    check_function("compress", apply)
    _check_not_module_and_input(
        apply, params, has_inputs=bool(example_args or kwargs) or calibration is not None
    )
    check_scheme("compress", scheme, example_args)
    check_moments("compress", moments)
    if moments is not None and calibration is not None:
        raise ValueError(
            "compress: got both moments= and calibration=. Pass only calibration=, which measures its own "
            "moments and loses less accuracy, or only moments=, which is faster."
        )
    weights = Weights.of("compress", params)
    weights.check_uncompressed("compress")
    batches = [] if calibration is None else read_calibration(calibration, kwargs)
    is_batch_example = batches and not example_args
    with fitting(batches[0].name) if is_batch_example else contextlib.nullcontext():
        program = float_program(apply, weights, batches[0].args if is_batch_example else example_args, kwargs)
    usages = usage_of(program.graph)
    packers = make_packers(weights, usages, scheme, moments, has_grids=bool(batches))
    if isinstance(scheme, Scheme):  # a function is told of every layer, and has chosen
        certain = (p for p in packers if p.scheme._insists_on_grid or not p.scheme._needs_grid)
        _warn_of_arrays(weights, {packer.path for packer in certain})
    named = Adapted(scheme) if isinstance(scheme, Scheme) else scheme
    if batches and isinstance(named, Adapted) and named.scheme._names_bound:
        packers = AutoSearch(apply, weights, usages, named, batches, example_args, progress).run()
    elif batches:
        rounds_inputs = any(packer.scheme._rounds_inputs for packer in packers)
        pack = pack_with_grids if rounds_inputs else pack_in_sequence
        packers, error = pack(apply, weights, packers, batches, progress)
        warn_if_wrecked(error, "the last quarter of the calibration", is_calibrated=True)
    else:
        if isinstance(named, Adapted) and moments is None:
            widen_small_layers(packers)
        fit_to_made_up_inputs(apply, program, packers, example_args, kwargs, progress)
        error = example_error(apply, weights, pack_all(packers, progress), example_args, kwargs)
        warn_if_wrecked(error, "the example arguments", is_calibrated=moments is not None)
    return _finish(weights, packers)


def compress_part(
    apply: Callable[..., Any], params: Any, streams: Streams, scheme: Any, *, corrects: bool = True
) -> Any:
    """Calibrates one part of a model, whose earlier parts are compressed, and sets `streams.outputs`."""
    weights, batches = Weights.of("compress", params), read_calibration(streams.exact, None)
    for batch, lossy in zip(batches, read_calibration(streams.lossy, None), strict=True):
        batch.lossy = lossy.exact
    packers = make_packers(
        weights, usage_of(float_program(apply, weights, batches[0].args, None).graph), scheme
    )
    check_weights(packers)
    stops = [packer for packer in packers if packer.takes_moment]
    model = SegmentedModel(apply, weights, stops, batches, streams.compiled)
    runs = SequentialPass(model, packers, corrects=corrects, progress=False).run()
    streams.outputs = [run.results() for run in runs]
    return _finish(weights, packers)


def compress_part_without_data(
    apply: Callable[..., Any], params: Any, args: tuple[Any, ...], scheme: Any, compiled: JitCache
) -> Any:
    """Compresses one part of a model on made-up inputs. Parts with the same equations share `compiled`."""
    weights = Weights.of("compress", params)
    program = float_program(apply, weights, args, None)
    packers = make_packers(weights, usage_of(program.graph), scheme)
    fit_to_made_up_inputs(apply, program, packers, args, None, progress=False, cache=compiled)
    return _finish(weights, pack_all(packers))


def decompress(small: Any) -> Any:
    """Returns the parameters that the result of `compress` stands for, in their shapes and dtypes."""
    weights = Weights.of("decompress", small)
    return weights.fill([restore(value) if is_resource(value) else value for value in weights.values])
