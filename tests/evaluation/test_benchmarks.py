"""Runs the real Hub client against a stand-in on the loopback interface, which has each data set's layout."""

import hashlib
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pandas
import pytest

from thermo_engine import InputError, ThermoError
from thermo_engine.evaluation.benchmarks import load_problems

TRAIN = "data/train-00000-of-00001.parquet"
CHOICES = {"Correct Answer": " yes ", "Incorrect Answer 1": "no", "Incorrect Answer 2": "no", "Incorrect Answer 3": "2"}
CODE = {"prompt": "def f():\n", "canonical_solution": " 1", "test": "def check(f): pass", "entry_point": "f"}
# A data set's place, one made-up row in its columns, and the id, gold answer and level that the row should give.
LAYOUTS = {
    "gsm8k": (
        "openai/gsm8k/resolve/740312add88f781978c0658806c59bc2815b9866/main/test-00000-of-00001.parquet",
        {"question": "Q?", "answer": "So 2 * 600.\n#### 1,200"},
        ("0", "1,200", None),
    ),
    "math500": (
        "HuggingFaceH4/MATH-500/resolve/6e4ed1a2a79af7d8630a6b768ec859cb5af4d3be/test.jsonl",
        {"problem": "Q?", "solution": "S", "answer": "\\pi", "subject": "A", "level": 2, "unique_id": "test/a/1.json"},
        ("test/a/1.json", "\\pi", "2"),
    ),
    "aime24": (
        f"HuggingFaceH4/aime_2024/resolve/2fe88a2f1091d5048c0f36abc874fb997b3dd99a/{TRAIN}",
        {"id": 60, "problem": "Q?", "solution": "S", "answer": "025", "url": "u", "year": "2024"},
        ("60", "025", None),
    ),
    "aime25": (
        f"MathArena/aime_2025/resolve/c94da77eb22bbd6439e62a323bec18493a421302/{TRAIN}",
        {"problem_idx": 1, "problem": "Q?", "answer": 0, "problem_type": ["Algebra"]},
        ("1", "0", None),
    ),
    "hmmt": (
        f"MathArena/hmmt_feb_2025/resolve/6fdc4277120810ff75aa22d2d5489b91f7a262a1/{TRAIN}",
        {"problem_idx": 7, "problem": "Q?", "answer": "1, 2", "problem_type": ["Algebra"]},
        ("7", "1, 2", None),
    ),
    "gpqa": (
        "Idavidrein/gpqa/resolve/633f5ee89ab8ad4522a9f850766b73f62147ffdd/gpqa_diamond.csv",
        {"Pre-Revision Question": "old", "Question": "Q?\nMore.", **CHOICES, "Record ID": "rec1"},
        ("rec1", None, None),
    ),
    "humaneval": (
        "openai/openai_humaneval/resolve/7dce6050a7d6d172f3cc5c32aa97f52fa1a2e544/"
        "openai_humaneval/test-00000-of-00001.parquet",
        {"task_id": "HumanEval/0", **CODE},
        ("HumanEval/0", None, None),
    ),
}

# The start of the hash that format version 1 stores for those rows. It covers the prompt, and a resume compares it.
RELEASED_HASHES = {
    "gsm8k": "6d003a34e394d8ab",
    "math500": "39ffeb7c7c2b66a2",
    "aime24": "a060d02f723c5d51",
    "aime25": "f3f1d888b27534d7",
    "hmmt": "3e944e36e921006b",
    "gpqa": "c2f215dbdc708836",
    "humaneval": "2ffe45b4a0b16164",
}


