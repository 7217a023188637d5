"""Many clients at once, and clients that leave."""

import http.client
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import openai
import pytest

from tests.server.conftest import Served, serving
from thermo_engine.api.client import EngineClient
from thermo_engine.api.config import EngineConfig

IDS = {"return_token_ids": True}
LONG = {"max_tokens": 4000, "ignore_eos": True}


def begin(served, **fields):
    """Sends a request, and reads nothing."""
    connection = http.client.HTTPConnection(served.url.removeprefix("http://"))
    body = json.dumps({"prompt": "Hi", **LONG, **fields})
    connection.request("POST", "/v1/completions", body, {"content-type": "application/json"})
    return connection


def tokens_of(stream):
    return (token for chunk in stream for token in chunk.choices[0].token_ids)


def test_64_clients_of_which_a_third_leave(tiny, engine):
    def options(client):
        return {"tau": 0.9 + client % 11 / 50, "seed": client, "ignore_eos": True, "max_tokens": 40}

    def ask(client):
        extra = options(client) | IDS
        if client % 3 == 0:
            with served.chat(f"Question {client}", stream=True, extra=extra | LONG) as stream:
                return list(islice(tokens_of(stream), 3))
        if client % 3 == 1:
            return served.chat(f"Question {client}", extra=extra).choices[0].token_ids
        return list(tokens_of(served.chat(f"Question {client}", stream=True, extra=extra)))

    with (
        EngineClient(tiny("qwen3"), EngineConfig(device="cpu", threads=1)) as cold,
        serving(cold) as served,
        ThreadPoolExecutor(64) as pool,
    ):
        replies = list(pool.map(ask, range(64)))
        served.wait_for("open_requests", 0)
        served.wait_for("pages_in_use", 0)
        assert [served.metric("requests_total", status=status) for status in ("200", "499")] == [42, 22]
        assert served.metric("generated_tokens_total") < 22 * LONG["max_tokens"] / 4
    for client, tokens in enumerate(replies):
        offline = engine.generate(f"Question {client}", **options(client)).traces[0].token_ids
        assert tokens == (offline if client % 3 else offline[:3])


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"stream": True, "vote": "majority", "tau": 1}])
def test_a_client_that_leaves_frees_its_pages(served, fields):
    before = served.metric("generated_tokens_total")
    connection = begin(served, n=8, **fields)
    served.wait_for("running_traces", 8)
    assert served.metric("pages_in_use") > 0
    connection.close()
    for gauge in ("open_requests", "running_traces", "pages_in_use"):
        served.wait_for(gauge, 0)
    assert served.metric("generated_tokens_total") - before < 4 * LONG["max_tokens"]


def test_a_full_queue_gives_429_until_there_is_room(engine):
    with serving(engine, max_requests=1) as served:
        connection = begin(served, n=8)
        served.wait_for("open_requests", 1)
        with pytest.raises(openai.RateLimitError) as refusal:
            served.chat()
        assert (refusal.value.code, refusal.value.response.headers["retry-after"]) == ("queue_full", "1")
        connection.close()
        served.wait_for("open_requests", 0)
        assert served.chat(max_tokens=1).choices


def test_a_sweep_that_overfills_the_batch_does_not_starve_a_small_request(engine):
    with serving(engine, max_traces=1000) as served:
        connection = begin(served, n=600, max_tokens=1000)
        while not (served.metric("running_traces") and served.metric("waiting_traces")):
            pass
        assert served.chat(max_tokens=4).choices
        assert served.metric("generated_tokens_total") < 100_000  # Before any of the sweep's traces has ended.
        connection.close()
        served.wait_for("pages_in_use", 0)


def test_requests_with_different_tau_share_the_prompts_pages(served, engine):
    prompt = list(range(10, 330))
    served.complete(prompt, max_tokens=1, extra={"tau": 0.9})
    assert engine.generate(prompt, tau=1.1, max_tokens=1).usage.prefill_tokens < len(prompt) / 4


def test_the_command_takes_its_flags_and_drains_on_sigterm(tiny):
    flags = "--port 0 --served-model-name tiny --api-key k --tau 1.05 --threads 1"
    command = [sys.executable, "-m", "thermo_engine", "serve", "-m", tiny("qwen3"), *flags.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stderr.readline().split()[-1].removesuffix("/v1")
            assert url.startswith("http://127.0.0.1:")
            busy = subprocess.run([*command, "--port", url.split(":")[-1]], capture_output=True, text=True, timeout=60)
            assert (busy.returncode, "change --port" in busy.stderr) == (2, True)

            stream = Served(url, "k").chat(stream=True, max_tokens=1500, extra={"ignore_eos": True} | IDS)
            assert next(stream).choices[0].tau == 1.05
            process.send_signal(signal.SIGTERM)
            assert len(list(tokens_of(stream))) == 1499
            assert (process.wait(30), process.stderr.read()) == (0, "")
        finally:
            process.kill()
