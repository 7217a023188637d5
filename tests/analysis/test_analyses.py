import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import pearsonr
from typer.testing import CliRunner

from tests import oracle
from tests.analysis.endpoint import endpoint
from tests.scripted import script_replies
from tests.tiny import load_reference, make_checkpoint
from thermo_engine import Engine, InputError, Report, analyze, evaluate
from thermo_engine.analysis.context import AnalysisConfig, AnalysisContext
from thermo_engine.analysis.quality import repetition, safe_range
from thermo_engine.analysis.records import from_file
from thermo_engine.checkpoint import open_checkpoint
from thermo_engine.cli import app
from thermo_engine.evaluation.intervals import correlation_over_units, moments

PNG = b"\x89PNG"


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("analysed")
    (folder / "sums.json").write_text(
        json.dumps([{"question": f"What is {i} + 1?", "answer": i + 1} for i in range(11)])
    )
    options = {"methods": "rs,ats,headwise", "tau": [0.7, 1], "n": 1, "max_tokens": 12, "tau_from": 2, "system": "Add."}
    evaluate(folder / "sums.json", tiny("qwen3"), out=folder / "run", seed=0, **options)
    return folder / "run"


def test_a_runs_traces_are_measured_under_their_own_prompt_tau_and_start(run, tiny):
    traces = analyze("entropy", run, limit=1).data["traces"]
    maps = [variant["tau_map"] for variant in json.loads((run / "manifest.json").read_text())["methods"]["headwise"]]
    options = {"max_tokens": 12, "tau_from": 2, "system": "Add.", "seed": 0, "entropy": True}
    with Engine(tiny("qwen3")) as engine:
        made = [
            trace for tau in ([0.7, 1], maps) for trace in engine.generate("What is 0 + 1?", tau=tau, **options).traces
        ]
    assert len(traces) == 4  # rs and ats share theirs at τ = 1.
    for found, expected in zip(traces, sorted(made, key=lambda trace: trace.tau), strict=True):
        assert "".join(found["pieces"]) == expected.text
        assert found["attention_entropy"] == pytest.approx(expected.attention_entropy, abs=1e-4)
        assert found["decoding_entropy"] == pytest.approx(expected.decoding_entropy, abs=1e-4)


def test_the_correlation_groups_and_heads_follow_from_the_tokens(run):
    analysis = analyze("entropy", run)
    x, y = (
        np.concatenate([t[name] for t in analysis.data["traces"]]) for name in ("decoding_entropy", "attention_entropy")
    )
    (found,), groups = analysis.data["correlation"], analysis.tables["groups"]
    assert found["tokens_low"] < found["tokens"] == pytest.approx(pearsonr(x, y).statistic, abs=1e-3)
    assert groups[0]["decoding_entropy"] == pytest.approx(np.sort(x)[: groups[0]["tokens"]].mean(), abs=1e-4)
    assert sum(group["tokens"] for group in groups) == len(x)
    assert np.mean([head["attention_entropy"] for head in analysis.data["heads"]]) == pytest.approx(y.mean(), abs=1e-4)
    assert "over prompts" in analysis.summary[1]


def test_the_correlations_interval_allows_for_tokens_that_go_together():
    """With no true correlation, but each trace at a level of its own in both measures."""
    draw, covered = np.random.default_rng(0), 0
    for _ in range(200):
        traces = draw.normal(size=(30, 2, 1)) + draw.normal(size=(30, 2, 40))
        _, low, high = correlation_over_units(np.stack([moments(x, y) for x, y in traces]))
        covered += low <= 0 <= high
    assert 180 <= covered <= 198


