"""The segments of a large reservoir."""

from itertools import pairwise

import numpy as np
import pytest
from designs import SMALL, get_parameters
from hypothesis import given
from hypothesis import strategies as st

from chaoscast.models.reservoir import compute_segment_bounds


@given(size=st.integers(1, 20_000), max_size=st.integers(64, 1024))
def test_the_last_segment_is_the_longest(size, max_size):
    lengths = np.diff(compute_segment_bounds(size, max_size))
    assert lengths[-1] == lengths.max()


@pytest.mark.parametrize("size", [1025, 2500])
def test_segments_are_unconnected_and_each_has_the_spectral_radius(ks, size):
    model = SMALL.but(size=size, spectral_radius=0.4, ridge=1.0).fit(ks[0, :50])
    reservoir = get_parameters(model).reservoir
    bounds = np.minimum(compute_segment_bounds(size), size)
    assert len(bounds) > 2
    for start, stop in pairwise(bounds):
        sources, length = reservoir.compute_sources()[0, start:stop] - start, stop - start
        assert 0 <= sources.min() <= sources.max() < length
        matrix, weights = np.zeros((length, length)), reservoir.recurrent_weights[0, start:stop]
        np.add.at(matrix, (np.arange(length)[:, None], sources), weights)
        assert np.abs(np.linalg.eigvals(matrix)).max() == pytest.approx(0.4, rel=1e-5)
