"""Matching rows in buckets on the disk gives what counting them in memory gives."""

from collections import Counter
from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastai_memsafe.store import matching
from fastai_memsafe.store.matching import ROW, Bits, Match
from fastai_memsafe.store.parts import not_stored

groups = st.lists(
    st.lists(st.tuples(st.integers(-4, 4), st.sampled_from([0, 2**40])), min_size=1), min_size=1, max_size=4
)


def as_rows(groups):
    rows = [(*row, 0, number) for number, group in enumerate(groups) for row in group]
    rows = np.array(rows, ROW)
    rows["number"] = np.arange(len(rows))
    return np.array_split(rows, 3)


@given(stored=groups, new=groups, copied=st.integers(0, 4))
def test_the_rows_of_whole_groups_are_found_once_each(tmp_path_factory, stored, new, copied):
    source = [*new, *(group[::-1] for group in stored[:copied])]
    sizes = [np.array(list(map(len, side))) for side in (stored, source)]
    match = Match(*sizes, sizes[0].sum())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matching, "BUCKET_ROWS", 7)
        match.run(as_rows(stored), as_rows(source), tmp_path_factory.getbasetemp())
    rows = list(chain(*source))
    whole = [Counter(group) <= Counter(rows) for group in stored]
    expected = Counter(rows) - Counter(
        row for group, is_whole in zip(stored, whole, strict=True) for row in group * is_whole
    )
    assert match.is_whole.tolist() == whole
    assert Counter(not_stored(rows, match.is_stored.packed(0, len(rows)))) == expected


@given(st.lists(st.booleans() | st.just(True), min_size=1, max_size=60), st.data())
def test_bits_are_cut_and_searched_anywhere(flags, data):
    bits = Bits(len(flags))
    bits.add(np.flatnonzero(flags))
    start = data.draw(st.integers(0, len(flags) - 1))
    rest = range(start, len(flags))
    assert list(not_stored(rest, bits.packed(start, len(flags)))) == [i for i in rest if not flags[i]]
    has_run = any(sum(flags[i : i + 8]) == 8 for i in range(len(flags)))
    assert bool(len(bits.runs_of_eight())) == has_run and bits.has(bits.runs_of_eight()).all()
