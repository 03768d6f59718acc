"""Removal of the CF attributes that would be stale or dangling on a forecast."""

from collections.abc import Collection
from typing import Any

_RANGE_ATTRIBUTES = {
    *("valid_range", "valid_min", "valid_max", "actual_range", "unpacked_valid_range"),
    *("time_coverage_start", "time_coverage_end", "time_coverage_duration"),
}
_REFERENCE_ATTRIBUTES = {
    *("bounds", "climatology", "grid_mapping", "cell_measures", "ancillary_variables"),
    *("coordinates", "formula_terms"),
}


def filter_attributes(attrs: dict[Any, Any], variable_names: Collection[Any]) -> dict[Any, Any]:
    """Drop the ranges of the input, and references to anything but ``variable_names``."""

    def is_dangling(key: str) -> bool:
        # A word with a colon is a role, as in "area: cell_area", except in a grid_mapping.
        words = str(attrs[key]).replace(":", " " if key == "grid_mapping" else ": ").split()
        return any(word not in variable_names and not word.endswith(":") for word in words)

    return {
        key: value
        for key, value in attrs.items()
        if key not in _RANGE_ATTRIBUTES and not (key in _REFERENCE_ATTRIBUTES and is_dangling(key))
    }
