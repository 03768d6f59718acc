"""Learning a tendency from noisy or incomplete rows, by the likelihood of a filter's innovations.

A regression on noisy rows shrinks the coefficients. Here each Gauss-Newton step runs a filter, and
the model error that the filter assumes falls as the coefficients improve.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from chaoscast.assimilation.climatology import Climatology, count_samples
from chaoscast.assimilation.filter import EnsembleFilter, FilterProblem, FilterSettings
from chaoscast.assimilation.noise import NoiseBound
from chaoscast.assimilation.observations import Observations, Sensors, assign_variables
from chaoscast.assimilation.sensitivity import InnovationRegression
from chaoscast.assimilation.state_space import StateSpace
from chaoscast.assimilation.term_selection import select_subset
from chaoscast.backends.cpu.engine import CPU
from chaoscast.backends.cpu.integrator import Integrator, evaluate_terms
from chaoscast.data.dataset import Dataset, FloatArray, flatten_rows
from chaoscast.models.parameters import ModelParameters
from chaoscast.models.tendency import Scheme, TendencyModel, Term
from chaoscast.runtime.progress import ignore_progress
from chaoscast.training.snapshot_pairs import SnapshotPairs
from chaoscast.training.term_library import build_library
from chaoscast.tuning import filter_search
from chaoscast.tuning.assimilator import build_problem
from chaoscast.tuning.filter_search import FilterTrial
from chaoscast.tuning.nonlinearity import preselect_terms, regress_coefficients

_MAX_CORE_ORDER, _MAX_RESET_SHARE = 4, 0.3
_MAX_CANDIDATE_TERMS, _MAX_GRID_CANDIDATES = 260, 48
_MAX_MODEL_ERROR, _ERROR_RATIO = 0.3, 3.0
_MAX_ITERATIONS, _MAX_FAILURES, _MAX_EXTENSIONS = 12, 1, 3
_FEW_VALUES, _MAX_PASSES = 1000, 150
# In twice the log likelihood.
_MAX_SETBACK = 100.0  # a short record may recover from a model error that is too small
_MIN_RELATIVE_GAIN = 0.03  # of the degrees of freedom for signal
_SUBSTEPS = (1, 2, 3, 4, 6, 8, 12, 16)
_MAX_FINAL_STEPS, _MAX_FINAL_GAIN = 3, 5.0  # the second for each term
_FINAL_VALUES, _MAX_FINAL_ROWS = 1_500_000, 5000


class Pass(NamedTuple):
    """A filter's run with one model, and the equations for the change of some terms."""

    model: TendencyModel
    trial: FilterTrial
    terms: tuple[Term, ...]
    sizes: FloatArray
    information: FloatArray
    gradient: FloatArray

    @property
    def value_count(self) -> int:
        return max(1, int(np.isfinite(self.trial.innovations).sum()))


def _get_threshold(result: Pass) -> float:
    """What a term must gain, in twice the log likelihood: 3 to 5 standard errors."""
    return float(np.clip(2 * math.log(result.value_count), 9, 25))


def _compute_cost(result: Pass) -> float:
    return result.trial.loss * result.value_count + _get_threshold(result) * len(result.model.terms)


