import gc
import os
import socket
from pathlib import Path

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_configure(config):
    if not config.option.markexpr.startswith(
        "gpu"
    ):  # The other tests start more ranks than a machine may have GPUs.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    """Verdicts and cached shards are neither taken from the user's cache nor left in it."""
    os.environ["EMBRYO_DIST_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def thawed():
    """`cli.main` takes the process for its own, and exempts all that exists from garbage collection."""
    yield
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device, and `-m gpu`")


@pytest.fixture(scope="session")
def real_data():
    if "EMBRYO_TEST_DATA" not in os.environ:
        pytest.skip("EMBRYO_TEST_DATA does not name the folder of real images")
    return Path(os.environ["EMBRYO_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def blob_shards(tmp_path_factory):
    from tests import packing

    return packing.blobs(tmp_path_factory.mktemp("blobs"))


@pytest.fixture
def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    import pandas as pd

    from embryo_dist.tables import write_table
    from tests.evaluation.finishing import clinic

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
    from tests.evaluation.finishing import finish

    folder = tmp_path_factory.mktemp("finished")
    first = finish(home, folder / "first", ancestors=["elder"], subgroups=("site",), against=("grade",))
    return first, finish(home, folder / "second", seed=1)
