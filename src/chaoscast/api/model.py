"""``ESN`` and the ``Model`` that it fits. Each refers to the other, so they share a module."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, Unpack

import numpy as np

from chaoscast.api.description import describe_model
from chaoscast.api.equation import Tendency, convert_tendency
from chaoscast.api.estimator import Estimator
from chaoscast.api.options import LayoutOptions
from chaoscast.api.tracker import Tracker
from chaoscast.assimilation.observations import count_variables
from chaoscast.backends.factory import DeviceName, select_backend
from chaoscast.data.dataset import FloatArray
from chaoscast.data.forcing import Physics
from chaoscast.data.reading import Dims, SpacingLike, read_dataset
from chaoscast.diagnostics.data_statistics import DataStatistics
from chaoscast.diagnostics.valid_time import ErrorDefinition, ErrorMetric, resolve_time_unit
from chaoscast.errors import require_integer, require_number
from chaoscast.io.atomic import PathLike
from chaoscast.io.model_file import ModelRecord, read_model, write_model
from chaoscast.models.settings import Settings, format_parameters_section, get_given
from chaoscast.tuning.calibration import ProcessNoise, calibrate_errors
from chaoscast.tuning.noisy_fit import fit_observations, transfer_observations
from chaoscast.tuning.transfer import drop_invalid_assumptions
from chaoscast.tuning.transfer_curve import TransferCurve, compute_transfer_curve
from chaoscast.tuning.validation import Validation

MAX_CALIBRATION_STARTS = 100_000


@dataclass(frozen=True, kw_only=True, repr=False)
class ESN(Settings[None]):
    __doc__ = textwrap.dedent("""\
        An echo state network: r <- (1 - leak) r + leak tanh(A r + W u + b), next u = W_out φ(r).

        A setting that is None is chosen from the data; one that is given is never changed.

        Parameters
        ----------
        {}

        Examples
        --------
        >>> model = cc.ESN().fit(cc.KS().simulate(5000))
        """).format(format_parameters_section())

    def fit(
        self,
        data: Any,
        *,
        forcing: Any = None,
        physics: Physics | None = None,
        dims: Dims = None,
        dt: float | None = None,
        spacing: SpacingLike = None,
        client: Any = None,
        device: DeviceName = None,
    ) -> Model:
        """Choose the unset settings, train, and return the model.

        Parameters
        ----------
        data : array, xarray or pandas object, or list of these
            Evenly sampled trajectories. Without ``dims``, a bare array is (time,) or (time, x).
            NaN marks a value that was not observed, and observation noise is detected.
        forcing : number, array, xarray or pandas object, list or dict, optional
            Known inputs: a parameter, a series (time, k) or a field (time, *grid). A list has an
            entry for each trajectory, and a dict holds several forcings by name.
        physics : callable, optional
            An imperfect model that maps states (state, *grid) to those one sample later.
        dims : sequence of str, optional
            The axis names of a bare array, such as ``("trajectory", "time", "x")``.
        dt : float, optional
            The time between samples, in the data's units; in days for dates.
        spacing : float or sequence of float, optional
            The grid spacing, or one for each space axis.
        client : distributed.Client, optional
            Divide the work among the workers of a Dask cluster.
        device : {"cpu", "cuda"}, optional
            Where the regression's sums are computed.

        Returns
        -------
        Model
        """
        backend, cluster = select_backend(client, device)
        dataset = read_dataset(data, dims, dt, spacing, allow_missing=True, cluster=cluster)
        result, preprocessor = fit_observations(backend, get_given(self), dataset, forcing, physics)
        return Model(ModelRecord(result, tuple(get_given(self)), preprocessor))

    def but(self, **changes: Any) -> Self:
        """Copy these settings with some changed.

        Parameters
        ----------
        **changes
            Settings by name. None leaves one to be chosen.

        Returns
        -------
        ESN
        """
        return replace(self, **changes)

    def __repr__(self) -> str:
        return f"ESN({', '.join(f'{name}={value!r}' for name, value in get_given(self).items())})"


class Model(Estimator):
    """A trained model, as ``ESN.fit`` and ``load`` return it.

    It is immutable: ``transfer`` and ``calibrate`` return a new one.
    """

    @property
    def settings(self) -> ESN:
        """The ESN with every choice filled in, which fits the same model again."""
        return ESN(**vars(self._parameters.settings))

    @property
    def chosen(self) -> tuple[str, ...]:
        """The names of the settings that were chosen from the data."""
        return tuple(x for x in vars(self._parameters.settings) if x not in self._record.given)

    @property
    def validation(self) -> Validation | None:
        """How the choice did on held-out data; None if nothing was searched."""
        return self._record.result.validation

    @property
    def tendency(self) -> Tendency | None:
        """The learned equation in the data's units, if the model has one."""
        return convert_tendency(self._record, self._parameters.base)

    @property
    def observation_noise(self) -> FloatArray:
        """The estimated standard deviation of the training data's noise, for each variable.

        Each column of a table is a variable. It is zero where the fit found no noise.
        """
        if (noise := self._record.result.observation_noise) is not None:
            return noise.copy()
        schema = self._preprocessor.schema
        return np.zeros(count_variables(schema.grid, schema.axis_labels))

    @property
    def alpha(self) -> float | None:
        """The penalty of the last transfer, if there was one."""
        return self._record.result.alpha

    @property
    def dt(self) -> float | None:
        """The time between samples of the training data, if it is known."""
        return self._preprocessor.schema.dt

    @property
    def spacing(self) -> tuple[float | None, ...]:
        """The spacing of each space axis of the training data, where it is known."""
        return self._preprocessor.schema.spacing

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the grid that the model was trained on."""
        return self._preprocessor.schema.grid.shape

    @property
    def _given_settings(self) -> dict[str, Any]:
        return {name: getattr(self._parameters.settings, name) for name in self._record.given}

    def calibrate(
        self, data: Any, *, starts: int = 64, forcing: Any = None, **layout: Unpack[LayoutOptions]
    ) -> Model:
        """Return a model whose ensembles have the right spread on some data.

        Parameters
        ----------
        data : array, xarray or pandas object, or list of these
            Data that the model was not trained on: 50 rows more than ``history_needed``.
        starts : int, default 64
            The number of ensembles that are run, up to 100,000.
        forcing, **layout : optional
            As in ``ESN.fit``.

        Returns
        -------
        Model
        """
        starts, result = (
            require_integer("starts", starts, 1, MAX_CALIBRATION_STARTS),
            self._record.result,
        )
        prepared = self._preprocessor.preprocess_data(data, "the data", "test", forcing, **layout)
        errors = calibrate_errors(result.models, prepared.resample(), self.history_needed, starts)
        return Model(
            replace(self._record, result=replace(result, process_noise=ProcessNoise(errors)))
        )

    def transfer(
        self,
        new_data: Any,
        alpha: float | None = None,
        *,
        forcing: Any = None,
        dims: Dims = None,
        dt: float | None = None,
        spacing: SpacingLike = None,
        client: Any = None,
        device: DeviceName = None,
    ) -> Model:
        """Adapt the readout to a new regime. The reservoir and the scaling stay as they are.

        A symmetry or conservation law that the new data does not show is dropped. The coefficients
        of a base model are adapted too, and a tendency may gain or lose terms. The components of a
        linear one stay, and if its readout is zero, that stays zero.

        Parameters
        ----------
        new_data : array, xarray or pandas object, or list of these
        alpha : float, optional
            The penalty on the squared change of the readout and of any coefficients. By
            default each is chosen on held-out data.
        forcing, dims, dt, spacing, client, device : optional
            As in ``ESN.fit``.

        Returns
        -------
        Model

        Examples
        --------
        >>> adapted = model.transfer(cc.KS(dispersion=0.1).simulate(200))
        """
        alpha = None if alpha is None else require_number("alpha", alpha, minimum=0)
        backend, cluster = select_backend(client, device)
        prepared = self._preprocessor.preprocess_data(
            new_data, "the new data", "transfer", forcing, dims, dt, spacing, cluster
        )
        result = transfer_observations(
            backend,
            self._record.result,
            self._given_settings,
            prepared,
            alpha,
            self._preprocessor.steps_per_year,
        )
        return Model(ModelRecord(result, self._record.given, self._preprocessor.update(prepared)))

    def transfer_curve(
        self,
        new_data: Any,
        amounts: Sequence[int] | None = None,
        *,
        steps: int | None = None,
        starts: int = 30,
        definition: ErrorDefinition = "rmse",
        threshold: float | None = None,
        lyapunov_exponent: float | None = None,
        forcing: Any = None,
        **layout: Unpack[LayoutOptions],
    ) -> TransferCurve:
        """Measure the valid time against the amount of new data.

        A transfer is set beside no transfer, and beside a new readout for the same reservoir.

        Parameters
        ----------
        new_data : array, xarray or pandas object, or list of these
            Its last fifth is scored, and the fifth before that chooses each penalty.
        amounts : sequence of int, optional
            Numbers of snapshots, counted from the start.
        steps : int, optional
            The length of each forecast; by default up to 1000.
        starts : int, default 30
            The number of forecasts.
        definition, threshold, lyapunov_exponent : optional
            As in ``valid_time``.
        forcing, **layout : optional
            As in ``ESN.fit``.

        Returns
        -------
        TransferCurve
        """
        amounts = amounts and [require_integer("an amount", amount, 2) for amount in amounts]
        steps, starts = steps and require_integer("steps", steps), require_integer("starts", starts)
        dataset = self._preprocessor.preprocess_data(
            new_data, "the new data", "training", forcing, **layout
        ).resample()
        metric = ErrorMetric.from_definition(definition, threshold, None, dataset)
        unit = resolve_time_unit(None, dataset.dt or self.dt, lyapunov_exponent, dataset.time_units)
        source = drop_invalid_assumptions(
            self._parameters, self._given_settings, DataStatistics(dataset)
        )
        return compute_transfer_curve(
            source, dataset, amounts, steps, starts, metric, unit, self._preprocessor.steps_per_year
        )

    def online(self, forgetting: float | None = None, alpha: float | None = None) -> Tracker[Model]:
        """Begin to adapt to a stream.

        Parameters
        ----------
        forgetting : float, optional
            The number of samples, at least 50, over which a row's weight decays by a factor of e.
            By default rows are never forgotten.
        alpha : float, optional
            The penalty on leaving this model's readout; by default 100 times its ridge, or 100 if
            the model fell back to its linear base model.

        Returns
        -------
        Tracker
        """
        return Tracker(self._record, forgetting, alpha, Model)

    def save(self, path: PathLike) -> None:
        """Write all weights and settings to one NetCDF file, atomically.

        Parameters
        ----------
        path : str or path
        """
        write_model(self._record, path)

    def describe(self) -> str:
        """Describe the grid, the settings and the validation.

        Returns
        -------
        str
            The text that ``chaoscast info`` prints.
        """
        return describe_model(self._record)

    def __repr__(self) -> str:
        settings = self._parameters.settings
        return f"<Model of {settings.size} nodes, tiling {settings.tiling}, on grid {self.shape}>"


def load(path: PathLike, physics: Physics | None = None) -> Model:
    """Read a model that ``Model.save`` wrote. Loading runs no code.

    Parameters
    ----------
    path : str or path
    physics : callable, optional
        The step function of a hybrid, which the file does not hold.

    Returns
    -------
    Model
    """
    return Model(read_model(path, physics))
