"""Gap filling and denoising without a model: a first guess, and the fallback of a filter."""

import math

import numpy as np

from chaoscast.data.dataset import FloatArray

_ITERATION_COUNT, _BASIS_INTERVAL = 30, 6
_MAX_EMPIRICAL_POINTS = 2048
_MIN_THRESHOLD = 0.02  # in standard deviations
_SPIKE_STEPS = 4.0  # times a large step between two values
_BAND_GROWTH, _MIN_BAND_WIDTH = 1.3, 8


def interpolate_in_time(values: FloatArray) -> FloatArray:
    """Fill (time, point) linearly along time. A point with no value becomes zero."""
    filled, times = values.copy(), np.arange(len(values))
    for column in np.flatnonzero(np.isnan(values).any(axis=0)):
        is_seen = np.isfinite(series := values[:, column])
        filled[:, column] = (
            np.interp(times, times[is_seen], series[is_seen]) if is_seen.any() else 0
        )
    return filled


def remove_spikes(values: FloatArray) -> FloatArray:
    """Put NaN for single values (time, point) that are far from both neighbors in time."""
    result = values.copy()
    for column, series in enumerate(values.T):
        if len(times := np.flatnonzero(np.isfinite(series))) < _MIN_BAND_WIDTH:
            continue
        steps = np.diff(np.pad(series[times], 1, "reflect"))
        heights = np.minimum(abs(steps[:-1]), abs(steps[1:])) * (steps[:-1] * steps[1:] < 0)
        spread = np.subtract(*np.quantile(series[times], [0.9, 0.1]))
        limit = max(_SPIKE_STEPS * np.quantile(abs(steps), 0.8), spread / 2)
        result[times[heights > limit], column] = np.nan
    return result


def interpolate_optimally(
    values: FloatArray, noise: FloatArray, shape: tuple[int, ...] | None, is_periodic: bool
) -> FloatArray:
    """Fill and denoise standardized ``values`` (time, point) with an iterated Wiener filter.

    The filter acts on cosines in time and on spatial modes, and its spectrum is that of the
    current estimate. Its threshold falls to ``noise`` (point,), so large scales fill gaps first.
    """
    from scipy import fft

    is_seen, estimate = np.isfinite(values), interpolate_in_time(values).astype(np.float32)
    targets, level = np.nan_to_num(values).astype(np.float32), math.sqrt(np.mean(noise**2))
    share = max(float(is_seen.mean()), 0.01)
    count = 1 if is_seen.all() else 4 if share > 0.995 and noise.all() else _ITERATION_COUNT
    final = max(level * math.sqrt(share), _MIN_THRESHOLD * (count > 1))
    edges = [0]
    while edges[-1] < len(values):
        edges.append(max(edges[-1] + _MIN_BAND_WIDTH, int(edges[-1] * _BAND_GROWTH)))
    starts, widths = edges[:-1], np.diff(np.minimum(edges, len(values)))
    previous = estimate
    for iteration, threshold in enumerate(
        np.geomspace(max(final, 0.3), final or 1e-9, count + 1)[1:]
    ):
        guess = estimate + np.float32(0.7) * (estimate - previous)  # momentum
        filled, previous = np.where(is_seen, targets, guess), estimate
        if iteration % _BASIS_INTERVAL == 0:
            basis = _SpatialBasis(filled, shape, is_periodic)
        modes = fft.dct(basis.transform(filled), axis=0, norm="ortho")
        power = np.add.reduceat(np.abs(modes) ** 2, starts) / widths[:, None]
        power = basis.smooth_power(power)
        gain = np.maximum(1 - 1.3 * threshold**2 / np.maximum(power, 1e-30), 0).astype(np.float32)
        estimate = basis.invert(fft.idct(modes * gain.repeat(widths, axis=0), axis=0, norm="ortho"))
    return np.where(is_seen & (noise == 0), values, estimate)


class _SpatialBasis:
    """Orthonormal modes: Fourier if the grid is periodic, and otherwise principal components.

    A grid that has too many points for those gets cosines.
    """

    def __init__(self, rows: FloatArray, shape: tuple[int, ...] | None, is_periodic: bool) -> None:
        self._components: FloatArray | None = None
        self._shape, self._is_periodic = shape or (), is_periodic
        self._axes = tuple(range(-len(self._shape), 0))
        if shape is None or not (is_periodic or rows.shape[1] > _MAX_EMPIRICAL_POINTS):
            if len(rows) >= rows.shape[1]:
                self._components = np.linalg.eigh(rows.T @ rows)[1]
            else:
                self._components = np.linalg.svd(rows, full_matrices=False)[2].T

    def transform(self, rows: FloatArray) -> FloatArray:
        from scipy import fft

        if self._components is not None:
            return rows @ self._components
        fields = rows.reshape(len(rows), -1, *self._shape)
        function = fft.rfftn if self._is_periodic else fft.dctn
        modes = function(fields, axes=self._axes, norm="ortho")
        self._mode_shape = modes.shape
        return modes.reshape(len(rows), -1)

    def invert(self, modes: FloatArray) -> FloatArray:
        from scipy import fft

        if self._components is not None:
            return modes @ self._components.T
        function = fft.irfftn if self._is_periodic else fft.idctn
        fields = function(
            modes.reshape(self._mode_shape), s=self._shape, axes=self._axes, norm="ortho"
        )
        return fields.reshape(len(modes), -1)

    def smooth_power(self, power: FloatArray) -> FloatArray:
        """Average (band, mode) over adjacent modes, unless there are only a few."""
        from scipy.ndimage import uniform_filter1d

        return uniform_filter1d(power, 3, axis=1) if power.shape[1] > 16 else power
