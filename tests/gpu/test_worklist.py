from collections import Counter
from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from thermo_engine.kernels.gpu.worklist import CHUNK, NARROW, WIDE, list_work
from thermo_engine.kernels.plan import empty_plan

PAGE = 16


def plan_of(sequences):
    """Each is (how many pages it shares with the one before, length, how many last tokens are rows)."""
    tables, rows = np.zeros((len(sequences), max(length for _, length, _ in sequences) // PAGE + 1), np.int32), []
    for index, (shared, length, count) in enumerate(sequences):
        pages = -(-length // PAGE)
        tables[index, :pages] = 1 + 1000 * index + np.arange(pages)
        shared = min(shared, (length - 1) // PAGE, sequences[index - 1][1] // PAGE) if index else 0
        tables[index, :shared] = tables[index - 1, :shared]
        rows += [(index, position) for position in range(max(length - count, 0), length)]
    owners, positions = np.array(rows, np.int32).T
    return replace(empty_plan(1, 1), positions=positions, sequences=owners, tables=tables)


@given(
    st.lists(st.tuples(st.integers(0, 130), st.integers(1, 2100), st.integers(1, 40)), min_size=1, max_size=8),
    st.integers(1, 16),
    st.sampled_from([5, 64, 10_000]),
)
def test_every_row_meets_each_of_its_chunks_once_through_its_own_pages(sequences, group, most_parts):
    plan, met = plan_of(sequences), Counter()
    for work in list_work(plan, group, PAGE, most_parts):
        assert work.first_part[-1] <= most_parts
        assert (np.diff(work.first_part) == plan.positions[work.begin : work.end] // CHUNK + 1).all()
        for tiles, lines in ((work.narrow, NARROW), (work.wide, WIDE)):
            for first, rows, table, begin, end in tiles.tolist():
                assert rows * group <= lines
                own = range(work.begin + first, work.begin + first + rows)
                assert end == min(begin + CHUNK, plan.positions[own].max() + 1)
                for row in own:
                    pages = np.arange(begin, min(end, plan.positions[row] + 1), PAGE) // PAGE
                    assert (plan.tables.flat[table + pages] == plan.tables[plan.sequences[row], pages]).all()
                    met[row, begin] += 1
    assert met == {(row, begin): 1 for row, at in enumerate(plan.positions) for begin in range(0, at + 1, CHUNK)}


def test_a_long_shared_prefix_is_read_by_few_tiles_and_a_short_one_gets_no_pass():
    (long,), (short,) = (list_work(plan_of([(n // PAGE, n + 64, 1)] * 110), 2, PAGE, 10_000) for n in (8192, 128))
    assert (len(long.wide), len(long.narrow)) == (16 * 4, 110)
    assert (len(short.wide), len(short.narrow)) == (0, 110)
