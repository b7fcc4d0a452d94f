"""A pattern finds its equations wherever they are, with no resource near."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import mnnjax as mj
from mnnjax._accelerate import accelerate
from mnnjax._graph.rewriting import matching
from mnnjax._jaxpr.function import Substitute
from support.model_checks import assert_close, normal


@pytest.fixture
def backends_seen(monkeypatch):
    """Installs a pattern that turns exp(x) - 1 into expm1(x)."""
    seen = []

    def pattern(graph, node, context):
        def expm1(x):
            seen.append(context.options.backend)
            return [jnp.expm1(x)]

        exp = graph.made_by(node.inputs[0], "exp") if node.name == "sub" else None
        if exp and graph.number(node.inputs[1]) == 1:
            return Substitute(exp.inputs, node.outputs, function=expm1, label="expm1")

    monkeypatch.setattr(accelerate, "PASSES", [matching(pattern)])
    return seen


def grow(x):
    return jax.jit(jnp.exp)(x) - jnp.sqrt(1)


@jax.custom_jvp
def straight_through(x):
    return grow(x)


straight_through.defjvp(lambda primals, tangents: (grow(*primals), *tangents))

PLACES = {
    "jit": jax.jit(grow),
    "shared": lambda x: ((y := jnp.exp(x)) - 1) * y,
    "scan": lambda x: lax.scan(lambda total, row: (total + grow(row), row), x[0], x)[0],
    "cond in remat": jax.checkpoint(lambda x: lax.cond(x[0, 0] < 9, grow, jnp.sin, x)),
    "custom_jvp": straight_through,
}


@pytest.mark.parametrize("place", PLACES)
def test_pattern_is_found(place, backends_seen):
    def apply(params, x):
        return PLACES[place](x).sum()

    x, fast = normal(3, 4), mj.accelerate(apply, backend="reference")
    assert_close(jax.jit(fast)({}, x), apply({}, x))
    assert backends_seen == ["reference"]
    assert_close(jax.jit(jax.grad(fast, 1))({}, x), jax.grad(apply, 1)({}, x))
    assert "1 x expm1" in repr(mj.summary(apply, {}, x))
