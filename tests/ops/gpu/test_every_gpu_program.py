"""Every GPU program that the tuner could choose for a case builds, and gives the right result."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import opencl_ffi
from mnnjax._ops import planning, primitive
from opencl_ffi.plan import Derived
from support.cases import CASES, assert_within_bound, oracle

pytestmark = pytest.mark.slow

SHARES = 16  # the programs are only known once a device is, so each test takes a share of them


def as_gpu():
    return dataclasses.replace(opencl_ffi.current_device(), is_gpu=True, shares_memory=False)


def programs(plan):
    derived = [
        each for argument in plan.arguments() if isinstance(argument, Derived) for each in argument.launches
    ]
    return {launch.program for launch in (*plan.launches, *derived)}


def call_of(case, x, resource):
    """The op and operands behind a case. Nothing is built or run."""

    def zeros(name, op, operands, backend):
        return jnp.zeros(op.result.shape, op.result.dtype)

    with mock.patch.object(primitive, "run", side_effect=zeros) as run:
        case.op(x, resource, **case.call)
    return run.call_args.args[1:3]


@functools.cache
def covering_runs():
    """Pairs of a case and a candidate, each of which has a program that none before it has."""
    runs, covered, device = [], set(), as_gpu()

    def cover(case, x, resource):
        op, operands = call_of(case, x, resource)
        for candidate in op.candidates(device):
            needed = programs(planning.plan(candidate, op.adapted(candidate, operands)[0], device))
            if not needed <= covered:
                covered.update(needed)
                runs.append((case, candidate))

    for case in CASES:
        jax.eval_shape(functools.partial(cover, case), *case.make()[:2])
    return runs


def run(case, candidate, x, resource):
    op, operands = call_of(case, x, resource)
    return planning.run_candidate(candidate, op, as_gpu(), operands)


@pytest.mark.parametrize("share", range(SHARES))
def test_every_program_matches_float64(share, kernels_ran):
    for case, candidate in covering_runs()[share::SHARES]:
        print(case, candidate.name)  # the last line names the one that failed
        x, resource, bias = case.make()
        got = jax.jit(functools.partial(run, case, candidate))(x, resource)
        expected, largest = oracle(x, resource, bias, **case.call)
        assert_within_bound(got.reshape(expected.shape), expected, largest, candidate.algorithm)
