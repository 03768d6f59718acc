"""Fitting a tendency through its integrator.

A quadrature of the terms between two snapshots is a cheap approximation to the Jacobian of a step.
It proposes terms, and the integrator's residuals correct it, so that its error does not bias them.
"""

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from chaoscast.backends.cpu.integrator import Integrator, evaluate_terms
from chaoscast.backends.cpu.operators import get_operators
from chaoscast.data.dataset import FloatArray
from chaoscast.geometry.grid import Grid
from chaoscast.models.tendency import MAX_SUBSTEPS, Factor, Scheme, TendencyModel, Term
from chaoscast.training.snapshot_pairs import SnapshotPairs
from chaoscast.training.sparse_regression import SparseRegression
from chaoscast.training.term_library import build_library

_GRID_SAMPLES, _TABLE_SAMPLES, _MIN_PAIRS, _SOURCE_PAIRS = 8192, 1000, 2, 32
_MAX_GRID_LIBRARY, _MAX_TABLE_LIBRARY = 400, 900
_MAX_EQUATION_TERMS, _MAX_TERMS = 40, 240
_MIN_ERROR = 3e-8  # in standard deviations; no smaller error is worth its cost
_MAX_RESIDUAL = 10.0
# Losses are logarithms of mean squared errors. A term must gain more once they are only rounding.
_TERM_PENALTY, _EXACT_TERM_PENALTY, _COST_PENALTY = 0.01, 0.4, 0.1
_SUBSTEPS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, MAX_SUBSTEPS)
_DAMPINGS = (1e-16, 1e-11, 1e-8, 1e-5, 1e-3, 1e-1, 10)
_MAX_JACOBIAN_COST = 3e10  # multiply-adds: a few seconds
_MAX_ROUNDS = 8
_MARGIN_FACTOR, _MARGIN_STEPS = 1.5, 20
_SOURCE_SIGNIFICANCE = 6.0  # standard errors


def count_pairs(cell_count: int) -> int:
    """How many pairs a ``TendencyFitter`` can use."""
    return max(
        _SOURCE_PAIRS, 2 * _TABLE_SAMPLES if cell_count == 1 else 2 * _GRID_SAMPLES // cell_count
    )


def compute_loss(residuals: FloatArray) -> float:
    """The mean over variables of the log mean square of (variable, sample)."""
    return float(np.log(np.mean(residuals**2, axis=1) + _MIN_ERROR**2).mean())


def _sum_sources(model: TendencyModel) -> FloatArray:
    """The static forcing of each equation: (variable, cell)."""
    total = np.zeros((len(model.offsets), model.source.shape[1]))
    for term, value in model.get_coefficients().items():
        if term.is_source:
            total[term.equation] += value * model.source[term.factors[0].number]
    return total


def _replace_source(model: TendencyModel, fields: FloatArray) -> TendencyModel:
    """With a term for each of (field, cell) that is not uniform. Fields cycle through equations."""
    terms = {term: x for term, x in model.get_coefficients().items() if not term.is_source}
    for index in np.flatnonzero(fields.std(axis=1) > _MIN_ERROR).tolist():
        factor = Factor("source", index, (0,) * len(model.is_periodic))
        terms[Term((factor,), equation=index % len(model.offsets))] = 1.0
    return replace(model, source=fields).replace_terms(terms)


class _LinearSystem(NamedTuple):
    """The SVD of a Jacobian whose variables are weighted and whose columns are normalized."""

    left: FloatArray
    values: FloatArray
    right: FloatArray  # divided by the norms
    weights: FloatArray  # (variable, 1)

    @classmethod
    def factorize(cls, jacobian: FloatArray, residuals: FloatArray) -> _LinearSystem:
        weights = (np.mean(residuals**2, axis=1, keepdims=True) + _MIN_ERROR**2) ** -0.5
        weights = np.minimum(weights, 100 * weights.min())
        matrix = (jacobian * weights[..., None]).reshape(-1, jacobian.shape[2])
        norms = np.linalg.norm(matrix, axis=0)
        norms[norms == 0] = np.inf
        left, values, right = np.linalg.svd(matrix / norms, full_matrices=False)
        return cls(left, values, right / norms, weights)

    def solve(self, residuals: FloatArray, damping: float) -> FloatArray:
        projection = (residuals * self.weights).ravel() @ self.left
        return (projection * self.values / (self.values**2 + damping)) @ self.right


