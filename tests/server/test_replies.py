"""What the official client gets, against the Python API and transformers."""

import itertools
import json
import re

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.oracle import logits, scaled_queries
from tests.scripted import script_replies
from tests.server.conftest import serving
from tests.tiny import load_reference
from thermo_engine.api.client import EngineClient
from thermo_engine.api.config import EngineConfig
from thermo_engine.server import response as responding
from thermo_engine.thinking import ThinkingSplitter

IDS = {"return_token_ids": True}
PROMPT = [7, 90, 200, 31, 44, 120, 9]


@pytest.fixture(scope="module")
def reference(tiny):
    return load_reference(tiny("qwen3"))


def test_a_plain_request_gets_one_choice_at_tau_one(served, engine):
    reply = served.chat(max_tokens=12, extra=IDS)
    ChatCompletion.model_validate(reply.to_dict())
    offline = engine.generate("Hi", tau=1, max_tokens=12, seed=reply.settings["seed"])
    (choice,), (trace,) = reply.choices, offline.traces
    assert (choice.token_ids, choice.prompt_token_ids) == (trace.token_ids, offline.prompt_token_ids)
    assert (choice.tau, choice.finish_reason, reply.settings["tau_from"]) == (1, trace.finish_reason, "decode")
    counts = len(offline.prompt_token_ids), len(trace.token_ids)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (
        *counts,
        sum(counts),
    )


@pytest.mark.parametrize(
    "options",
    [
        {"tau": "0.5:1.5:0.5", "n": 2},
        {"tau": [0.5, 2], "tau_from": "prompt", "temperature": 0},
        {"tau": [[0.5, 1, 1, 2]], "tau_from": 3, "top_k": 5, "min_p": 0.1, "repetition_penalty": 1.3, "top_p": 0.5},
        {"tau": 0.7, "n": 4, "stop": ["e", "a"], "ignore_eos": True},
    ],
)
def test_choices_are_the_offline_traces_whole_or_streamed(served, engine, options):
    options = options | {"seed": 3, "max_tokens": 30}
    results = [engine.generate(prompt, raw=True, vote="none", **options) for prompt in ("Hi", PROMPT)]
    expected = [(t.tau, t.text, t.token_ids, t.finish_reason) for result in results for t in result.traces]

    whole = served.complete(["Hi", PROMPT], extra=options | IDS)
    Completion.model_validate(whole.to_dict())
    assert [(c.tau, c.text, c.token_ids, c.finish_reason) for c in whole.choices] == expected
    assert [choice.index for choice in whole.choices] == list(range(len(expected)))

    *chunks, last = served.complete(
        ["Hi", PROMPT], stream=True, stream_options={"include_usage": True}, extra=options | IDS
    )
    for index, trace in enumerate(expected):
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        ids = [token for part in parts for token in part.token_ids]
        assert (parts[0].tau, "".join(part.text for part in parts), ids, parts[-1].finish_reason) == trace
        assert not any(part.finish_reason for part in parts[:-1])
    counts = {"prompt_tokens", "completion_tokens", "total_tokens"}
    assert (last.choices, last.usage.model_dump(include=counts)) == ([], whole.usage.model_dump(include=counts))
    assert 0 <= last.usage.accepted_tokens <= last.usage.drafted_tokens


