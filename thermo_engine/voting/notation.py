"""Removes the differences between answers that are only typography, and reads plain numbers exactly."""

import re
from fractions import Fraction

WORDS = "\x01"  # left where `\text{` stood, so that the unit in `5\text{ m}` can be told from the variable in `5m`

_SYMBOLS = str.maketrans(
    {
        "−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "÷": "/", "±": r"\pm ", "∓": r"\mp ", "π": r"\pi ",
        "∞": r"\infty ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "∈": r"\in ", "∪": r"\cup ", "∅": r"\emptyset ",
        "ℝ": r"\mathbb{R}", "°": r"^\circ ", "√": "sqrt", "½": r"\frac12", "⅓": r"\frac13", "⅔": r"\frac23",
        "¼": r"\frac14", "¾": r"\frac34", "，": ",", "（": "(", "）": ")", "€": "", "£": "", "¥": "", "~": " ",
        "、": ",", "。": "", "℃": r"^\circ C",
    }
)  # fmt: skip
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_GROUP = r"\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\\\(?:\[\w+\])?", r" \\cr "),  # first, so that a row's end is never taken for the start of a command
        (r"(?<=\d)(?:\{,\}|,\\!\s*|\\,|\\ )(?=\d{3}(?!\d))", ""),
        (r"\\?\$|\\[()\[\]!]|\\(?:left|right|[bB]igg?[lr]?)\b\.?|\\(?:display|text)style", ""),
        (r"\\[,;: ]|\\q?quad", " "),
        (r"^\s*\*\*(.*)\*\*\s*$", r"\1"),
        (r"\*\*", "^"),
        (r"\\[dtc](frac|binom)", r"\\\1"),
        (r"\\(?:boxed|fbox|mathbf|boldsymbol|bm|mathit)\s*" + _GROUP, r" \1 "),
        (r"(?<=[^一-鿿])或者?(?=[^一-鿿])", " or "),
        (r"(?<=[^一-鿿])[和且](?=[^一-鿿])", " and "),
        (r"\\(?:mathrm|text)\s*\{([ie])\}", r" \1"),
        (r"\\(?:text(?:bf|it|rm|normal)?|mathrm|mbox)\s*" + _GROUP, rf" {WORDS}\1 "),
        (rf"{WORDS}\s*(?=[-\d(,]|(?:and|or)\b)", ""),
        (rf"\^\{{\s*{WORDS}?(?:st|nd|rd|th)\s*\}}|(?<=\d)(?:st|nd|rd|th)\b", ""),
        (r"\^\s*(?:\{\s*\\circ\s*\}|\\circ)|\\degree", "°"),
        (rf" ?{WORDS} ?°", "°"),
        (rf"\\%|{WORDS}?\s*\bper ?cent\b", "%"),
        (r"\\(le|ge|ne)q(?:slant)?(?![a-z])", r"\\\1 "),
        (r"<=", r"\\le "),
        (r">=", r"\\ge "),
        (r"\\lt(?![a-z])", "<"),
        (r"\\gt(?![a-z])", ">"),
        (r"\\langle", "("),
        (r"\\rangle", ")"),
        (r"\\varnothing|\\\{\s*\\\}", r"\\emptyset"),
        (r"\\?(?<![a-z])sqrt\s*\(((?:[^()]|\([^()]*\))*)\)", r"\\sqrt{\1}"),
        (r"(?<![\\a-z])sqrt\s*(\d+|[a-z]|\{[^{}]*\})", r"\\sqrt{\1}"),
        (r"(?<![\\A-Za-z])(pi|sqrt|(?:arc)?(?:sin|cos|tan)|ln|log|exp)(?![A-Za-z])", r"\\\1 "),
        (r"(?<![\\A-Za-z])(?:inf|infinity)\b", r"\\infty "),
        (r"\\(sin|cos|tan|cot|sec|csc|ln|pi)(?=[a-gi-z]\b)", r"\\\1 "),
        (r"\^\(([^()]*)\)|\^(-?\d+(?:\.\d+)?)", r"^{\1\2}"),
        (r"\\frac\s*(\d)", r"\\frac{\1}"),
        (r"(\\frac\s*\{[^{}]*\})\s*(\w)", r"\1{\2}"),
        (r"\\sqrt\s*(\d+|[a-z])", r"\\sqrt{\1}"),
        (r"\s+", " "),
    ]
]

