"""Starts contestants on this machine as they are needed, and keeps those of one model loaded."""

import subprocess
import time
from pathlib import Path

from bench.peers.contestants import ENGINE, CannotRunError, Contestant, Process, Setting
from bench.peers.environments import is_ready
from bench.peers.weights import checkpoint
from bench.peers.workers.protocol import Launch
from bench.peers.workloads import SMOLLM


class Arena:
    def __init__(self, home: Path, threads: int, device: str) -> None:
        self._home, self._threads, self._device = home, threads, device
        self._model = ""
        self._processes: dict[str, Process] = {}

    def process(self, contestant: Contestant, model: str, setting: Setting) -> Process:
        if model != self._model:
            self.close()
            self._model = model
        key = "-".join([contestant.name, *setting.values()])
        if key not in self._processes or self._processes[key].closed:
            if contestant.slow_to_load:  # It is large too, and does not go back to an earlier setting.
                for other in [other for other in self._processes if other.startswith(contestant.name)]:
                    self._processes.pop(other).close()
            weights = checkpoint(model, self._home)
            launch = Launch(str(weights), setting, self._threads, self._device, str(self._home / contestant.name))
            log = self._home / "logs" / f"{weights.name}-{key}.log"
            command = self._command(contestant, contestant.module)
            self._processes[key] = Process(command, launch, self._variables(contestant), log)
        return self._processes[key]

    def first_token_seconds(self, contestant: Contestant) -> float:
        weights = str(checkpoint(SMOLLM, self._home))
        command = [*self._command(contestant, "first_token"), contestant.name, weights, self._device]
        variables, began = self._variables(contestant), time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=variables) as process:
            assert process.stdout
            token, seconds = process.stdout.readline(), time.perf_counter() - began
        if not token:
            raise CannotRunError(f"it printed no token, and ended with status {process.returncode}")
        return seconds

    def close(self) -> None:
        while self._processes:
            self._processes.popitem()[1].close()

    def _command(self, contestant: Contestant, module: str) -> list[str]:
        if contestant.name != ENGINE and not is_ready(self._home / contestant.name):
            raise CannotRunError(f"it is not set up; run `python -m bench.peers setup --peers {contestant.name}`")
        return [str(contestant.python(self._home)), "-m", f"bench.peers.workers.{module}"]

    def _variables(self, contestant: Contestant) -> dict[str, str]:
        return contestant.variables(self._home, self._threads, self._device)
