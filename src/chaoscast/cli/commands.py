"""The commands. An omitted option takes the library's default."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer, echo

import chaoscast as cc
from chaoscast.cli import assimilate, options
from chaoscast.cli.fit import fit
from chaoscast.cli.options import (
    DataFiles,
    ExecutionOptions,
    ModelFile,
    Output,
    check_output,
    drop_none,
)
from chaoscast.cli.reader import ForcedReader, Reader
from chaoscast.errors import require_choice

Alpha = Annotated[float | None, Option(help="The penalty on changing the readout.")]
Definition = Annotated[str | None, Option(help="The error metric: rmse, tutorial or relative-l2.")]
Exponent = Annotated[float | None, Option(help="Report valid times in Lyapunov times.")]
_SYSTEMS = {
    "ks": "KS",
    "lorenz96": "Lorenz96",
    "lorenz63": "Lorenz63",
    "ginzburg-landau": "GinzburgLandau",
    "kolmogorov": "Kolmogorov",
}

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _register_command(function: Callable[..., None]) -> None:
    app.command(function.__name__.removeprefix("run_"))(options.flatten_option_groups(function))


@app.callback(invoke_without_command=True)
def _print_version(
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    """Learn a fast emulator of a chaotic field, forecast with it, and adapt it."""
    if version:
        print(cc.__version__)
        raise Exit


@_register_command
def run_demo(output: Output = Path("chaoscast-demo.png")) -> None:
    """Learn Kuramoto-Sivashinsky chaos, transfer to a new regime, and plot the result."""
    from chaoscast.experiments import demo

    check_output(output, [], is_figure=True)
    demo.run_demo(output)


@_register_command
def run_simulate(
    output: Output,
    steps: Annotated[int, Option(help="Samples per trajectory.")],
    system: Annotated[str, Option(help=f"One of {', '.join(_SYSTEMS)}.")] = "ks",
    dt: Annotated[float | None, Option(help="The time between samples.")] = None,
    trajectories: Annotated[int | None, Option(help="The number of trajectories.")] = None,
    length: Annotated[float | None, Option(help="The length of the domain.")] = None,
    points: Annotated[int | None, Option(help="The number of grid points.")] = None,
    side: Annotated[int | None, Option(help="2-D systems: points per axis.")] = None,
    reynolds: Annotated[float | None, Option(help="Kolmogorov: 1 / viscosity.")] = None,
    drag: Annotated[float | None, Option(help="Kolmogorov: the linear drag.")] = None,
    forcing_wavenumber: Annotated[int | None, Option(help="Kolmogorov: n in sin(n y).")] = None,
    dispersion: Annotated[float | None, Option(help="γ, the coefficient of u_xxx.")] = None,
    scheme: Annotated[str | None, Option(help="etdrk4 or finite-difference.")] = None,
    forcing: Annotated[float | None, Option(help="KS: cosine amplitude. Lorenz-96: F.")] = None,
    forcing_wavelength: Annotated[float | None, Option(help="The cosine's wavelength.")] = None,
    initial: Annotated[str | None, Option(help="two-cosines, or a data file to continue.")] = None,
    substeps: Annotated[int | None, Option(help="Integration steps per sample.")] = None,
    seed: Annotated[int | None, Option(help="The seed of the initial states.")] = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Integrate an equation and write the trajectories."""
    initial_file = Path(initial) if initial and Path(initial).suffix else None
    check_output(output, [initial_file], is_data=True)
    system_class = getattr(cc, _SYSTEMS[require_choice("--system", system, _SYSTEMS)])
    parameters = drop_none(length=length, points=points, dispersion=dispersion, scheme=scheme)
    parameters |= drop_none(side=side, forcing=forcing, forcing_wavelength=forcing_wavelength)
    parameters |= drop_none(reynolds=reynolds, drag=drag, forcing_wavenumber=forcing_wavenumber)
    if invalid := set(parameters) - {field.name for field in dataclasses.fields(system_class)}:
        raise cc.ChaoscastError(f"{system} has no {' or '.join(sorted(invalid))}")
    state: Any = initial
    if initial_file:
        state = cc.open_data(initial_file, time_axis=0 if initial_file.suffix == ".npy" else None)
        if not hasattr(state, "dims") and getattr(state, "ndim", 0) > 1 and state.size:
            state = state[..., -1, :]
    keywords = drop_none(
        dt=dt, trajectories=trajectories, initial=state, substeps=substeps, seed=seed
    )
    with ExecutionOptions(scheduler).open_backend() as execution_keywords:
        data = system_class(**parameters).simulate(steps, **keywords, **execution_keywords)
    cc.save_data(data, output)
    print(f"Wrote {output}: {', '.join(f'{dim} {size}' for dim, size in data.sizes.items())}")


_register_command(fit)
_register_command(assimilate.assimilate)


@_register_command
def run_forecast(
    model_file: ModelFile,
    history: Annotated[Path, Option(help="The data that the forecast continues.")],
    steps: Annotated[int, Option(help="Samples to forecast.")],
    output: Output,
    cold_start: Annotated[bool, Option("--cold-start", help="Accept a short history.")] = False,
    check_spacing: Annotated[bool, Option(help="Require the model's grid spacing.")] = True,
    members: Annotated[int | None, Option(help="The ensemble size.")] = None,
    seed: Annotated[int | None, Option(help="The seed of the ensemble's noise.")] = None,
    observation_noise: assimilate.Noise = None,
    positions: assimilate.Positions = None,
    filter_state: assimilate.FilterStateFile = None,
    *,
    reader: ForcedReader,
    execution: ExecutionOptions,
) -> None:
    """Stream a forecast to a file. The exit status is 3 if a member diverged."""
    check_output(output, [model_file, history, filter_state, *reader.input_paths], is_data=True)
    model, data = reader.load_model(model_file), reader.read_input(history)
    keywords = drop_none(
        members=members, seed=seed, cold_start=cold_start, **reader.forced_keywords
    )
    keywords["check_spacing"] = check_spacing
    keywords |= assimilate.read_filter_options(observation_noise, positions, filter_state)
    with execution.open_backend() as execution_keywords:
        state = model.forecast_to_file(data, steps, output, **keywords, **execution_keywords)
    print(f"Wrote {output}: {steps} steps")
    raise Exit(3 if state.diverged else 0)


