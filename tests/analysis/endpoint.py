"""A stand-in for an OpenAI-compatible endpoint, on loopback."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def endpoint(answer):
    """`answer(question, attempt)` gives a reply's text, an error status or a raw body. Yields the URL and calls."""
    calls = []

    class Handler(BaseHTTPRequestHandler):
        """Answers chat completions as a judge's endpoint would."""

        def do_POST(self):
            question = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0]["content"]
            calls.append((question, self.headers["Authorization"]))
            reply = answer(question, sum(asked == question for asked, _ in calls))
            status = reply if isinstance(reply, int) else 200
            body = {"choices": [{"index": 0, "message": {"role": "assistant", "content": reply}}]}
            body = body if status == 200 else {"error": {"message": f"no, {self.headers['Authorization']}"}}
            with suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Retry-After-Ms", "10")
                self.end_headers()
                self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", calls
        finally:
            server.shutdown()
