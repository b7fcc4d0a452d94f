"""Two ResNets, MobileNetV2, BERT-base and Whisper-tiny's encoder, in float32, in int8 and pruned.

An engine runs all its batch sizes in one process, as phases, so that a model is compressed only once.
"""

import dataclasses
import functools

import jax
import numpy as np

import mnnjax as mj
import opencl_ffi
from benchmarks.models import cache, flax_models, onnx_models, peers
from benchmarks.models.jax_engines import EXACT, NO_YNNPACK, nbytes, profile
from benchmarks.turns import Engine, Ready

BATCHES = (1, 4)
# These hold XLA and OpenVINO to AVX2. ONNX Runtime and MNN have no such setting.
AVX2_ENVIRONMENT = {"XLA_FLAGS": "--xla_cpu_max_isa=AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
ALWAYS_WIDEST = ("ort", "mnn")

_CONVOLUTIONAL = ("resnet50", "odd_resnet", "mobilenet_v2")
_SCHEMES = {
    "dense": mj.Dense(),
    "int8": mj.Int8(),
    "sparse": mj.Sparse(0.9),
    "sparse-int8": mj.Sparse(0.9, bits=8, method="magnitude"),  # It keeps the same weights as "sparse".
    "sparse-int8-no-data": mj.Sparse(0.9, bits=8),
}
_CALIBRATED = ("int8", "sparse-int8")
_PACKAGES = {"ort": "onnxruntime", "openvino": "openvino", "mnn": "MNN"}
_MNN_FLOAT = 3e-3  # its Winograd and its GELU are less exact by design
_INT8 = 0.15  # weights are rounded too. Results from other weights, or in another order, are off by over 1


def phase(batch):
    return f"batch {batch}"


def calibration_batches(network):
    """Four batches, none of which is the input that is timed."""
    batch = 2 if network in _CONVOLUTIONAL else 1
    return [flax_models.example(network, batch, seed) for seed in (1, 2, 3, 4)]


def _use_avx2():
    """Chooses the built-in device, whose compiler is told each feature, and tells it of none beyond AVX2."""
    device = next(device for device in opencl_ffi.devices() if device.is_builtin)
    features = device.features - {"avx512", "vnni", "avxvnni"}
    opencl_ffi.use_device(dataclasses.replace(device, features=features, vector_width=8))


def _jax_engine(network, batches, engine, with_profile, avx2):
    apply, variables = flax_models.NETWORKS[network][0].apply, flax_models.random_variables(network)
    if avx2:
        _use_avx2()
    if engine in _CALIBRATED:
        variables = mj.compress(
            apply, variables, calibration=calibration_batches(network), scheme=_SCHEMES[engine]
        )
    elif engine in _SCHEMES:
        variables = mj.compress(apply, variables, flax_models.example(network, 1), scheme=_SCHEMES[engine])
    jitted = jax.jit(
        mj.accelerate(apply) if engine in _SCHEMES else apply,
        compiler_options=NO_YNNPACK if engine == "xla:no-ynnpack" else None,
    )
    inputs = {phase(batch): flax_models.example(network, batch) for batch in batches}
    variables, inputs = jax.device_put((variables, inputs))

    def run(x):
        return jitted(variables, x).block_until_ready()

    phases = {name: functools.partial(run, inputs[name]) for name in map(phase, batches)}
    result = np.concatenate([np.ravel(run()) for run in phases.values()])
    ready = Ready(phases, result, {"version": jax.__version__, "bytes": nbytes(variables)})
    if with_profile:
        ready.facts["profile"] = {
            name: profile(jitted.lower(variables, x).compile(), phases[name]) for name, x in inputs.items()
        }
    return ready


class Files:
    """A network's cached files, each made when an engine first needs it."""

    def __init__(self, network):
        self.network = network
        self._stem = f"{network}-{cache.source_digest(flax_models, onnx_models, peers)}"

    @functools.cached_property
    def _variables(self):
        return flax_models.random_variables(self.network)

    @functools.cached_property
    def _pruned(self):
        apply, x = flax_models.NETWORKS[self.network][0].apply, flax_models.example(self.network, 1)
        return mj.decompress(mj.compress(apply, self._variables, x, scheme=_SCHEMES["sparse"]))

    def expected(self, batch, *, sparse=False):
        """Float32 XLA's result, on the float weights or on the pruned ones."""
        apply, x = flax_models.NETWORKS[self.network][0].apply, flax_models.example(self.network, batch)
        suffix = f"-{cache.digest(*jax.tree.leaves(self._pruned))}" if sparse else ""
        return cache.array(
            f"{self._stem}-{batch}{suffix}",
            lambda: jax.jit(apply)(self._pruned if sparse else self._variables, x),
        )

    def x(self, batch):
        return onnx_models.channels_first(flax_models.example(self.network, batch))

    def onnx(self, batch, **options):
        def export(path):
            model = onnx_models.build(self.network, self._variables, self.x(batch), **options)
            path.write_bytes(model.SerializeToString())

        name = [self._stem, str(batch), *(option for option, is_set in options.items() if is_set)]
        return cache.file(f"{'-'.join(name)}.onnx", export)

    def quantized_by_ort(self, batch, *, fused_attention=False):
        def quantize(path):
            calibration = None
            if self.network in _CONVOLUTIONAL:
                images = onnx_models.channels_first(np.concatenate(calibration_batches(self.network)))
                calibration = np.resize(images, (-(-len(images) // batch), batch, *images.shape[1:]))
                calibration = list(calibration)
            peers.quantize_for_ort(self.onnx(batch, fused_attention=fused_attention), path, calibration)

        suffix = "-fused_attention" if fused_attention else ""
        return cache.file(f"{self._stem}-{batch}{suffix}-int8.onnx", quantize)

    def mnn(self, batch, *, int8):
        name = f"{self._stem}-{batch}{'-int8' if int8 else ''}.mnn"
        return cache.file(name, lambda path: peers.convert_for_mnn(self.onnx(batch), path, int8=int8))


def names(network):
    """Names a network's engines. What follows a colon is a setting, and only an engine's fastest counts.

    Ours come first, since they take longest to prepare, and the peers can then get ready meanwhile.
    """
    engines = ["int8", *(["sparse-int8", "sparse-int8-no-data", "sparse"] if network == "resnet50" else [])]
    engines += ["dense", "xla", "xla:no-ynnpack", "ort", "openvino", "mnn"]
    engines += ["ort-int8", "openvino-int8", "mnn-int8"]
    if network not in _CONVOLUTIONAL:
        engines += ["ort:fused", "ort-int8:fused", "openvino-int8:groups-of-128"]
    return engines


def library(engine):
    return engine.partition(":")[0].removesuffix("-int8")


def _usual_batches(network, engine):
    """Slow engines skip the large batch where no target needs it, since a run should take minutes."""
    if library(engine) == "xla" and network != "resnet50":
        return BATCHES[:1]
    is_needed = network in _CONVOLUTIONAL or ("int8" in engine and library(engine) != "mnn")
    return BATCHES if is_needed else BATCHES[:1]


def _peer(files, engine, batches):
    int8, fused = "int8" in engine, engine.endswith(":fused")
    runner = getattr(peers, library(engine))
    if library(engine) == "mnn":
        runner, path = functools.partial(runner, int8=int8), functools.partial(files.mnn, int8=int8)
    elif not int8:
        path = functools.partial(files.onnx, fused_attention=fused)
    elif library(engine) == "openvino" and files.network not in _CONVOLUTIONAL:
        runner = functools.partial(runner, group_size=128 if engine.endswith("128") else 32)
        path = functools.partial(files.onnx, byte_weights=True)
    else:  # OpenVINO runs the static files of ONNX Runtime's quantizer too.
        path = functools.partial(files.quantized_by_ort, fused_attention=fused)
    phases = {phase(batch): (path(batch), files.x(batch)) for batch in batches}
    return functools.partial(peers.prepare, runner, _PACKAGES[library(engine)], phases)


def engines(network, chosen, with_profile, *, batches=None, avx2=False):
    files = Files(network)

    def engine(name):
        own_batches = batches or _usual_batches(network, name)
        if library(name) in _PACKAGES:
            prepare = _peer(files, name, own_batches)
        else:
            prepare = functools.partial(_jax_engine, network, own_batches, name, with_profile, avx2)
        expected = [files.expected(batch, sparse="sparse" in name).ravel() for batch in own_batches]
        bound = _INT8 if "int8" in name else _MNN_FLOAT if name == "mnn" else EXACT
        return Engine(prepare, np.concatenate(expected), bound)

    return {name: engine(name) for name in chosen}
