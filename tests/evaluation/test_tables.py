"""Reports over tables of traces, at equal tokens, with the user's own functions, and over copies of a problem."""

import json
import math
import random
from collections import Counter
from itertools import permutations

import pandas
import pytest

from tests.evaluation import calibration
from tests.evaluation.simulated import noisy, sums, write_run
from thermo_engine import InputError, Report, evaluate
from thermo_engine.evaluation.report import charts

TWO = {"taus": [0.9, 1.1]}


def traces(methods, problems=12, n=4, seed=0):
    """`methods` has each one's chance of being right, and its tokens a trace."""
    generator, rows = random.Random(seed), []
    for method, (chance, tokens) in methods.items():
        for problem in range(problems):
            for _ in range(n):
                answer = "1" if generator.random() < chance else generator.choice(["2", "2", "3", None])
                row = {"id": f"p{problem}", "method": method, "n_tokens": tokens}
                rows.append(row | {"answer": answer, "correct": answer == "1"})
    return rows


def numbers(report):
    return {name: [row | {"run": ""} for row in rows] for name, rows in report.tables.items() if name != "methods"}


def column(report, table, name, **where):
    return [row[name] for row in report.tables[table] if where.items() <= row.items()]


def test_a_runs_traces_as_a_table_give_the_runs_report(tmp_path):
    folder = write_run(tmp_path / "run", sums(12), noisy(0), n=2, **TWO)
    rows = [json.loads(line) for line in (folder / "traces.jsonl").read_text().splitlines()]
    rows = [row | {"gold": row["id"][1:], "level": int(row["id"][1:]) % 5 + 1} for row in rows]
    assert numbers(Report(rows)) == numbers(Report(folder))
    assert set(column(Report(folder, rows), "between_runs", "difference")) == {0}


@pytest.mark.parametrize("answer", [None, "2"])
def test_a_cancelled_trace_costs_its_tokens_and_has_no_part_in_a_vote(answer):
    """The one low-τ trace that finished has all of that vote, so the problem is easy, and its answer wins."""
    traces = [(0.9, "1", "stop"), *[(0.9, answer, "cancelled")] * 2, *[(1.1, "2", "stop")] * 2]
    rows = [
        {"id": "p", "n_tokens": 10, "tau": tau, "answer": given, "correct": given == "1", "finish_reason": ending}
        for tau, given, ending in traces
    ]
    report = Report(rows)
    assert column(report, "votes", "accuracy", vote="difficulty") == [1]
    assert column(report, "vote_curve", "accuracy", k=2) == [pytest.approx(0.3)]  # 2 of 10 pairs, and half of 2 ties.
    assert column(report, "methods", "tokens") == [50]


@pytest.mark.parametrize("kind", ["frame", "generator", "csv", "jsonl", "parquet"])
def test_a_table_may_come_in_any_form(tmp_path, kind):
    rows = traces({"a": (0.5, 10), "b": (0.7, 20)})
    frame, file = pandas.DataFrame(rows), tmp_path / f"traces.{kind}"
    if kind == "jsonl":
        frame.to_json(file, orient="records", lines=True)
    elif kind in ("csv", "parquet"):
        getattr(frame, f"to_{kind}")(file)
    assert numbers(Report({"frame": frame, "generator": iter(rows)}.get(kind, file))) == numbers(Report(rows))


@pytest.mark.parametrize("weighted", [False, True])
def test_the_vote_curve_equals_enumeration_for_any_number_of_traces(weighted):
    generator = random.Random(1)
    rows = [row for row in traces({"a": (0.4, 10)}, n=5) if generator.random() < 0.7]
    rows = [row | ({"weight": generator.random()} if weighted else {}) for row in rows]
    problems = [[row for row in rows if row["id"] == id] for id in dict.fromkeys(row["id"] for row in rows)]

    def chance(own, k):
        draws, right = [own] if k >= len(own) else [*permutations(own, k)], 0
        for draw in draws:
            tally = Counter()
            for row in draw:
                tally.update({row["answer"]: row.get("weight", 1)} if row["answer"] else {})
            right += max(tally, key=tally.get, default=None) == "1"
        return right / len(draws)

    curve = Report(rows).tables["vote_curve"]
    assert [row["k"] for row in curve] == [1, 2, 3, 5]
    for row in curve:
        assert row["accuracy"] == pytest.approx(sum(chance(own, row["k"]) for own in problems) / len(problems))
        assert row["tokens"] == pytest.approx(sum(10 * min(row["k"], len(own)) for own in problems) / len(problems))


