import functools

import numpy as np
import pytest

import mnnjax as mj

WEIGHT = np.arange(32, dtype=np.float32).reshape(4, 8)
USERS = {
    "gptq": functools.partial(mj.pack_quant, WEIGHT, method="gptq"),
    "reconstruct": functools.partial(mj.prune, WEIGHT, 0.5, method="reconstruct"),
    "search": functools.partial(mj.pack_quant, WEIGHT, method="search"),
    "weighted": functools.partial(mj.prune, WEIGHT, 0.5, method="weighted"),
    "mask": functools.partial(mj.prune_mask, WEIGHT, 0.5, method="weighted"),
}


@pytest.mark.parametrize("user", USERS)
@pytest.mark.parametrize(
    ("moment", "message"),
    [
        (np.zeros((0, 0)), r"input_moment is of shape \(0, 0\), but this weight needs \(4, 4\)"),
        (np.eye(8), r"input_moment is of shape \(8, 8\)"),
        (np.ones(4), r"input_moment is of shape \(4,\)"),
        ({"kernel": np.eye(4)}, "input_moment is dict"),
        (np.diag([1, 1, np.nan, 1]), r"input_moment\[2, 2\] is nan"),
        (np.diag([1, np.inf, 1, 1]), r"input_moment\[1, 1\] is inf"),
        (np.eye(4) * 1j, "input_moment is complex128"),
        (-np.eye(4), "input_moment has -1 on its diagonal"),
        (np.tril(np.ones((4, 4))), "input_moment is not symmetric"),
    ],
)
def test_bad_moment_is_refused_by_name(user, moment, message):
    with pytest.raises(ValueError, match=message):
        USERS[user](input_moment=moment)


@pytest.mark.parametrize("user", ["gptq", "reconstruct"])
def test_indefinite_moment_is_refused(user):
    with pytest.raises(ValueError, match="input_moment is not positive semi-definite"):
        USERS[user](input_moment=3 - 2 * np.eye(4))


@pytest.mark.parametrize("user", USERS)
def test_groups_need_a_moment_each(user):
    with pytest.raises(ValueError, match=r"needs \(2, 4, 4\)"):
        USERS[user](groups=2, input_moment=np.eye(4))
