"""The fit command. Its options derive from the declarations of the settings."""

from dataclasses import dataclass, make_dataclass
from typing import Annotated, Any

from typer import Option

import chaoscast as cc
from chaoscast.cli import options
from chaoscast.cli.options import DataFiles, Output, drop_none, parse_per_axis
from chaoscast.cli.reader import ForcedReader
from chaoscast.errors import ChaoscastError, require_choice
from chaoscast.models.settings import DECLARATIONS


def _create_option(description: str) -> Any:
    return Option(help=description, rich_help_panel="Settings (chosen from the data when left out)")


SettingOptions: Any = make_dataclass(
    "SettingOptions",
    [
        (entry.name, Annotated[entry.value_type | None, _create_option(entry.description)], None)
        for entry in DECLARATIONS
        if entry.name not in ("tiling", "periods", "component_count")
    ],
)


@dataclass(frozen=True)
class TextOptions:
    """The settings that an option of one type cannot express."""

    periods: Annotated[str | None, _create_option("Cycles to remove, such as 1,7; 0 for none.")] = (
        None
    )
    component_count: Annotated[int | None, _create_option("Leading components; 0 for none.")] = None
    tiling: Annotated[str | None, _create_option("single, or shared or separate tiles.")] = None
    tile_size: Annotated[str | None, _create_option("Points that a tile predicts: 8 or 4,8.")] = (
        None
    )
    halo: Annotated[str | None, _create_option("Points that it reads on each side.")] = None
    boundary: Annotated[str | None, _create_option("periodic, reflecting or fixed.")] = None

    def parse_settings(self) -> dict[str, Any]:
        values = drop_none(
            periods=parse_per_axis("--periods", self.periods, float),
            component_count=self.component_count,
        )
        return {name: value or False for name, value in values.items()} | {
            "tiling": self._build_tiling()
        }

    def _build_tiling(self) -> Any:
        values = drop_none(
            size=parse_per_axis("--tile-size", self.tile_size, int),
            halo=parse_per_axis("--halo", self.halo, int),
            boundary=parse_per_axis("--boundary", self.boundary, str),
        )
        if self.tiling is None:
            return cc.Tiling(**values) if values else None
        if require_choice("--tiling", self.tiling, ("single", "shared", "separate")) != "single":
            return cc.Tiling(**values, shared=self.tiling == "shared")
        if values:
            raise ChaoscastError("--tiling single takes no --tile-size, --halo or --boundary")
        return "single"


def fit(
    data: DataFiles,
    output: Output,
    *,
    settings: SettingOptions,
    text: TextOptions,
    reader: ForcedReader,
    execution: options.ExecutionOptions,
) -> None:
    """Train a model. Each file holds one trajectory or several."""
    esn = cc.ESN(**vars(settings), **text.parse_settings())
    options.check_output(output, [*data, *reader.input_paths])
    with execution.open_backend() as backend:
        model = esn.fit(
            reader.read_files(data),
            physics=reader.load_physics(),
            **reader.forced_keywords,
            **backend,
        )
    model.save(output)
    print(model.describe(), f"Wrote {output}", sep="\n")
