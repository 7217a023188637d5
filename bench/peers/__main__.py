"""thermo-engine beside its peers: `python -m bench.peers setup`, then `run` on an otherwise idle machine.

`run` goes on from whatever --out holds. `report` writes the table and the chart again.
"""

import argparse
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path

from bench.peers import environments, weights
from bench.peers.arena import Arena
from bench.peers.chart import draw
from bench.peers.contestants import ENGINE, contestants
from bench.peers.measuring import Measurer
from bench.peers.results import Results
from bench.peers.table import markdown
from bench.peers.workloads import START, WORKLOADS
from thermo_engine.kernels.machine import cpu_name, usable_cores


def setup(args: argparse.Namespace) -> int:
    models = {WORKLOADS[name].model for name in args.workloads if name != START}
    folders, failed = [weights.checkpoint(model, args.home) for model in models], False
    for peer in args.peers:
        try:
            environments.install(peer, args.home, args.device)
            for folder in folders if peer == "llama.cpp" else ():
                weights.convert(folder, args.home)
            print(f"{peer}: ready")
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"{peer}: FAILED: {error}")
            failed = True
    return int(failed)


def run(args: argparse.Namespace) -> int:
    results = Results(args.out, {"processor": _processor(args.device), "device": args.device, "threads": args.threads})
    chosen = [each for name, each in contestants(args.device).items() if name in (ENGINE, *args.peers)]
    with closing(Arena(args.home, args.threads, args.device)) as arena:
        measurer = Measurer(arena, results, chosen, args.repeats, args.limit)
        for name in args.workloads:
            measurer.start() if name == START else measurer.workload(results.workloads[name])
    return report(args)


def report(args: argparse.Namespace) -> int:
    results = Results(args.out)
    args.out.with_suffix(".md").write_text(table := markdown(results), encoding="utf-8")
    draw(results, args.out.with_suffix(".png"))
    print(table)
    return 0


def _processor(device: str) -> str:
    if device == "cpu":
        return cpu_name()
    import torch

    return f"{torch.cuda.get_device_name()} with {cpu_name()}"


def _some_of(choices: Iterable[str]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        if unknown := set(text.split(",")) - set(choices):
            raise argparse.ArgumentTypeError(f"{', '.join(sorted(unknown))}: choose from {', '.join(choices)}")
        return text.split(",")

    return names


def main(arguments: list[str] | None = None) -> int:
    peers, workloads = [name for name in contestants("cpu") if name != ENGINE], [*WORKLOADS, START]
    commands = {"setup": setup, "run": run, "report": report}
    parser = argparse.ArgumentParser("python -m bench.peers", description=__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("--peers", type=_some_of(peers), default=peers, help=",".join(peers))
    parser.add_argument("--workloads", type=_some_of(workloads), default=workloads, help=",".join(workloads))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--limit", type=float, default=120, help="stop a peer that will need more seconds (default %(default)s)"
    )
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--out", type=Path, default=Path("build/peers.json"), help="the .md and .png go beside it")
    parser.add_argument("--home", type=lambda text: Path(text).resolve(), default=environments.HOME)
    args = parser.parse_args(arguments)
    if min(args.repeats, args.limit, args.threads) <= 0:
        parser.error("--repeats, --limit and --threads must be above 0")
    return commands[args.command](args)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the workers are ended too.
    sys.exit(main())
