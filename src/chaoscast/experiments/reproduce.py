"""Running the papers' experiments, and writing their tables, figures and HTML report."""

import csv
import io
import json
import math
import time
from collections.abc import Callable, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import chaoscast as cc
from chaoscast.errors import require_choice
from chaoscast.experiments import parallel_paper
from chaoscast.experiments.results import Plot, Table
from chaoscast.experiments.runner import ExperimentRunner
from chaoscast.experiments.transfer_paper import attractors, claims, jumps, orbits
from chaoscast.io.atomic import PathLike, write_text
from chaoscast.plotting.page import get_template_environment

PAPERS = {
    "transfer": {
        "exponents": attractors.measure_exponents,
        "as-printed": attractors.compare_training_noise,
        "lengths": attractors.compare_lengths,
        "length-jump": jumps.transfer_length,
        "ergodicity": jumps.check_ergodicity,
        "single-orbits": orbits.forecast_orbits,
        "dispersions": attractors.compare_dispersions,
        "dispersion-jump": jumps.transfer_dispersion,
        "synchronisation": claims.measure_synchronization,
        "alpha-scan": claims.scan_alpha,
        "weight-scan": claims.scan_weights,
        "directions": claims.compare_directions,
    },
    "parallel": {
        "tutorial": parallel_paper.run_tutorial,
        "single-reservoir": parallel_paper.run_single_reservoir,
        "cluster-run": parallel_paper.run_large_domain,
        "tile-counts": parallel_paper.compare_tile_counts,
        "domain-sizes": parallel_paper.compare_domain_sizes,
    },
}
EXPERIMENTS = PAPERS["transfer"] | PAPERS["parallel"]


def list_experiments() -> str:
    """Return each paper's name, followed by the names and summaries of its experiments."""
    lines = []
    for paper, experiments in PAPERS.items():
        lines += [paper, *(f"  {name:<18}{EXPERIMENTS[name].__doc__}" for name in experiments)]
    return "\n".join(lines)


def run_experiments(
    names: Sequence[str] = (),
    output_directory: PathLike | None = None,
    *,
    quick: bool = False,
    log_message: Callable[[str], None] = print,
) -> Path:
    """Run the named experiments or papers, by default all, and return the report's path.

    Completed tasks are cached in ``output_directory`` and are not recomputed.
    """
    for name in names:
        require_choice("the experiment", name, PAPERS | EXPERIMENTS)
    selected = dict.fromkeys(key for name in names or PAPERS for key in PAPERS.get(name, [name]))
    directory = Path(output_directory or ("reproduction-quick" if quick else "reproduction"))
    runner = ExperimentRunner(_create_cache_directory(directory, quick), quick, log_message)
    for index, name in enumerate(selected, 1):
        log_message(f"[{index}/{len(selected)}] {name}: {EXPERIMENTS[name].__doc__}")
        start_time = time.perf_counter()
        section = [_save_result(result, directory, quick) for result in EXPERIMENTS[name](runner)]
        for table in (entry for entry in section if "verdict" in entry):
            log_message(f"  {table['title']}. {table['verdict']}")
        log_message(f"  took {time.perf_counter() - start_time:.0f} s")
        write_text(runner.cache_directory / f"{name}.section", json.dumps(section))
        _write_report(directory / "index.html", runner)
    return directory / "index.html"


def _create_cache_directory(directory: Path, quick: bool) -> Path:
    """Raise unless ``directory`` is new, empty, or contains results of the same mode."""
    cache_directory = directory / ("quick-cache" if quick else "cache")
    if directory.exists() and not cache_directory.exists():
        if (directory / ("cache" if quick else "quick-cache")).exists():
            raise cc.ChaoscastError(f"{directory} has results of another size; use a new directory")
        if not directory.is_dir() or any(directory.iterdir()):
            raise cc.ChaoscastError(f"{directory} has other files; use a new or empty directory")
    cache_directory.mkdir(parents=True, exist_ok=True)
    return cache_directory


def _format_cell(cell: Any, digits: int) -> str:
    if isinstance(cell, str | Integral):
        return str(cell)
    if cell is None or math.isnan(cell):
        return ""
    return f"{cell:.0f}" if abs(cell) >= 10**digits else f"{cell:.{digits}g}"


def _save_result(result: Table | Plot, directory: Path, quick: bool) -> dict[str, Any]:
    """Write the result's PNG or CSV file, and return its entry in the report."""
    if isinstance(result, Plot):
        cc.save_figure(result.figure, directory / f"{result.name}.png")
        return {"file": f"{result.name}.png", "caption": result.caption}
    buffer, rows = io.StringIO(), [[_format_cell(cell, 6) for cell in row] for row in result.rows]
    csv.writer(buffer, lineterminator="\n").writerows([result.header, *rows])
    write_text(directory / f"{result.name}.csv", buffer.getvalue())
    rows = [[_format_cell(cell, 3) for cell in row] for row in result.rows]
    verdict = "No verdict at quick sizes." if quick else result.verdict
    return result._asdict() | {"file": f"{result.name}.csv", "rows": rows, "verdict": verdict}


def _write_report(path: Path, runner: ExperimentRunner) -> None:
    """Include every experiment in the cache, also those of earlier invocations."""
    files = runner.cache_directory.glob("*.section")
    sections = {file.stem: json.loads(file.read_text(encoding="utf-8")) for file in files}
    context = {"papers": PAPERS, "sections": sections, "quick": runner.quick}
    template = get_template_environment().get_template("reproduction.html")
    write_text(path, template.render(context, version=cc.__version__))
