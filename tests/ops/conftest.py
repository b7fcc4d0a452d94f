import pytest

import opencl_ffi
from mnnjax._ops import planning
from support.devices import cpu_device


@pytest.fixture
def kernels(kernels_ran, monkeypatch):
    """The names of the CPU's kernels that are planned. A plan that does not build gets no stand-in."""
    names, plan = set(), planning.plan

    def recorded(chosen, op, device):
        assert chosen == planning.select(op, device)[0]
        names.update(launch.kernel for launch in plan(chosen, op, device).launches)
        return plan(chosen, op, device)

    monkeypatch.setattr(planning, "plan", recorded)
    with opencl_ffi.use_device(cpu_device()):
        yield names
