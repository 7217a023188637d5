import io
import json
import re
import sys

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from thermo_engine.errors import InputError
from thermo_engine.readers import Row, read_problems, read_prompts, read_text, text_files
from thermo_engine.readers.golds import gold_text

PROMPT = 'Café, "x";\nand y?'
ROWS = [{"id": "007", "prompt": PROMPT, "answer": "025"}, {"id": "8", "prompt": "Half of 1?", "answer": "0.5"}]
CSV = 'id,prompt,answer\n007,"Café, ""x"";\nand y?",025\n8,Half of 1?,0.5\n'
SEMICOLONS = 'id;prompt;answer\n007;"Café, ""x"";\nand y?";025\n8;Half of 1?;0,5\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def prompts_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(name, content, **keywords):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_prompts(name, **keywords)

    return read


def plain(prompts):
    return [{"id": row.id, "prompt": row.prompt, "answer": gold_text(row.row)} for row in prompts]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("name", "text"), [("p.csv", CSV), ("p.jsonl", JSONL)], ids=["csv", "jsonl"])
def test_encoding_and_line_ends_change_nothing(prompts_in, name, text, encoding, line_end):
    assert plain(prompts_in(name, text.replace("\n", line_end).encode(encoding))) == ROWS
    assert read_text(name) == text


@pytest.mark.parametrize(
    ("prompt", "encoding"),
    [
        ("What is 2 × 3 ÷ 4?", "cp1252"),
        ("Сколько будет два плюс два?", "cp1251"),
        ("一加一等于几？请一步一步地思考。", "gbk"),
        ("一に一を足すといくつになりますか。", "cp932"),
        ("일 더하기 일은 얼마입니까?", "cp949"),
    ],
)
def test_a_code_page_is_refused_unless_it_is_named(prompts_in, prompt, encoding):
    content = f"prompt\n1 + 1?\n{prompt}\n".encode(encoding)
    with pytest.raises(InputError, match=r"p\.csv, line 3: this is not valid UTF-8 text.*encoding="):
        prompts_in("p.csv", content)
    assert prompts_in("p.csv", content, encoding=encoding)[1].prompt == prompt


@pytest.mark.parametrize(("encoding", "damage"), [("utf-8", b"\xff"), ("utf-8-sig", b"\xe9"), ("utf-16", b"\xd8\xd8")])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("line", [2, 150_000])
def test_a_damaged_byte_is_refused_with_its_line(prompts_in, encoding, damage, line_end, line):
    before = (f"上, Ċ? {line_end}" * (line - 1)).encode(encoding)
    with pytest.raises(InputError, match=f"line {line}: this is not valid"):
        prompts_in("p.txt", before + damage + b"a\n" * 2)


@pytest.mark.parametrize("encoding", ["utf-9", "hex", "undefined", "utf-16", 8])
def test_a_wrong_encoding_is_refused(prompts_in, encoding):
    with pytest.raises(InputError, match="encoding"):
        prompts_in("p.csv", CSV, encoding=encoding)


def test_a_named_encoding_may_have_a_byte_order_mark(prompts_in):
    for name, text in ("p.csv", CSV), ("rows", JSONL):
        assert plain(prompts_in(name, text.encode("utf-8-sig"), encoding="utf-8")) == ROWS


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
@example('<meta charset="windows-1252"> Café')
@example("# coding: gbk\n一加一")
@example("ID3,Café")
@example("%PDF-é")
@example("\x1b[1m1\x1b[0m \x1b$B")
@example("+ADw- ~{<:Ky~} é")
@pytest.mark.filterwarnings("error")
def test_valid_utf8_is_never_misread(text):
    assert text_files.as_text(io.BytesIO(text.encode()), "a file").read() == text


