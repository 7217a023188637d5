"""Answers as models write them. The texts are made up, and the verdicts are model-labelled."""

import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.evaluation.conftest import command  # noqa: F401
from thermo_engine.answers import Equivalence, extract_answer, is_correct

CASES = sorted((Path(__file__).parents[1] / "cases/answers").glob("*.jsonl"))


@pytest.mark.parametrize("file", CASES, ids=lambda file: file.name)
def test_grade_gives_the_expected_verdicts(command, file):  # noqa: F811
    _, out, _ = command("grade", file, "--task", file.suffixes[0][1:], "--allow-code-execution", "--json")
    expected = {row["id"]: row["expected"] for row in map(json.loads, file.read_text().splitlines())}
    assert {row["id"]: row["correct"] for row in map(json.loads, out.splitlines())} == expected


@pytest.mark.parametrize(
    ("text", "gold"),
    [
        ("所以斜边的长为3√5。", r"3\sqrt{5}"),
        ("解得x=-1或x=3。", "-1, 3"),
        ("综上，$x=2$或$x=5$。", "2, 5"),
        ("函数的最大值为5，此时x=2。", "5"),
        ("故答案为：−1/2。", "-0.5"),
        ("故答案为：(-∞，2]", r"(-\infty, 2]"),
        ("**最终答案**：$\\frac{\\pi}{3}$，共用了2步。", r"\pi/3"),
        ("### 最终答案\n\n12\n\n共2步。", "12"),
        ("答案是（1，-2），共1个。", "(1, -2)"),
        ("所以面积S=3×4=12cm²。", "12"),
        ("速度为60km/h。", "60"),
        ('{"answer": pi/6, "steps": 2}', r"\pi/6"),
        ('{"answer": "arctan(2)"}', r"\arctan 2"),
        ("She earns **18** dollars.\n\nNote: this assumes 7 days.", "18"),
        ("The answer is 18. Question: A bus has 20 seats. The answer is 7.", "18"),
        ("Here are 3 steps.\n\nQuestion: What is 2 + 2?\nAnswer: 4", "4"),
        ("答案是负5。", "-5"),
        ("答案是3.5万元。", "35000"),
        ("气温是-3℃。", "-3"),
        ("3+4=7（个）\n答：小明3天一共吃了7个苹果。", "7"),
        ("答案：2和5", "2, 5"),
        ("答案是 2π 平方厘米，因为半径是1。", r"2\pi"),
        (r"\boxed{24\text{个}}", "24"),
        (r"\boxed{1 \text{ 或 } 2}", "1, 2"),
        ("所以一共有**41**人。\n\n检验：60+41=101", "41"),
        ("That leaves 41 people.\n\nCheck: 60 + 41 = 101.", "41"),
        ("Therefore, she pays **$18**.\n\nThat is 3 more than before.", "18"),
        ("She has **12** pens.\n\nThen she buys 30, for 42.", "42"),
        ("So **16** are left.\n\nCheck: wait, I missed a box, and it is 18.", "18"),
        ("{'reasoning': 'Take 2.', 'final_answer': '3/4', 'steps': 5}", "0.75"),
        ('{"Answer": 12, "steps": [{"answer": 4}]}', "12"),
        ('{"answer": "\\frac{1}{3}", "why": "So \\boxed{2} fails; the answer is not 2."}', "1/3"),
        ('{"answer": "About 12 apples", "n": 3}', "12"),
        ('{"answer": ["2", "-3"]}', "-3, 2"),
        ('{"answer": {"x": 1, "y": 2}}', "(1, 2)"),
        ('{"answer": \\frac{1}{2}}', "0.5"),
        ('{"answer": 1e-3} is my reply, in 1 line', "0.001"),
        ('{"answer": "2\\u03c0"}', r"2\pi"),
        ('{"answer": 3}\nWait, the answer is 4.', "4"),
        (r"\boxed{\sqrt(2(1+3))}", r"\sqrt{8}"),
        ("5 + 4 = 9 shells.\n\n**Question:** What is 2 + 2?\n**Answer:** 4", "9"),
        ("Question: What is 2 + 2?\nAnswer: 4\n\nProblem: And 3 + 3?\nAnswer: 6", "4"),
        ("Q: How many boxes?\nA: 3\nQ: And pens?\nA: 18\nThe final answer is 18.", "18"),
    ],
)
def test_maths_of_the_same_kinds(maths, text, gold):
    assert is_correct(extract_answer(text, "math"), gold, maths)


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("答案是B，A项忽略了摩擦。", "B"),
        ("综上所述，本题选C。", "C"),
        ("**答案**：**D**", "D"),
        ("正确的选项是（Ｂ）。", "B"),
        ("答案为选项C", "C"),
        ("A项错误，B项错误。\n因此C项正确。", "C"),
        ("这道题选 B 比较合适。", "B"),
        (r"\boxed{I R}", None),
        (r"\boxed{A(x+1)}", None),
        ("答案：A或B", None),
        ("【答案】ACD", "ACD"),
        ("The answer is A and C.", "AC"),
        ("The answer is C, I think.", "C"),
        ("The answer is I and II only.", None),
        ("The answer is E = mc^2.", None),
        (r"\boxed{A \cup B}", None),
        (r"\boxed{F/m}", None),
        (r"\boxed{\text{H}_2\text{O}}", None),
        (r"\boxed{[A] = 2}", None),
        (r"\boxed{B}, as \boxed{12}", "B"),
        (r"\boxed{\text{C. } 2x}", "C"),
        (r"\boxed{D\ \text{Neon}}", "D"),
        ("Answer: C - 42 J", "C"),
        ("Answer: B (2)", "B"),
        ('{"answer": "J", "why": "The answer is A only if x = 0."}', "J"),
        ('{"why": "Option B is correct?", "answer": null}', None),
        ("**A** is wrong.\nNothing fits.", None),
        ("The answer is B.\n\nQuestion: Which gas?\nThe answer is D.", "B"),
    ],
)
def test_letters_of_the_same_kinds(text, letter):
    assert extract_answer(text, "choice") == letter


def test_a_json_value_that_was_cut_off_is_no_answer():
    texts = ['{"answer": 12', '{"answer": "12', '{"answer": "12", "why": "As 3']
    assert [extract_answer(text, "math", truncated=True) for text in texts] == [None, None, "12"]


@given(st.integers(), st.text(st.sampled_from([*'ab 12{}[]",:\\\n', "答"]), max_size=30), st.booleans(), st.booleans())
def test_the_answer_field_is_found_whatever_stands_beside_it(number, remark, comes_first, is_indented):
    fields = [("answer", number), ("reasoning", remark)]
    text = json.dumps(dict(fields if comes_first else fields[::-1]), indent=2 if is_indented else None)
    assert extract_answer(text, "math") == str(number)


@pytest.mark.parametrize(("name", "least"), [("gaokao_gpt4", 946), ("odyssey_deepseek_v3", 130), ("mmlu_pro", 2368)])
def test_agreement_with_public_labels(shared, maths, name, least):
    if not (file := shared / f"cases/public/{name}.jsonl.gz").exists():
        pytest.skip("needs the labelled public outputs")
    equivalences = {"math": maths, "choice": Equivalence("choice")}
    rows = [json.loads(line) for line in gzip.decompress(file.read_bytes()).splitlines()]
    verdicts = [is_correct(extract_answer(r["text"], r["task"]), r["gold"], equivalences[r["task"]]) for r in rows]
    assert sum(verdict == row["label"] for verdict, row in zip(verdicts, rows, strict=True)) >= least
