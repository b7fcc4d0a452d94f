"""Fixtures for the tests of whole models."""

import pytest

from mnnjax._compress.packer import Packer


@pytest.fixture
def fits(monkeypatch):
    """The weight and the moment that each layer was packed from, by path and index."""
    found, pack_layer = {}, Packer.pack_layer

    def record(packer, index, weight, moment, split=None):
        if moment is not None:  # The others are packed without data, for the result to be compared with.
            assert (packer.path, *index) not in found
            found[packer.path, *index] = weight, moment
        pack_layer(packer, index, weight, moment, split)

    monkeypatch.setattr(Packer, "pack_layer", record)
    return found
