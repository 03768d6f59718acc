"""Option groups that read a command's data, forcing and physics files."""

import runpy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import chaoscast as cc
from chaoscast.cli.options import drop_none, expand_globs, parse_per_axis

_FORCING_HELP = (
    "A number, a data file or a quoted glob; or one per trajectory, comma-separated. For several "
    "forcings, repeat it as NAME=VALUE."
)
_PHYSICS_HELP = "A hybrid model's step function, as FILE.py:NAME. That file is executed."


def _make_option(help_text: str) -> Any:
    return Option(help=help_text, rich_help_panel="Reading data")


def _parse_forcing_value(text: str) -> float | Path:
    try:
        return float(text)
    except ValueError:
        return Path(text)


@dataclass(frozen=True)
class Reader:
    """The options that select and label the data in a file."""

    variable: Annotated[list[str] | None, _make_option("A variable or column; repeatable.")] = None
    time_axis: Annotated[str | None, _make_option("The time axis: a name or an index.")] = None
    dims: Annotated[str | None, _make_option("Axis names, such as trajectory,time,x.")] = None
    dt: Annotated[float | None, _make_option("The time step; resamples uneven times.")] = None
    spacing: Annotated[str | None, _make_option("The grid spacing; per axis: 0.5,0.25.")] = None

    @property
    def keywords(self) -> dict[str, Any]:
        """The library's ``dims``, ``dt`` and ``spacing``."""
        dims = self.dims and [name.strip() for name in self.dims.split(",")]
        return drop_none(
            dims=dims, dt=self.dt, spacing=parse_per_axis("--spacing", self.spacing, float)
        )

    def read_files(self, patterns: Sequence[Path], allow_nan: bool = False) -> list[Any]:
        """Open, join and validate the files, and print how each result was interpreted."""
        from chaoscast.data import description, reading
        from chaoscast.io.data_files import join_consecutive

        paths, dims = expand_globs(patterns), self.keywords.get("dims")
        items = [
            cc.open_data(path, self.variable, time_axis=self.time_axis, dims=dims) for path in paths
        ]
        names = list(map(str, paths))
        if not self._has_forcing_per_file(len(paths)):
            items = join_consecutive(items)
        if len(items) < len(paths):
            summary = f"{len(paths)} files ({paths[0]} to {paths[-1]})"
            suffixes = [f", trajectory {index}" for index in range(len(items))]
            names = [summary + suffix for suffix in suffixes] if len(items) > 1 else [summary]
        for name, item in zip(names, items, strict=True):
            dataset = reading.read_dataset(
                item, **self.keywords, name=name, allow_nan=allow_nan, tail=1
            )
            print(f"Read {name}: {description.describe_dataset(dataset)}")
        return items

    def read_input(self, pattern: Path, allow_nan: bool = False) -> Any:
        """Like ``read`` for one file or glob, but return a single result without a list."""
        items = self.read_files([pattern], allow_nan)
        return items[0] if len(items) == 1 else items

    def _has_forcing_per_file(self, file_count: int) -> bool:
        return False


@dataclass(frozen=True)
class ForcedReader(Reader):
    """``Reader`` with the options for a model's forcing and physics."""

    forcing: Annotated[list[str] | None, _make_option(_FORCING_HELP)] = None
    physics: Annotated[str | None, Option(help=_PHYSICS_HELP)] = None

    def load_physics(self) -> Any:
        """Execute the file that --physics names and return its function, or None."""
        if self.physics is None:
            return None
        path, _, name = self.physics.rpartition(":")
        if not Path(path).is_file():
            raise cc.ChaoscastError(f"--physics must be FILE.py:NAME; {path or name} is not a file")
        if not callable(function := runpy.run_path(path).get(name)):
            raise cc.ChaoscastError(f"{path} has no function {name!r}")
        return function

    def load_model(self, path: Path) -> cc.Model:
        """Load a model with the function from --physics."""
        return cc.load(path, self.load_physics())

    def _parse_forcing(self) -> dict[str, list[float | Path]]:
        forcing = {}
        for name, _, values in (text.rpartition("=") for text in self.forcing or ()):
            if (name := name or "forcing") in forcing:
                raise cc.ChaoscastError(f"--forcing repeats the name {name!r}; use NAME=VALUE")
            forcing[name] = list(map(_parse_forcing_value, values.split(",")))
        return forcing

    @property
    def input_paths(self) -> list[Path]:
        """The paths in --forcing and --physics."""
        values = [value for values in self._parse_forcing().values() for value in values]
        paths = [value for value in values if isinstance(value, Path)]
        return paths + ([Path(self.physics.rpartition(":")[0])] if self.physics else [])

    @cached_property
    def _forcing_values(self) -> dict[str, list[Any]]:
        """For each name, one value for all trajectories or one value per trajectory."""
        from chaoscast.io.data_files import join_consecutive, open_forcing

        def open_value(value: float | Path) -> list[Any]:
            if isinstance(value, Path):
                return join_consecutive([open_forcing(path) for path in expand_globs([value])])
            return [value]

        return {
            name: [item for value in values for item in open_value(value)]
            for name, values in self._parse_forcing().items()
        }

    @property
    def forced_keywords(self) -> dict[str, Any]:
        """``keywords`` and the library's ``forcing``."""
        items = self._forcing_values.items()
        forcing = {name: values if len(values) > 1 else values[0] for name, values in items}
        return self.keywords | drop_none(forcing=forcing or None)

    def select_forcing(self, index: int, file_count: int) -> dict[str, Any] | None:
        """Return the forcing of file ``index``."""
        forcing = {}
        for name, values in self._forcing_values.items():
            if len(values) not in (1, file_count):
                raise cc.ChaoscastError(
                    f"--forcing has {len(values)} values; expected 1 or {file_count}, one per file"
                )
            forcing[name] = values[index % len(values)]
        return forcing or None

    def _has_forcing_per_file(self, file_count: int) -> bool:
        return any(len(values) >= file_count for values in self._forcing_values.values())
