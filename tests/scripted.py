"""Makes a real engine say chosen texts, by forcing its tokens. Everything else runs as usual."""

from tests.tiny import END_OF_TURN_ID
from thermo_engine.api.progress import Progress


def script_replies(monkeypatch, reply):
    """`reply(index)` is the text of the trace at that place in the result."""
    launch = Progress.launch

    def scripted(self, spare=0):
        traces = launch(self, spare)
        for trace in traces:
            trace.forced = [*self._tokenizer.encode(reply(self.running[trace].index)), END_OF_TURN_ID]
        return traces

    monkeypatch.setattr(Progress, "launch", scripted)
