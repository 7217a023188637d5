import html
import json
import re
import shutil
import subprocess
import sys

import pandas
import pytest
from markdown_it import MarkdownIt

from tests.evaluation.conftest import command  # noqa: F401
from tests.evaluation.simulated import noisy, sums, write_run
from thermo_engine.evaluation.report import page

MARKUP = "</script></pre><img src=x onerror=\"document.title='ran'\"><marquee>[red]\x1b[2J"
FORMULA = "=1+1 | *b* <i>c</i> $x_$ [d](e)"


@pytest.fixture
def folder(tmp_path):
    problems = [problem | {"id": f'"><marquee>{i}', "prompt": MARKUP} for i, problem in enumerate(sums(12))]
    problems = [problem | {"level": FORMULA} for problem in problems]
    return write_run(tmp_path / "run", problems, lambda *_: f"{MARKUP} \\boxed{{<marquee>}}", taus=[0.9, 1.1])


@pytest.fixture
def report(command):  # noqa: F811
    return lambda *args: command("report", *args)


@pytest.fixture
def browse(tmp_path):
    """The page as Chromium has it, once its script has opened the first problem."""
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs chromium")
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--virtual-time-budget=5000", "--dump-dom"]
    return lambda file: (
        subprocess.run(
            [chromium, *flags, f"{file.as_uri()}#problem-0"], capture_output=True, text=True, timeout=60, check=True
        ).stdout
    )


def test_the_page_shows_markup_as_text_in_a_browser(folder, report, browse, tmp_path):
    assert report(folder, "--html", tmp_path / "page.html")[0] == 0
    dom = browse(tmp_path / "page.html")
    texts = [html.unescape(text) for text in re.findall(r"<pre[^>]*>([^<]*)</pre>", dom)]
    assert texts == [MARKUP, *[f"{MARKUP} \\boxed{{<marquee>}}"] * 4]
    assert "<marquee" not in dom
    assert "<title>ran" not in dom
    assert {link[:5] for link in re.findall(r'<\w+ [^<>]*(?:src|href)="([^#][^"]*)"', dom)} == {"data:"}


def test_a_large_run_shares_the_pages_room_among_its_problems(report, tmp_path, monkeypatch):
    folder = write_run(tmp_path / "run", sums(10), noisy(0, words=2000), methods=["rs"], n=2)
    monkeypatch.setattr(page, "MAX_CHARACTERS", 200_000)
    report(folder, "--html", tmp_path / "page.html")
    sizes = [len(packed) for packed in re.findall('data-packed="([^"]*)"', (tmp_path / "page.html").read_text())]
    assert len(sizes) == 10
    assert all(5_000 < size < 20_000 for size in sizes)


def test_exports_hold_the_json_and_no_formula_or_markup(folder, report, tmp_path):
    tables = json.loads(report(folder, "--export", tmp_path / "tables", "--json")[1])["tables"]
    assert pandas.read_csv(tmp_path / "tables/by_level.csv").level.tolist() == [f"'{FORMULA}"] * 2
    differences = pandas.read_csv(tmp_path / "tables/differences.csv")
    pandas.testing.assert_frame_equal(differences, pandas.DataFrame(tables["differences"]), rtol=1e-12)
    assert differences.difference_low.max() < 0
    rendered = MarkdownIt().enable("table").render((tmp_path / "tables/by_level.md").read_text(encoding="utf-8"))
    assert f"<td>{html.escape(FORMULA)}</td>" in rendered


def test_a_problems_traces_print_whole_and_harmless(folder, report):
    _, out, _ = report(folder, "--problem", '"><marquee>3')
    assert out.count("[red]\\x1b[2J") == 5
    assert "\x1b" not in out
    rows = [json.loads(line) for line in report(folder, "--problem", '"><marquee>3', "--json")[1].splitlines()]
    assert [(row["method"], row["tau"]) for row in rows] == [("rs", 1), ("rs", 1), ("ats", 0.9), ("ats", 1.1)]
    assert report(folder, "--problem", "nine")[0] == 2


def test_several_runs_share_each_table(folder, report, tmp_path):
    other = write_run(tmp_path / "other", sums(3), noisy(0), methods=["ats"])
    out = report(folder, other)[1]
    assert re.search(r"^run +method +Pass@1.*\n.*run +rs .*\n.*run +ats .*\n.*other +ats ", out, re.M)
    assert report(folder, tmp_path)[0] == 2


def test_it_needs_no_torch_and_names_the_extra_for_the_page(folder, tmp_path):
    program = "import sys; sys.modules.update(torch=None, matplotlib=None); from thermo_engine.cli import main; main()"
    arguments = [sys.executable, "-c", program, "report", folder]
    assert subprocess.run(arguments, capture_output=True).returncode == 0
    refused = subprocess.run([*arguments, "--html", tmp_path / "page.html"], capture_output=True, text=True)
    assert (refused.returncode, 'pip install ".[eval]"' in refused.stderr) == (2, True)
