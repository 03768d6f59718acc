"""The ``assimilate`` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import chaoscast as cc
from chaoscast.cli.options import ModelFile, Output, check_output, drop_none, parse_per_axis
from chaoscast.cli.reader import ForcedReader

Noise = Annotated[
    str | None, Option(help="The sensors' standard deviation; one per variable: 0.5,0.1.")
]
Positions = Annotated[
    str | None,
    Option(help="The sensors' coordinates, such as 0.5,7.25; on several axes 0.5:3,7.25:1."),
]
FilterStateFile = Annotated[Path | None, Option(help="Continue the filter in this file.")]


def read_filter_options(
    observation_noise: str | None, positions: str | None, filter_state: Path | None
) -> dict[str, Any]:
    """Return the library's keywords for the options that ``forecast`` has too."""
    points = parse_per_axis("--positions", positions, lambda x: [*map(float, x.split(":"))])
    return drop_none(
        observation_noise=parse_per_axis("--observation-noise", observation_noise, float),
        positions=[points] if isinstance(points, list) else points,
        filter_state=filter_state and cc.load_filter_state(filter_state),
    )


def assimilate(
    model_file: ModelFile,
    data: Annotated[Path, Argument(help="The observations: a file or a quoted glob.")],
    output: Output,
    reader: ForcedReader,
    std: Annotated[Path | None, Option(help="Write the standard deviation here.")] = None,
    plot: Annotated[Path | None, Option(help="Draw one point's estimate in this figure.")] = None,
    smooth: Annotated[bool, Option(help="Use later rows too.")] = True,
    observation_noise: Noise = None,
    positions: Positions = None,
    members: Annotated[int | None, Option(help="The size of the filter's ensemble.")] = None,
    seed: Annotated[int | None, Option(help="The seed of the filter's draws.")] = None,
    filter_state: FilterStateFile = None,
    save_state: Annotated[Path | None, Option(help="Write the filter's last state here.")] = None,
) -> None:
    """Estimate the complete field from noisy or incomplete observations."""
    inputs = [model_file, data, *reader.input_paths]
    paths = [path.resolve() for path in (output, std, plot, save_state) if path]
    if len(set(paths)) < len(paths):
        raise cc.ChaoscastError("--output, --std, --plot and --save-state must be different files")
    for path in filter(None, (output, std)):
        check_output(path, [*inputs, filter_state], is_data=True)
    for path in filter(None, (plot, save_state)):
        check_output(path, inputs, is_figure=path is plot)
    keywords = read_filter_options(observation_noise, positions, filter_state)
    model, observations = reader.load_model(model_file), reader.read_input(data)
    if isinstance(observations, list):
        raise cc.ChaoscastError(f"{data} holds {len(observations)} records; --output holds one")
    keywords |= drop_none(members=members, seed=seed, smooth=smooth, **reader.forced_keywords)
    deviation = None
    if filter_state or save_state:
        field, deviation, state = model.update_filter(observations, **keywords)
    elif std or plot:
        field, deviation = model.assimilate(observations, uncertainty=True, **keywords)
    else:
        field = model.assimilate(observations, **keywords)
    cc.save_data(field, output)
    if std:
        cc.save_data(deviation, std)
    if save_state:
        state.save(save_state)
    if plot:
        from matplotlib.figure import Figure

        figure = Figure((8, 3.5), layout="constrained")
        is_on_grid = getattr(observations, "shape", ())[1:] == getattr(field, "shape", ())[1:]
        shown = observations if is_on_grid and not positions else None
        layout = {name: x for name, x in reader.keywords.items() if name != "spacing"}
        cc.plot_assimilation(shown, field, deviation, figure.subplots(), **layout)
        cc.save_figure(figure, plot)
    print(f"Wrote {', '.join(str(path) for path in (output, std, plot, save_state) if path)}")
