"""Detecting a change of regime from one-step errors."""

import math
from collections import deque

import numpy as np

_WINDOW_SIZE, _UPDATE_INTERVAL = 1000, 50
_MIN_CONSECUTIVE_OUTLIERS = 5
_MIN_LOG_INCREASE, _MAX_LOG_MARGIN = math.log(1.3), math.log(8)
_INITIAL_LOG_MARGIN = math.log(100)


class ChangeDetector:
    """Reports a change when five consecutive errors lie far above the recent ones.

    Chaos has bursts, so the threshold follows the errors' own upper tail, with a wider margin
    while few have been seen. Before then it follows ``expected_error``, if that is known.
    """

    def __init__(self, expected_error: float | None) -> None:
        self._recent, self._outlier_count, self._count = deque[float](maxlen=_WINDOW_SIZE), 0, 0
        self._threshold = math.log(expected_error or math.inf) + _INITIAL_LOG_MARGIN

    def detect_change(self, log_error: float) -> bool:
        self._outlier_count = self._outlier_count + 1 if log_error > self._threshold else 0
        if not self._outlier_count:
            self._recent.append(log_error)
            self._count += 1
            if self._count % _UPDATE_INTERVAL == 0:
                median, tail = np.quantile(self._recent, [0.5, 0.99])
                margin = min(1.5 * (tail - median), _MAX_LOG_MARGIN) * (1 + 100 / len(self._recent))
                self._threshold = max(tail + margin, median + _MIN_LOG_INCREASE)
        return self._outlier_count >= _MIN_CONSECUTIVE_OUTLIERS
