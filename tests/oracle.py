"""The papers' equations in float64 NumPy, one step at a time, on a one-dimensional grid.

Only a model's random weights and settings come from the package.
"""

import numpy as np
from designs import get_parameters


class Oracle:
    def __init__(self, model, training):
        self.settings = settings = model.settings
        point_count, values = training[0].shape[1], np.concatenate(training)
        self.tiling = tiling = None if settings.tiling == "single" else settings.tiling
        self.is_shared = bool(tiling and tiling.shared)
        self.size, self.halo = (tiling.size, tiling.halo) if tiling else (point_count, 0)
        self.origins = [min(i, point_count - self.size) for i in range(0, point_count, self.size)]
        self.shift, self.scale = 0.0, 1.0
        if settings.normalize:
            axis = None if self.is_shared else 0
            self.shift, self.scale = values.mean(axis=axis), values.std(axis=axis)

        reservoir = get_parameters(model).reservoir
        self.input_matrices = reservoir.build_input_matrices(self.size + 2 * self.halo)
        self.bias = reservoir.bias
        self.recurrent_matrices = np.zeros((len(self.bias), settings.size, settings.size))
        for (group, node, slot), weight in np.ndenumerate(reservoir.recurrent_weights):
            start = reservoir.recurrent_starts[group, node // 16, slot]
            self.recurrent_matrices[group, node, (start + node % 16) % settings.size] += weight
        self.readouts = None

    def get_group(self, tile):
        return 0 if self.is_shared else tile

    def extract_window(self, snapshot, origin):
        boundary = self.tiling.boundary if self.tiling else "periodic"
        mode = {"periodic": "wrap", "reflecting": "reflect", "fixed": "constant"}[boundary]
        return np.pad(snapshot, self.halo, mode)[origin : origin + self.size + 2 * self.halo]

    def update_state(self, tile, state, snapshot):
        """Equations 6 and 8: the new state and its features."""
        settings, group = self.settings, self.get_group(tile)
        inputs = self.extract_window(snapshot, self.origins[tile])
        activation = self.recurrent_matrices[group] @ state + self.input_matrices[group] @ inputs
        state = (1 - settings.leak) * state + settings.leak * np.tanh(activation + self.bias[group])
        number = np.arange(1, settings.size + 1)
        squared = {"square-even": number % 2 == 0, "square-odd": number % 2 == 1, "plain": False}
        features = np.where(squared[settings.features], state**2, state)
        return state, np.concatenate([features, inputs, [1]]) if settings.passthrough else features

    def build_regression(self, trajectories, group):
        """R and X of one readout, with a row for each sample."""
        settings, features, targets = self.settings, [], []
        if settings.reflection:
            trajectories = [x for u in trajectories for x in (u, -np.roll(u[:, ::-1], 1, axis=1))]
        for trajectory in trajectories:
            scaled = (trajectory - self.shift) / self.scale
            sampled_steps = range(settings.washout, len(scaled), settings.stride)
            for tile in range(len(self.origins)) if self.is_shared else [group]:
                state = np.zeros(settings.size)
                for step in range(len(scaled) - 1):
                    state, row = self.update_state(tile, state, scaled[step])
                    if step in sampled_steps:
                        features.append(row)
                        targets.append(scaled[step + 1, self.origins[tile] :][: self.size])
        return np.array(features), np.array(targets)

    def fit(self, trajectories):
        """Equation 10."""
        self.readouts = []
        for group in range(len(self.bias)):
            r, x = self.build_regression(trajectories, group)
            gram = r.T @ r + self.settings.ridge * np.eye(r.shape[1])
            self.readouts.append(x.T @ r @ np.linalg.inv(gram))
        return self

    def transfer(self, trajectories, alpha):
        """Equation 12."""
        for group, w in enumerate(self.readouts):
            r, x = self.build_regression(trajectories, group)
            inverse = np.linalg.inv(r.T @ r + alpha * np.eye(r.shape[1]))
            self.readouts[group] = w + (x.T @ r - w @ r.T @ r) @ inverse
        return self

    def forecast(self, history, steps):
        """Equation 7, in closed loop."""
        states = [np.zeros(self.settings.size) for _ in self.origins]
        snapshots = list((history - self.shift) / self.scale)
        for step in range(len(history) + steps - 1):
            prediction = np.empty(history.shape[1])
            # Where the last tile overlaps its neighbor, the neighbor's output takes precedence.
            for tile, origin in reversed(list(enumerate(self.origins))):
                states[tile], features = self.update_state(tile, states[tile], snapshots[step])
                readout = self.readouts[self.get_group(tile)]
                prediction[origin : origin + self.size] = readout @ features
            if self.settings.conserve_mean:
                excess = (prediction * self.scale + self.shift).mean() - history.mean()
                weights = np.ones(len(prediction)) * self.scale
                prediction -= excess * weights / (weights**2).mean()
            if step + 1 >= len(history):
                snapshots.append(prediction)
        return np.array(snapshots[len(history) :]) * self.scale + self.shift