def test_any_text_can_be_measured_and_stays_text(tiny, tmp_path):
    text = "<script>alert(1)</script> \x1b[2J and then some"
    (tmp_path / "texts.csv").write_text(f'Text;tau\r\n"{text}";0,8\r\n', encoding="utf-8-sig")
    result = CliRunner().invoke(
        app, ["analyze", "entropy", str(tmp_path / "texts.csv"), "-m", str(tiny("qwen2")), "--out", str(tmp_path)]
    )
    assert (result.exit_code, "\x1b" in result.output) == (0, False)
    report = Report(tmp_path)
    (analysis,) = report.analyses[str(tmp_path)]
    (trace,) = analysis.data["traces"]
    assert ("".join(trace["pieces"]), trace["tau"]) == (text, 0.8)
    assert "&lt;" in analysis.page
    assert "<script" not in analysis.page


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_trace_of_16000_tokens_takes_no_quadratic_memory(tmp_path):
    folder = make_checkpoint(
        tmp_path, "qwen3", max_position_embeddings=20000, num_hidden_layers=1, num_attention_heads=2
    )
    program = (
        "import sys, thermo_engine; engine = thermo_engine.Engine(sys.argv[1], device='cpu', threads=1)\n"
        "peak = lambda: int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])\n"
        "before = peak(); attention = engine.entropies([5 + i * i % 300 for i in range(16000)])[1]\n"
        "print(*attention.shape, int(attention.isfinite().all()), (peak() - before) // 1024)"
    )
    *shape, finite, megabytes = map(int, subprocess.check_output([sys.executable, "-c", program, folder]).split())
    assert (shape, finite) == ([16000, 1, 2], 1)
    assert megabytes < 100  # One head's matrix of scores would be 1,000.


def test_quality_has_the_judges_score_and_the_oracles_perplexity(tiny, tmp_path, monkeypatch):
    replies = ["ab" * 20, "one two three four", "five six seven", "?!"]
    script_replies(monkeypatch, replies.__getitem__)
    with endpoint(
        lambda question, _: "hm" if "?!" in question else f'{{"score": {1 if "abab" in question else 4}}}'
    ) as (url, _):
        analysis = analyze(
            "quality", prompt="Hi", model=tiny("llama"), tau="0.5,1,1.1,2", out=tmp_path, judge="j", judge_url=url
        )
    rows = analysis.tables["by_tau"]
    assert [(row["score"], row["missing"]) for row in rows] == [(1, 0), (4, 0), (4, 0), (None, 1)]
    assert "Model-labelled" in analysis.summary[1]
    assert rows[0]["repetition"] > 0.8
    assert analysis.data["safe_range"][0]["low"] == 1
    with Engine(tiny("llama")) as engine:
        result = engine.generate("Hi", tau=1)
    prompt, reply = result.prompt_token_ids, result.traces[0].token_ids
    logits = oracle.logits(load_reference(tiny("llama")), prompt + reply)[len(prompt) - 1 : -1]
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(reply)).exp()
    assert rows[0]["perplexity"] == pytest.approx(float(expected), rel=1e-3)


def test_repetition_and_the_safe_range_in_worked_cases():
    assert [repetition(tokens) for tokens in ([1, 2, 3], range(9), [1, 2] * 4)] == [None, 0, 1 - 2 / 5]
    measures = {0.3: (0, 1), 0.5: (0.4, 1), 0.8: (0.15, 2), 1: (0.1, 2), 1.2: (0, 2.9), 1.5: (0, 3.1), 2: (0, 2)}
    rows = [{"tau": tau, "repetition": r, "perplexity": p} for tau, (r, p) in measures.items()]
    assert safe_range(rows) == (0.8, 1.2)
    assert safe_range([row | {"score": 3.7 if row["tau"] == 1.2 else 4} for row in rows]) == (0.8, 1)
    assert safe_range(rows[:3]) is None


def test_cts_goes_by_tau_and_by_temperature(tiny, tmp_path, monkeypatch):
    script_replies(monkeypatch, lambda index: "One.\n\nTwo." + "\n\nWait." * index)
    analysis = analyze("cts", prompt="Hi", model=tiny("llama"), tau="0.9,1.1", temperature="0.2,0.5,1", out=tmp_path)
    assert [(row["tau"], row["cts"]) for row in analysis.tables["by_tau"]] == [(0.9, 1), (1.1, 0.5)]
    assert [row["median"] for row in analysis.tables["by_temperature"]] == [1, 0.5, 1 / 3]
    assert "cue-word estimate" in analysis.summary[1]


def test_a_fork_has_paired_randomness_and_marks_where_branches_part(run):
    analysis = analyze("fork", run, id="3", at=4, tau=[0.5, 1, 1.000001], max_tokens=10)
    rows = [json.loads(line) for line in (run / "traces.jsonl").open()]
    original = next(row for row in rows if (row["id"], row["method"]) == ("3", "rs"))
    assert analysis.data["shared"][0]["token_ids"] == original["token_ids"][:4]
    sharp, base, twin = analysis.data["branches"]
    assert (twin["token_ids"], twin["parts_at"], base["parts_at"]) == (base["token_ids"], None, None)
    at = sharp["parts_at"]
    assert sharp["token_ids"][:at] == base["token_ids"][:at]
    assert sharp["token_ids"][at] != base["token_ids"][at]
    assert analysis.page.count("<mark>") == 1


