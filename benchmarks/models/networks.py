"""ResNet-50, MobileNetV2, BERT-base and Whisper-tiny's encoder, in float32 and in int8."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import mnnjax as mj
from benchmarks.models import cache, flax_models, onnx_models, peers
from benchmarks.models.jax_engines import EXACT, NO_YNNPACK, nbytes, profile
from benchmarks.turns import Engine, Ready

_CONVOLUTIONAL = ("resnet50", "mobilenet_v2")
_SCHEMES = {"dense": mj.Dense(), "int8": mj.Quant(8), "sparse": mj.Sparse(0.9)}
_MNN_FLOAT = 3e-3  # its Winograd and its GELU are less exact by design
_INT8 = 0.15  # weights are rounded too. Results from other weights, or in another order, are off by over 1


def _jax_engine(name, batch, engine, with_profile):
    apply, x = flax_models.NETWORKS[name][0].apply, flax_models.example(name, batch)
    variables, x = jax.device_put((flax_models.random_variables(name), x))
    if engine in _SCHEMES:
        variables = mj.compress(apply, variables, x, scheme=_SCHEMES[engine])
        apply = mj.accelerate(apply, compute_dtype=jnp.int8 if engine == "int8" else None)
    jitted = jax.jit(apply, compiler_options=NO_YNNPACK if engine == "xla:no-ynnpack" else None)

    def run():
        return jitted(variables, x).block_until_ready()

    ready = Ready({"call": run}, np.asarray(run()), {"version": jax.__version__, "bytes": nbytes(variables)})
    if with_profile:
        ready.facts["profile"] = {"call": profile(jitted.lower(variables, x).compile(), run)}
    return ready


class _Files:
    """A network's cached files, each made when an engine first needs it."""

    def __init__(self, name, batch):
        self.name, self.batch, self.x = name, batch, flax_models.example(name, batch)
        self._stem = f"{name}-{batch}-{cache.source_digest(flax_models, onnx_models, peers)}"

    @functools.cached_property
    def _variables(self):
        return flax_models.random_variables(self.name)

    def expected(self, *, sparse=False):
        """Float32 XLA's result, on the float weights or on the pruned ones."""
        apply, suffix = flax_models.NETWORKS[self.name][0].apply, ""
        if sparse:
            pruned = mj.decompress(mj.compress(apply, self._variables, self.x, scheme=_SCHEMES["sparse"]))
            suffix = cache.digest(*jax.tree.leaves(pruned))
        return cache.array(
            self._stem + suffix, lambda: jax.jit(apply)(pruned if sparse else self._variables, self.x)
        )

    def onnx(self, *, fused=False, int8=False):
        def export(path):
            x = onnx_models.channels_first(self.x)
            model = onnx_models.build(self.name, self._variables, x, fused_attention=fused)
            path.write_bytes(model.SerializeToString())

        def quantize(path):
            images = (flax_models.example(self.name, self.batch, seed) for seed in (1, 2))
            calibration = [*map(onnx_models.channels_first, images)] if self.name in _CONVOLUTIONAL else None
            peers.quantize_for_ort(self.onnx(fused=fused), path, calibration)

        return cache.file(
            f"{self._stem}{'-fused' * fused}{'-int8' * int8}.onnx", quantize if int8 else export
        )

    def mnn(self, *, int8=False):
        name = f"{self._stem}{'-int8' * int8}.mnn"
        return cache.file(name, lambda path: peers.convert_for_mnn(self.onnx(), path, int8=int8))


def batches(network):
    """A transformer's single input already has hundreds of rows."""
    return (1, 4) if network in _CONVOLUTIONAL else (1,)


def names(network):
    """The engines for a network. Those that differ after a colon count as one, at its fastest."""
    floats = ["dense", "xla", "xla:no-ynnpack", "ort", "openvino", "mnn"]
    # OpenVINO's int8 is the static model of ONNX Runtime's quantizer.
    more = ["openvino-int8"] if network in _CONVOLUTIONAL else ["ort:fused", "ort-int8:fused"]
    return [*floats, "int8", "ort-int8", "mnn-int8", *more, *["sparse"] * (network == "resnet50")]


def engines(network, batch, chosen, with_profile):
    files = _Files(network, batch)
    x = onnx_models.channels_first(files.x)

    def engine(name):
        int8, library = "int8" in name, name.partition(":")[0].removesuffix("-int8")
        if library == "mnn":
            prepare = functools.partial(peers.mnn, files.mnn(int8=int8), x, int8=int8)
        elif library in ("ort", "openvino"):
            path = files.onnx(fused=name.endswith(":fused"), int8=int8)
            prepare = functools.partial(getattr(peers, library), path, x)
        else:
            prepare = functools.partial(_jax_engine, network, batch, name, with_profile)
        bound = _INT8 if int8 else _MNN_FLOAT if library == "mnn" else EXACT
        return Engine(prepare, files.expected(sparse=name == "sparse"), bound)

    return {name: engine(name) for name in chosen}