@pytest.mark.parametrize(("tau_from", "start"), [("prompt", 0), ("decode", len(PROMPT) - 1)])
def test_echoed_logprobs_match_transformers(served, reference, tau_from, start):
    served.complete(PROMPT, max_tokens=1)  # A cached prompt still gets every value.
    extra = {"tau": [0.6, 1.5], "tau_from": tau_from, "ignore_eos": True} | IDS
    for choice in served.complete(PROMPT, max_tokens=3, echo=True, logprobs=2, seed=0, extra=extra).choices:
        ids, scores = PROMPT + choice.token_ids, choice.logprobs
        with scaled_queries(reference, choice.tau, start):
            expected = logits(reference, ids).log_softmax(-1)[:-1]
        assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
        assert scores.token_logprobs[1:] == pytest.approx(expected[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-4)
        for top, row, token in zip(scores.top_logprobs[1:], expected, scores.tokens[1:], strict=True):
            assert list(top.values())[:2] == pytest.approx(row.topk(2).values.tolist(), abs=1e-4)
            assert token in top


def test_echo_with_no_new_tokens_only_scores_the_prompt(served):
    text = "What is 17 times 23?"
    reply = served.complete(text, max_tokens=0, echo=True, logprobs=0)
    scores = reply.choices[0].logprobs
    assert (reply.choices[0].text, "".join(scores.tokens), reply.usage.completion_tokens) == (text, text, 0)
    assert all(text.startswith(token, at) for token, at in zip(scores.tokens, scores.text_offset, strict=True))
    assert [len(top) for top in scores.top_logprobs[1:]] == [1] * (len(scores.tokens) - 1)


def test_chat_logprobs_match_transformers_and_spell_the_reply(served, reference, tiny, monkeypatch):
    script_replies(monkeypatch, lambda _: "ça 🦊")
    fields = {"logprobs": True, "top_logprobs": 3, "seed": 0, "extra": IDS}
    (choice,) = served.chat(**fields).choices
    entries, prompt = choice.logprobs.content, choice.prompt_token_ids
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny("qwen3"))
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == tokenizer.decode(choice.token_ids)
    rows = logits(reference, prompt + choice.token_ids)[len(prompt) - 1 : -1].log_softmax(-1)
    for entry, row, token in zip(entries, rows, choice.token_ids, strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-4)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)
    assert [e for chunk in served.chat(stream=True, **fields) for e in chunk.choices[0].logprobs.content] == entries


@pytest.mark.parametrize(
    ("family", "text", "thinking", "answer"),
    [
        ("qwen3", "<think>\n温度 < 3\n</think>\n\nIt is 4.", "温度 < 3", "It is 4."),
        ("qwen3", "<think>\nnever done", "never done", ""),
        ("qwen3", "Write <think> first.", None, "Write <think> first."),
        ("qwen2", "The template opened this.\n</think>\n\n4", "The template opened this.", "4"),
    ],
)
def test_thinking_comes_apart_from_the_answer(tiny, monkeypatch, family, text, thinking, answer):
    script_replies(monkeypatch, lambda _: text)
    with EngineClient(tiny(family), EngineConfig(device="cpu", threads=1)) as engine, serving(engine) as served:
        message = served.chat().choices[0].message
        chunks = [ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in served.chat(stream=True)]
    assert (message.reasoning, message.reasoning_content, message.content) == (thinking, thinking, answer)
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == (thinking or "")
    assert "".join(delta.content or "" for delta in deltas) == answer


@given(
    st.lists(st.sampled_from(["<think>", "</think>", "<", "/", "think>", "</th", "ink>", "\n", " ", "a"])),
    st.booleans(),
)
def test_the_parts_do_not_depend_on_where_the_text_is_cut(pieces, opened):
    text, splitter = "".join(pieces), ThinkingSplitter(opened)
    block = re.fullmatch(r"\s*<think>\n*(.*?)(?:\n*</think>\n*(.*))?", "<think>" * opened + text, re.S)
    parts = [splitter.push(piece, last=False) for piece in pieces] + [splitter.push("", last=True)]
    assert tuple(map("".join, zip(*parts, strict=True))) == (block.groups("") if block else ("", text))


def test_thinking_is_turned_off_as_in_vllm(served, engine):
    reply = served.chat(max_completion_tokens=1, extra={"chat_template_kwargs": {"enable_thinking": False}} | IDS)
    assert reply.choices[0].prompt_token_ids == engine.generate("Hi", think=False, max_tokens=1).prompt_token_ids
    assert reply.usage.completion_tokens == 1


