"""The script of a `LimitedProcess`. It imports nothing from the package, and so starts quickly."""

import importlib.util
import json
import os
import resource
import select
import signal
import sys
from contextlib import suppress


def serve(program: str, parent: int, seconds: float, memory: int) -> None:
    """Answers each line of JSON on standard input with a line of JSON. The first line out says that it is ready."""
    replies, sys.stdout = sys.stdout, sys.stderr
    spec = importlib.util.spec_from_file_location("program", program)
    assert spec is not None
    assert spec.loader is not None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    with suppress(ValueError, OSError):  # A lower limit is already in force, or the system has none.
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    print("[]", file=replies, flush=True)
    while os.getppid() == parent:
        if not select.select([sys.stdin], [], [], 1.0)[0]:
            continue
        if not (line := sys.stdin.readline()):
            return
        # This timer counts CPU time, so a busy machine cannot set it off. Its signal ends the process even inside one
        # endless multiplication, and whether or not the parent still lives.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        reply = json.dumps(module.answer(json.loads(line)))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(reply, file=replies, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]))