LAYOUTS = {
    "semicolons.csv": SEMICOLONS,
    "sep-line.csv": "sep=;\n" + SEMICOLONS,
    "titles.csv": "My questions, March\nPrompt\n,,\n" + CSV,
    "headers.CSV": CSV.replace("id,prompt,answer", " ID,Question ,ANSWER"),
    "empty-rows.csv": CSV.replace("\n8,", "\n\n,,\n8,") + ",,\n\n",
    "joined.csv": CSV.replace("\n8,", "\n\ufeffid,prompt,answer\n8,"),
    "tabs.tsv": 'id\tprompt\tanswer\n007\t"Café, ""x"";\nand y?"\t025\n8\tHalf of 1?\t0.5\n',
    "unicode-text.txt": 'id\tprompt\tanswer\n007\t"Café, ""x"";\nand y?"\t025\n8\tHalf of 1?\t0.5\n',
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "kept-as-text.csv": CSV.replace("007", '="007"').replace("025", "'025"),
    "fenced.csv": f"```csv\n{CSV}```\n",
    "pandas.json": json.dumps({name: {str(i): row[name] for i, row in enumerate(ROWS)} for name in ROWS[0]}),
    "lines.json": JSONL,
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "numbers.jsonl": JSONL.replace('"8"', "8.0").replace('"0.5"', "0.5"),
}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.filterwarnings("error")
def test_layout_changes_nothing(prompts_in, name):
    assert plain(prompts_in(name, LAYOUTS[name])) == ROWS


@pytest.mark.parametrize("text", [CSV, JSONL])
def test_standard_input_is_recognised_by_its_content(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert plain(read_prompts("-")) == ROWS


def test_parquet_needs_its_extra(tmp_path, monkeypatch):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "p.parquet")
    assert plain(read_prompts(tmp_path / "p.parquet")) == ROWS
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=re.escape('pip install ".[parquet]"')):
        read_prompts(tmp_path / "p.parquet")


def test_parquets_narrow_floats_and_unmarked_text_keep_their_meaning(tmp_path):
    columns = {"prompt": pyarrow.array(["Café".encode()]), "answer": pyarrow.array([0.1], pyarrow.float32())}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "p.parquet")
    assert plain(read_prompts(tmp_path / "p.parquet")) == [{"id": "0", "prompt": "Café", "answer": "0.1"}]


def test_text_file_and_lone_column_keep_commas(prompts_in):
    rows = prompts_in("p.txt", 'Question, answer\n\n[1, 2] or "3"?\n')
    assert [(row.id, row.prompt) for row in rows] == [("0", "Question, answer"), ("1", '[1, 2] or "3"?')]
    assert rows[1].where == "p.txt, line 3"
    assert prompts_in("p.csv", "prompt\nAdd 1, 2; then 3\n")[0].prompt == "Add 1, 2; then 3"
    assert prompts_in("p.csv", "prompt;\nHi, you;\n")[0].prompt == "Hi, you"


