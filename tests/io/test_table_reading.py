"""open_data on text tables, workbooks and Parquet files."""

import gzip
import re
from functools import partial
from pathlib import Path
from time import process_time
from timeit import Timer

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from designs import SMALL
from hypothesis import given, settings
from hypothesis import strategies as st

import chaoscast as cc

CASES = Path(__file__).parents[1] / "cases"
DATES = pd.date_range("2001-11-01", periods=16, freq="MS", name="date")
VALUES = np.round(np.random.default_rng(0).normal(size=(16, 2)), 2)
TABLE = pd.DataFrame(VALUES, DATES, ["a", "b"])


def format_table(date="%Y-%m-%d", separator=",", decimal=".", dates=DATES):
    rows = [
        [day.strftime(date), *(str(value).replace(".", decimal) for value in values)]
        for day, values in zip(dates, VALUES, strict=True)
    ]
    return [separator.join(cells) for cells in (["date", "a", "b"], *rows)]


def replace_line(line_number, text):
    return [*LINES[: line_number - 1], text, *LINES[line_number:]]


def assert_table_equal(data, times=DATES, values=VALUES):
    np.testing.assert_array_equal(data, values)
    np.testing.assert_array_equal(data[data.dims[0]], times)


LINES = format_table()


@pytest.fixture
def open_lines(tmp_path):
    def write_and_open(lines, **options):
        (tmp_path / "a.CSV").write_text("\n".join(lines), encoding="utf-8")
        return cc.open_data(tmp_path / "a.CSV", **options)

    return write_and_open


@pytest.mark.parametrize(
    "lines",
    [
        LINES,
        format_table(separator="\t"),
        format_table(separator="   "),
        format_table(separator=" , "),
        format_table(separator=";", decimal=","),
        *map(format_table, ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y%m%d", "%Y%m", "%Y%m%d%H%M")),
        *map(format_table, ("%Y-%m", "%b %Y", "%d %B %Y", '"%B %d, %Y"', "%m/%d/%Y %I:%M %p")),
        ["\ufeffSea temperatures, 2001", "", *LINES, ",,", "", "Source: a buoy"],
        [*LINES, "Total,1.5,2"],
        [*LINES, "", "Sum:,1.5,", "mean,0.1,0.2", "Source: a buoy"],
        ["# written by a script", "# " + LINES[0], *LINES[1:]],
        ["Free text above the table"] * 500 + LINES,
        ["latitude,longitude,height", "52.5,13.4,38", "", *LINES],
        ["Details,Values,Errors", *LINES],
        [LINES[0], ",K,K", *LINES[1:5], "", *LINES[5:]],
        [*LINES[:9], "# restart", LINES[0], *LINES[9:]],
        [LINES[0], *LINES[:0:-1]],
        [line.replace(",-", ",−") for line in LINES],
        [line + ",checked" for line in LINES],
        [line + ",\r" for line in LINES],
        ["\r".join(LINES)],
        ["Year,Month,a,b", *format_table("%Y,%m")[1:]],
        ["Year,Month,a,b", *format_table("%Y,%b")[1:]],
        ["YYYY,MM,a,b", *format_table("%Y,%m")[1:]],
        ["YEAR,DOY,a,b", *format_table("%Y,%j")[1:]],
        ["Jahr,Monat,a,b", *format_table("%Y,%m")[1:]],
        [f"{n - 1 if n else ''},{line}" for n, line in enumerate(LINES)],
        [",".join(cells) for cells in zip(*(line.split(",") for line in LINES), strict=True)],
    ],
)
def test_equivalent_layouts_give_the_same_data(open_lines, lines):
    data = open_lines(lines)
    assert_table_equal(data)
    assert list(data.column) == ["a", "b"]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (replace_line(5, "2002-02-01,1,one"), "line 5, column 'b', is 'one'"),
        (replace_line(2, "2001-11-01,one,1"), "line 2, column 'a', is 'one'"),
        (replace_line(5, "#REF!,1,1"), "line 5.*expected a date"),
        (replace_line(5, "2002-02-01,1"), "line 5 has 2 cells"),
        (replace_line(5, "2002-02-01,1,234.5,1"), "line 5 has more than 3 values"),
        (["t,a", *(f"{t},1" for t in range(300)), "300,1,2"], "2 fields in line 302"),
        (replace_line(5, "2002-01-01,1,1"), "line 5.*expected a later time"),
        (replace_line(5, "2001-01-01,1,1"), "line 5.*expected a later time"),
        (replace_line(5, "2002-13-01,1,1"), "line 5.*expected a date"),
        ([*LINES, "Later,1,2"], "line 18.*expected a date"),
        (replace_line(5, "Total,1,2"), "line 5.*expected a date"),
        (["t,a", "0,-0.3", "1,(0.5)", "2,1.5"], r"line 3, column 'a', is '\(0.5\)'"),
        (["t,a", "0,-0.3", "1,0.5-", "2,1.5"], "line 3, column 'a', is '0.5-'"),
        (["t;a", "0;987", "1;(1,234)", "2;12"], "line 3.*group thousands"),
        ([LINES[0], *format_table("%d/%m/%Y")[3:12]], "day and month could be either"),
        (format_table("%d/%m/%y"), "four-digit year"),
        (["year,month,a", "2001,12,1", "2001,13,2"], "line 3.*month from 1 to 12"),
        (["year,month,day,a", "2001,2,28,1", "2001,2,29,2"], "line 3.*day of its month"),
        (["t;a", "0;987", "1;1,234", "2;12"], "line 3.*group thousands"),
        (["t;a", "0;987", "1;1.234", "2;12"], "line 3.*group thousands"),
        (["no numbers"], "no rows of numbers"),
    ],
)
@pytest.mark.filterwarnings("ignore:numbers such as")
def test_invalid_or_ambiguous_table_raises_with_the_line(open_lines, lines, message):
    with pytest.raises(cc.ChaoscastError, match=rf"a\.CSV.*{message}"):
        open_lines(lines)


