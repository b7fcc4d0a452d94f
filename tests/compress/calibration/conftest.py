"""Fixtures for the tests of whole models."""

import pytest

from mnnjax._compress.jobs import Job


@pytest.fixture
def fits(monkeypatch):
    """The weight and the moment that each layer was packed from, by path and index."""
    found, pack_layer = {}, Job.pack_layer

    def record(job, index, weight, moment):
        assert (job.path, *index) not in found
        found[job.path, *index] = weight, moment
        pack_layer(job, index, weight, moment)

    monkeypatch.setattr(Job, "pack_layer", record)
    return found
