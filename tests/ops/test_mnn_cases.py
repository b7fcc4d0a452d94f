"""Weights packed here give the outputs that MNN 3.6.1 gave for the same weights and options."""

import itertools
import json

import jax.numpy as jnp
import numpy as np
import pytest

import mnnjax as mj
from support.paths import MNN_CASES

# The others have weights that MNN rounded in ways of its own. They are tested as imported files.
OWN_ROUNDING = {"--fp16", "--hqq", "--weightQuantScaleBit"}
CASES = [
    case
    for case in json.loads((MNN_CASES / "cases.json").read_text())["cases"]
    if not OWN_ROUNDING & set(case["flags"])
]


def pack(case, weight, bias):
    flags, axes = case["flags"], {"layout": "OIHW", "groups": case["groups"]}
    values = dict(itertools.pairwise(flags))
    if "--weightQuantBits" in values:
        bits, block = int(values["--weightQuantBits"]), int(values.get("--weightQuantBlock", 0)) or None
        symmetric = "--weightQuantAsymmetric=0" in flags
        return mj.pack_quant(
            weight, bias, bits=bits, block_size=block, symmetric=symmetric, scale_dtype=jnp.float32, **axes
        )
    if case["sparsity"]:
        return mj.pack_sparse(weight, bias, block_oc=case["sparse_block_oc"], **axes)
    return mj.pack_dense(weight, bias, **axes)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_matches_mnn(backend, case):
    arrays, pads = np.load(MNN_CASES / case["arrays"]), case["pads"]
    options = {name: case[name] for name in ("stride", "dilation", "activation")}
    padding = "SAME" if case["auto_pad"] else (pads[0::2], pads[1::2])
    resource = pack(case, arrays["weight"], arrays["bias"])

    got = mj.conv(arrays["input"], resource, padding=padding, data_format="NCHW", backend=backend, **options)

    np.testing.assert_allclose(got, arrays["output"], rtol=0, atol=2e-5 * np.abs(arrays["output"]).max())
