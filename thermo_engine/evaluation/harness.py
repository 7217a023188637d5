"""The program that a sandboxed process runs: it limits itself, runs one solution with its test, and reports.

It is passed as text to a bare interpreter, once for each solution, so it imports only what is quick to load.
"""

import marshal
import os
import resource
import signal
import sys

# The kernel does not hold root to RLIMIT_NPROC, so Python's own ways to start or signal a process are closed too.
_FORBIDDEN = ("os.fork", "os.exec", "os.system", "os.posix_spawn", "os.spawn", "os.kill", "subprocess.", "ctypes.")


def _forbid(event: str, arguments: tuple[object, ...]) -> None:
    if event.startswith(_FORBIDDEN):
        raise PermissionError(f"{event} is not allowed here")


def main() -> None:
    request = marshal.loads(sys.stdin.buffer.read())
    sys.stdin.close()
    verdict = os.dup(1)
    output = os.open(".output", os.O_WRONLY | os.O_CREAT)  # A file, so that the limit on size holds for printing too.
    os.dup2(output, 1)
    os.dup2(output, 2)
    # At a hard limit on CPU time the kernel sends SIGKILL, as an outsider would, so the soft limit comes first.
    for name, limit in request["limits"].items():
        try:
            resource.setrlimit(getattr(resource, name), (limit, limit + (name == "RLIMIT_CPU")))
        except ValueError:
            continue  # It is lower already, or this system has no such limit.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.alarm(request["seconds"])  # Holds even if the grader is killed.
    sys.addaudithook(_forbid)

    write, leave = os.write, os._exit
    try:
        namespace = {"__name__": "solution"}
        for source in request["sources"]:
            exec(compile(source, "solution.py", "exec"), namespace)
    except BaseException:
        leave(1)
    write(verdict, request["token"].encode())
    leave(0)


if __name__ == "__main__":
    main()
