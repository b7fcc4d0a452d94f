"""What compression costs and gains: reports, sweeps, mixed precision and plots."""

try:
    import matplotlib  # noqa: F401
    import pandas  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'mnnjax.explore needs {error.name}. Install it with: pip install "mnnjax[explore]"', name=error.name
    ) from None

from mnnjax.explore._allocate import BitAllocation, allocate_bits
from mnnjax.explore._allocate_sparsity import SparsityAllocation, allocate_sparsity
from mnnjax.explore._compare import Report, compare
from mnnjax.explore._perplexity import Perplexity, perplexity
from mnnjax.explore._plots import plot_frontier, plot_quant_error, plot_sensitivity, plot_sparsity
from mnnjax.explore._sweep import sweep

__all__ = [
    "BitAllocation",
    "Perplexity",
    "Report",
    "SparsityAllocation",
    "allocate_bits",
    "allocate_sparsity",
    "compare",
    "perplexity",
    "plot_frontier",
    "plot_quant_error",
    "plot_sensitivity",
    "plot_sparsity",
    "sweep",
]