def test_a_vote_returns_the_winning_trace_and_the_tally(served, monkeypatch):
    replies = ["\\boxed{3}", "so \\boxed{0.5}", "no idea, sorry", "\\boxed{1/2}"]
    script_replies(monkeypatch, replies.__getitem__)
    extra = {"tau": [0.8, 0.9, 1.0, 1.1], "vote": "majority"}
    (choice,) = served.chat(extra=extra).choices
    assert (choice.message.content, choice.tau, choice.index) == ("so \\boxed{0.5}", 0.9, 0)
    tally = [{"answer": "0.5", "count": 2, "share": 0.5}, {"answer": "3", "count": 1, "share": 0.25}]
    vote = {"answer": "0.5", "method": "majority", "route": None, "confidence": 0.5, "tally": tally, "unanswered": 1}
    assert choice.vote == vote
    (chunk,) = served.chat(stream=True, extra=extra)
    assert (chunk.choices[0].delta.content, chunk.choices[0].vote) == (choice.message.content, vote)


def test_the_servers_defaults_give_a_plain_client_the_method(engine, monkeypatch):
    script_replies(monkeypatch, lambda _: "It is \\boxed{18}")
    with serving(engine, defaults={"vote": "difficulty", "n": 10, "early_stop": "exact"}) as served:
        early, full = served.chat(), served.chat(extra={"early_stop": "off"})
        plain = served.chat(extra={"vote": False})
    assert [(c.vote["answer"], c.vote["route"]) for c in early.choices + full.choices] == [("18", "easy")] * 2
    assert full.usage.completion_tokens == 110 * plain.usage.completion_tokens > 2 * early.usage.completion_tokens
    assert [(choice.tau, "vote" in choice.to_dict()) for choice in plain.choices] == [(1, False)]


def test_a_silent_vote_keeps_its_stream_alive(served, monkeypatch):
    monkeypatch.setattr(responding, "KEEP_ALIVE_SECONDS", 0.001)
    body = {"prompt": "Hi", "stream": True, "vote": True, "max_tokens": 100, "ignore_eos": True}
    events = served.http.post("/v1/completions", json=body).text.split("\n\n")
    chunk, done = (event for event in events if event.startswith("data: "))
    assert (events[0][0], done) == (":", "data: [DONE]")
    assert json.loads(chunk.removeprefix("data: "))["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(("seconds", "sizes"), [(0, [1] * 9), (1000, [1, 8])])
def test_tokens_that_come_close_together_share_a_chunk(served, monkeypatch, seconds, sizes):
    monkeypatch.setattr(responding, "CHUNK_SECONDS", seconds)
    monkeypatch.setattr(responding, "SECONDS_PER_REQUEST", 0)
    one_token_a_step = {"ignore_eos": True, "speculate": "off"}
    chunks = served.complete(max_tokens=9, stream=True, extra=IDS | one_token_a_step)
    assert [len(chunk.choices[0].token_ids) for chunk in chunks] == sizes


def test_models_and_health(served):
    assert [model.id for model in served.client.models.list()] == ["tiny"]
    assert served.client.models.retrieve("tiny").max_model_len == 4096
    assert served.http.get("/health").status_code == 200


def test_usage_may_come_with_every_chunk(served):
    options = {"include_usage": True, "continuous_usage_stats": True}
    extra = {"ignore_eos": True, "return_token_ids": True}
    *chunks, last = served.chat(max_tokens=9, stream=True, stream_options=options, extra=extra)
    counts = itertools.accumulate(len(chunk.choices[0].token_ids) for chunk in chunks)
    assert [chunk.usage.completion_tokens for chunk in chunks] == list(counts)
    assert last.usage.completion_tokens == 9


def test_a_completion_may_go_without_its_bos(tiny):
    with EngineClient(tiny("qwen2"), EngineConfig(device="cpu", threads=1)) as engine, serving(engine) as served:
        usual, bare = (
            served.complete(max_tokens=0, echo=True, extra={"return_token_ids": True, **extra}).choices[0]
            for extra in ({}, {"add_special_tokens": False})
        )
        assert usual.prompt_token_ids == [engine.checkpoint.tokenizer.bos_id, *bare.prompt_token_ids]
    assert usual.text == bare.text == "Hi"


def test_no_reasoning_effort_turns_thinking_off(served):
    def prompt(**fields):
        return served.chat(max_tokens=1, extra={"return_token_ids": True, **fields}).choices[0].prompt_token_ids

    assert prompt(reasoning_effort="none") == prompt(chat_template_kwargs={"enable_thinking": False}) != prompt()
