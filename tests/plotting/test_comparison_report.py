"""`compare` and its text, JSON and HTML output."""

import json
from html.parser import HTMLParser

import numpy as np
import pytest
import xarray as xr

import chaoscast as cc

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


MARKUP_LABEL = '<script>alert(1)</script>"><img src=x onerror=alert(1)>{{7*7}}$\\frac{$\x1b[2J'


class PageParser(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href", "onerror")]

    def handle_data(self, data):
        self.text += data


def create_chebyshev_data(row_count=400):
    values = np.random.default_rng(0).normal(size=(row_count, 32))
    return xr.DataArray(values, {"x": -np.cos(np.linspace(0, np.pi, 32))}, ("time", "x"))


def get_verdicts(comparison):
    return {row.name.split(",")[0]: row.verdict for row in comparison.sections[0].rows}


def test_noise_floor_has_five_percent_false_positive_rate():
    trajectories = cc.Lorenz96(12).simulate(3000, 0.1, trajectories=80, substeps=4).values
    comparisons = [
        cc.compare(a, b[:1500]) for a, b in zip(trajectories[::2], trajectories[1::2], strict=True)
    ]
    result = [
        row.verdict for c in comparisons for row in c.sections[0].rows if row.verdict != "unknown"
    ]
    print(len(result), result.count("matches"), result.count("differs"))
    assert 0.9 < result.count("matches") / len(result) < 0.99
    assert result.count("differs") / len(result) < 0.02


def test_only_perturbed_statistics_differ(ks):
    assert "differs" not in get_verdicts(cc.compare(ks[:2], ks[2:])).values()
    amplified = get_verdicts(cc.compare(ks[:2], 1.1 * ks[2:]))
    assert (amplified["std"], amplified["total energy"], amplified["spectrum error"]) == (
        "differs",
    ) * 3
    assert (amplified["kurtosis"], amplified["correlation time"]) == ("matches",) * 2
    subsampled = get_verdicts(cc.compare(ks.values[0], ks.values[2, ::2]))
    assert (subsampled["correlation time"], subsampled["std"]) == ("differs", "matches")


def test_json_report_contains_valid_times_and_spectra(ks, shared_model, tmp_path):
    forecast = shared_model.forecast(ks[2:, :50], 5000)
    comparison = cc.compare(ks[2:], forecast, lyapunov_exponent=0.05)
    expected = cc.valid_time(ks[2:], forecast, lyapunov_exponent=0.05)
    np.testing.assert_array_equal(comparison.valid_times, expected)
    comparison.save(tmp_path / "report.json")
    saved = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert saved["valid_time"]["values"] == list(expected)
    np.testing.assert_allclose(
        saved["sections"][0]["spectra"][1]["energy"], cc.power_spectrum(forecast).energy
    )
    assert "No valid time" in repr(cc.compare(ks[0, :500], forecast[0, 1000:]))


@pytest.mark.parametrize(
    ("start", "value", "verdict"),
    [
        (2000, np.nan, "diverged"),
        (0, np.nan, "diverged"),
        (2000, 0.0, "dies out"),
        (0, 0.0, "dies out"),
    ],
)
def test_verdict_reports_divergence_and_decay(ks, tmp_path, start, value, verdict):
    forecast = ks[1].copy()
    forecast[start:] = value
    comparison = cc.compare(ks[0], forecast)
    comparison.save(tmp_path / "report.html")
    assert verdict in comparison.verdict
    assert (
        comparison.verdict
        in PageParser((tmp_path / "report.html").read_text(encoding="utf-8")).text
    )


def test_statistics_are_given_per_regime(ks):
    trajectories = ks.values
    comparison = cc.compare(
        [trajectories[0], 3 * trajectories[1]],
        [trajectories[2], trajectories[2], 3 * trajectories[3]],
    )
    std_rows = [
        next(row for row in section.rows if row.name == "std") for section in comparison.sections
    ]
    np.testing.assert_allclose(
        [(row.truth, row.forecast) for row in std_rows], np.outer([1, 3], [1.18, 1.18]), rtol=0.03
    )
    assert "50% of the truth and 67% of the forecast" in " ".join(comparison.notes)


@pytest.mark.parametrize("rows", [1, 9, 200])
def test_verdict_reports_insufficient_data(ks, tmp_path, rows):
    comparison = cc.compare(ks[0, :rows], ks[1, :rows])
    comparison.save(tmp_path / "report.html")
    assert "too little data" in comparison.verdict


@pytest.mark.parametrize("kind", ["field", "table", "series"])
def test_html_report_is_self_contained_and_escapes_labels(ks, tmp_path, kind):
    data = ks[:2, :3000]
    if kind != "field":
        data = (
            cc.Lorenz63()
            .simulate(3000, 0.05, trajectories=2)
            .assign_coords(variable=[MARKUP_LABEL, "_y", "$"])
        )
    data = (data[..., 0] if kind == "series" else data).rename(MARKUP_LABEL)
    comparison = cc.compare(data[0], data[1], names=(MARKUP_LABEL, MARKUP_LABEL))
    comparison.save(tmp_path / "report.html")
    page = PageParser((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert MARKUP_LABEL in page.text
    assert len(page.sources) >= 6
    assert all(source.startswith("data:image/png;base64,") for source in page.sources)
    assert "script" not in page.tags | PageParser(comparison._repr_html_()).tags
    assert "\x1b" not in repr(comparison)


def test_nonuniform_grid_omits_only_the_spatial_statistics(tmp_path):
    data = create_chebyshev_data()
    comparison = cc.compare(data, data)
    (section,) = comparison.sections
    assert section.spectra == section.space_correlations == ()
    assert not {"total energy", "correlation length"} & set(get_verdicts(comparison))
    assert get_verdicts(comparison)["std"] == "matches"
    assert list(comparison.valid_times) == [400]
    comparison.save(tmp_path / "report.html")
    assert "non-uniform" in (tmp_path / "report.html").read_text(encoding="utf-8")
