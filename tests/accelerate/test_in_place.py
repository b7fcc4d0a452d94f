"""What a function changes in its arguments changes in the caller's too."""

import dataclasses

import jax
import pytest

import mnnjax as mj
from support.model_checks import assert_close, normal

X = normal(2, 32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Cache:
    total: jax.Array
    steps: int = dataclasses.field(metadata={"static": True})


def add_to_object(state, y):
    state["cache"].total += y
    state["cache"].steps += 1


def swap_in_a_loop(state, y):
    state["cache"].total = jax.lax.fori_loop(0, 1, lambda _, pair: pair[::-1], (y, state["cache"].total))[1]


EDITS = {
    "set": lambda state, y: state.update(sum=state["sum"] + y),
    "set to an input": lambda state, y: state.update(sum=state["rows"][1]),
    "set to a constant": lambda state, y: state.update(sum=jax.numpy.zeros_like(y)),
    "add a key": lambda state, y: state.update(new=(y, {"twice": 2 * y})),
    "delete a key": lambda state, y: state.pop("sum", None),
    "count": lambda state, y: state.update(count=state["count"] + 1),
    "append": lambda state, y: state["rows"].extend([y, -y]),
    "shorten": lambda state, y: state["rows"].pop(0),
    "object": add_to_object,
    "transpose": lambda state, y: setattr(state["cache"], "total", state["cache"].total.T),
    "swap in a loop": swap_in_a_loop,
}


@pytest.mark.parametrize("edit", EDITS)
def test_three_calls_leave_the_state_that_apply_leaves(edit):
    def apply(params, x, *, state):
        y = x @ params
        EDITS[edit](state, y)
        return y.sum()

    def state_after(function, params):
        state = {"sum": X, "count": 0, "rows": [X, 2 * X, 3 * X], "cache": Cache(jax.numpy.asarray(X), 0)}
        for _ in range(3):
            function(params, X, state=state)
        return jax.tree.map(jax.numpy.asarray, state)

    small = mj.pack_dense(normal(32, 32))
    fast = mj.accelerate(apply, backend="reference")
    assert_close(state_after(fast, small), state_after(apply, mj.decompress(small)))


def test_a_rebound_container_is_left_alone_and_its_weights_stay_packed():
    def apply(params, x):
        params["layer"] = params["layer"] | {"mean": x.mean(0)}
        return x @ params["layer"]["w"]

    layer = {"w": mj.pack_quant(normal(32, 32)), "mean": X[0]}
    small = {"layer": layer}
    mj.accelerate(apply, backend="reference")(small, X)
    assert_close([small["layer"]["mean"], layer["mean"]], [X.mean(0), X[0]])
    assert isinstance(small["layer"]["w"], mj.QuantResource)


def test_a_change_that_cannot_be_repeated_is_refused():
    @jax.tree_util.register_pytree_node_class
    class Box:
        def __init__(self, content):
            self.content = content

        def tree_flatten(self):
            return [self.content], None

        @classmethod
        def tree_unflatten(cls, _, children):
            return cls(*children)

    def apply(params, box):
        box.content = box.content @ params

    with pytest.raises(ValueError, match=r"changes a Box .* return the new state"):
        mj.accelerate(apply)(mj.pack_dense(normal(32, 32)), Box(X))


def test_a_changed_container_that_is_passed_twice_is_refused():
    def apply(params, first, second):
        first["x"] = first["x"] @ params
        return second["x"]

    state = {"x": X}
    with pytest.raises(ValueError, match="hold twice"):
        mj.accelerate(apply)(mj.pack_dense(normal(32, 32)), state, state)