class TendencyFitter:
    """Fits the terms, coefficients, source and scheme of models with one template's geometry."""

    def __init__(
        self, template: TendencyModel, grid: Grid, pairs: SnapshotPairs, learns_source: bool
    ) -> None:
        self._learns_source = (
            learns_source and template.family != "table" and len(pairs.inputs) >= 8
        )
        self._template, self._grid, self._pairs = template, grid, pairs
        self._operators, self._variable_count = get_operators(template, grid), len(template.offsets)
        is_fixed = np.isin(np.arange(grid.point_count), template.fixed_points)
        is_fixed = is_fixed.reshape(self._variable_count, -1)
        cells = np.flatnonzero(~is_fixed[~is_fixed.all(axis=1)].any(axis=0))
        is_table, available = template.family == "table", len(pairs.inputs)
        count = _TABLE_SAMPLES if is_table else _GRID_SAMPLES // max(1, len(cells))
        count = max(count, _MIN_PAIRS * (4 if pairs.forcing.size else 1))
        count = min(count, available - available // 4)
        self._cells = np.sort(np.random.default_rng(0).permutation(cells)[: _GRID_SAMPLES // count])
        self._training = pairs.select_pairs(slice(count))
        self._validation = pairs.select_pairs(
            slice(count, 2 * count) if count < available else slice(count)
        )
        sample_count = count * len(self._cells)
        max_count = min(_MAX_TABLE_LIBRARY if is_table else _MAX_GRID_LIBRARY, sample_count // 2)
        self.library = build_library(template, grid, max_count)
        self._max_term_count = int(
            np.clip(_MAX_TERMS // self._variable_count, 6, _MAX_EQUATION_TERMS)
        )
        # Samples of a smooth field are far from independent.
        independent_count = max(1, sample_count / (1 if is_table else 4))
        self._term_penalty = max(
            _TERM_PENALTY, 2 * math.log(2 + len(self.library)) / independent_count
        )

    def _sample_cells(self, rows: FloatArray) -> FloatArray:
        """(variable, sample) of (pair, point)."""
        values = rows.reshape(len(rows), self._variable_count, -1)[..., self._cells]
        return values.swapaxes(0, 1).reshape(self._variable_count, -1)

    def _evaluate_terms(self, model: TendencyModel, rows: FloatArray) -> FloatArray:
        return evaluate_terms(model, self._grid, rows, self._training.forcing, self._cells)

    @cached_property
    def _library_values(self) -> list[FloatArray]:
        """(pair, cell, term) at the inputs and at the targets."""
        model = replace(self._template, terms=tuple(self.library))
        return [self._evaluate_terms(model, rows) for rows in self._training[:2]]

    @cached_property
    def _design(self) -> FloatArray:
        return np.mean(self._library_values, axis=0).reshape(-1, len(self.library))

    @cached_property
    def _regression(self) -> SparseRegression:
        return SparseRegression(self._design)

    def _compute_residuals(
        self, integrator: Integrator, pairs: SnapshotPairs, coefficients: FloatArray | None = None
    ) -> FloatArray:
        """(pair, point), limited so that a step that diverges only counts as a poor one."""
        residuals = pairs.targets - integrator.predict_rows(
            pairs.inputs, pairs.forcing, coefficients
        )
        return np.fmax(np.fmin(residuals, _MAX_RESIDUAL), -_MAX_RESIDUAL)

    def _sample_residuals(
        self, model: TendencyModel, pairs: SnapshotPairs | None = None
    ) -> FloatArray:
        integrator = Integrator(model, self._grid)
        return self._sample_cells(self._compute_residuals(integrator, pairs or self._training))

    def _get_term_penalty(self, model: TendencyModel) -> float:
        return max(self._term_penalty, _EXACT_TERM_PENALTY * model.is_exact)

    def validate_model(self, model: TendencyModel) -> tuple[float, TendencyModel]:
        """The held-out loss with penalties for terms and cost, and the model with its error."""
        residuals, pairs = self._sample_residuals(model, self._validation), self._validation
        step_size = math.sqrt(np.mean(self._sample_cells(pairs.targets - pairs.inputs) ** 2))
        model = replace(model, error=math.sqrt(np.mean(residuals**2)), step_size=step_size or 1.0)
        penalty = self._term_penalty * len(model.terms) / self._variable_count
        return compute_loss(residuals) + penalty + self._compute_cost_penalty(model), model

    def _compute_cost_penalty(self, model: TendencyModel) -> float:
        cell_count = math.prod(get_operators(model, self._grid).working_shape)
        return _COST_PENALTY * math.log(model.scheme.order * model.scheme.substeps * cell_count)

    def _select_terms(
        self,
        regression: SparseRegression,
        targets: FloatArray,
        penalty: float,
        start: TendencyModel | None = None,
    ) -> dict[Term, float]:
        selected: dict[Term, float] = {}
        for equation, target in enumerate(targets):
            kept = (
                None
                if start is None
                else [
                    i
                    for i, x in enumerate(self.library)
                    if x._replace(equation=equation) in start.terms
                ]
            )
            columns, values = regression.select_columns(
                target, penalty, self._max_term_count, _MIN_ERROR, kept
            )
            terms = (self.library[column]._replace(equation=equation) for column in columns)
            selected |= zip(terms, values.tolist(), strict=True)
        return selected

    def _approximate_jacobian(self, model: TendencyModel) -> FloatArray:
        """(variable, sample, term), by the trapezoid rule."""
        values = sum(self._evaluate_terms(model, rows) for rows in self._training[:2]) / 2
        equations = np.equal.outer(range(self._variable_count), [x.equation for x in model.terms])
        return np.reshape(values, (-1, len(model.terms))) * equations[:, None]

    def _compute_jacobian(self, model: TendencyModel, approximation: FloatArray) -> FloatArray:
        """By finite differences where that is affordable, or else the approximation."""
        integrator, pairs = Integrator(model, self._grid), self._training
        if integrator.step_cost * len(pairs.inputs) * len(model.terms) > _MAX_JACOBIAN_COST:
            return approximation
        steps = 1e-7 / np.maximum(np.abs(approximation).max(axis=(0, 1)), 1e-7)
        base, *others = (
            self._sample_cells(self._compute_residuals(integrator, pairs, model.coefficients + x))
            for x in (0, *np.diag(steps))
        )
        return (base[..., None] - np.stack(others, axis=2)) / steps

    def _iterate_chord(
        self, model: TendencyModel, system: _LinearSystem, max_steps: int = 12
    ) -> tuple[float, TendencyModel]:
        """Damped Newton steps with one Jacobian, for as long as they gain much."""
        integrator, coefficients = Integrator(model, self._grid), model.coefficients

        def sample_residuals(values: FloatArray) -> FloatArray:
            return self._sample_cells(self._compute_residuals(integrator, self._training, values))

        loss = compute_loss(residuals := sample_residuals(coefficients))
        for step in range(max_steps):
            previous = loss
            for damping in _DAMPINGS[: 1 if step else None]:
                trial = coefficients + system.solve(residuals, damping)
                trial_loss = compute_loss(trial_residuals := sample_residuals(trial))
                if trial_loss < loss:
                    loss, residuals, coefficients = trial_loss, trial_residuals, trial
                if trial_loss < previous + 0.01:
                    break
            if loss > previous - 0.1:
                break
        return loss, replace(model, coefficients=coefficients)

    def refine_coefficients(
        self, model: TendencyModel
    ) -> tuple[TendencyModel, _LinearSystem | None]:
        """Gauss-Newton. The last Jacobian is returned too."""
        if not model.terms:
            return model, None
        jacobian = approximation = self._approximate_jacobian(model)
        loss = math.inf
        for _ in range(_MAX_ROUNDS):
            system, previous = (
                _LinearSystem.factorize(jacobian, self._sample_residuals(model)),
                loss,
            )
            loss, model = self._iterate_chord(model, system)
            if loss > previous - 0.1 or loss < math.log(2 * _MIN_ERROR**2):
                break
            if (jacobian := self._compute_jacobian(model, approximation)) is approximation:
                break
        return model, system

    def _choose_scheme(self, model: TendencyModel, system: _LinearSystem | None) -> TendencyModel:
        """Step to neighboring schemes while they pay. Each one's coefficients absorb its error."""
        schemes = [(1, 1), (2, 1), *((4, count) for count in _SUBSTEPS)]
        trials: dict[Scheme, tuple[float, TendencyModel]] = {}
        can_pad = self._operators.is_modal and model.family == "spectral"
        while True:
            scheme, index = model.scheme, schemes.index(model.scheme[:2])
            neighbors = [scheme, scheme._replace(is_padded=scheme.is_padded ^ can_pad)]
            for step in (-1, 1, 2):
                if 0 <= index + step < len(schemes):
                    neighbors.append(Scheme(*schemes[index + step], scheme.is_padded))
            for neighbor in neighbors:
                if neighbor not in trials:
                    trial = replace(model, scheme=neighbor)
                    loss = math.inf
                    if system:
                        loss, trial = self._iterate_chord(trial, system, 3)
                    trials[neighbor] = loss + self._compute_cost_penalty(trial), trial
            model = min(trials.values(), key=lambda entry: entry[0])[1]
            if model.scheme == scheme:
                return model

    def _refine_with_source(
        self, model: TendencyModel
    ) -> tuple[TendencyModel, _LinearSystem | None]:
        """Refine the coefficients together with the amplitudes of two static fields.

        They are the source so far and the mean residual, at the modes or points where their sum is
        significant. Updating a source by itself would converge slowly.
        """
        if not self._learns_source:
            return self.refine_coefficients(model)
        count, shape = self._variable_count, self._operators.shape
        axes = [axis - len(shape) for axis in self._operators.axes]
        residuals = self._compute_residuals(Integrator(model, self._grid), self._pairs)
        values = np.fft.fftn(residuals.reshape(-1, count, *shape), axes=axes)
        previous = np.fft.fftn(_sum_sources(model).reshape(count, *shape), axes=axes)
        parts = np.array([previous, values.mean(axis=0)])
        limit = _SOURCE_SIGNIFICANCE * values.std(axis=0) / math.sqrt(len(values) - 1)
        fields = np.fft.ifftn(parts * (abs(parts.sum(axis=0)) > limit), axes=axes).real
        model = _replace_source(model, fields.reshape(2 * count, -1))
        model = self.refine_coefficients(model)[0] if model.source.size else model
        return self.refine_coefficients(_replace_source(model, _sum_sources(model)))

    def _reselect_terms(self, model: TendencyModel, is_local: bool) -> TendencyModel:
        """Regress the model's own tendency plus its residuals on the whole library."""
        targets, sources = self._sample_residuals(model), {}
        if model.terms:
            is_source = np.array([term.is_source for term in model.terms])
            contributions = self._approximate_jacobian(model) * model.coefficients
            # A source stays only if it matters as much as a term must.
            for index in np.flatnonzero(is_source):
                equation = model.terms[index].equation
                share = np.sum(contributions[equation, :, index] ** 2) / np.sum(
                    targets[equation] ** 2 + _MIN_ERROR**2
                )
                if share > self._get_term_penalty(model):
                    sources[model.terms[index]] = float(model.coefficients[index])
            targets = targets + contributions[..., ~is_source].sum(axis=2)
        selected = self._select_terms(
            self._regression, targets, self._get_term_penalty(model), model if is_local else None
        )
        return model.replace_terms(selected | sources)

    def shrink_model(
        self, model: TendencyModel, prior: TendencyModel, penalty: float
    ) -> TendencyModel:
        """Move a least-squares fit toward a prior, as a ridge on their difference would."""
        fitted, start = model.get_coefficients(), prior.get_coefficients()
        terms = [term for term in start | fitted if term in fitted or not term.is_source]
        model = model.replace_terms({term: start.get(term, 0.0) for term in terms})
        change = np.array([fitted.get(term, 0.0) for term in terms]) - model.coefficients
        gram = np.einsum("vsi,vsj->ij", *[self._approximate_jacobian(model)] * 2, optimize=True)
        change = np.linalg.lstsq(gram + penalty * np.eye(len(gram)), gram @ change)[0]
        return self.validate_model(replace(model, coefficients=model.coefficients + change))[1]

    def fit_map(self) -> TendencyModel:
        """The next row as a sum of terms of the last: a linear regression, with no integration."""
        design = self._library_values[0].reshape(-1, len(self.library))
        changes = self._sample_cells(self._training.targets - self._training.inputs)
        selected = self._select_terms(SparseRegression(design), changes, self._term_penalty)
        return replace(self._template, scheme=Scheme(1)).replace_terms(selected)

    def guess_model(self) -> tuple[float, TendencyModel]:
        """The trapezoid rule's regression, after the fraction of the RMS change that it leaves.

        Where there may be a static source, the mean over pairs is removed to avoid a bias.
        """
        changes = self._sample_cells(self._training.targets - self._training.inputs)
        design, pair_count = self._design, len(self._training.inputs)
        if is_centered := self._learns_source:
            shaped = design.reshape(pair_count, len(self._cells), -1)
            design = (shaped - shaped.mean(axis=0)).reshape(design.shape)
            shaped = changes.reshape(len(changes), pair_count, -1)
            changes = (shaped - shaped.mean(axis=1, keepdims=True)).reshape(changes.shape)
        regression = SparseRegression(design) if is_centered else self._regression
        selected = self._select_terms(regression, changes, 3 * self._term_penalty)
        residuals = changes.copy()
        for term, value in selected.items():
            residuals[term.equation] -= (
                value * design[:, self.library.index(term._replace(equation=0))]
            )
        if is_centered:
            selected = {Term((), equation=i): 0.0 for i in range(len(changes))} | selected
        fraction = math.sqrt(np.sum(residuals**2) / (np.sum(changes**2) or 1))
        return fraction, self._template.replace_terms(selected)

    def stabilize_guess(self, model: TendencyModel) -> TendencyModel:
        """The fewest substeps that beat persistence, or else smaller coefficients."""

        def measure_power(values: FloatArray) -> float:
            """Without the static part, if a source may yet explain that."""
            pairs = values.reshape(len(values), len(self._training.inputs), -1)
            return float(np.mean(pairs.var(axis=1) if self._learns_source else pairs**2))

        limit = measure_power(self._sample_cells(self._training.targets - self._training.inputs))
        for factor in (1, 0.3):
            for count in (1, 2, 4, 8, 16):
                trial = replace(
                    model, coefficients=factor * model.coefficients, scheme=Scheme(4, count)
                )
                if measure_power(self._sample_residuals(trial)) < limit:
                    return trial
        return replace(model, coefficients=0 * model.coefficients, scheme=Scheme(4, 2))

    def improve_model(
        self, model: TendencyModel, max_fraction: float = math.inf, is_local: bool = False
    ) -> tuple[float, TendencyModel]:
        """Alternate the source, coefficients, scheme and terms while the validation improves.

        It stops after two rounds if they leave more than ``max_fraction`` of the change. With
        ``is_local``, a round adds one term at most to each equation.
        """
        best, stall_count = self.validate_model(model), 0
        for index in range(_MAX_ROUNDS):
            model, system = self._refine_with_source(model)
            loss, model = self.validate_model(self._choose_scheme(model, system))
            is_simpler = model.is_exact and len(model.terms) < len(best[1].terms)
            stall_count = 0 if loss < best[0] - 0.1 else stall_count + 1
            if loss < best[0] or is_simpler:
                best = loss, model
            if (
                (is_local and model.is_exact and model.error < 3 * _MIN_ERROR)
                or stall_count > 1
                or (index and best[1].error > max_fraction * best[1].step_size)
            ):
                break
            previous, model = model, self._reselect_terms(model, is_local)
            if set(model.terms) == set(previous.terms) and (stall_count or not model.source.size):
                break
        loss, model = self._prune_model(*best)
        return loss, model if model.is_exact else self._add_stability_margin(model)

    def _prune_model(self, loss: float, model: TendencyModel) -> tuple[float, TendencyModel]:
        """Refit without the source, or without negligible terms, if that loses little."""
        terms = model.get_coefficients()
        if model.is_exact and terms:
            sizes = self._approximate_jacobian(model).std(axis=1).max(axis=0) * abs(
                model.coefficients
            )
            is_small = dict(zip(terms, sizes < 10 * max(model.error, _MIN_ERROR), strict=True))
            kept = {term: x for term, x in terms.items() if not (is_small[term] and term.factors)}
        else:
            kept = {term: x for term, x in terms.items() if not term.is_source}
            kept = {Term((), equation=x.equation): 0.0 for x in terms if x.is_source} | kept
        if kept == terms:
            return loss, model
        pruned = self.validate_model(self.refine_coefficients(model.replace_terms(kept))[0])
        tolerance = 1.0 if pruned[1].is_exact else 2 * self._term_penalty
        return pruned if pruned[0] < loss + tolerance else (loss, model)

    def _add_stability_margin(self, model: TendencyModel) -> TendencyModel:
        """More substeps, if that keeps states of a larger amplitude than the data's finite."""
        pairs, (order, substeps, _) = self._training.select_pairs(slice(16)), model.scheme
        forcing = pairs.forcing[:, None].repeat(_MARGIN_STEPS, axis=1)
        for count in (x for x in _SUBSTEPS if substeps <= x <= 3 * substeps and order > 1):
            trial = replace(model, scheme=model.scheme._replace(substeps=count))
            rows = np.zeros((len(forcing), _MARGIN_STEPS, self._grid.point_count))
            Integrator(trial, self._grid).advance_rows(_MARGIN_FACTOR * pairs.inputs, rows, forcing)
            if np.isfinite(rows).all():
                return model if count == substeps else self.refine_coefficients(trial)[0]
        return model

    def add_correlated_terms(self, model: TendencyModel) -> TendencyModel:
        """Give each equation the term that best explains its residual with no other change."""
        products = self._sample_residuals(model) @ self._design / self._regression.norms
        terms = (
            self.library[x]._replace(equation=i) for i, x in enumerate(abs(products).argmax(axis=1))
        )
        return model.replace_terms(dict.fromkeys(terms, 0.0) | model.get_coefficients())
