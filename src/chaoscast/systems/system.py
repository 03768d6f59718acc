"""The base class of all equations: initial states, batching and uniform sampling in time."""

from __future__ import annotations  # otherwise inspect.signature evaluates typing-only names

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from chaoscast.data.dataset import FloatArray
from chaoscast.data.metadata import TIME_NAMES, find_dim
from chaoscast.data.sources import is_xarray
from chaoscast.data.time_axis import TimeAxis
from chaoscast.errors import ChaoscastError, require_integer, require_number
from chaoscast.runtime import memory, progress, threads
from chaoscast.runtime.cluster import Cluster

if TYPE_CHECKING:
    import xarray as xr
    from distributed import Client
    from numpy.typing import ArrayLike

type Blocks = Iterable[FloatArray]
DEFAULT_DT = 0.25
_POINT_STEPS_PER_BLOCK = 2**20  # bounds the latency of KeyboardInterrupt
_MAX_SUBSTEPS = 10**8  # a compiled integrator cannot be interrupted within one sample
_MAX_POINT_STEPS = 1e15  # more than a week of CPU time with the fastest integrator
_TRANSIENT_SUBSTEPS = 100
_BYTES_PER_GENERATOR = 1000


class System(ABC):
    """Base class of autonomous equations.

    To define an equation, subclass it, set ``points`` and ``max_step``, and implement
    ``random_state`` and either ``tendency`` or ``step``.

    Attributes
    ----------
    points : int
        Number of values in one state.
    max_step : float, default 0.01
        Longest accurate internal step, in time units.
    transient : float, default 100.0
        Time that a random state needs to reach the attractor.
    conserves_mean : bool, default False
        Whether the spatial mean is invariant.
    max_batch_size : int or None, default None
        Most trajectories per call of ``integrate_blocks``. Setting it declares that method
        thread-safe. With None, one thread integrates all trajectories.

    Examples
    --------
    >>> class Pendulum(System):
    ...     points, transient = 2, 0.0
    ...
    ...     def random_state(self, rng):
    ...         return rng.uniform(size=2)
    ...
    ...     def tendency(self, states):
    ...         return np.column_stack([states[:, 1], -np.sin(states[:, 0])])
    >>> Pendulum().simulate(50, dt=0.1).shape
    (50, 2)
    """

    points: int
    max_step: float = 0.01
    transient: float = 100.0
    conserves_mean: bool = False
    max_batch_size: int | None = None

    @abstractmethod
    def random_state(self, rng: np.random.Generator) -> FloatArray:
        """Draw one state in the basin of the attractor.

        Parameters
        ----------
        rng : numpy.random.Generator
            Source of randomness.

        Returns
        -------
        ndarray of shape (points,)
        """

    def tendency(self, states: FloatArray) -> FloatArray:
        """Compute du/dt. The default ``step`` integrates it by fourth-order Runge-Kutta.

        Parameters
        ----------
        states : ndarray of shape (trajectory, points)

        Returns
        -------
        ndarray of shape (trajectory, points)
        """
        raise ChaoscastError(f"{type(self).__name__} must define tendency or step")

    def step(self, states: FloatArray, h: float) -> FloatArray:
        """Take one internal step. Override it for another scheme or for a map.

        Parameters
        ----------
        states : ndarray of shape (trajectory, points)
        h : float
            Step length, in time units.

        Returns
        -------
        ndarray of shape (trajectory, points)
            The states at time ``h``.
        """
        k1 = self.tendency(states)
        k2 = self.tendency(states + h / 2 * k1)
        k3 = self.tendency(states + h / 2 * k2)
        return states + h / 6 * (k1 + 2 * (k2 + k3) + self.tendency(states + h * k3))

    def coordinates(self) -> dict[str, Any]:
        """Describe the grid.

        Returns
        -------
        dict of str to array_like
            Name and coordinate values of each axis, in C order. The product of the lengths is
            ``points``.
        """
        return {"x": np.arange(self.points)}

    def draw_named_state(self, name: str, rng: np.random.Generator) -> FloatArray:
        """Draw one state for ``simulate(initial=name)``, which keeps its transient.

        Parameters
        ----------
        name : str
            Family of initial conditions.
        rng : numpy.random.Generator
            Source of randomness.

        Returns
        -------
        ndarray of shape (points,)
        """
        raise ChaoscastError(f"{type(self).__name__} has no initial condition named {name!r}")

    def integrate_blocks(self, states: FloatArray, h: float, substeps: int, blocks: Blocks) -> None:
        """Write the samples that follow ``states``. Built-in systems override this method.

        Parameters
        ----------
        states : ndarray of shape (trajectory, points)
            Initial states, which may be overwritten.
        h : float
            Internal step, in time units.
        substeps : int
            Internal steps per sample.
        blocks : iterable of ndarray of shape (trajectory, time, points)
            Consecutive output blocks. Each is filled before the next one is requested.
        """
        for block in blocks:
            for sample in block.swapaxes(0, 1):
                for _ in range(substeps):
                    states = self.step(states, h)
                sample[...] = states

    def count_substeps(self, dt: float) -> int:
        """Return the smallest number of steps of at most ``max_step`` that span ``dt``.

        Parameters
        ----------
        dt : float
            The time between samples.

        Returns
        -------
        int
        """
        if dt > _MAX_SUBSTEPS * self.max_step:
            raise ChaoscastError(f"dt={dt:g}; expected at most {_MAX_SUBSTEPS * self.max_step:g}")
        return max(1, math.ceil(dt / self.max_step - 1e-9))

    def get_divergence_advice(self) -> str:
        """Return the remedy that the error message of a diverged simulation suggests."""
        return "increase substeps, or use an initial state of smaller magnitude"

    def simulate(
        self,
        steps: int,
        dt: float = DEFAULT_DT,
        *,
        trajectories: int | None = None,
        initial: ArrayLike | xr.Dataset | str | None = None,
        seed: int = 0,
        substeps: int | None = None,
        client: Client | None = None,
    ) -> xr.DataArray:
        """Integrate the equation and sample it at uniform times.

        Parameters
        ----------
        steps : int
            Number of samples, including the initial state at index 0.
        dt : float, default 0.25
            Time between samples.
        trajectories : int, optional
            Number of trajectories.
        initial : array_like, xarray object or str, optional
            States of shape (*grid) or (trajectory, *grid), or the name of a family of initial
            conditions. An xarray object contributes its last time step, and its time coordinate
            is continued. By default, random states are integrated for ``transient`` first.
        seed : int, default 0
            Seed of the initial states. Trajectory i depends only on ``seed`` and i.
        substeps : int, optional
            Internal steps per sample. The default is the fewest of at most ``max_step``.
        client : distributed.Client, optional
            Dask cluster over which the trajectories are distributed.

        Returns
        -------
        xarray.DataArray
            Dimensions (time, *grid), or (trajectory, time, *grid) if ``trajectories`` is given or
            ``initial`` has a trajectory axis. ``coordinates`` names the grid's dimensions.

        Raises
        ------
        ChaoscastError
            If an argument is invalid, the job is too large, or the solution diverges.
        """
        import xarray as xr

        cluster = None if client is None else Cluster(client)
        steps, (dt, substeps) = require_integer("steps", steps), self._parse_step(dt, substeps)
        is_batch, time_axis = trajectories is not None, TimeAxis(np.zeros(1))
        if initial is None or isinstance(initial, str):
            count = require_integer("trajectories", trajectories) if is_batch else 1
            self._check_size(count, steps, substeps)
            states = self._draw_states(initial, count, seed)
        else:
            states, time_axis = self._parse_initial(initial, trajectories)
            is_batch, states = is_batch or states.ndim == 2, np.atleast_2d(states)
            self._check_size(len(states), steps, substeps)
        with progress.track_task("Simulating", len(states) * (steps - 1)) as report_progress:
            if cluster is None:
                values = self._integrate(states, steps, dt, substeps, report_progress)
            else:
                batches = self._split_batch(states, cluster.thread_count)
                task = partial(self._integrate, steps=steps, dt=dt, substeps=substeps)
                sizes = [len(batch) * (steps - 1) for batch in batches]
                results = cluster.map(task, batches, lambda index: report_progress(sizes[index]))
                values = np.concatenate(results)
        coords = {"time": time_axis.extrapolate_times(np.arange(steps), dt)} | self.coordinates()
        values = values.reshape(len(states), *map(len, coords.values()))
        data = xr.DataArray(values, coords, ("trajectory", *coords), "u")
        return data if is_batch else data[0]

    def stepper(
        self, dt: float = DEFAULT_DT, substeps: int | None = None
    ) -> Callable[[FloatArray], FloatArray]:
        """Create the function that advances states by one sample: a hybrid model's ``physics``.

        Parameters
        ----------
        dt : float, default 0.25
            Time between samples.
        substeps : int, optional
            Internal steps per sample. The default is the fewest of at most ``max_step``.

        Returns
        -------
        callable
            Maps an array of shape (state, *grid) to the states ``dt`` later. It holds only the
            system and the step, so it can be pickled to a machine with another processor.
        """
        return partial(self._advance_states, *self._parse_step(dt, substeps))

    def _advance_states(self, dt: float, substeps: int, states: FloatArray) -> FloatArray:
        rows = np.array(states, np.float64, order="C").reshape(len(states), -1)
        if rows.shape[1] != self.points:
            raise ChaoscastError(f"states have {rows.shape[1]} points; {self} has {self.points}")
        out = np.empty((len(rows), 1, self.points))
        for batch, block in zip(self._split_batch(rows), self._split_batch(out), strict=True):
            self.integrate_blocks(batch, dt / substeps, substeps, [block])
        return out.reshape(np.shape(states))

    def _parse_step(self, dt: float, substeps: int | None) -> tuple[float, int]:
        dt = require_number("dt", dt, greater_than=0)
        substeps = self.count_substeps(dt) if substeps is None else substeps
        return dt, require_integer("substeps", substeps, 1, _MAX_SUBSTEPS)

    def _check_size(self, count: int, steps: int, substeps: int) -> None:
        job = f"a simulation with steps={steps} and trajectories={count}"
        value_count = count * steps * int(self.points)
        memory.require_memory(8 * value_count, job, "reduce steps or trajectories")
        if value_count * substeps > _MAX_POINT_STEPS:
            raise ChaoscastError(
                f"{job} takes {value_count * substeps:.1e} point updates at substeps={substeps}; "
                f"expected at most {_MAX_POINT_STEPS:.0e}"
            )

    def _draw_states(self, name: str | None, count: int, seed: int) -> FloatArray:
        """Draw from the family ``name``, or draw random states and discard their transient."""
        dt = _TRANSIENT_SUBSTEPS * self.max_step
        steps = 1 + math.ceil(self.transient / dt) if name is None else 1
        byte_count = count * (8 * steps * int(self.points) + _BYTES_PER_GENERATOR)
        memory.require_memory(byte_count, f"the spin-up of trajectories={count}", "use fewer")
        draw_state = self.random_state if name is None else partial(self.draw_named_state, name)
        generators = np.random.default_rng(require_integer("seed", seed, 0)).spawn(count)
        states = np.array([draw_state(rng) for rng in generators], np.float64)
        if (shape := states.shape[1:]) != (self.points,):
            raise ChaoscastError(f"random_state returned shape {shape}; expected ({self.points},)")
        return self._integrate(states, steps, dt, _TRANSIENT_SUBSTEPS)[:, -1]

    def _parse_initial(self, initial: Any, trajectories: int | None) -> tuple[FloatArray, TimeAxis]:
        """Return states of shape (points,) or (trajectory, points), and their time axis."""
        times, axes = np.zeros(1), self.coordinates()
        if is_xarray(initial):
            if hasattr(initial, "data_vars"):
                initial = initial.to_dataarray()
                initial = initial[0] if len(initial) == 1 else initial
            if (time_name := find_dim(initial.dims, TIME_NAMES)) is not None:
                initial = initial.isel({time_name: -1})
            if (time_name := find_dim(tuple(initial.coords), TIME_NAMES)) is not None:
                times = np.ravel(initial[time_name].values)
            if set(axes) <= set(initial.dims):
                initial = initial.transpose(..., *axes)
        states, shape = np.asarray(initial), tuple(map(len, axes.values()))
        if (
            states.dtype.kind not in "fiu"
            or not np.isfinite(states).all()
            or np.ma.is_masked(initial)
        ):
            raise ChaoscastError("initial must contain only finite real numbers")
        if shape not in (states.shape, states.shape[1:]) or not states.size:
            raise ChaoscastError(
                f"initial has shape {states.shape}; expected {shape}, optionally with a leading "
                "trajectory axis"
            )
        states = states.reshape(*states.shape[: -len(shape)], -1)
        if trajectories not in (None, count := len(np.atleast_2d(states))):
            raise ChaoscastError(f"trajectories={trajectories}, but initial has {count} states")
        return states.astype(np.float64), TimeAxis(times)

    def _split_batch(self, array: FloatArray, worker_count: int = 1) -> list[FloatArray]:
        """Split the first axis into views: one per worker, of at most ``max_batch_size``."""
        size = min(self.max_batch_size or len(array), math.ceil(len(array) / worker_count))
        return [array[start : start + size] for start in range(0, len(array), size)]

    def _integrate(
        self,
        states: FloatArray,
        steps: int,
        dt: float,
        substeps: int,
        report_progress: progress.ProgressCallback = progress.ignore_progress,
    ) -> FloatArray:
        """Return (trajectory, steps, points), starting with ``states``, on the local threads."""
        block_length = max(1, _POINT_STEPS_PER_BLOCK // (substeps * max(self.points, 256)))

        def iterate_blocks(batch: FloatArray) -> Blocks:
            for start in range(1, steps, block_length):
                block = batch[:, start : start + block_length]
                yield block  # resumes once the integrator has filled it
                if not np.abs(block[:, -1]).max() < 1e100:
                    index = start + int(np.argmin((np.abs(block) < 1e100).all(axis=(0, 2))))
                    raise ChaoscastError(
                        f"the simulation diverged after {index * dt:g} time units with an "
                        f"internal step of {dt / substeps:g}: {self.get_divergence_advice()}"
                    )
                report_progress(block.shape[0] * block.shape[1])

        @np.errstate(all="ignore")
        def integrate_batch(batch: FloatArray) -> None:
            blocks = iterate_blocks(batch)
            self.integrate_blocks(batch[:, 0].copy(), dt / substeps, substeps, blocks)

        values = np.empty((len(states), steps, self.points))
        values[:, 0] = states
        thread_count = threads.get_thread_count() if self.max_batch_size else 1
        threads.parallel_map(integrate_batch, self._split_batch(values, thread_count))
        return values