def test_shorter_traces_win_at_equal_tokens_and_that_leads_the_report():
    long = traces({"long": (0.6, 400)}, problems=40, n=12)
    report = Report(long + [row | {"method": "short", "n_tokens": 100} for row in long])
    assert set(column(report, "differences", "difference")) == {0}
    assert next(iter(report.tables)) == "by_tokens"
    assert report.runs[0]["finding"].startswith("At equal tokens, short is better than long")
    row = report.tables["by_tokens"][-1]
    (twelve,), (three,) = (column(report, "vote_curve", "accuracy", method="long", k=k) for k in (12, 3))
    assert (row["tokens"], row["traces"], row["against"]) == (1200, 12, "long")
    assert row["difference"] == pytest.approx(twelve - three)
    assert next(iter(Report(traces({"a": (0.5, 100), "b": (0.5, 101)})).tables)) != "by_tokens"


def test_gold_answers_that_are_letters_are_choices():
    rows = [{"id": "p", "n_tokens": 9, "text": "Of the 4 options, I pick (C).", "gold": "C"}]
    assert column(Report(rows), "pass_at_k", "pass_at_1") == [1]


def test_a_pruned_trace_costs_its_tokens_and_does_not_vote():
    row = {"id": "p", "method": "pruned", "gold": 7, "n_tokens": 10, "finish_reason": "cancelled", "text": "It is 3"}
    report = Report([row, row, row | {"finish_reason": "stop", "text": "7", "n_tokens": 50}, row | {"n_tokens": 0}])
    assert [report.tables["vote_curve"][-1][name] for name in ("k", "tokens", "accuracy")] == [3, 70, 1]


def test_methods_with_no_budget_in_common_are_said_to_have_none():
    (run,) = Report(traces({"long": (0.5, 400), "short": (0.5, 10)})).runs
    assert "cannot be compared at equal tokens" in run["notes"][0]


def test_a_baseline_is_the_only_method_compared_with(tmp_path, command):
    rows = traces(dict.fromkeys("abc", (0.5, 10)))
    assert {*zip(*(column(Report(rows), "differences", n) for n in ("method", "against")), strict=True)} == {
        ("b", "a"), ("c", "a"), ("c", "b")
    }  # fmt: skip
    pandas.DataFrame(rows).to_csv(file := tmp_path / "traces.csv", encoding="utf-16")
    tables = json.loads(command("report", file, "--baseline", "b", "--json")[1])["tables"]
    assert {row["against"] for name in ("differences", "by_tokens") for row in tables[name]} == {"b", None}
    status, _, errors = command("report", file, "--baseline", "z")
    assert (status, "--baseline" in errors, "a, b" in errors) == (2, True, True)
    assert "p3" in command("report", file, "--problem", "p3", "--json")[1]
    many = Report(traces({f"m{number}": (0.5, 10) for number in range(12)}, problems=2, n=1))
    assert set(column(many, "differences", "against")) == {"m0"}


def test_a_difference_that_passes_alone_may_not_pass_among_many():
    def rows(method, right):
        return [{"id": n, "method": method, "n_tokens": 1, "correct": n < right} for n in range(30)]

    assert column(Report(rows("a", 10) + rows("b", 16)), "differences", "verdict") == ["better"]
    report = Report(rows("a", 10) + rows("b", 16) + rows("c", 10))
    assert column(report, "differences", "p_corrected", method="b") == pytest.approx([3 * 2 / 2**6])
    assert report.runs[0]["finding"] == "There is no detectable difference between the methods."


def test_equal_methods_seldom_get_a_finding():
    assert calibration.false_headlines(20, 8, 20, 1) <= 0.05
    assert calibration.false_headlines(40, 2, 12, 1, copies=8, quirk=0.5) <= 0.05


def test_intervals_at_equal_tokens_hold_the_truth():
    assert all(0.9 <= share <= 0.99 for share in calibration.coverage_by_tokens(100, 30, 2))


def test_copies_of_a_problem_are_one_problem_with_more_samples(tmp_path):
    copies = [problem | {"id": f"{problem['id']}.{copy}"} for copy in range(3) for problem in sums(12)]

    def reply(problem, *_):
        return {"0": "-1", "1": problem["gold"], "2": problem["gold"] + ".0"}[problem["id"][-1]]

    report = Report(write_run(tmp_path / "a", copies, reply, methods=["rs"], taus=[1]))
    assert (report.runs[0]["problems"], report.runs[0]["traces_per_method"]) == (12, 3)
    assert column(report, "votes", "accuracy") == [1]
    assert "36 problems are copies of 12" in report.runs[0]["notes"][0]
    (run,) = Report(write_run(tmp_path / "b", copies, lambda p, *_: p["gold"], methods=["rs"], taus=[1])).runs
    assert (run["problems"], run["traces_per_method"]) == (12, 1)


def own_functions():
    return {
        "extract": lambda text: text.partition("=>")[2] or None,
        "grade": lambda answer, gold: answer == f"#{gold}",
        "weight": lambda trace: 1 / trace.n_tokens + (trace["answer"] is None),
    }


