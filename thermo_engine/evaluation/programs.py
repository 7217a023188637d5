"""Finds the program in a trace's text, and marks it by running its test."""

import os
import re
import textwrap
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor

from thermo_engine.evaluation.problems import CodeTest
from thermo_engine.evaluation.sandbox import Sandbox
from thermo_engine.tags import THINK_CLOSE, THINK_OPEN

_FENCE = re.compile(r"^([ \t]*)```[^\n`]*$", re.M)
_MOST_PROCESSES = 8


def extract_code(text: str, entry_point: str, *, thinking: bool = False) -> str | None:
    """The last code block that defines the function, or else the first block, or else the reply as it stands."""
    _, closed, reply = text.rpartition(THINK_CLOSE)
    if (thinking and not closed) or THINK_OPEN in reply:
        return None
    reply = reply.rpartition("<answer>")[2].partition("</answer>")[0]
    prose, *parts = _FENCE.split(reply)  # Then each fence's indentation, and what follows it.
    blocks = [
        textwrap.dedent(block) if indent else block for indent, block in zip(parts[::4], parts[1::4], strict=True)
    ]
    defining = [block for block in blocks if _defines(block, entry_point)]
    return next((code for code in (*defining[-1:], *blocks, prose) if code.strip()), None)


def passes_all(sandbox: Sandbox, attempts: Sequence[tuple[str | None, CodeTest]]) -> Generator[bool, None, None]:
    """A verdict for each, in order. A program that is repeated runs once."""
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_PROCESSES))
    try:
        runs = {
            (code, test): pool.submit(sandbox.passes, _sources(code, test))
            for code, test in dict.fromkeys(attempts)
            if code is not None
        }
        for code, test in attempts:
            yield code is not None and runs[code, test].result()
    finally:
        pool.shutdown(cancel_futures=True)


def _sources(code: str, test: CodeTest) -> list[str]:
    checks = [test.test, f"check({test.entry_point})"]
    if _defines(code, test.entry_point):
        # The stub comes first for its imports and helpers. It may end on a bare signature, which needs a body.
        return [test.stub.rstrip() + ("\n    pass" if test.stub.rstrip().endswith(":") else ""), code, *checks]
    indented = code.lstrip("\r\n")[0] in " \t" or test.stub.endswith((" ", "\t"))
    return [test.stub + (code if indented else "\n" + textwrap.indent(code, "    ")), *checks]


def _defines(code: str, entry_point: str) -> bool:
    return re.search(rf"^def {re.escape(entry_point)} ?\(", code, re.M) is not None