class Handler(BaseHTTPRequestHandler):
    """Serves each data set's one row at its pinned place."""

    def do_GET(self):
        path = self.path.partition("?")[0].removeprefix("/datasets/")
        row = next((row for place, row, _ in LAYOUTS.values() if place == path), None)
        status, body, headers = self.server.failure or (404, b"", {})
        if row and not self.server.failure:
            table = pandas.DataFrame([row])
            body = {"csv": table.to_csv(index=False).encode(), "jsonl": json.dumps(row).encode()}.get(
                path.rpartition(".")[2], table.to_parquet()
            )
            status, headers = 200, {"X-Repo-Commit": path.split("/")[3], "ETag": hashlib.sha256(body).hexdigest()}
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(point_hub_client_at):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.failure, url = None, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        point_hub_client_at(url)
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_benchmark_loads_at_its_revision_then_from_the_cache_or_a_copy(hub, tmp_path, name):
    loaded, (_, row, (id, gold, level)) = load_problems(name, seed=0), LAYOUTS[name]
    (problem,) = loaded.problems
    assert (problem.id, problem.level) == (id, level)
    if name == "gpqa":
        assert f"\n{problem.gold}) yes\n" in problem.prompt
    else:
        assert problem.gold == gold
    assert problem.prompt.startswith("```python\ndef f():" if name == "humaneval" else "Q?\n")
    assert ("code block" if name == "humaneval" else "\\boxed{}") in problem.prompt
    assert loaded.sha256.startswith(RELEASED_HASHES[name])
    hub.failure = 503, b"", {}
    assert load_problems(name, seed=0) == loaded
    (tmp_path / "copy.jsonl").write_text(json.dumps(row))
    assert load_problems(name, seed=0, data=tmp_path / "copy.jsonl").sha256 == loaded.sha256


def test_the_gate_and_a_failing_hub_are_explained(hub):
    hub.failure = 401, b"", {"X-Error-Code": "GatedRepo"}
    with pytest.raises(InputError, match=r"huggingface.co/datasets/Idavidrein/gpqa.*hf auth login.*data=.FILE."):
        load_problems("gpqa", seed=0)
    hub.failure = 404, b"", {}
    with pytest.raises(ThermoError, match=r"HTTP 404.*data=.FILE."):
        load_problems("gsm8k", seed=0)


def test_choices_are_shuffled_by_seed_and_problem_alone(tmp_path):
    def golds(numbers, seed):
        rows = [{"Question": f"Q{number}", **CHOICES, "Record ID": f"r{number}"} for number in numbers]
        pandas.DataFrame(rows).to_csv(tmp_path / "gpqa.csv", index=False)
        problems = load_problems("gpqa", seed=seed, data=tmp_path / "gpqa.csv").problems
        assert all(f"\n{problem.gold}) yes\n" in problem.prompt for problem in problems)
        return [problem.gold for problem in problems]

    first = golds(range(400), 0)
    assert all(70 < Counter(first)[letter] < 130 for letter in "ABCD")
    assert golds(range(200, 400), 0) == first[200:]
    assert 70 < sum(a == b for a, b in zip(first, golds(range(400), 1), strict=True)) < 130


@pytest.mark.parametrize("name", ["gsm8k", "math500", "aime24", "aime25", "hmmt", "humaneval"])
def test_a_local_copy_loads_with_no_hub(tmp_path, name):
    _, row, expected = LAYOUTS[name]
    (file := tmp_path / "copy.jsonl").write_text(json.dumps(row))
    (problem,) = load_problems(name, seed=0, data=file).problems
    assert (problem.id, problem.gold, problem.level) == expected


@pytest.mark.parametrize(
    ("name", "file", "count"),
    [
        ("gsm8k", "gsm8k_test", 1319),
        ("math500", "math500_test", 500),
        ("aime24", "aime2024", 30),
        ("aime25", "aime2025", 30),
        ("hmmt", "hmmt_feb_2025", 30),
        ("humaneval", "humaneval", 164),
    ],
)
def test_the_real_files_load_whole(shared, name, file, count):
    problems = load_problems(name, seed=0, data=shared / "data" / f"{file}.jsonl").problems
    assert len({problem.id for problem in problems}) == count
    assert all(problem.code or 0 < len(problem.gold) < 100 for problem in problems)


def test_ones_own_file_is_sent_as_written_unless_an_instruction_is_given(tmp_path):
    rows = [{"id": "a", "prompt": " Hi ", "gold": 1}, {"messages": [{"role": "user", "content": "Ho"}], "answer": "x"}]
    (file := tmp_path / "mine.json").write_text(json.dumps(rows))
    assert load_problems(file, seed=0).problems[0].prompt == " Hi "
    first, second = load_problems(file, seed=0, instruction="Box it.").problems
    assert (first.prompt, second.prompt[0]["content"]) == (" Hi \n\nBox it.", "Ho\n\nBox it.")
    file.write_text(json.dumps([*rows, {"prompt": "No gold"}]))
    with pytest.raises(InputError, match="`answer` or `gold`"):
        load_problems(file, seed=0)
