"""A one-line summary of how some data was read."""

from chaoscast.data import calendar
from chaoscast.data.dataset import Dataset
from chaoscast.data.time_axis import format_label
from chaoscast.errors import sanitize_text


def describe_dataset(dataset: Dataset) -> str:
    """Summarize the variables, axes, times, gaps and masked points."""
    metadata, columns = dataset.metadata[0], dataset.axis_labels.columns
    dims = metadata.dims[1:] if metadata.variable_attrs else metadata.dims
    parts = [", ".join(f"{dim} {metadata.sizes[dim]}" for dim in dims)]
    if len(columns) > 1:
        parts.append(", ".join(columns[:12]) + ", ..." * (len(columns) > 12))
    elif metadata.name is not None:
        units = metadata.labels.attrs.get("units")
        parts.append(f"{metadata.name}" + (f" in {units}" if units else ""))
    if axis := metadata.time_axis:
        first, last = map(format_label, axis.build_index()[[0, -1]])
        parts.append(f"{metadata.time_dim} from {first} to {last}")
    if axis and axis.skips_weekends:
        parts.append("weekdays only")
    elif dataset.dt and (months := calendar.count_months(dataset.dt)):
        parts.append(f"every {months} months" if months > 1 else "monthly")
    elif dataset.dt:
        parts.append(f"dt {dataset.dt:g}" + " days" * (dataset.time_units == "days"))
    if rows := sorted({origin.first_row for origin in dataset.origins} - {0}):
        listing = ", ".join(map(str, rows[:6])) + ", ..." * (len(rows) > 6)
        parts.append(f"split at gaps before row {listing}")
    if dataset.grid.mask:
        parts.append(f"{dataset.grid.is_masked.sum()} of {dataset.point_count} points masked")
    parts += [f"the last {dim} repeats the first" for dim in metadata.closed_dims]
    return sanitize_text("; ".join(parts))
