"""Setting data aside for validation."""

from typing import Any

import numpy as np

from chaoscast.data.dataset import Dataset
from chaoscast.data.forced_trajectory import replace_values
from chaoscast.diagnostics.data_statistics import sample_segments

_HELD_OUT_FRACTION = 0.2
_MIN_TAIL_LENGTH = 200
_EXCERPT_VALUES, _MIN_EXCERPT_ROWS = 2**25, 160


def select_excerpt(dataset: Dataset) -> Dataset:
    """Of very long data, evenly spaced segments in memory, which are enough for a search."""
    if sum(dataset.lengths) * dataset.point_count <= 2 * _EXCERPT_VALUES:
        return dataset
    row_count = max(_MIN_EXCERPT_ROWS, _EXCERPT_VALUES // dataset.point_count)
    segments = sample_segments(dataset, row_count, 4)
    return dataset.replace_trajectories([replace_values(x, np.asarray(x)) for x in segments])


def split_dataset(dataset: Dataset, history_length: int) -> tuple[Dataset, Dataset]:
    """Training and validation data. The second begins with a history from the first.

    The ends of the trajectories are held out, or whole trajectories if they are many and short.
    """
    trajectories = sorted(dataset.trajectories, key=len, reverse=True)
    if len(trajectories) >= 5 and _HELD_OUT_FRACTION * len(trajectories[0]) < _MIN_TAIL_LENGTH:
        training = [x for index, x in enumerate(trajectories) if index % 5 != 1]
        validation = trajectories[1::5]
    else:
        cuts = [(x, len(x) - int(_HELD_OUT_FRACTION * len(x))) for x in trajectories]
        training = [x[:cut] for x, cut in cuts]
        validation = [x[max(0, cut - history_length) :] for x, cut in cuts]
    return dataset.replace_trajectories(training), dataset.replace_trajectories(validation)


def split_both_ends(dataset: Dataset, max_rows: int) -> tuple[Dataset, list[Any]]:
    """The middle of the data, and the segments of up to ``max_rows`` before and after it."""
    middle, ends = list(dataset.trajectories), []
    for is_start in (True, False):
        remaining = min(max_rows, int(0.15 * sum(dataset.lengths)))
        while remaining > 0:
            rows = middle.pop(0 if is_start else -1)
            ends.append(rows[:remaining] if is_start else rows[-remaining:])
            if len(rows) > remaining:
                middle = [rows[remaining:], *middle] if is_start else [*middle, rows[:-remaining]]
            remaining -= len(rows)
    return dataset.replace_trajectories(middle), ends
