import csv

import pandas as pd
from hypothesis import example, given, settings
from hypothesis import strategies as st

from embryo_dist.tables import read_table, write_table


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.text("=+-@'\t\r\n,\" a1é", max_size=4), min_size=1, max_size=8))
@example(["=1+1", "'=1+1", "-15", "-1+1", "007", "NA", ""])
def test_text_comes_back_as_it_was_and_is_never_a_formula(tmp_path_factory, cells):
    path = tmp_path_factory.getbasetemp() / "table.csv"
    write_table(pd.DataFrame({"=name": cells, "number": -1.5}), path)
    assert list(read_table(path)["=name"]) == cells
    with path.open(newline="", encoding="utf-8") as file:
        for cell, _ in csv.reader(file):
            assert not cell.startswith(("=", "+", "-", "@", "\t", "\r")) or cell[1:].isdigit()
