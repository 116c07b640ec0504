import pandas as pd
import pytest

from embryo_dist.tables import write_table
from tests.evaluation.finishing import clinic, finish


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    folder = clinic(tmp_path_factory.mktemp("home"), viability=["nonviable", "viable"] * 58 + [""] * 4)
    rejected = {
        "embryo": list("xyz"),
        "reason": "empty well",
        "hpi": "",
        "viability": ["viable", "viable", ""],
    }
    write_table(pd.DataFrame(rejected), folder / "rejected.csv")
    return folder


@pytest.fixture(scope="session")
def finished(home, tmp_path_factory):
    """Two replicates, the first of which descends from a model that saw the patient `elder`."""
    folder = tmp_path_factory.mktemp("finished")
    first = finish(home, folder / "first", ancestors=["elder"], subgroups=("site",), against=("grade",))
    return first, finish(home, folder / "second", seed=1)
