"""MNN's convolution variants for JAX: dense, Strassen, block-sparse and quantized, on OpenCL kernels."""

from mnnjax import testing
from mnnjax._accelerate.accelerate import accelerate
from mnnjax._accelerate.summary import summary
from mnnjax._compress.auto.scheme import Auto
from mnnjax._compress.calibration.calibrate import calibrate
from mnnjax._compress.compress import compress, decompress
from mnnjax._compress.fake_compress import fake_compress
from mnnjax._compress.fake_quant import fake_quant
from mnnjax._compress.int8.scheme import Int8
from mnnjax._compress.schemes import Dense, Layer, Quant, Sparse, Strassen
from mnnjax._compress.solvers.prune import prune, prune_mask
from mnnjax._compress.solvers.quantize import pack_quant
from mnnjax._compress_file.compress_file import compress_file
from mnnjax._exporting import export_model
from mnnjax._formats.graph.importing import import_model
from mnnjax._formats.importing import import_weights
from mnnjax._formats.native.save_load import load, save
from mnnjax._gpu_check import check_untried_gpu as _check_untried_gpu
from mnnjax._ops.attention.api import attention
from mnnjax._ops.convolution.api import conv, dense_conv, linear, quant_conv, sparse_conv, strassen_conv
from mnnjax._ops.convolution.transposed import conv_transpose
from mnnjax._ops.dense.resource import DenseResource, pack_dense
from mnnjax._ops.explain import explain
from mnnjax._ops.gather import shared_gather
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.quant.widening import without_levels
from mnnjax._ops.ragged import ragged_linear
from mnnjax._ops.rearrange import canonical, pin, split, stack, unpack, unstack
from mnnjax._ops.sparse.resource import SparseResource, pack_sparse
from mnnjax._ops.strassen.resource import StrassenResource, pack_strassen
from mnnjax._ops.tune import tune
from opencl_ffi import add_gpu_check as _add_gpu_check

_add_gpu_check(_check_untried_gpu)

__all__ = [
    "Auto",
    "Dense",
    "DenseResource",
    "Int8",
    "Layer",
    "Quant",
    "QuantResource",
    "Sparse",
    "SparseResource",
    "Strassen",
    "StrassenResource",
    "accelerate",
    "attention",
    "calibrate",
    "canonical",
    "compress",
    "compress_file",
    "conv",
    "conv_transpose",
    "decompress",
    "dense_conv",
    "explain",
    "export_model",
    "fake_compress",
    "fake_quant",
    "import_model",
    "import_weights",
    "linear",
    "load",
    "pack_dense",
    "pack_quant",
    "pack_sparse",
    "pack_strassen",
    "pin",
    "prune",
    "prune_mask",
    "quant_conv",
    "ragged_linear",
    "save",
    "shared_gather",
    "sparse_conv",
    "split",
    "stack",
    "strassen_conv",
    "summary",
    "testing",
    "tune",
    "unpack",
    "unstack",
    "without_levels",
]