@pytest.mark.parametrize(
    ("start", "rest", "answer"), [("So I think ", "\\boxed{3}", None), ("Hm.</think>\\boxed{3} and", " so", "3")]
)
def test_a_forks_answer_is_read_from_the_whole_reply(tiny, tmp_path, monkeypatch, start, rest, answer):
    (tmp_path / "trace.json").write_text(json.dumps([{"prompt": "Hi", "text": start + "?"}]))
    script_replies(monkeypatch, lambda _: rest)
    at = len(open_checkpoint(tiny("qwen2")).tokenizer.encode(start + "?")) - 1
    analysis = analyze("fork", tmp_path / "trace.json", model=tiny("qwen2"), tau=1, at=at, out=tmp_path)
    assert analysis.tables["branches"][0]["answer"] == answer


def test_a_runs_file_of_traces_stands_for_the_run(run):
    assert analyze("cts", run / "traces.jsonl").tables == analyze("cts", run).tables


def test_a_benchmarks_name_may_also_be_the_out_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gsm8k").mkdir()
    with AnalysisContext(AnalysisConfig("cts", "gsm8k", out="gsm8k", tau=1), print) as context:
        assert context.folder.is_dir()


def test_cts_holds_the_other_setting_nearest_its_usual_value_and_says_so(tmp_path):
    (tmp_path / "t.csv").write_text("tau,temperature,text\n0.9,0.8,One. Wait.\n1,0.8,One. Two.\n")
    analysis = analyze("cts", tmp_path / "t.csv", out=tmp_path)
    assert [row["cts"] for row in analysis.tables["by_temperature"]] == [1]
    assert analysis.summary[-1] == "The table by temperature has the traces at τ 1."


def test_a_repeated_trace_counts_once(tmp_path):
    (tmp_path / "t.csv").write_text("id,sample,text\np,0,One.\np,1,Two.\np,0,One.\n")
    with pytest.warns(UserWarning, match="repeats an earlier one"):
        assert [each.text for each in from_file(tmp_path / "t.csv")[0]] == ["One.", "Two."]


def test_messages_in_a_table_from_standard_input_are_the_traces_prompt(monkeypatch):
    table = 'text\tmessages\nHello\t[{"role": "user", "content": "Hi"}]\n'
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(table.encode())))
    assert [each.prompt for each in from_file(Path("-"))[0]] == [[{"role": "user", "content": "Hi"}]]


def test_a_traces_prompt_may_be_messages(tiny, tmp_path):
    chat = [{"role": "user", "content": "Hi"}]
    rows = [prompt | {"text": "Hello"} for prompt in ({"prompt": "Hi"}, {"prompt": chat}, {"messages": chat})]
    (tmp_path / "t.json").write_text(json.dumps(rows))
    traces = analyze("quality", tmp_path / "t.json", model=tiny("llama"), out=tmp_path).data["traces"]
    assert [trace["surprise"] for trace in traces] == pytest.approx([traces[0]["surprise"]] * 3, abs=1e-3)


TRACE = {"text": "Hello", "tau": 1, "temperature": 0.8, "sample": 0, "token_ids": [50, 60]}
RESULT = {"prompt": "Hi", "prompt_token_ids": [5], "settings": {"tau_from": "decode"}}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a"}, "give longer texts"),
        ({"text": "Hello", "tau": ""}, "`tau` is empty"),
        ({"id": "big", "text": "z q" * 3000}, "prompt big and its trace have"),
        (RESULT | {"traces": [TRACE]}, "name the model that made it"),
        (RESULT | {"traces": [TRACE | {"tau": "x"}]}, "trace 1: `tau` must be a number"),
        (None, "is no file, run folder or benchmark"),
    ],
)
def test_traces_that_cannot_be_measured_are_refused(tiny, tmp_path, row, message):
    if row:
        (tmp_path / "t.json").write_text(json.dumps([row]))
    with pytest.raises(InputError, match=message):
        analyze("quality", tmp_path / "t.json", model=tiny("llama"), out=tmp_path)


