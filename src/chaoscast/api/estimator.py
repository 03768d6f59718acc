"""The assimilation methods of ``Model``."""

from typing import Any, Unpack

from chaoscast.api import filtering
from chaoscast.api.forecaster import Forecaster
from chaoscast.api.options import FilterOptions, LayoutOptions
from chaoscast.backends.cpu.engine import CPU
from chaoscast.errors import require_flag, require_integer
from chaoscast.io.filter_state_file import FilterState

MAX_MEMBERS = 2000


class Estimator(Forecaster):
    """A base class of ``Model``."""

    def _start_filter(
        self,
        observations: Any,
        state: FilterState | None,
        *,
        observation_noise: Any = None,
        positions: Any = None,
        members: int | None = None,
        seed: int = 0,
        forcing: Any = None,
        **layout: Unpack[LayoutOptions],
    ) -> filtering.FilterRun:
        members = None if members is None else require_integer("members", members, 4, MAX_MEMBERS)
        prepared, sensors = filtering.read_rows(
            self._preprocessor, observations, "observations", positions, forcing, **layout
        )
        self._preprocessor.check_forcing(prepared, 0, 0)
        return filtering.FilterRun(
            self._record,
            self._compile_model(CPU, prepared.working_grid),
            prepared,
            sensors,
            self.history_needed,
            filtering.read_noise(observation_noise, prepared.dataset),
            state,
            members,
            require_integer("seed", seed, 0),
        )

    def assimilate(
        self,
        observations: Any,
        *,
        uncertainty: bool = False,
        smooth: bool = True,
        observation_noise: Any = None,
        positions: Any = None,
        members: int | None = None,
        seed: int = 0,
        forcing: Any = None,
        **layout: Unpack[LayoutOptions],
    ) -> Any:
        """Estimate the complete field from noisy, incomplete observations.

        It runs an ensemble Kalman filter and smoother, whose noise, inflation and localization
        are chosen from the observations.

        Parameters
        ----------
        observations : array, xarray or pandas object, or list of these
            Rows with time first, as in ``ESN.fit``. NaN is a value that was not observed. Rows
            are inserted in gaps of up to 50 steps in a time coordinate.
        uncertainty : bool, default False
            Return the standard deviation of the estimate too.
        smooth : bool, default True
            If False, each row is estimated without the later ones, as in real time.
        observation_noise : float, sequence or dict, optional
            The standard deviation of the sensors' noise: one, or one for each variable or column.
        positions : array of shape (sensor,) or (sensor, axis), optional
            Where the sensors are, in the model's coordinates; between grid points too.
            ``observations`` is then (time, sensor), or (time, variable, sensor).
        members : int, optional
            The size of the filter's ensemble, 4 to 2000. By default it is 40 to 200.
        seed : int, default 0
            Fixes the filter's random draws.
        forcing, **layout : optional
            As in ``ESN.fit``.

        Returns
        -------
        field : the type of ``observations``
            On the model's grid, at the times of ``observations``.
        std : the type of ``observations``
            Only with ``uncertainty``. The 90% band is ``field`` ± 1.645 ``std``.

        Warns
        -----
        ChaoscastWarning
            If too little is observed for the filter to lock on.

        Examples
        --------
        >>> field, std = model.assimilate(observations, uncertainty=True)
        """
        flags = require_flag("uncertainty", uncertainty), require_flag("smooth", smooth)
        run = self._start_filter(
            observations,
            None,
            observation_noise=observation_noise,
            positions=positions,
            members=members,
            seed=seed,
            forcing=forcing,
            **layout,
        )
        field, std = run.estimate_field(*flags)
        return (field, std) if uncertainty else field

    def update_filter(
        self,
        observations: Any,
        filter_state: FilterState | None = None,
        *,
        smooth: bool = False,
        **options: Unpack[FilterOptions],
    ) -> tuple[Any, Any, FilterState]:
        """Assimilate rows as they arrive.

        The first call chooses the filter's settings, so give it 50 rows or more. Later calls may
        have any number, and give the same rows however they are divided.

        Parameters
        ----------
        observations : array, xarray or pandas object
            One trajectory, as in ``assimilate``.
        filter_state : FilterState, optional
            The state after the preceding rows.
        smooth : bool, default False
            If True, each row is estimated with the later rows of this call too.
        **options
            The other keywords of ``assimilate``, except ``uncertainty``.

        Returns
        -------
        field, std : the type of ``observations``
        filter_state : FilterState

        Examples
        --------
        >>> field, std, state = model.update_filter(observations[:100])
        >>> field, std, state = model.update_filter(observations[100:101], state)
        """
        run = self._start_filter(observations, filter_state, **options)
        return run.update_state(require_flag("smooth", smooth))
