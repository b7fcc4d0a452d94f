"""The core: ops, weight formats and epilogues, and what runs them. docs/architecture.md has the map."""

from mnnjax._ops.dense.format import DenseFormat
from mnnjax._ops.quant.format import QuantFormat
from mnnjax._ops.sparse.format import SparseFormat
from mnnjax._ops.strassen.format import StrassenFormat
from mnnjax._ops.weight_format import register

register(DenseFormat(), StrassenFormat(), SparseFormat(), QuantFormat())
