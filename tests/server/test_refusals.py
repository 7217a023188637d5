import json

import openai
import pytest

from tests.server.conftest import serving
from thermo_engine.api.client import EngineClient
from thermo_engine.api.config import EngineConfig
from thermo_engine.engine.decoder import Decoder

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
JSON = {"content-type": "application/json"}


def error_of(response):
    (error,) = response.json().values()
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status_code, error["param"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("tau", value) for value in (0, -1, "1.1:0.9:0.02", "nan", [[1, 1, 1]], [[1], [1, 2]], {}, True, [])),
        *(("n", value) for value in (0, 257, 10**30, "2", True, 1.5)),
        *(("stop", value) for value in ([1], ["a"] * 33, "a" * 257, {})),
        *[("tau_from", "end"), ("tau_from", [1]), ("vote", "best"), ("early_stop", "exact"), ("task", "code")],
        *[("temperature", -1), ("top_p", 0), ("max_tokens", 0), ("seed", 2**64), ("top_logprobs", 2)],
        *[("frequency_penalty", 2.5), ("logit_bias", {"400": 1}), ("tools", [{"type": "function"}]), ("taus", 1)],
        *[("response_format", {"type": "json_object"}), ("echo", True), ("messages", [])],
        *[("add_special_tokens", True), ("reasoning_effort", "high"), ("n", 10**9), ("tau", "0.1:2:1e-12")],
        *[("tau", ["1" * 30_000, *["1"] * 4000]), ("tau", [1, True]), ("top_p", 10**400)],
        *[("min_tokens", 3), ("stop_token_ids", [400]), ("skip_special_tokens", False), ("tool_choice", "required")],
        *[("tau_until", "end"), ("tau_gain", [[1]]), ("tau_gate", -1), ("logit_bias", {"a": 1})],
        ("max_completion_tokens", 2**40),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_bad_or_unsupported_field_is_named(served, field, value, stream):
    response = served.http.post("/v1/chat/completions", json=CHAT | {field: value, "stream": stream})
    assert error_of(response) == (400, field)
    assert "--" not in response.text


def test_fields_that_ask_for_nothing_are_let_through(served):
    fields = {"frequency_penalty": 0.0, "logit_bias": {}, "tools": None, "stop": None, "user": "me", "seed": -1}
    fields |= {"min_tokens": 0, "stop_token_ids": [], "skip_special_tokens": True, "add_generation_prompt": True}
    fields |= {"tool_choice": "auto", "parallel_tool_calls": False, "use_beam_search": False, "metadata": {}}
    fields |= {"safety_identifier": "a", "prompt_cache_key": "b", "service_tier": "auto", "add_special_tokens": False}
    fields |= {"stream_options": {"include_obfuscation": False}, "functions": [], "length_penalty": 1.0}
    assert served.http.post("/v1/chat/completions", json=CHAT | fields).status_code == 200


@pytest.mark.parametrize("field", ["tau", "tau_gain"])
def test_a_client_cannot_name_a_file_of_the_servers(served, tmp_path, field):
    (tmp_path / "numbers.json").write_text("[1.0]")
    response = served.http.post("/v1/chat/completions", json=CHAT | {field: str(tmp_path / "numbers.json")})
    assert error_of(response) == (400, field)


@pytest.mark.parametrize(
    "body",
    [
        *(b"", b"{", b"[]", b"\xff", b"[" * 50_000, b'{"prompt": "\\ud800"}', b'{"prompt": "a", "tau": NaN}', b"{}"),
        *(json.dumps({"prompt": prompt}) for prompt in ("", [], [[]], [400], [-1], [1, "a"], 5, [{}], [5] * 4096)),
        json.dumps({"prompt": ["a"] * 129, "n": 2}),
    ],
    ids=lambda body: repr(body[:30]),
)
def test_a_bad_body_or_prompt_is_a_400(served, body):
    assert error_of(served.http.post("/v1/completions", content=body, headers=JSON))[0] == 400


def test_a_prompt_past_the_context_has_the_code_that_clients_look_for(served):
    for ask in (lambda: served.chat("a " * 9000), lambda: served.complete([[5], [5] * 5000])):
        with pytest.raises(openai.BadRequestError) as refusal:
            ask()
        assert refusal.value.code == "context_length_exceeded"


def test_other_refusals_have_the_same_shape(served):
    http, large = served.http, json.dumps({"prompt": "a" * (1 << 16)}).encode()
    assert error_of(http.post("/v1/completions", content=large, headers=JSON)) == (413, None)
    assert error_of(http.post("/v1/completions", content=iter([large]), headers=JSON)) == (413, None)
    assert error_of(http.post("/v1/completions", content=b'{"prompt": "a"}')) == (415, None)
    assert error_of(http.post("/v1/completions", json={"prompt": "a", "model": "other"})) == (404, "model")
    assert error_of(http.get("/v1/embeddings")) == (404, None)
    assert error_of(http.get("/v1/completions")) == (405, None)


def test_the_key_guards_v1(engine):
    with serving(engine, api_key="sesame") as served:
        assert served.chat(max_tokens=1).choices
        with pytest.raises(openai.AuthenticationError):
            served.client.with_options(api_key="sesam").models.list()
        for headers in ({}, {"authorization": "Basic sesame"}, {"authorization": "Bearer é".encode()}):
            assert error_of(served.http.post("/v1/chat/completions", json=CHAT, headers=headers)) == (401, None)
        assert served.http.get("/health").status_code == 200


def test_a_failed_step_is_reported_and_the_server_goes_on(served, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "logits", lambda *_: 1 / 0)
        with pytest.raises(openai.InternalServerError):
            served.chat()
        with pytest.raises(openai.APIError, match="the engine failed"):
            list(served.chat(stream=True))
    assert served.chat(max_tokens=1).choices


def test_a_message_names_fields_as_a_request_does_and_the_servers_own_options_as_flags(tiny):
    def refused(**fields):
        error = served.http.post("/v1/chat/completions", json=CHAT | fields).json()["error"]
        return error["param"], error["message"]

    config = EngineConfig(device="cpu", kv_cache="1MiB", threads=1)
    with EngineClient(tiny("qwen2"), config) as engine, serving(engine) as served:
        assert refused(early_stop="exact") == (
            "early_stop",
            'early_stop needs a vote to stop, such as vote="difficulty"',
        )
        assert refused(vote="--top-p")[1].endswith("not '--top-p'")

        param, message = refused(chat_template_kwargs={"enable_thinking": False})
        assert param == "chat_template_kwargs.enable_thinking"
        assert message.endswith(f"in place of {param}=false, use thinking_budget=0")

        param, message = refused(messages=[{"role": "user", "content": "x" * 3000}])
        assert (param, "it needs --kv-cache " in message) == (None, True)