def test_prompt_may_be_messages_or_token_ids(prompts_in):
    rows = prompts_in("p.jsonl", json.dumps({"messages": CHAT}) + '\n{"prompt": [1, 2.0]}')
    assert [row.prompt for row in rows] == [CHAT, [1, 2]]
    assert prompts_in("p.tsv", f"id\tmessages\na\t{json.dumps(CHAT)}\n")[0].prompt == CHAT


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", CSV + "8,Again,1\n", "p.csv, line 5: the id '8' is already taken by p.csv, line 4"),
        ("p.csv", CSV + "9,Add 1, 2,3\n", "p.csv, line 5: the header on line 1 has 3 cells, but this row has 4"),
        ("p.csv", CSV + '9,"Open,3\n10,b,4\n', "p.csv, line 5: unexpected end of data"),
        ("p.csv", CSV + "9,,3\n", "p.csv, line 5: `prompt` is empty"),
        ("p.csv", CSV + "Total,,25.5\n", "p.csv, line 5: this looks like a spreadsheet's row of totals"),
        ("p.csv", "prompt,Prompt\na,b\n", "line 2: two columns are named `prompt`"),
        ("p.csv", "prompt;answer\nRoots?;2,5\n", "line 2: `answer` is 2,5, which may or may not have a decimal comma"),
        ("p.csv", "prompt;answer\na;1.200\nb;0,5\n", "line 2: `answer` is 1.200, in a file with decimal commas"),
        ("p.csv", 'prompt\n"Hello" in French?\n', "line 2: there is text after a closing quote"),
        ("p.csv", "What is 1+1?\n", "line 1: expected a header"),
        ("p.csv", "id,prompt,answer\n,-,(kg)\n1,a,2\n", "line 2: this looks like a row of units"),
        ("p.json", '[{"prompt": "a",}]', "remove the comma before the closing bracket"),
        ("p.jsonl", "{'prompt': 'a'}", "straight double quotes"),
        ("p.jsonl", "// mine\n" + JSONL, "line 1: not valid JSON: Expecting value at column 1; JSON has no comments"),
        ("p.csv", CSV + "9,b,#DIV/0!\n", "line 5: `answer` is #DIV/0!, a spreadsheet's error"),
        ("p.csv", "prompt\n", "p.csv has no rows"),
        ("p.csv", "prompt\nCafé\n".encode() + b"caf\xc3", "line 3: this is not valid UTF-8"),
        ("p.csv", b"prompt\nWhat is\0 this?\n" + b"And this?\n" * 9, "line 2: there is a NUL byte"),
        ("p.csv.gz", b"\x1f\x8b\x08\0", "is compressed"),
        ("p.xlsx", b"PK\x03\x04", "save it as CSV"),
        ("p.parquet", b"PAR1 cut short", "not a readable Parquet file"),
        ("p.jsonl", JSONL + '{"prompt": "cut', "p.jsonl, line 3: not valid JSON"),
        ("p.jsonl", '{"query": "a"}', "line 1: expected a column named `prompt`"),
        ("p.jsonl", '{"prompt": "a", "prompt": "b"}', "'prompt' appears twice"),
        ("p.jsonl", '{"prompt": "\\ud83d"}', "half of a character"),
        ("p.jsonl", '{"messages": [{"content": "a"}]}', "line 1, message 1: expected a column named `role`"),
        ("p.json", '[\n{"prompt": "a"},\n{"prompt": {}}\n]', "p.json, line 3: `prompt` must be text"),
        ("p.json", '[{"prompt": "a"},\n', "the list never closes"),
        ("p.jsonl", '{"prompt": ' + "[" * 64 + "]" * 64 + "}", "limit of 64 levels"),
        ("p.json", "[" * 100_000, "limit of 64 levels"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_file_is_refused_with_its_place_and_cause(prompts_in, name, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        plain(prompts_in(name, content))


@pytest.mark.parametrize(
    "meant", [r"\boxed{\frac{1}{2}}", r"x \neq 3", r"\tan(x) \times \theta", r"$\nu \to 0$", r"\beta \right)"]
)
def test_latex_with_single_backslashes_is_read_as_it_was_meant(prompts_in, meant):
    assert prompts_in("p.jsonl", f'{{"prompt": "{meant}"}}')[0].prompt == meant


@pytest.mark.parametrize(
    "text",
    [
        *("one\nequals one", "a\n\tto = 1", "1.\nnot so"),
        *("costs $5\nor $6", "d) $4\ne) $5", "d. 4$\ne. 5$", "It is $4,\nnot $5", "$4\tto $5"),
    ],
)
def test_a_real_line_break_or_tab_stays(prompts_in, text):
    assert prompts_in("p.jsonl", json.dumps({"prompt": text}))[0].prompt == text


@pytest.mark.parametrize(("cell", "cause"), [("2-Jan", "a fraction"), ("1.23457E+11", "a long number")])
def test_what_a_spreadsheet_may_have_changed_is_refused_until_its_column_is_named(prompts_in, cell, cause):
    content = f"prompt,answer\na,{cell}\nb,{cell}\n"
    with pytest.raises(InputError, match=f"line 2: .*{cause}.*gold=answer"):
        gold_text(prompts_in("p.csv", content)[0].row)
    with pytest.warns(UserWarning, match="taken as it is") as caught:
        assert [gold_text(row.row) for row in prompts_in("p.csv", content, column="gold=answer")] == [cell, cell]
    assert len(caught) == 1


def test_short_rows_are_warned_of_once(prompts_in):
    with pytest.warns(UserWarning, match="line 3: this row has 2 of 3 cells") as caught:
        prompts_in("p.csv", "id,prompt,answer\n1,a,2\n2,b\n3,c\n")
    assert len(caught) == 1


def test_a_number_beside_another_prompt_column_is_refused(prompts_in):
    with pytest.raises(InputError, match="prompt=question"):
        prompts_in("p.csv", "problem,question\n1,Why?\n")


def test_a_system_column_is_applied(prompts_in):
    first, second = prompts_in("p.csv", "prompt,system\nWhy?,Be brief.\nHow?,\n")
    assert first.prompt == [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    assert second.prompt == "How?"


@pytest.mark.parametrize("mark", ["NA", "NaN", "<NA>", "NULL"])
def test_a_tables_mark_for_no_value_is_no_answer(tmp_path, mark):
    (file := tmp_path / "traces.csv").write_text(f"id,tau,answer,text\np,1,{mark},\np,1,{mark},It is 4.\np,1,18,\n")
    assert [trace.answer for trace in read_problems(file)[0].traces] == [None, "4", "18"]
    assert read_problems(file, "text")[0].traces[0].answer == mark


def test_a_column_that_is_not_used_cannot_be_wrong(prompts_in):
    assert prompts_in("p.jsonl", '{"prompt": "a", "answer": {"text": "b"}}')[0].prompt == "a"


def test_a_row_over_the_size_limit_is_refused_when_it_spans_lines_or_is_packed(prompts_in, monkeypatch, tmp_path):
    monkeypatch.setattr(text_files, "MAX_ROW_BYTES", 1 << 20)
    with pytest.raises(InputError, match="line 3: the row, which may have an open quote, is larger"):
        prompts_in("p.csv", 'prompt\na\n"' + "b\n" * (1 << 20))
    with pytest.raises(InputError, match="line 1: the row is larger"):
        prompts_in("p.txt", "b" * ((1 << 20) + 9) + "\na\n")
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["b" * (3 << 20)]}), tmp_path / "p.parquet")
    with pytest.raises(InputError, match="a row is larger"):
        read_prompts("p.parquet")


