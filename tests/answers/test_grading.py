import itertools

import pytest

from thermo_engine.answers import is_correct, pass_at_k
from thermo_engine.errors import InputError


@pytest.mark.parametrize(
    ("answer", "gold", "correct"),
    [
        ("1250", "5 * 250 = <<5*250=1250>>1,250\n#### 1,250", True),
        ("250", "5 * 250 = <<5*250=1250>>1,250\n#### 1,250", False),
        ("25", "025", True),
        ("3", r"We find $\boxed{3}$ after 2 steps.", True),
        (r"60\%", "60", True),
        ("6", r"60\%", False),
        ("3.142", r"\pi", True),
        ("3.141", r"\pi", False),
        ("0.33", "1/3", False),
        ("99.999", "100", False),
        ("0.0000001", "0.0000002", False),
        ("52", "52_8", False),
        ("(1, 2)", "1, 2", True),
        ("(2, 1)", "(1, 2)", False),
        ("[1, 2]", "(1, 2)", False),
        ("[1, 2)", "[1, 2]", False),
        ("x = 2, y = 1", "x = 1, y = 2", False),
        ("x = 2", "y = 2", False),
        ("1, 2", "1, 2, 3", False),
        ("f(m) = 2m + 1", "f(n) = 2n + 1", True),
        (r"\frac{\pi}{2} + n\pi", r"k\pi + \frac{\pi}{2}", True),
        ("2m + 1", "2n + 1", False),
        (r"30^\circ", r"\frac{\pi}{6}", True),
        ("30", r"\frac{\pi}{6}", False),
        ("5/8", "5:8", True),
        ("8/5", "5:8", False),
        ("m+n = 107", "107", True),
        ("m+n = 107", "108", False),
        (r"m+n \ne 107", "107", False),
        ("x + y = 5", "x - y = 5", False),
        ("a = 3, b = 5", "5", False),
        (r"\textbf{(C)}\ 12", "12", True),
        ("(C) 13", "12", False),
        ("2.5", "２．５", True),
        (None, "0", False),
    ],
)
def test_answer_against_gold(maths, answer, gold, correct):
    assert is_correct(answer, gold, maths) is correct


def test_pass_at_k_is_the_share_of_draws_with_a_correct_trace():
    for c, k in itertools.product(range(8), range(1, 8)):
        draws = list(itertools.combinations(range(7), k))
        assert pass_at_k(7, c, k) == sum(min(draw) < c for draw in draws) / len(draws)
    assert pass_at_k(10_000, 1, 5_000) == 0.5
    with pytest.raises(InputError, match="undefined"):
        pass_at_k(7, 3, 8)