def test_own_functions_judge_a_run_or_a_table_and_leave_the_stored_grades(tmp_path):
    def reply(problem, method, tau, sample):
        return {"text": "=>#-1", "n_tokens": 50} if sample else {"text": f"=>#{problem['gold']}", "n_tokens": 5}

    folder = write_run(tmp_path / "a", sums(2), reply, methods=["rs"], taus=[1], n=3)
    before, stored = Report(folder).tables, (folder / "grades.jsonl").read_bytes()
    rows = [{"method": "rs"} | problem | reply(problem, "rs", 1, sample) for problem in sums(2) for sample in range(3)]
    for source in (folder, rows):
        report = Report(source, **own_functions())
        assert column(report, "pass_at_k", "pass_at_1") == pytest.approx([1 / 3])
        assert {row["vote"]: row["accuracy"] for row in report.tables["votes"]} == {"majority": 0, "weighted": 1}
        assert column(report, "vote_curve", "accuracy") == pytest.approx([1 / 3, 2 / 3, 1])
    assert ((folder / "grades.jsonl").read_bytes(), Report(folder).tables) == (stored, before)


def test_evaluate_takes_them_too_and_generates_nothing_again(tiny, tmp_path):
    rows = [{"problem": "1 + 1?", "answer": 2}]
    methods = {"plain": {}, "led": {"prefix": "=>", "tau": 1.1}}
    options = {"out": tmp_path / "run", "methods": methods, "n": 1, "max_tokens": 2}
    with pytest.raises(InputError, match="baseline"):
        evaluate(rows, tiny("llama"), baseline="rs", **options)
    evaluate(rows, tiny("llama"), weight=lambda trace: math.exp(sum(trace.logprobs)), **options)
    made = (tmp_path / "run/traces.jsonl").read_bytes()
    report = evaluate(rows, tiny("llama"), extract=lambda text: 2 * text.startswith("=>"), baseline="led", **options)
    assert (tmp_path / "run/traces.jsonl").read_bytes() == made
    assert column(report, "differences", "difference", metric="Pass@1", method="plain", against="led") == [-1]
    assert column(report, "methods", "tau") == ["1", "1.1"]
    assert "prefix '=>'" in column(report, "methods", "settings", method="led")[0]


GOOD = {"id": "p", "method": "a", "n_tokens": 3, "text": "2", "gold": "2"}


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "a list of rows"),
        ([GOOD, 7], {}, r"traces\[1\] is 7"),
        ([GOOD | {"n_tokens": None}], {}, "`n_tokens` is empty"),
        ([GOOD | {"n_tokens": -1}], {}, "`n_tokens` must be a whole number"),
        ([GOOD | {"id": None}], {}, "`id` is empty"),
        ([GOOD, GOOD | {"method": ""}], {}, r"traces\[1\]: `method` is empty"),
        ([GOOD, GOOD | {"method": "A"}], {}, "'A' may be 'a'"),
        ([GOOD, GOOD | {"gold": "3"}], {}, "another gold answer"),
        ([GOOD, GOOD | {"id": "q", "method": "b"}], {}, "no problem has traces of every method"),
        ([{"id": "p", "n_tokens": 3, "text": "2", "answer": "2"}], {}, "gold=answer"),
        ([GOOD | {"answer": "2", "correct": 0.5}], {}, "`correct` must be true or false"),
        ([{"id": "p", "n_tokens": 3, "answer": "2"}], {}, "a column named `correct`"),
        ([GOOD, GOOD | {"task": "text"}], {}, "but math in the first row"),
        ([GOOD | {"tau": 0.9}, GOOD], {}, "only some traces of a have a `tau`"),
        ([GOOD | {"weight": -1}], {}, "`weight` must be 0 or more"),
        ([GOOD | {"weight": 1}, GOOD], {}, "has no weight"),
        ([GOOD], {"weight": lambda trace: math.nan}, "a finite number"),
        ([GOOD], {"grade": lambda answer, gold: "no"}, "True or False"),
        ([GOOD], {"extract": "last"}, "must be a function"),
        ([GOOD], {"baselin": "a"}, "did you mean 'baseline'"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(rows, options, message):
    with pytest.raises(InputError, match=message):
        Report(rows, **options)


def test_a_table_has_a_page_and_tables_for_print(tmp_path):
    report = Report(traces({"a": (0.1, 10), "b": (0.95, 20)}, problems=20))
    report.save_html(tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text().partition("<h2 id=")[2].startswith('"by_tokens"')
    report.export(tmp_path)
    latex = (tmp_path / "differences.tex").read_text()
    assert (r"\label{tab:differences}" in latex, "better" in latex, latex.count("{*}")) == (True, False, 2)


def test_five_methods_each_get_a_panel():
    report = Report(traces(dict.fromkeys("abcde", (0.5, 10)), n=2))
    for name, panels in (("vote_curve", 5), ("by_tokens", 1 + 4)):
        assert charts.draw(name, report.tables[name], report.runs, "svg")["table"].count(b'id="axes_') == panels
