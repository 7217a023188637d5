"""A worker with no model. Its setting says how long each token takes, or how it misbehaves."""

import fcntl
import os
import time

from bench.peers.workers.protocol import Outcome, serve


def take_the_gpu(weights, name, kv_cache):
    """A locked file plays the GPU, so this fails while another worker lives. The file lists each name and cache."""
    gpu = os.open(f"{weights}/gpu", os.O_CREAT | os.O_WRONLY | os.O_APPEND)
    fcntl.flock(gpu, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.write(gpu, f"{name} {kv_cache}\n".encode())


class StandIn:
    """Reports made-up times."""

    def __init__(self, launch):
        self.versions = {"stand-in": "1"}
        self._dtype = launch.setting.get("dtype") or os.environ.get("STAND_IN_DTYPE", "0.0001")
        if self._dtype == "broken":
            raise ImportError("no kernels for this CPU")
        if launch.device == "cuda":
            take_the_gpu(launch.weights, "ours", launch.kv_cache)

    def run(self, order):
        print("Peers print to standard output.")
        if self._dtype == "hangs" and order.new_tokens > 2:
            time.sleep(60)
        lengths = [length - (self._dtype == "short") for length in order.lengths]
        return Outcome(sum(lengths) * (float(self._dtype) if self._dtype[0].isdigit() else 1), lengths)


if __name__ == "__main__":
    serve(StandIn)