def test_row_over_the_size_limit_is_refused(prompts_in, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_ROW_BYTES", 1 << 20)
    with pytest.raises(InputError, match="line 2: the row is larger than the limit of 1 MiB"):
        prompts_in("p.txt", "a\n" + "b" * (3 << 20))


def test_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"absent\.csv: No such file"):
        read_prompts(tmp_path / "absent.csv")


@pytest.mark.parametrize("cell", [1200, 1200.0, "1200", " 1,200 ", "1.200", "1\u202f200", "1200,0", "1.2E+03"])
def test_counts_stored_as_text(cell):
    assert Row("here", [("N Tokens", cell)]).count("n_tokens") == 1200


@pytest.mark.parametrize(
    ("others", "answer"),
    [(["It is 5."], "4"), ([], None), (["Hm.</think>5"], None), (["It is 5.", "Hm.</think>5"], None)],
    ids=["no thinking", "alone", "thinking", "both"],
)
def test_other_traces_tell_whether_one_that_was_cut_off_was_thinking(tmp_path, others, answer):
    rows = [("So \\boxed{4}. To check,", "length"), *((text, "stop") for text in others)]
    file = tmp_path / "traces.json"
    file.write_text(json.dumps([{"id": 1, "tau": 1, "text": text, "finish_reason": end} for text, end in rows]))
    assert read_problems(file)[0].traces[0].answer == answer
