"""Marks programs by running their tests."""

import os
import textwrap
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor

from thermo_engine.evaluation.code_blocks import defines
from thermo_engine.evaluation.problems import CodeTest
from thermo_engine.evaluation.sandbox import Sandbox

_MOST_PROCESSES = 8


def passes_all(sandbox: Sandbox, attempts: Sequence[tuple[str | None, CodeTest]]) -> Generator[bool | None, None, None]:
    """A verdict for each, in order, or None for one that could not be graded. A program that is repeated runs once."""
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
    if defines(code, test.entry_point):
        # The stub comes first for its imports and helpers. It may end on a bare signature, which needs a body.
        return [test.stub.rstrip() + ("\n    pass" if test.stub.rstrip().endswith(":") else ""), code, *checks]
    indented = code.lstrip("\r\n")[0] in " \t" or test.stub.endswith((" ", "\t"))
    return [test.stub + (code if indented else "\n" + textwrap.indent(code, "    ")), *checks]
