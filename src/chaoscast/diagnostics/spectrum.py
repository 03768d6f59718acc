"""The time-averaged power spectrum."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from chaoscast.data.dataset import Dataset, FloatArray
from chaoscast.data.reading import Dims, SpacingLike, read_dataset_stream
from chaoscast.diagnostics.batch_means import BatchMeans, Estimate, compute_streaming_means
from chaoscast.errors import ChaoscastError
from chaoscast.runtime import threads

_MIN_PARALLEL_VALUES = 2**17  # per trajectory


@dataclass(frozen=True, eq=False)
class Spectrum:
    """A time-averaged power spectrum, from `power_spectrum`.

    Attributes
    ----------
    energy : ndarray of shape (mode,)
        The mean of |û_k|², for û = rfft(u) / points and k = 0, 1, ..., in squared data units.
        In an isotropic spectrum, its sum over each shell of wavevectors.
    error : ndarray of shape (mode,)
        The standard error of `energy`, from batch means.
    interval : ndarray of shape (2, mode)
        Bounds of the 95% confidence interval of `energy`.
    total : float
        The mean of u².
    total_interval : tuple of float
        Bounds of the 95% confidence interval of `total`.
    wavenumber : ndarray of shape (mode,), or None
        2πk / L, where L is the length of the last axis, or of the shortest if the spectrum is
        isotropic; None if the grid spacing is unknown.
    samples : int
        The number of snapshots averaged.
    """

    energy: FloatArray
    error: FloatArray
    interval: FloatArray
    total: float
    total_interval: tuple[float, float]
    wavenumber: FloatArray | None
    samples: int

    def relative_error(self, truth: Spectrum) -> FloatArray:
        """Compute the relative error of each mode's energy.

        Parameters
        ----------
        truth : Spectrum
            The reference. Modes are matched by their index k.

        Returns
        -------
        ndarray of shape (mode,)
            |e_k - true e_k| / true e_k for the modes of both spectra; NaN where true e_k is 0.
        """
        expected = np.where(truth.energy > 0, truth.energy, np.nan)[: len(self.energy)]
        return np.abs(self.energy[: len(expected)] - expected) / expected

    def leading_modes(self, fraction: float = 0.999) -> NDArray[np.intp]:
        """Select the most energetic modes.

        Parameters
        ----------
        fraction : float, default 0.999
            The fraction of the energy of all modes k > 0 that the selection must contain.

        Returns
        -------
        ndarray of int
            The smallest such set of indices k > 0, in increasing order.
        """
        order = 1 + np.argsort(-self.energy[1:])
        cumulative = np.cumsum(self.energy[order])
        return np.sort(order[: 1 + np.searchsorted(cumulative, fraction * cumulative[-1:].sum())])


class SpectralBasis(NamedTuple):
    """The modes or shells among which a spectrum divides the energy."""

    compute_energies: Callable[[FloatArray], FloatArray]  # (time, point) to (time, mode)
    multiplicities: FloatArray  # the weight of each mode in the mean of u²
    length: float | None  # the wavelength of mode 1


def power_spectrum(
    data: ArrayLike | Iterator[ArrayLike],
    *,
    isotropic: bool = False,
    dims: Dims = None,
    spacing: SpacingLike = None,
) -> Spectrum:
    """Compute the spectrum along the last space axis, averaged over time and trajectories.

    Parameters
    ----------
    data : array_like, xarray or pandas object, or a list or iterator of them
        Trajectories of one variable, of shape (time, *space), on a uniform grid. An iterator,
        such as ``model.stream(...)``, yields consecutive chunks and is read in constant memory.
    isotropic : bool, default False
        Transform all space axes instead, and sum over shells of equal wavenumber magnitude.
    dims : sequence of str, optional
        Axis names of an unlabeled array.
    spacing : float or sequence of float, optional
        The grid spacing, if `data` has no space coordinates.

    Returns
    -------
    Spectrum
        The energy of each Fourier mode, with 95% confidence intervals.

    Raises
    ------
    ChaoscastError
        If the grid is non-uniform or the data has several variables. An isotropic spectrum also
        requires a Cartesian grid without a mask.

    Examples
    --------
    >>> spectrum = cc.power_spectrum(cc.KS(length=22, points=64).simulate(2000))
    >>> spectrum.energy.shape
    (33,)
    """
    return compute_spectrum(read_dataset_stream(data, dims, spacing=spacing), isotropic)


def select_grid_lines(dataset: Dataset, statistic_name: str) -> Dataset:
    """Validate ``dataset`` for a statistic along the last axis, and drop the masked lines."""
    if (size := dataset.shape[-1]) < 2:
        raise ChaoscastError(f"{statistic_name} needs at least 2 points in space, not {size}")
    dataset.require_uniform_grid(statistic_name)
    return dataset.require_one_variable(statistic_name).drop_masked_points(lines=True)


def compute_spectrum(chunks: Iterable[Dataset], isotropic: bool = False) -> Spectrum:
    """Compute the spectrum of the consecutive ``chunks`` of one dataset."""
    first = next(chunks := iter(chunks))
    if isotropic and (problem := find_isotropy_problem(first)):
        raise ChaoscastError(f"an isotropic spectrum is undefined, because {first.name} {problem}")
    datasets = (select_grid_lines(chunk, "a power spectrum") for chunk in chain([first], chunks))
    first = next(datasets)
    basis = build_shell_basis(first) if isotropic else build_line_basis(first)
    return build_spectrum(accumulate_mode_energies(chain([first], datasets), basis), basis)


def compute_mode_energies(rows: FloatArray, shape: tuple[int, ...]) -> FloatArray:
    """Return |û_k|² (time, mode) along the last axis of ``shape``, averaged over the others."""
    modes = np.fft.rfft(rows.reshape(len(rows), -1, shape[-1]), norm="forward")
    energies = modes.real**2 + modes.imag**2
    return energies.mean(axis=1) if energies.shape[1] > 1 else energies[:, 0]


def build_line_basis(dataset: Dataset) -> SpectralBasis:
    """Return the Fourier modes of the last axis."""
    size, spacing = dataset.shape[-1], dataset.spacing[-1]
    transform = partial(compute_mode_energies, shape=dataset.shape)
    transform = partial(compute_mode_energies, shape=dataset.shape)
    return SpectralBasis(transform, _count_conjugates(size), spacing and size * spacing)


def build_shell_basis(dataset: Dataset) -> SpectralBasis:
    """Return shells as wide as the fundamental of the shortest axis, so that none is empty."""
    from scipy.fft import rfftn

    shape, has_spacing = dataset.shape, None not in dataset.spacing
    spacing = np.array(dataset.spacing) if has_spacing else np.ones(len(shape))
    length = float((spacing * shape)[np.array(shape) > 1].min())
    frequencies = [np.fft.fftfreq(*axis) for axis in zip(shape, spacing / length, strict=True)]
    magnitudes = np.sqrt(sum(f**2 for f in np.ix_(*frequencies)))[..., : shape[-1] // 2 + 1]
    shells = np.floor(magnitudes + 0.5).astype(np.intp).ravel()
    conjugate_counts = _count_conjugates(shape[-1])

    def compute_shell_energies(rows: FloatArray) -> FloatArray:
        modes = rfftn(rows.reshape(-1, *shape), shape, norm="forward")
        energies = (modes.real**2 + modes.imag**2) * conjugate_counts
        return np.array([np.bincount(shells, snapshot.ravel()) for snapshot in energies])

    multiplicities = np.ones(shells.max() + 1)
    return SpectralBasis(compute_shell_energies, multiplicities, length if has_spacing else None)


def _count_conjugates(size: int) -> FloatArray:
    """Each mode of a real transform stands for two, except k = 0 and the Nyquist mode."""
    return np.where(2 * np.arange(size // 2 + 1) % size, 2.0, 1.0)


def find_isotropy_problem(dataset: Dataset) -> str | None:
    """Return why the magnitude of a wavevector has no meaning on this grid, or None."""
    coordinates = [x for x in dataset.axis_labels.coordinates if not x.is_auxiliary]
    if dataset.grid.mask:
        return "has masked points"
    for coordinate in coordinates:
        if not coordinate.is_uniform or coordinate.kind in ("latitude", "longitude"):
            return f"has the non-uniform or spherical coordinate {coordinate.name}"
    if len(units := {x.units for x in coordinates} - {""}) > 1:
        return f"has coordinates in different units, {sorted(units)}"
    return None


def accumulate_mode_energies(datasets: Iterable[Dataset], basis: SpectralBasis) -> BatchMeans:
    """Return the batch means of the energies in ``basis`` over all rows, in order."""

    def iterate_energies(dataset: Dataset) -> Iterator[FloatArray]:
        is_large = min(dataset.lengths) * dataset.point_count > _MIN_PARALLEL_VALUES
        worker_count = threads.get_thread_count() if is_large else 1
        for blocks in batched(dataset.iterate_blocks(), worker_count, strict=False):
            yield from threads.parallel_map(basis.compute_energies, blocks, worker_count)

    return compute_streaming_means(chain.from_iterable(map(iterate_energies, datasets)))


def build_spectrum(energies: BatchMeans, basis: SpectralBasis) -> Spectrum:
    """Build the spectrum from the batch means of the energies in ``basis``."""
    energy = energies.estimate_statistic()
    total = energies.estimate_statistic(basis.multiplicities.dot)
    modes = np.arange(len(energy.value))
    wavenumber = None if basis.length is None else 2 * np.pi / basis.length * modes
    interval, (low, high) = _compute_log_interval(energy), _compute_log_interval(total).tolist()
    totals = float(total.value), (low, high)
    return Spectrum(energy.value, energy.error, interval, *totals, wavenumber, energies.count)


def _compute_log_interval(estimate: Estimate) -> FloatArray:
    """Return a 95% interval that is symmetric in the logarithm, because energies are skewed."""
    factor = np.exp(estimate.half_width / np.where(estimate.value > 0, estimate.value, 1))
    return np.array([estimate.value / factor, estimate.value * factor])
