"""Comparison of unit strings, so that "m/s" equals "m s-1" and "K" differs from "degC"."""

import re
import unicodedata
from collections import Counter

# Lower-case spellings of each symbol, without a plural "s".
_SPELLINGS = {
    "K": "k kelvin degk degkelvin",
    "degC": "c celsius centigrade degc degcelsius degcentigrade",
    "degF": "fahrenheit degf degfahrenheit",
    "m": "meter metre",
    "km": "kilometer kilometre",
    "cm": "centimeter centimetre",
    "mm": "millimeter millimetre",
    "s": "sec second",
    "min": "minute",
    "h": "hr hour",
    "d": "day",
    "yr": "year",
    "g": "gram",
    "kg": "kilogram",
    "Pa": "pa pascal",
    "hPa": "hpa hectopascal mb mbar millibar",
    "W": "w watt",
    "J": "joule",
    "N": "newton",
    "V": "volt",
    "rad": "radian",
    "%": "percent pct",
    "": "dimensionless unitless nondimensional none fraction",
}
_SYMBOLS = {word: symbol for symbol, words in _SPELLINGS.items() for word in words.split()}
_TOKEN = re.compile(r"(/|\bper\b)|([()])|([^\W\d_]+|%)(?:\^?([-+]?\d+))?|(\d[\d.]*(?:e[-+]?\d+)?)")


def is_same_unit(first: str, second: str) -> bool:
    """Whether two strings spell the same unit. An empty string is unknown, and matches any."""
    return first == second or not (first and second) or _parse_unit(first) == _parse_unit(second)


def _parse_unit(text: str) -> dict[str, int]:
    """Return the exponent of each symbol."""
    text = unicodedata.normalize("NFKC", text).replace("−", "-").replace("**", "^")
    text = re.sub(r"(?i)(°|deg(rees?)?)[ _]*", "deg", re.sub(r"\^[({](.*?)[)}]", r"^\1", text))
    exponents, group_signs, sign = Counter[str](), [1], 1
    for divisor, bracket, word, exponent, number in _TOKEN.findall(text):
        if bracket == "(":
            group_signs.append(sign * group_signs[-1])
        elif bracket:
            group_signs = group_signs[:-1] or [1]
        elif word or (number and float(re.sub(r"\.(?=.*\.)", "", number)) != 1):
            singular = word.lower().removesuffix("s") if len(word) > 3 else word.lower()
            default = singular if len(word) > 3 else word or number
            symbol = _SYMBOLS.get(word.lower(), _SYMBOLS.get(singular, default))
            exponents[symbol] += sign * group_signs[-1] * int(exponent or 1)
        sign = -1 if divisor else 1
    return {symbol: exponent for symbol, exponent in exponents.items() if symbol and exponent}
