"""The program of a `LimitedProcess` that turns LaTeX formulas into values that are equal when the formulas are.

math-verify parses a formula. Its own comparison rounds to six decimal places and is not transitive, so we compare
values instead: exact for a rational, 40 significant digits for another constant, and, for a formula with unknowns, its
values at fixed points.
"""

import hashlib
import logging
import re
from fractions import Fraction
from typing import Any

import mpmath
import sympy
from latex2sympy2_extended import NormalizationConfig
from math_verify import LatexExtractionConfig, parse

DIGITS = 40
PROBES = 8
WHOLE_NUMBER_NAMES = ("k", "m", "n")  # so that ⌈n/2⌉ equals ⌊(n+1)/2⌋

# math-verify's clean-ups drop what they take for units, such as the t of 2t; ours have already run.
_LATEX = LatexExtractionConfig(
    normalization_config=NormalizationConfig(
        basic_latex=True, units=False, malformed_operators=False, nits=False, boxed="none", equations=False
    )
)


def fingerprint(latex: str) -> str | None:
    """`=p/q` for a real constant, another string for any other formula, and None for what cannot be parsed."""
    parsed = parse(
        f"$${_unambiguous(latex)}$$",
        [_LATEX],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=None,
    )
    if not parsed:
        return None
    formula = parsed[0]
    # Given an equation that it cannot parse, math-verify returns the right-hand side alone.
    if "=" in re.sub(r"_\{[^{}]*\}", "", latex) and isinstance(formula, sympy.Expr):
        return None
    if isinstance(formula, sympy.core.relational.Relational):
        return _relation(formula.rel_op, _exact(formula.lhs), _exact(formula.rhs))
    return _expression(_exact(formula)) if isinstance(formula, sympy.Expr) else None


def _unambiguous(latex: str) -> str:
    latex = re.sub(r"([\d.]+) ?°", r"(\\frac{\1 \\pi}{180})", latex)
    latex = re.sub(r"(\\sqrt\[[3579]\]\{)-(\d+\})", r"(-\1\2)", latex)  # the real root, not SymPy's complex one

    def letter(match: re.Match[str]) -> str:
        name, call = match["name"], match["call"] or ""
        if name is None:
            return match[0]
        if name.isupper() and not call and not match.string.startswith("_", match.end()):
            return f" x_{{{ord(name)}00}}"  # the parser ignores letter case, but R + r is not 2r
        return rf"{name} \cdot (" if call and name.islower() and name not in "fgh" else match[0]

    latex = re.sub(
        r"\\(?:mathbb|operatorname)\{\w+\}|\\[A-Za-z]+|_(?:\w|\{[^{}]*\})|(?P<name>[A-Za-z])(?P<call> ?\()?",
        letter,
        latex,
    )
    # The parser adds a whole number to any fraction after it, which is right only for a mixed number such as 2½.
    return re.sub(r"(?<=\d) ?(?=\(|\\frac(?!\{\d+\}\{\d+\}))(?<!_\d)(?<!_\d )", r" \\cdot ", latex)


def _exact(formula: Any) -> Any:
    decimals = {number: sympy.Rational(str(number)) for number in formula.atoms(sympy.Float)}
    names = {symbol: sympy.I for symbol in formula.free_symbols if symbol.name == "i"}
    names |= {symbol: sympy.E for symbol in formula.free_symbols if symbol.name == "e"}
    return formula.xreplace(decimals).subs(names).doit()


def _relation(operator: str, left: Any, right: Any) -> str | None:
    difference = left - right
    unknowns = sorted(difference.free_symbols, key=str)
    if not unknowns:
        return _expression(right) if operator == "==" else None
    slope = difference.diff(unknowns[-1])
    if operator == "==" and slope.is_number and slope != 0:
        # 2x - y + 3 = 0 is y = 2x + 3, whose form is that of its right-hand side.
        return _expression(-difference.subs(unknowns[-1], 0) / slope)
    if operator in (">", ">="):
        operator, difference = operator.replace(">", "<"), -difference
    values = _at_probes(difference)
    scale = next((value for value in values if value != 0), sympy.S.One)
    scale = abs(scale) if "<" in operator else scale
    return _digest(operator, *(_digits(value / scale) for value in values))


def _expression(formula: Any) -> str | None:
    if formula.has(sympy.nan, sympy.zoo):
        return None
    if formula.atoms(sympy.core.function.AppliedUndef):
        return _digest(str(sympy.expand(formula)))
    if formula.free_symbols:
        return _digest(*map(_digits, _at_probes(formula)))
    if formula.is_Rational:
        small = max(abs(formula.p), formula.q).bit_length() < 10_000
        return f"={formula}" if small else _digest(hex(formula.p), hex(formula.q))
    real, imaginary = _parts(formula)
    if imaginary or (real and abs(mpmath.mag(real)) > 1000):
        return _digest(_digits(formula))
    # A rational in disguise, such as log 8 / log 2, must equal the plain one.
    precise = Fraction(mpmath.nstr(real, DIGITS + 15))
    simple = precise.limit_denominator(10**12)
    if abs(precise) < 10**20 and abs(simple - precise) <= abs(precise) / 10 ** (DIGITS + 10):
        return f"={simple}"
    return f"={Fraction(mpmath.nstr(real, DIGITS))}"


def _at_probes(formula: Any) -> list[Any]:
    # Positive points let √x·√y equal √(xy). Negative ones are needed only to tell |x| from x.
    probes = 2 * PROBES if formula.has(sympy.Abs, sympy.Max, sympy.Min, sympy.sign) else PROBES

    def point(name: str, probe: int) -> Any:
        draw = int(_digest(name, str(probe)), 16)
        if name in WHOLE_NUMBER_NAMES:
            return sympy.Integer(3 + probe % 2 + 2 * (draw % 10))
        sign = -1 if probe >= PROBES and draw >> 64 & 1 else 1
        return sign * sympy.Rational(1 + draw % 9972, (9973, 997, 499)[probe % 3])

    return [formula.subs({s: point(s.name, probe) for s in formula.free_symbols}).doit() for probe in range(probes)]


def _parts(constant: Any) -> list[Any]:
    """The real and imaginary parts. One that changes with the precision is what cancellation left of a zero."""
    rough, fine = (constant.evalf(DIGITS + extra).as_real_imag() for extra in (20, 40))
    pairs = [(mpmath.mpmathify(a), mpmath.mpmathify(b)) for a, b in zip(rough, fine, strict=True)]
    return [b if abs(a - b) <= abs(b) / 10**DIGITS else mpmath.mpf(0) for a, b in pairs]


def _digits(constant: Any) -> str:
    if constant.has(sympy.nan, sympy.zoo):
        return "undefined"
    return ",".join(mpmath.nstr(part, DIGITS) for part in _parts(constant))


def _digest(*parts: str) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32]


def _attempt(latex: str) -> str | None:
    try:
        return fingerprint(latex)
    except Exception:  # the parser and SymPy raise all sorts on nonsense, which is then compared as text
        return None


def answer(formulas: list[str]) -> list[str | None]:
    return [_attempt(latex) for latex in formulas]


logging.disable()
mpmath.mp.dps = DIGITS + 50
fingerprint(r"\frac{\sqrt{2}}{x} + 1")  # the parser's first use is slow, and should not count against an answer
