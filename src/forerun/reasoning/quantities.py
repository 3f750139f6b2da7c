"""Finds quantities such as 1 1/2 or 1.5e-3 in a text, and gives equal ones the same spelling.

math-verify does not serve: outside LaTeX it reads 1 1/2 as 1, 1.5e-3 as 1.5 and 4{,}250 as 4, and
it does not say where in the text a value stands, which a branch's confidence needs.
"""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

_GAP = r"(?:\\[,;! ]|[ '\u2019\u00a0\u2009\u202f])"
_COMMA = r"(?:,(?:\\!)?|\{,\})"
_DECIMAL = rf"""(?:
    [1-9]\d{{0,2}} (?:\.\d{{3}}){{1,9}} {_COMMA}\d{{1,30}}                  # 1.200,50
  | [1-9]\d{{0,2}} (?:\.\d{{3}}){{2,9}} (?!\d)                              # 1.200.000
  | [1-9]\d{{0,2}} (?:{_COMMA}\d\d){{0,9}} (?:{_COMMA}\d{{3}}){{1,9}} (?!\d) (?:\.\d{{1,30}})?
  | [1-9]\d{{0,2}} (?:{_GAP}\d{{3}}){{1,9}} (?![\d/]) (?:[.,]\d{{1,30}})?   # 1 200 000
  | (?<![,(\[]) \d{{1,30}} {_COMMA}\d{{1,30}} (?!\d|[,.]\d)                 # 12,5 but not a list
  | \d{{1,30}} (?:\.\d{{1,30}})?
  | (?<!\w) \.\d{{1,30}}
)"""
_POWER = r"(?:\^\{?\(?[-+\u2212]?\d{1,2}(?!\d)\)?\}?|[⁻]?[⁰¹²³⁴⁵⁶⁷⁸⁹]{1,2})"
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_ROOT = r"(?:\\sqrt\{\d{1,9}\}|√\d{1,9}|\\pi\b|π)"
_TERM = rf"(?:\d{{0,9}}{_ROOT}|\d{{1,9}})"

QUANTITY = re.compile(
    rf"""
    # Digits after a letter belong to a name or a unit, as in CO2, x_1 and m^2.
    (?: (?<![A-Za-z_^\d]) (?<![\^_][{{(-]) (?<![\^_][{{(]-) | (?<=Rs) | (?<=USD) | (?<=\\times) )
    (?P<minus> (?<![\w)}}]) [-\u2212] (?:\\?[$€£])? )?  # not a hyphen after a word or a number
    (?: (?P<literal> \d{{4}}-\d\d-\d\d | \d{{1,4}}/\d\d?/\d{{2,4}} | \d{{1,9}}(?::\d{{1,9}}){{1,3}}
                   | \d{{0,9}}{_ROOT}(?:/\d{{1,9}})?
                   | \\[dt]?frac(?=[^ ]{{0,30}}{_ROOT})\{{{_TERM}\}}\{{{_TERM}\}}{_ROOT}? )
      | (?P<hours>\d{{1,9}})\ hours?,?\ (?:and\ )?(?P<minutes>[0-5]?\d)\ minutes?
      | (?: (?P<whole>\d{{1,30}})
            (?: [ \u00a0]? (?=\\[dt]?frac|[¼-¾⅐-⅞]) | (?:[ \u00a0]|\ and\ ) (?=\d\d?/\d) ) )?
        (?: \\[dt]?frac (?: \{{(?P<above>[-\u2212]?{_DECIMAL})\}} \{{(?P<below>{_DECIMAL})\}}
                        | (?P<short>\d\d) )
          | (?P<vulgar>[¼-¾⅐-⅞])
          | (?P<number>{_DECIMAL})
            (?: (?:/|\ /\ )(?P<divisor>{_DECIMAL})
              | [eE](?P<exponent>[-+\u2212]?\d{{1,3}})(?!\d)
              | \ ?(?:[\u00d7x*·]|\\times|\\cdot)\ ?10(?P<tens>{_POWER})
              | (?P<power>{_POWER}) )?
        )
        (?: \ (?P<scale>{"|".join(_SCALES)})\b )?
    )""",
    re.VERBOSE,
)


def value_of(found: re.Match[str]) -> str:
    """Returns the canonical text of a QUANTITY match. Times, dates and roots stay as text."""
    sign = "-" if found["minus"] else ""
    if found["hours"]:
        return f"{int(found['hours'])}:{int(found['minutes']):02}"
    if literal := found["literal"]:
        literal = re.sub(r"\\sqrt\{(\d+)\}", r"√\1", literal).replace("\\pi", "π")
        literal = re.sub(r"\\[dt]?frac\{(.+)\}\{(.+)\}(.*)", r"\1\3/\2", literal)
        return sign + re.sub(r"^0(?=\d:)|^1(?=[π√])", "", literal)
    try:
        number = _number(found) * (-1 if sign else 1)
        exact = number.denominator == 1 or Fraction(str(float(number))) != number
        return str(number) if exact else f"{Decimal(str(float(number))):f}"
    except (ArithmeticError, ValueError):  # a zero denominator, or too many digits
        return found[0]


def _number(found: re.Match[str]) -> Fraction:
    if found["vulgar"]:
        number = Fraction(unicodedata.numeric(found["vulgar"])).limit_denominator(10)
    else:
        short = found["short"] or "  "
        above = found["above"] or found["number"] or short[0]
        below = found["below"] or found["divisor"] or short[1].strip() or "1"
        number = _decimal(above) / _decimal(below)
    number **= _whole(found["power"] or "1")
    number *= Fraction(10) ** _whole(found["exponent"] or found["tens"] or "0")
    number += int(found["whole"] or 0)
    return number * _SCALES.get(found["scale"], 1)


def _decimal(text: str) -> Fraction:
    spaced = bool(re.search(rf"\d{_GAP}\d", text))
    text = re.sub(rf"{_GAP}|[{{}}]", "", text).replace("\u2212", "-")
    grouped = re.fullmatch(r"-?[1-9]\d{0,2}(,\d\d)*(,\d{3})+(\.\d+)?", text)
    if text.count(".") > 1 or ("," in text and (spaced or not grouped)):
        return Fraction(text.replace(".", "").replace(",", "."))
    return Fraction(text.replace(",", ""))


def _whole(text: str) -> int:
    return int(re.sub(r"[^-\d]", "", unicodedata.normalize("NFKC", text).replace("\u2212", "-")))