@pytest.mark.parametrize("cell", ["", "NaN", "n/a", "--", "#DIV/0!", "-999", "99.99", "1e20"])
@pytest.mark.parametrize("row", [0, 3, 15])
def test_missing_cells_are_nan_and_counted(open_lines, cell, row):
    expected = VALUES.copy()
    expected[row, 1] = np.nan
    with pytest.warns(cc.ChaoscastWarning, match=r"a\.CSV has 1 .*NaN"):
        data = open_lines(replace_line(row + 2, f"{DATES[row]:%F},{VALUES[row, 0]},{cell}"))
    assert_table_equal(data, values=expected)


@pytest.mark.parametrize("cell", ["", "NaN"])
def test_missing_first_cell_does_not_make_a_header(open_lines, cell):
    with pytest.warns(cc.ChaoscastWarning, match="1 blank"):
        data = open_lines([f"{cell},1", *(f"{a},{b}" for a, b in VALUES)])
    np.testing.assert_array_equal(data, [[np.nan, 1], *VALUES])


@pytest.mark.parametrize(
    "lines",
    [
        ["t,a", '0,"1,234.5"', "1,2"],
        ["t;a", "0;1.234,5", "1;2"],
        ["t;a", "0;1\xa0234,5", "1;2"],
        ["t a", "0 1.2345D+03", "1 2d0"],
    ],
)
def test_thousands_separators_and_fortran_exponents(open_lines, lines):
    assert_table_equal(open_lines(lines), [0, 1], [1234.5, 2])


@pytest.mark.parametrize("notation", [r"(\1)", r"\1-"])
@pytest.mark.parametrize(("separator", "decimal"), [(",", "."), (";", ",")])
def test_negatives_in_parentheses_or_with_a_trailing_minus(
    open_lines, notation, separator, decimal
):
    lines = format_table("%Y%m%d", separator, decimal)
    with pytest.warns(cc.ChaoscastWarning, match="read as negative"):
        data = open_lines([re.sub(r"-(\d+[.,]\d+)", notation, line) for line in lines])
    assert_table_equal(data)


def test_last_row_named_total_is_a_variable_in_a_transposed_table(open_lines):
    rows = zip(*(line.split(",") for line in replace_line(1, "date,a,total")), strict=True)
    assert list(open_lines(list(map(",".join, rows))).column) == ["a", "total"]