@_register_command
def run_transfer(
    model_file: ModelFile,
    data: DataFiles,
    output: Output,
    reader: ForcedReader,
    execution: ExecutionOptions,
    alpha: Alpha = None,
) -> None:
    """Adapt a model to data from a new regime."""
    check_output(output, [model_file, *data, *reader.input_paths])
    model = reader.load_model(model_file)
    with execution.open_backend() as keywords:
        model = model.transfer(reader.read_files(data), alpha, **reader.forced_keywords, **keywords)
    model.save(output)
    print(model.describe(), f"Wrote {output}", sep="\n")


@_register_command
def run_track(
    model_file: ModelFile,
    data: DataFiles,
    output: Output,
    reader: ForcedReader,
    forgetting: Annotated[float | None, Option(help="The decay time, in samples.")] = None,
    alpha: Alpha = None,
) -> None:
    """Adapt a model online to the files as one stream, and report regime changes."""
    check_output(output, [model_file, *data, *reader.input_paths])
    tracker = reader.load_model(model_file).online(forgetting, alpha)
    for index, path in enumerate(paths := options.expand_globs(data)):
        first_row, forcing = len(tracker.errors), reader.select_forcing(index, len(paths))
        tracker.update(reader.read_input(path), forcing, **reader.keywords)
        for row in (row for row in tracker.changes if row >= first_row):
            print(f"The regime changed by row {row - first_row} of {path}.")
    if len(coefficients := tracker.coefficients) > 1:
        print(
            "The tendency's coefficients, by row of the stream:",
            coefficients.T.to_string(),
            sep="\n",
        )
    tracker.model.save(output)
    print(f"Wrote {output}, after {len(tracker.errors)} rows and {len(tracker.changes)} changes")


@_register_command
def run_curve(
    model_file: ModelFile,
    data: DataFiles,
    reader: ForcedReader,
    output: Annotated[Path | None, Option("--output", "-o", help="A figure to write.")] = None,
    amounts: Annotated[str | None, Option(help="Snapshot counts, such as 50,200,800.")] = None,
    steps: Annotated[int | None, Option(help="The length of each forecast.")] = None,
    definition: Definition = None,
    lyapunov_exponent: Exponent = None,
) -> None:
    """Show how much new data a transfer needs."""
    from matplotlib.figure import Figure

    if output:
        check_output(output, [model_file, *data, *reader.input_paths], is_figure=True)
    counts = options.parse_per_axis("--amounts", amounts, int)
    counts = [counts] if isinstance(counts, int) else counts
    keywords = drop_none(steps=steps, definition=definition, lyapunov_exponent=lyapunov_exponent)
    model = reader.load_model(model_file)
    curve = model.transfer_curve(
        reader.read_files(data), counts, **keywords, **reader.forced_keywords
    )
    print(curve)
    if output:
        figure = Figure((6, 4), layout="constrained")
        cc.plot_transfer_curve(curve, figure.subplots())
        cc.save_figure(figure, output)
        print(f"Wrote {output}")


@_register_command
def run_compare(
    truth: Annotated[Path, Argument(help="The reference data.")],
    forecast: Annotated[Path, Argument(help="The data to evaluate, from any model.")],
    reader: Reader,
    output: Annotated[
        list[Path] | None, Option("--output", "-o", help="An .html or .json file; repeatable.")
    ] = None,
    definition: Definition = None,
    threshold: Annotated[float | None, Option(help="The error that ends the valid time.")] = None,
    lyapunov_exponent: Exponent = None,
) -> None:
    """Compare two data sets: the valid time, and each statistic with its noise floor."""
    from chaoscast.plotting.comparison import get_report_format

    for path in output or []:
        check_output(path, [truth, forecast])
        get_report_format(path)
    expected, predicted = reader.read_input(truth), reader.read_input(forecast, allow_nan=True)
    metric = drop_none(
        definition=definition, threshold=threshold, lyapunov_exponent=lyapunov_exponent
    )
    names = truth.name, forecast.name
    comparison = cc.compare(expected, predicted, names=names, **metric, **reader.keywords)
    print(comparison)
    for path in output or []:
        comparison.save(path)
        print(f"Wrote {path}")


@_register_command
def run_info(model_file: ModelFile) -> None:
    """Show a model's settings, which of them were chosen, and their validation scores."""
    print(cc.load(model_file).describe())


@_register_command
def run_reproduce(
    names: Annotated[list[str] | None, Argument(help="Experiments or papers; default all.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="The output directory.")] = None,
    quick: Annotated[bool, Option("--quick", help="A smoke test at small sizes.")] = False,
    list_only: Annotated[bool, Option("--list", help="List the experiments.")] = False,
) -> None:
    """Run the papers' experiments. After an interruption, it resumes from its cache."""
    from chaoscast.experiments.reproduce import list_experiments, run_experiments

    if list_only:
        return print(list_experiments())
    print(f"Wrote {run_experiments(names or (), output, quick=quick, log_message=echo)}")
