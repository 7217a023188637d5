"""Estimates a trace's continuation tendency from the words with which its steps open."""

import re

from thermo_engine.tags import THINK_CLOSE, THINK_OPEN

_LEAD_IN = (
    r"(?:(?:but|and|so|oh|ah|ok|okay|well|now|then|just to be (?:sure|safe)|to be (?:sure|safe))\b[\s,.:…-]*){0,3}"
)
_CUES = (
    r"wait|hold on|hang on|hm+|uh+|oops|actually|alternatively|however|instead|maybe|perhaps|no(?=[,.!])"
    r"|on (?:second thought|the other hand)|another (?:way|approach|idea|method|thought)"
    r"|is (?:that|this) (?:right|correct)"
    r"|(?:that|this) (?:can't|cannot|doesn't|does not|isn't|is not) (?:be |seem |look )?(?:right|correct)"
    r"|i(?:'m| am) (?:not sure|confused)|i (?:made|must have made|think i made) (?:a mistake|an error)"
    r"|(?:let me|let's|let us|i should|i need to) (?:just )?"
    r"(?:double[- ]check|check|verify|confirm|make sure|re-?(?:check|consider|think|examine|calculate|do)"
    r"|try (?:another|again|a different))"
)
_TURN = re.compile(
    rf"[\W_]*(?:{_LEAD_IN}(?:{_CUES})\b|but\b|等等|不对|但是|不过|或者|也许|嗯|让我再|换个|换一种)", re.IGNORECASE
)
_NO_WORDS = re.compile(r"\s*(?:\\\[|\$\$|\\begin|[\W\d_]*$)")


def split_steps(text: str) -> list[str]:
    """Paragraphs, or failing those lines, or sentences. A formula on its own belongs to the step before it.

    Of a trace that thinks, only the thinking counts: what follows is a summary.
    """
    thinking, _, reply = text.partition(THINK_CLOSE)
    text = thinking.replace(THINK_OPEN, "").strip() or reply.strip()
    steps: list[str] = []
    for separator in (r"\n\s*\n", r"\n", r"(?<=[.!?])\s+|(?<=[。！？])"):
        steps = []
        for part in filter(str.strip, re.split(separator, text)):
            if steps and _NO_WORDS.match(part):
                steps[-1] += f"\n{part}"
            else:
                steps.append(part.strip())
        if len(steps) > 1:
            break
    return steps


def continuations(text: str) -> list[bool]:
    """For each step after the first, whether it goes on from the one before."""
    return [not _TURN.match(step[:200].replace("’", "'")) for step in split_steps(text)[1:]]