_DECIMAL = r"(?:\d+\.?\d*|\.\d+)"
_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_CHINESE_SCALES = {"万": 10**4, "百万": 10**6, "千万": 10**7, "亿": 10**8, "万亿": 10**12}
_CHINESE_UNIT = re.compile(
    rf"(?<=[\d}})i])\s*{WORDS}?\s*(?P<scale>万亿|[百千]?万|亿)?(?P<words>[一-鿿/]*)(?<=[一-鿿])$"
)
_UNIT = re.compile(
    rf"(?<=[\d}})!°%a-z])\s*(?:{WORDS}|(?<=[\d}}°] )(?=[A-Za-z]{{3}}|(?:[ckm]m|[km]g|m[lL]|ft|in|lb|oz|hr|sq)\b))"
    rf"(?P<words>(?:[A-Za-z ./'{WORDS}-]|\^\{{[23]\}})+)$"
)
# Words after a value that change its meaning, and so are not a unit.
_QUALIFIER = re.compile(
    r"\b(?:[ap]\.?m|not|more|less|fewer|than|least|most|times|plus|minus|over|root|factorial|even|odd|dozen|halves"
    r"|thirds?|fourths?|quarters? of|fifths?|tenths?|hundredths?|bc|bce|below)\b|^\W*(?:squared|cubed)\W*$",
    re.I,
)


def tidy(answer: str) -> str:
    """One spelling for each symbol, with no delimiters, spacing commands or fonts."""
    answer = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda power: f"^{{{power[0].translate(_SUPERSCRIPTS)}}}", answer)
    answer = answer.translate(_SYMBOLS)
    answer = re.sub("[！-～]", lambda wide: chr(ord(wide[0]) - ord("！") + ord("!")), answer)
    for pattern, replacement in _REWRITES:
        answer = pattern.sub(replacement, answer)
    return answer.strip(" .,;") if not re.match(r"\s*\.\d", answer) else answer.strip().rstrip(".")


def without_unit(value: str) -> str:
    """`5` for `5 \\text{ cm}^2`, `5 apples` or `5°`. A word such as `million` becomes a factor."""
    if (unit := _CHINESE_UNIT.search(value)) and not re.search("以[上下内]|多|左右|不|分之", unit["words"]):
        value, scale = value[: unit.start()].strip(), _CHINESE_SCALES.get(unit["scale"])
        value = _scaled(value, scale) if scale else value
    if (unit := _UNIT.search(value)) and not _QUALIFIER.search(unit["words"]):
        value = value[: unit.start()].strip()
        if scale := _SCALES.get(unit["words"].replace(WORDS, "").strip().partition(" ")[0].lower()):
            value = _scaled(value, scale)
    return re.sub(r"^([\d.]+|[^+°a-z]+|-?\\frac\{\d+\}\{\d+\}) ?° ?[CF]?$", r"\1", value).strip()


def _scaled(value: str, scale: int) -> str:
    number = plain_number(value)
    return f"({value}) \\cdot {scale}" if number is None else str(number * scale)


def without_thousands_commas(value: str) -> str:
    return re.sub(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?![\d,])", lambda number: number[0].replace(",", ""), value)


def plain_number(value: str) -> Fraction | None:
    """The exact value of an integer, a decimal (repeating or with an exponent), a fraction or a mixed number."""
    sign = -1 if value.startswith("-") else 1
    value = re.sub(r"^[-+] ?", "", value)
    if re.fullmatch(r"\d{1,3}(?: \d{3})+", value):
        value = value.replace(" ", "")
    if re.fullmatch(_DECIMAL + r"(?:[eE][-+]?\d{1,3})?", value):
        return sign * Fraction(value)
    if match := re.fullmatch(rf"({_DECIMAL}) ?(?:\\times|\\cdot|\*|x) ?10\^\{{([-+]?\d{{1,3}})\}}", value):
        return sign * Fraction(f"{match[1]}e{match[2]}")
    if match := re.fullmatch(r"(\d*\.(\d*))\\(?:overline|bar) ?\{?(\d+)\}?", value):
        cycle = Fraction(int(match[3]), (10 ** len(match[3]) - 1) * 10 ** len(match[2]))
        return sign * (Fraction(f"0{match[1]}") + cycle)
    match = re.fullmatch(rf"(\d+)? ?\\frac ?\{{ ?(-?{_DECIMAL}) ?\}} ?\{{ ?(-?{_DECIMAL}) ?\}}", value) or re.fullmatch(
        rf"(?:(\d+) )?({_DECIMAL}) ?/ ?(-?{_DECIMAL})", value
    )
    if match and Fraction(match[3]):
        return sign * (int(match[1] or 0) + Fraction(match[2]) / Fraction(match[3]))
    return None