def test_large_csv_takes_a_small_multiple_of_the_cpu_time_of_pandas(tmp_path):
    """The ratio is about 1.6, and varies with the load. Parsing in Python gives 10."""
    path = tmp_path / "a.csv"
    pd.DataFrame(np.random.default_rng(0).normal(size=(13_000, 64))).to_csv(path)
    timers = [
        Timer(partial(read, path), timer=process_time) for read in (cc.open_data, pd.read_csv)
    ]
    actual, expected = np.min([[timer.timeit(1) for timer in timers] for _ in range(3)], axis=0)
    assert actual < 4 * expected


def test_decimal_commas_with_a_missing_cell_in_a_later_chunk(open_lines):
    with pytest.warns(cc.ChaoscastWarning, match="1 blank"):
        data = open_lines(["a;b", *["0,5;1,25"] * 300_000, "0,5;--"])
    np.testing.assert_array_equal(data[[0, -2, -1], 1], [1.25, 1.25, np.nan])


@pytest.mark.parametrize(
    ("name", "shape", "start", "frequency", "first_values"),
    [
        ("headerless_year_month_semicolons.csv", (48, 4), "2001-01", "MS", [50, -1, -1, 1]),
        ("year_by_12_months_plain.txt", (360,), "1991-01", "MS", 0.84),
        ("repeated_column_names.txt", (48, 4), "2001-01", "MS", [25.84, 0.84, 29, 1]),
        ("unknown_extension.indices", (48, 4), "2001-01", "MS", [25.84, 0.84, 29, 1]),
        ("latin1_header_units.csv", (40, 3), "2020-03-14 00:10", "10min", [5, 0, 1]),
        ("newest_first_weekly.csv", (40,), "2020-01-03", "7D", 100),
        ("weekdays_only.csv", (60,), "2020-01-06", "B", 10),
    ],
)
def test_sample_files(name, shape, start, frequency, first_values):
    data = cc.open_data(CASES / name)
    assert (data.shape, data[0].values.tolist()) == (shape, first_values)
    assert list(data[data.dims[0]]) == list(pd.date_range(start, periods=shape[0], freq=frequency))


def test_commented_header_with_a_decimal_year():
    with pytest.warns(cc.ChaoscastWarning, match=r"\(-9\.99\)"):
        data = cc.open_data(CASES / "commented_header_year_month_gas.txt")
    assert (data.sizes, data[0, 0]) == ({"time": 48, "column": 5}, 371.5)
    assert list(data.time) == list(pd.date_range("2001-01", periods=48, freq="MS"))


@pytest.mark.parametrize("name", ["short_last_row", "range_line_and_footer"])
def test_year_by_month_table_ends_at_its_last_value(name):
    with pytest.warns(cc.ChaoscastWarning, match=r"\(-99\.99\)"):
        data = cc.open_data(CASES / f"year_by_12_months_{name}.txt")
    assert list(data.time) == list(pd.date_range("1991-01", "2021-03", freq="MS"))
    assert (data[0], data[-1]) == (0.84, 0.33)


def test_year_by_month_table_with_names_and_an_annual_column(open_lines):
    header = "Year Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec Annual"
    data = open_lines([header, "2001 1 2 3 4 5 6 7 8 9 10 11 12 6.5", "2002 13 14"])
    assert_table_equal(data, pd.date_range("2001-01", "2002-02", freq="MS"), range(1, 15))


def test_uneven_times_and_repeated_names_are_preserved():
    data = cc.open_data(CASES / "adaptive_solver_uneven_times.csv")
    assert (len(data), data.t.values[:3].tolist()) == (50, [0.0371, 0.0767, 0.1284])
    assert cc.open_data(CASES / "repeated_column_names.txt", "ANOM.1")[0] == 1


@pytest.mark.parametrize("header", [[], ["#YY MM DD hh mm a b", "#yr mo dy hr mn m m"]])
def test_calendar_columns_down_to_minutes(open_lines, header):
    times = pd.date_range("2000-12-31 23:00", periods=16, freq="10min")
    lines = format_table("%Y %m %d %H %M", " ", dates=times)[1:]
    assert_table_equal(open_lines(header + lines), times)