def test_every_analysis_appears_in_the_report(run, tmp_path):
    kinds = ["entropy", "quality", "cts", "fork"]
    for kind in kinds:
        assert analyze(kind, run, limit=2, **({"max_tokens": 5} if kind == "fork" else {})).figure.startswith(PNG)
    report = Report(run)
    assert [each["kind"] for each in report.to_dict()["analyses"]] == kinds
    report.save_html(tmp_path / "report.html")
    report.export(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert (page.count("data:image/png"), page.count("<iframe sandbox")) == (4, 2)
    assert (tmp_path / "quality_by_tau.csv").read_text().startswith("run,tau,traces,repetition")
    assert (tmp_path / "cts_by_tau.md").read_text().startswith("| run | τ | traces |")
    assert [each.settings["tau_from"] for each in report.analyses[str(run)]] == [2, 2, 2, "decode"]
    assert "Recommended range" in CliRunner().invoke(app, ["report", str(run)]).output


def test_a_model_folder_that_has_changed_since_the_run_is_refused(run, tmp_path):
    model = make_checkpoint(tmp_path / "model", "llama")
    evaluate(run.parent / "sums.json", model, out=tmp_path / "run", methods="rs", n=1, limit=1, max_tokens=2)
    make_checkpoint(model, "llama", seed=1)
    for named in ({}, {"model": model}):
        with pytest.raises(InputError, match="does not hold the weights"):
            analyze("entropy", tmp_path / "run", **named)


def test_results_are_measured_only_by_the_weights_that_made_them(tiny, tmp_path):
    with Engine(tiny("llama")) as engine:
        (tmp_path / "r.jsonl").write_text(json.dumps(engine.generate("Hi", tau=1, max_tokens=3).to_dict()))
    with pytest.raises(InputError, match="does not hold the weights"):
        analyze("quality", tmp_path / "r.jsonl", model=make_checkpoint(tmp_path / "m", "llama", seed=1), out=tmp_path)


def test_a_fork_keeps_the_schedule_of_its_trace(tiny, tmp_path):
    with Engine(tiny("llama")) as engine:
        first = engine.generate("Hi", tau=3, tau_until=2, max_tokens=9, seed=0, ignore_eos=True, decoding_entropy=True)
    (tmp_path / "r.jsonl").write_text(json.dumps(first.to_dict()))
    fork = analyze("fork", tmp_path / "r.jsonl", model=tiny("llama"), at=6, tau=1, max_tokens=1, out=tmp_path)
    assert fork.data["branches"][0]["decoding_entropy"] == [first.traces[0].decoding_entropy[6]]


def test_a_stored_analysis_of_format_1_opens(tmp_path):
    (tmp_path / "analysis").mkdir()
    (tmp_path / "analysis/cts.png").write_bytes(PNG)
    stored = {
        "format_version": 1,
        "kind": "cts",
        "settings": {},
        "summary": ["s"],
        "tables": {"by_tau": [{"tau": 1.0}]},
    }
    (tmp_path / "analysis/cts.json").write_text(json.dumps(stored | {"data": {}}))
    assert Report(tmp_path).to_dict()["analyses"] == [{"run": str(tmp_path)} | stored]


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("entropy", {"tau": 0.9}, "already made; leave out tau"),
        ("entropy", {"judge": "j"}, "^judge is for quality and cts"),
        ("entropy", {"prompt": "Hi"}, "either a source"),
        ("cts", {"judge_url": "http://127.0.0.1:1"}, "judge_url needs judge"),
        ("cts", {"judge": "j", "judge_url": "localhost"}, "must be an address"),
        ("cts", {"judge": "j", "judge_url": "http://127.0.0.1:PORT/v1"}, "must be an address"),
        ("fork", {"temperature": "0.5,1"}, "one number"),
        ("fork", {"tau_from": 3}, "leave out tau_from"),
        ("fork", {"id": "none"}, "no traces with the id"),
        ("fork", {"at": 99}, "so at must be below"),
        ("joy", {}, "must be entropy"),
    ],
)
def test_bad_input_is_refused(run, kind, options, message):
    with pytest.raises(InputError, match=message):
        analyze(kind, run, **options)
