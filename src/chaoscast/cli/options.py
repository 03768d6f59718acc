"""Options that several commands share, and their parsing and validation."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from chaoscast.errors import ChaoscastError, require_choice

_DATA_HELP = (
    "Files or quoted globs: NetCDF, Zarr, HDF5, NumPy, MATLAB, xlsx, Parquet, or a text table "
    "such as CSV (also gzip)."
)
ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A model file.")]
DataFiles = Annotated[list[Path], Argument(metavar="DATA...", help=_DATA_HELP)]
Output = Annotated[Path, Option("--output", "-o", help="The file to write.")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask scheduler.")]


def drop_none(**options: Any) -> dict[str, Any]:
    """Drop the options that are None, so that the library's defaults apply."""
    return {name: value for name, value in options.items() if value is not None}


def parse_per_axis(option: str, text: str | None, convert: Callable[[str], Any]) -> Any:
    """Parse comma-separated values into a tuple, or a single value into a scalar."""
    try:
        values = tuple(convert(token.strip()) for token in text.split(",")) if text else (None,)
    except ValueError:
        raise ChaoscastError(f"{option} must be comma-separated numbers, not {text!r}") from None
    return values[0] if len(values) == 1 else values


def expand_globs(patterns: Iterable[Path]) -> list[Path]:
    """Replace each glob by its sorted matches. An existing or unmatched path is literal."""
    from chaoscast.io.data_files import expand_glob

    return [Path(match) for pattern in patterns for match in expand_glob(str(pattern))]


def flatten_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap ``command`` so that Typer sees the fields of its dataclass parameters as options."""
    groups: dict[str, Any] = {}
    parameters = []
    for name, parameter in inspect.signature(command).parameters.items():
        members: Iterable[inspect.Parameter] = [parameter]
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            members = inspect.signature(groups[name]).parameters.values()
        parameters += [member.replace(kind=member.KEYWORD_ONLY) for member in members]

    @wraps(command)
    def run_command(**options: Any) -> None:
        for name, group in groups.items():
            options[name] = group(*(options.pop(field.name) for field in fields(group)))
        command(**options)

    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {option.name: option.annotation for option in parameters}
    return run_command


@dataclass(frozen=True)
class ExecutionOptions:
    """The options that select a Dask cluster or a device."""

    scheduler: Scheduler = None
    device: Annotated[str | None, Option(help="cpu, or cuda for a GPU.")] = None

    @contextmanager
    def open_backend(self) -> Iterator[dict[str, Any]]:
        """Yield the library's ``client`` and ``device``, and close the client on exit."""
        with nullcontext() if self.scheduler is None else _connect_client(self.scheduler) as client:
            yield drop_none(client=client, device=self.device)


def _connect_client(address: str) -> Any:
    try:
        from distributed import Client, comm

        comm.get_address_host_port(address)  # a Client that fails to parse this cannot be closed
        return Client(address, set_as_default=False)
    except ImportError as error:
        raise ChaoscastError("--scheduler needs Dask: install the dask extra") from error
    except (OSError, ValueError) as error:
        raise ChaoscastError(f"cannot reach a Dask scheduler at {address}: {error}") from error


def check_output(
    output: Path, inputs: Iterable[Path | None], is_data: bool = False, is_figure: bool = False
) -> None:
    """Raise before any computation if ``output`` is unwritable or would overwrite an input."""
    from chaoscast.io import atomic, data_writing

    target = atomic.require_writable(output)
    if is_data:
        data_writing.get_output_format(output)
    if is_figure:
        require_choice("the extension of --output", output.suffix.lower(), (".png", ".pdf", ".svg"))
    for path in filter(Path.exists, expand_globs(filter(None, inputs))):
        is_inside_store = path.suffix.lower() == ".zarr" and path.resolve() in target.parents
        if is_inside_store or (target.exists() and target.samefile(path)):
            raise ChaoscastError(f"--output {output} is also an input; choose another path")