def test_annual_table_keeps_columns_named_like_calendar_units(open_lines):
    data = open_lines(["year,mm,doy", "2001,5,100", "2002,7,95"])
    assert_table_equal(data, [2001, 2002], [[5, 100], [7, 95]])


def test_step_counter_with_12_columns_is_not_a_year(open_lines):
    lines = [f"{1000 + step} " + "0.5 " * 12 for step in range(20)]
    assert open_lines(lines).shape == (20, 12)


def test_blank_lines_in_a_single_column_are_skipped(open_lines):
    assert open_lines(["a", "1", " ", "", "2"]).values.tolist() == [1, 2]


def test_spreadsheet_serial_dates_warn(open_lines):
    with pytest.warns(cc.ChaoscastWarning, match="spreadsheet dates"):
        open_lines(["date,a", "43904,1", "43905,2"])


@pytest.mark.parametrize("method", ["to_csv", "to_parquet"])
@pytest.mark.parametrize("frequency", ["D", "h"])
def test_zoned_times_have_a_constant_step(tmp_path, method, frequency):
    times = pd.date_range("2021-03-28", periods=16, freq=frequency, tz="Europe/Berlin")
    path = tmp_path / method.replace("_", ".")
    getattr(TABLE.set_axis(times), method)(path)
    expected = times.tz_localize(None) if frequency == "D" else times.tz_convert(None)
    assert_table_equal(cc.open_data(path), expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
def test_encodings_and_compression(tmp_path, encoding, name):
    content = "\r\n".join(replace_line(1, "date,T (°C),débit (m³/s)")).encode(encoding)
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    data = cc.open_data(tmp_path / name)
    assert_table_equal(data)
    assert list(data.column) == ["T (°C)", "débit (m³/s)"]


@pytest.mark.parametrize("table", [TABLE, TABLE.reset_index(), TABLE.to_period("M")])
def test_parquet(tmp_path, table):
    table.to_parquet(tmp_path / "a.parquet")
    assert_table_equal(cc.open_data(tmp_path / "a.parquet"))


def test_workbook_sheet_selection(tmp_path):
    path = tmp_path / "a.xlsx"
    with pd.ExcelWriter(path, engine="openpyxl") as writer:
        pd.Series({"version": 2}).to_excel(writer, sheet_name="notes")
        TABLE.to_excel(writer, sheet_name="north", startrow=2, startcol=1)
    assert_table_equal(cc.open_data(path))
    with pd.ExcelWriter(path, engine="openpyxl", mode="a") as writer:
        (-TABLE).to_excel(writer, sheet_name="south")
    with pytest.raises(cc.ChaoscastError, match=r"\['north', 'south'\].*--variable"):
        cc.open_data(path)
    assert_table_equal(cc.open_data(path, ["south", "b"]), values=-VALUES[:, 1])


@pytest.mark.parametrize("extension", [".csv", ".tsv"])
def test_written_tables_round_trip(ks, tmp_path, extension):
    path, data = tmp_path / f"a{extension}", ks[0, :80].assign_coords(x=ks.x - 11)
    model = SMALL.fit(data)
    model.forecast_to_file(data, 9, path)
    xr.testing.assert_equal(cc.open_data(path), model.forecast(data, 9))
    cc.save_data(pd.DataFrame(VALUES, DATES.rename(None), ["=1+1", "@b"]), path)
    assert path.read_text().replace("\t", ",").startswith("time,'=1+1,'@b\n2001-11-01,")
    assert list(cc.open_data(path).column) == ["=1+1", "@b"]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 400), st.sampled_from([*'0,;."\n\t #-/:e', "", "\0"]))))
@pytest.mark.filterwarnings("ignore::chaoscast.errors.ChaoscastWarning")
def test_corrupted_table_never_causes_an_internal_error(tmp_path_factory, edits):
    text, path = list("\n".join(LINES)), tmp_path_factory.getbasetemp() / "corrupted.csv"
    for index, character in edits:
        text[index % len(text)] = character
    path.write_text("".join(text), encoding="utf-8")
    try:
        assert cc.open_data(path).dtype == np.float64
    except cc.ChaoscastError as error:
        assert isinstance(error.__cause__, cc.ChaoscastError), repr(error.__cause__)
