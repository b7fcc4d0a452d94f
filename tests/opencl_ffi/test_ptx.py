"""The rewriting of a program's PTX, on a module in the form that NVIDIA's OpenCL compiler gives."""

import re

import numpy as np
import pytest

from opencl_ffi import DeviceError
from opencl_ffi.ptx import Pointer, specialized

MODULE = """
.version 8.0
.target sm_80, texmode_independent
.address_size 64

.entry other(
	.param .u64 .ptr .const .align 4 other_param_0
)
{
	.reg .b32 	%r<2>;
	{ mov.b32 	%r1, %envreg20; }
	ret;
}
	// .globl	fill
.entry fill(
	.param .u64 .ptr .global .align 4 fill_param_0,
	.param .u64 .ptr .global .align 4 fill_param_1,
	.param .u32 fill_param_2,
	.param .f32 fill_param_3,
	.param .align 4 .b8 fill_param_4[8]
)
.reqntid 64, 1, 1
{
	.reg .f32 	%f<2>;
	.reg .b32 	%r<7>;
	.reg .b64 	%rd<5>;

	ld.param.u64 	%rd1, [fill_param_0];
	ld.param.u64 	%rd2, [fill_param_1];
	ld.param.u32 	%r1, [fill_param_2];
	ld.param.s32 	%rd3, [fill_param_2];
	ld.param.u32 	%rd4, [fill_param_2];
	ld.param.f32 	%f1, [fill_param_3];
	ld.param.v2.u32 	{%r2, %r3}, [fill_param_4];
	ld.param.u32 	%r4, [fill_param_4+4];
	mov.b32 	%r5, %envreg3;
	mov.b32 	%r6, %envreg7;
	st.global.f32 	[%rd1], %f1;
	ret;
}
\0"""
SCALARS = (np.int32(-2).tobytes(), np.float32(1.5).tobytes(), np.int32([7, 9]).tobytes())


def rewritten(module=MODULE, arguments=(Pointer(2), Pointer(0, 3, 48), *SCALARS)):  # noqa: B008
    return specialized(module, "fill", arguments, buffers=3, layer_buffer=1, groups=(10, 11, 12))


def test_scalars_and_the_drivers_registers_become_constants():
    moves = dict(re.findall(r"mov\.b\d+\s+(%\w+), (\S+);", rewritten()))
    assert {name: int(value, 0) for name, value in moves.items() if value[0] != "%"} == {
        "%r1": 2**32 - 2,
        "%rd3": 2**64 - 2,
        "%rd4": 2**32 - 2,
        "%f1": 0x3FC00000,
        "%r2": 7,
        "%r3": 9,
        "%r4": 9,
        "%r5": 0,
        "%r6": 11,
    }


@pytest.mark.parametrize(("index", "layer"), [(0, 0), (2, 2), (3, 2), (-1, 2), (-3, 0), (-(2**31), 0)])
def test_pointers_reach_their_buffers_and_the_clamped_layer(index, layer):
    operations = {
        "ld": lambda value: value,
        "mov": lambda value: value,
        "setp": lambda a, b: a < b,
        "add": lambda a, b: a + b,
        "mad": lambda a, b, c: a * b + c,
        "max": max,
        "min": min,
    }
    state = {"[buffer0]": 1000, "[buffer1]": 2000, "[buffer2]": 3000, "[%layer_address]": index}
    text = rewritten()
    for guard, name, target, sources in re.findall(r"(?:@(%\w+) )?(\w+)\.[\w.]+ (%\w+), (.*?);", text):
        if state.get(guard, True):
            state[target] = operations[name](
                *(state[each] if each in state else int(each, 0) for each in sources.split(", "))
            )
    assert (state["%layer_address"], state["%rd1"], state["%rd2"]) == (2000, 3000, 1000 + 48 * layer)


def test_a_constant_parameter_is_read_from_global_memory_unless_that_is_ambiguous():
    module = MODULE.replace(".global .align 4 fill_param_1", ".const .align 4 fill_param_1")
    module = module.replace("st.global", "ld.const.f32 %f1, [%rd2];\nst.global")
    assert "ld.global.nc.f32 %f1, [%rd2];" in rewritten(module)
    with pytest.raises(DeviceError, match="constant memory"):
        rewritten(module.replace(".entry other", ".const .align 4 .b8 table[8];\n.entry other"))


def test_only_the_kernel_is_kept_with_its_directives():
    text = rewritten()
    assert re.findall(r"\.entry (\w+)", text) == ["fill"]
    assert re.findall(r"\.param \S+ (\w+)", text) == ["buffer0", "buffer1", "buffer2"]
    assert ".reqntid 64, 1, 1" in text and "\0" not in text


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("%envreg7", "%envreg9", "%envreg9"),
        ("mov.b32 \t%r5, %envreg3", "add.s32 %r5, %r1, %envreg3", "%envreg3"),
        ("ld.param.u32 \t%r4, [fill_param_4+4]", "mov.b64 %rd4, fill_param_4", "mov.b64 %rd4, fill_param_4"),
        ("[fill_param_4+4]", "[fill_param_4+8]", "fill_param_4+8"),
        ("ld.param.v2.u32", "@%p1 ld.param.v2.u32", "@%p1"),
        ("ld.param.u64 \t%rd1", "ld.param.u32 %r1", "ld.param.u32 %r1"),
        (".global .align 4 fill_param_1", ".shared .align 4 fill_param_1", ".shared"),
        (".u64 .ptr .global .align 4 fill_param_1", ".texref fill_param_1", ".texref"),
        (".u32 fill_param_2", ".u64 fill_param_2", ".u64 fill_param_2"),
        (".address_size 64", ".address_size 64\n.extern .func vprintf();", "vprintf"),
        (".address_size 64", ".address_size 32", "64-bit"),
        (".entry fill", ".entry full", "no such entry"),
        ("ret;\n}\n\0", "", "never ends"),
    ],
)
def test_what_is_not_recognised_is_refused_by_name(old, new, named):
    assert old in MODULE
    with pytest.raises(DeviceError, match=re.escape(named)):
        rewritten(MODULE.replace(old, new))
