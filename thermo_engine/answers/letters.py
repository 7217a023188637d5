"""Reads the letter of a multiple-choice answer, and tells it from a word or a symbol in a formula."""

import re

_LONGEST = 600  # Characters of a passage that are looked at.

_DRESS = r"(?:[\s*_$:{\"'`“‘「【]|\\[(\[]|\\(?:text\w*|math[a-z]+|boxed|bf)\s?\{|(?i:option|choice|letter)\b|选项|选)*+"
# What makes a letter part of a formula: an operator, an index, an argument, or another symbol set against it.
_IN_FORMULA = (
    r"\}*\s*(?:[=^+/<>≈≠≤≥∝×·]|_[\w{]|\*\s?\w\b|[-−] [A-Za-z]\b"
    r"|\\(?!text|mathrm|q?quad|right|n\b)[A-Za-z])|:[A-Z]\b|\}+(?:\w|\\mathrm)"
    r"|\((?![a-z]{3})[a-z\d][^()\s]{0,8}\)|(?: |\\,)[A-Za-z]\b(?! \w\w|['’])"
)
# "A molecule" and "I think" open sentences, "I and II" are numerals, and "B or C" picks nothing.
_IN_SENTENCE = r"(?<=[AI]) (?!because|since|as\b|is\b|which)[a-z]|(?<=I), II|[)*}$]* (?:or|and|或者?) [(*$]*[A-J]\b"
_LETTER = re.compile(
    rf"{_DRESS}(?:[(\[]\**(?P<a>[A-Ja-j])\**[)\]](?![\^_]\S|(?<=\]) ?=| (?:or|或|[+=]) \([A-J]\))"
    r"|(?P<b>[a-j])(?=[\s.)*}$]*\Z)"
    rf"|(?:\((?=.(?:[.:] |\Z)))?(?P<c>[A-J])(?![\w'’-])(?!{_IN_FORMULA})(?!{_IN_SENTENCE}))"
)
_SEVERAL = re.compile(
    rf"{_DRESS}(?P<letters>\(?[A-J]\)?(?:(?:\s?(?:,? and|[,，、&和与])\s?| )\(?[A-J]\)?)++"
    r"|\(?(?=[A-E]{2})A?B?C?D?E?\)?)"
    r"(?=[\s.。*}$]*\Z| ?[都均]| ?(?:are|选?项[都均]))"
)
_BOLD = re.compile(r"\*\*(?:[Oo]ption )?\(?([A-J])(?:\)?\*\*|[.):](?:[^*\n]{0,200}\*\*)?)")
_REJECTED = re.compile(r"[*)]* (?:(?:is|would be) (?:wrong|incorrect|not|false)|(?:选?项)?(?:是?错|不[正对符]))")
_SET_OFF = re.compile(
    r"(?<![\w}^\\])\(([A-J])\)|\*\*([A-J])(?:\*\*|[.):])|(?:\bis|[Oo]ption|[Cc]hoice|[是为选]|选项) ([A-J])[.)。]?\s*\Z"
    r"|\b([A-J]) (?:选?项)?(?:正确|符合题意)|(?<![误错不若果])选择? ([A-J])\b"
)


def choice_letter(passage: str) -> str | None:
    """The option that `passage` opens with: C for `(c)`, `\\text{C}` or `**C.** Neon`, and AC for `A, C`."""
    passage = passage[:_LONGEST]
    if several := _SEVERAL.match(passage):
        return "".join(sorted(set(re.findall("[A-J]", several["letters"]))))
    match = _LETTER.match(passage)
    return (match["a"] or match["b"] or match["c"]).upper() if match else None


def implied_letter(reply: str) -> str | None:
    """The choice of a reply that never announces one: a letter that opens it, or that alone stands out at its end."""
    ending = reply[-_LONGEST:]
    last_line = ending.rpartition("\n")[2]
    lists_options = len(re.findall(r"^\W{0,4}[A-J][.):]", ending, re.M)) > 1
    if re.fullmatch(r"\W*[A-J]\W*", last_line) and (letter := choice_letter(last_line)):
        return letter
    for passage in () if lists_options else (reply, last_line):
        if (letter := choice_letter(passage)) and not _REJECTED.match(passage, passage.find(letter) + 1):
            return letter
    set_off = (match for match in _SET_OFF.finditer(last_line) if not _REJECTED.match(last_line, match.end()))
    letters = {"".join(match.groups("")) for match in set_off}
    if len(letters) == 1 and not (lists_options and choice_letter(last_line)):
        return letters.pop()
    bold = list(_BOLD.finditer(ending))
    if len({match[1] for match in bold}) == 1 and not _REJECTED.match(ending, bold[-1].end()):
        return bold[-1][1]
    return None