def list_terms(model: TendencyModel, dataset: Dataset, is_core: bool) -> list[Term]:
    """The linear and simplest quadratic terms of every equation, or as many as are affordable."""
    equations, max_order = range(len(model.offsets)), 2 if model.family == "lattice" else 1
    max_count = _MAX_CANDIDATE_TERMS // len(equations)
    library = build_library(model, dataset.grid, min(max_count, _MAX_GRID_CANDIDATES))
    library = [term for term in library if term.factors or not model.conserves_mean]
    if library and max(len(term.factors) for term in library) < 2:
        return preselect_terms(model, dataset, max_count // 2 if is_core else max_count)
    if is_core:
        max_orders = {0: 0, 1: _MAX_CORE_ORDER, 2: max_order}  # of a factor, by the term's degree
        library = [
            term
            for term in library
            if all(
                sum(map(abs, x.orders)) <= max_orders.get(len(term.factors), -1)
                for x in term.factors
            )
        ]
    return [term._replace(equation=equation) for equation in equations for term in library]


class TendencyLearner:
    """``guess`` is the observed data, filled and smoothed without a model."""

    def __init__(
        self,
        parameters: ModelParameters,
        guess: Dataset,
        records: Sequence[Observations],
        noise: NoiseBound,
    ) -> None:
        self._parameters, self._guess, self._records = parameters, guess, records
        space = StateSpace(CPU.compile_model(parameters, guess.grid))
        self._pairs = SnapshotPairs.sample(guess, parameters.scaling, count_samples(space))
        climatology = Climatology((self._pairs.inputs * space.scale + space.shift).T)
        sensors = Sensors.create_pointwise(assign_variables(guess))
        self._problem = build_problem(space.engine, None, guess, sensors, records, 1, climatology)
        self._excerpt = filter_search.select_excerpt(self._problem, records)
        self.settings = filter_search.propose_settings(self._problem, noise.std)
        self._std = filter_search.compute_climate_std(self._problem)
        self._max_noise = np.hypot(1.1 * np.array(self.settings.noise), 0.1 * self._std)
        self._min_noise = 0.8 * np.array(self.settings.noise) * noise.is_white
        self.step_size = float(np.sqrt(np.mean((self._pairs.targets - self._pairs.inputs) ** 2)))
        self.pass_count, self._kept_terms = 0, set[Term]()

    def build_problem(self, model: TendencyModel) -> FilterProblem:
        engine = CPU.compile_model(replace(self._parameters, base=model), self._guess.grid)
        return replace(self._problem, space=StateSpace(engine))

    def _measure_terms(self, model: TendencyModel) -> FloatArray:
        """The RMS value of each term on the guess."""
        rows, _, forcing = self._pairs.select_pairs(slice(64 if model.family == "table" else 8))
        cell_count = rows.shape[1] // len(model.offsets)
        cells = np.arange(0, cell_count, cell_count // 256 + 1)
        values = evaluate_terms(model, self._guess.grid, rows, forcing, cells)
        sizes = np.sqrt(np.mean(values**2, axis=(0, 1)))
        return np.where(sizes > 1e-30, sizes, 1)

    def _choose_scheme(self, model: TendencyModel, settings: FilterSettings) -> TendencyModel:
        """The fewest substeps whose error is well below what the filter can detect."""
        rows, _, forcing = self._pairs.select_pairs(slice(64 if model.family == "table" else 8))
        tolerance = max(
            0.05 * settings.model_error,
            filter_search.SCHEME_TOLERANCE * np.min(settings.noise / self._std),
            1e-6,
        )
        previous = None
        for count in _SUBSTEPS:
            trial = replace(model, scheme=Scheme(4, count))
            predictions = Integrator(trial, self._guess.grid).predict_rows(rows, forcing)
            if previous and np.sqrt(np.mean((predictions - previous[1]) ** 2)) < 0.7 * tolerance:
                return previous[0]
            previous = trial, predictions
        return trial if np.isfinite(predictions).all() else replace(model, scheme=Scheme(4, 2))

    def _run_pass(
        self,
        model: TendencyModel,
        settings: FilterSettings,
        candidates: Sequence[Term] = (),
    ) -> Pass:
        model = self._choose_scheme(model, settings)
        extended = model.replace_terms(dict.fromkeys(candidates, 0.0) | model.get_coefficients())
        ensemble_filter, sizes = (
            EnsembleFilter(self.build_problem(model), settings),
            self._measure_terms(extended),
        )
        regression = InnovationRegression(ensemble_filter, extended, sizes)
        trial = filter_search.score_cycles(ensemble_filter, self._excerpt, regression.run_cycles)
        self.pass_count += 1
        ignore_progress(1)
        return Pass(
            model, trial, extended.terms, sizes, regression.information, regression.gradient
        )

    def _solve_pass(
        self, result: Pass, damping: float = 0.0, threshold: float = 0.0
    ) -> tuple[TendencyModel, float]:
        """The model after a Gauss-Newton step, and its gain in twice the log likelihood."""
        known, information = result.model.get_coefficients(), result.information
        current = np.array([known.get(term, 0.0) for term in result.terms]) * result.sizes
        diagonal = np.diag(information)
        norms = np.sqrt(np.maximum(diagonal, 1e-12 * diagonal.max() + 1e-300))
        # Localization can leave the matrix slightly indefinite.
        values, vectors = np.linalg.eigh(information / np.outer(norms, norms))
        gram, gradient = (
            (vectors * (np.abs(values) + damping + 1e-9)) @ vectors.T,
            result.gradient / norms,
        )
        cross, solution = gram @ (current * norms) + gradient, np.zeros(len(current))
        columns = select_subset(gram, cross, threshold) if threshold else list(range(len(current)))
        columns = sorted(
            {*columns, *(i for i, x in enumerate(result.terms) if x in self._kept_terms)}
        )
        solution[columns] = np.linalg.solve(gram[np.ix_(columns, columns)], cross[columns])
        change, coefficients = solution - current * norms, solution / norms / result.sizes
        model = result.model.replace_terms(
            {result.terms[x]: float(coefficients[x]) for x in columns}
        )
        return model, float(change @ (2 * gradient - gram @ change))

    def _update_noise(self, result: Pass, model_error: float) -> FilterSettings:
        noise = np.clip(result.trial.noise, self._min_noise, self._max_noise)
        floored = filter_search.propose_settings(self._problem, noise).noise
        return replace(result.trial.settings, noise=floored, model_error=model_error)

    def _iterate_passes(
        self, model: TendencyModel, settings: FilterSettings
    ) -> tuple[Pass, TendencyModel]:
        """Levenberg-Marquardt at one model error: the best pass, and the model after its step."""
        best, damping, stretch, failure_count = self._run_pass(model, settings), 0.0, 1.0, 0
        for _ in range(_MAX_ITERATIONS):
            model, gain = self._solve_pass(best, damping)
            if gain < self._compute_min_gain(best) or self.pass_count > _MAX_PASSES:
                return best, model
            previous = best.model.coefficients
            stretched = replace(
                model, coefficients=previous + stretch * (model.coefficients - previous)
            )
            result = self._run_pass(stretched, settings)
            if (fall := best.trial.loss - result.trial.loss) > 0:
                # Far from the solution the gain hides much of a step, which is then too short.
                stretch = 2.0 if fall * best.value_count > gain else 1.0
                best, damping = result, damping / 10
            elif stretch > 1:
                stretch = 1.0
            elif (failure_count := failure_count + 1) > _MAX_FAILURES:
                break
            else:
                damping = max(30 * damping, 0.02)
        return best, best.model

    def _compute_min_gain(self, result: Pass) -> float:
        """While the model error is large, so is the bias, and convergence is of little use."""
        settings, variances = result.trial.settings, result.trial.forecast_variances
        noise = np.square(settings.noise)[self._problem.sensors.variables]
        signal_count = np.sum(
            variances / (variances + noise), where=np.isfinite(result.trial.innovations)
        )
        return max(
            len(result.terms), _MIN_RELATIVE_GAIN * signal_count * (settings.model_error > 0)
        )

    def _anneal_error(self, model: TendencyModel, settings: FilterSettings) -> Pass:
        """Lower the model error while the likelihood improves."""
        min_error = 0.003 * np.min(settings.noise / self._std)
        best, model = self._iterate_passes(model, settings)
        result = best
        while (error := result.trial.settings.model_error / _ERROR_RATIO) > 0:
            result, model = self._iterate_passes(
                model, self._update_noise(result, error * (error > 3 * min_error))
            )
            # A tie goes to the smaller error, since errors bias the coefficients.
            if (excess := (result.trial.loss - best.trial.loss) * best.value_count) < 4:
                best = result
            elif not excess < _MAX_SETBACK:
                break
        return best

    def learn_core(self, start: TendencyModel) -> Pass:
        """Fit the simplest terms and those of ``start``, none of them pruned."""
        # A short record may not show why its source needed a term, so those are never pruned.
        self._kept_terms = set(start.terms)
        terms = dict.fromkeys(list_terms(start, self._guess, True), 0.0) | start.get_coefficients()
        model = start.replace_terms(terms)
        model = model if start.terms else regress_coefficients(model, self._guess)
        settings = replace(self.settings, model_error=min(_MAX_MODEL_ERROR, 1.5 * self.step_size))
        # Members that diverge leave no gradient, so an unstable start is scaled down.
        for factor in (1, 0.3, 0):
            trial = replace(model, coefficients=factor * model.coefficients)
            ensemble_filter = EnsembleFilter(
                self.build_problem(self._choose_scheme(trial, settings)), settings
            )
            resets = [
                x.is_reset
                for x in ensemble_filter.run_cycles(self._excerpt[0].select_rows(slice(50)))
            ]
            if np.mean(resets) < _MAX_RESET_SHARE:
                break
        return self._anneal_error(trial, settings)

    def _try_selection(self, best: Pass, scored: Pass, strictness: float = 1.0) -> Pass:
        """Refit the terms that ``scored`` finds significant; keep ``best`` unless that pays."""
        settings = best.trial.settings
        model = self._solve_pass(scored, threshold=strictness * _get_threshold(best))[0]
        if not model.terms or set(model.terms) == set(best.model.terms):
            return best
        return min(best, self._restart_annealing(model, settings), key=_compute_cost)

    def _restart_annealing(self, model: TendencyModel, settings: FilterSettings) -> Pass:
        """For coefficients that a step has extrapolated far."""
        error = 0.1 * self.step_size * np.min(settings.noise / self._std) ** 0.5
        return self._anneal_error(
            model, replace(settings, model_error=max(error, settings.model_error))
        )

    def select_terms(self, best: Pass) -> Pass:
        """Drop insignificant terms, and add others from the library while that pays."""
        # On little data the likelihood is far from quadratic, so terms are dropped a few at a time.
        for strictness in (0.05, 0.15, 0.4, 1.0) if best.value_count < _FEW_VALUES else (1.0,):
            best = self._try_selection(best, best, strictness)
        candidates = list_terms(best.model, self._guess, False)
        for _ in range(_MAX_EXTENSIONS):
            scored = self._run_pass(previous := best.model, best.trial.settings, candidates)
            if (best := self._try_selection(best, scored)).model is previous:
                break
        return best

    def refine_model(self, best: Pass, records: Sequence[Observations]) -> Pass:
        """Step on much more of the data. The result has the model after the last step."""
        density = np.mean([np.isfinite(x.values[:1000]).sum(axis=1).mean() for x in records])
        density = max(density, self._guess.point_count / 2)
        remaining, self._excerpt = int(min(_FINAL_VALUES / density, _MAX_FINAL_ROWS)), []
        for record in sorted(records, key=lambda x: len(x.values), reverse=True):
            if remaining >= 8 and len(record.values) > 1:
                self._excerpt.append(record.select_rows(slice(-remaining, None)))
                remaining -= len(record.values)
        settings = self._update_noise(best, best.trial.settings.model_error)
        result = self._run_pass(self._solve_pass(best)[0], settings)
        if best.value_count < _FEW_VALUES:  # the held-out rows may change the choice of terms
            result = self.select_terms(self._restart_annealing(result.model, settings))
        elif result.trial.loss < best.trial.loss + 0.2:
            result = self._polish_model(result)
        else:
            return best
        settings = self._update_noise(result, result.trial.settings.model_error)
        return result._replace(
            model=self._solve_pass(result)[0], trial=result.trial._replace(settings=settings)
        )

    def _polish_model(self, result: Pass) -> Pass:
        """A few undamped steps, then a last pruning."""
        for _ in range(_MAX_FINAL_STEPS):
            model, gain = self._solve_pass(result)
            if gain < _MAX_FINAL_GAIN * len(model.terms):
                break
            other = self._run_pass(model, result.trial.settings)
            if not other.trial.loss < result.trial.loss:
                break
            result = other
        model = self._solve_pass(result, threshold=_get_threshold(result))[0]
        if not 0 < len(model.terms) < len(result.terms):
            return result
        return min(result, self._run_pass(model, result.trial.settings), key=_compute_cost)


def estimate_bandwidths(guess: Dataset, is_periodic: tuple[bool, ...]) -> tuple[float, ...]:
    """For each axis, a multiple of the mean frequency: noise hides the modes that dissipate."""
    rows = flatten_rows(max(guess.trajectories, key=len))
    fields = rows[:: len(rows) // 200 + 1].reshape(-1, guess.grid.variable_count, *guess.shape)
    bandwidths = []
    for axis, wraps in enumerate(is_periodic):
        lines = np.moveaxis(fields, axis + 2, -1).reshape(-1, guess.shape[axis])
        power = (np.abs(np.fft.rfft(lines)) ** 2).mean(axis=0)[1:]
        # A quantile ignores what the smoothing has left of the noise.
        mode = 1 + np.searchsorted(np.cumsum(power), 0.8 * power.sum())
        bandwidths.append(min(0.5, 4.0 * int(mode) / guess.shape[axis]) if wraps else 0.5)
    return tuple(bandwidths)
