"""A worker with no model. Its setting says how long each token takes, or how it misbehaves."""

import time

from bench.peers.workers.protocol import Outcome, serve


class StandIn:
    def __init__(self, launch):
        self.versions = {"stand-in": "1"}
        self._dtype = launch.setting["dtype"]
        if self._dtype == "broken":
            raise ImportError("no kernels for this CPU")

    def run(self, order):
        print("Peers print to standard output.")
        if self._dtype == "hangs" and order.new_tokens > 2:
            time.sleep(60)
        lengths = [order.new_tokens - (self._dtype == "short")] * order.traces
        return Outcome(sum(lengths) * (float(self._dtype) if self._dtype[0].isdigit() else 1), lengths)


if __name__ == "__main__":
    serve(StandIn)
