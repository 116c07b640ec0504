from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from embryo_dist.errors import UserError
from embryo_dist.tables import write_table
from tests.ingest import exports
from tests.targets.tables import cells, choose, shards_of


def transfers(folder, *outcomes, **columns):
    """A patient for each of `outcomes`, whose transfer has these cells, parted by commas."""
    each = [outcome.split(",") for outcome in outcomes]
    patients = [f"p{index}" for index, embryos in enumerate(each) for _ in embryos]
    return shards_of(folder, **{"patient": patients, "et": "1", "sacs": np.concatenate(each)} | columns)


def read(shards, **options):
    task = choose(shards, task="Sacs", transfer="ET", **options)
    return ",".join(cells(task, "sacs")), " ".join(task.notes)


@pytest.mark.parametrize(
    ("written", "said"),
    [
        (["0,0", "1,1", "2,2", "1"], "the number of"),
        (["0,", "1,", ",2", "1"], "the number of"),
        (["0,0", "0.5,0.5", "1,1", "1"], "the share of"),
        (["0%,0%", "50 %,50%", "100%,100%", "100%"], "the share of"),
        (["0,0", "50,50", "100,100", "100"], "the share of"),
        (["0/2,0/2", "1/2,1 of 2", "2/2,2/2", "1/1"], "the share of"),
        (["no,no", "yes,no", "yes,yes", "yes"], "each embryo's own"),
        (["kid-,kid-", "kid-,kid+", "kid+,kid+", "kid+"], "each embryo's own"),
    ],
)
def test_codings_of_the_same_outcomes_are_read_alike(written, said, tmp_path):
    found, notes = read(transfers(tmp_path, *written))
    assert found.replace("kid-", "no").replace("kid+", "yes") == "no,no,1 of 2,1 of 2,yes,yes,yes"
    assert (
        f"sacs is read as {said}" in notes
        and "4; of those, with a shared outcome such as 1 of 2: 1." in notes
    )


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["no,no", "yes,yes", "yes", "unknown,unknown"], "no,no,1+ of 2,1+ of 2,yes,,"),
        (["0,0", "1,1", "1"], "no,no,1+ of 2,1+ of 2,yes"),
        (["0%,0%", "100%,100%"], "no,no,yes,yes"),
        (["0", "0.67,0.67,0.67", "33,33,33"], "no,2 of 3,2 of 3,2 of 3,1 of 3,1 of 3,1 of 3"),
        (["0", "0.5"], "no,1 of 2"),  # The other embryo is not in the table.
        (["0", "2", "1,1"], "no,yes,1 of 2,1 of 2"),  # Identical twins.
        (["yes,no", "yes,", "no,"], "1 of 2,1 of 2,1+ of 2,1+ of 2,no,"),
        (["0", "2,2", "0.5,0.5", "1,1"], "no,yes,yes,1 of 2,1 of 2,1+ of 2,1+ of 2"),
        (["yes,no", *["yes,yes"] * 4], "1 of 2,1 of 2" + ",1+ of 2" * 8),  # One slip is no coding.
    ],
)
def test_no_more_is_read_than_is_known(written, expected, tmp_path):
    assert read(transfers(tmp_path, *written))[0] == expected


def test_the_test_split_has_no_say_in_how_training_is_read(tmp_path):
    shards = transfers(tmp_path, "0", "1,1", "2,2", "1,1", split=["train"] * 3 + ["test"] * 4)
    assert read(shards)[0] == "no,1+ of 2,1+ of 2,yes,yes,1 of 2,1 of 2"


def test_a_patients_transfers_and_her_discarded_embryos_stay_apart(tmp_path):
    found, notes = read(transfers(tmp_path, "1,1,0,discarded,0,", "2,2", et=[*"112", "", "", "", *"11"]))
    assert found == "1 of 2,1 of 2,no,no,no,,yes,yes" and "no et, read as discarded: 2." in notes


def test_codes_need_their_order(tmp_path):
    shards = transfers(tmp_path, "1", "2", "2,2", "1,1")
    with pytest.raises(UserError, match=r"none is 0.*--order sacs=YES,NO"):
        read(shards)
    assert read(shards, order="sacs=1,2")[0] == read(shards, positive="1")[0] == "1,2,2,2,1+ of 2,1+ of 2"


def test_where_leaves_out_a_stray_outcome_and_keeps_a_transfers_size(tmp_path):
    shards = transfers(tmp_path, *"000111", "2,2", "1,1", "ectopic", day=[*"555555555", "6", "6"])
    with pytest.raises(UserError, match=r"sacs has ectopic.*--where"):
        read(shards)
    task = choose(shards, task="sacs", transfer="et", where="day=5")
    assert list(task.samples(task.rows("train"))["sacs"]).count("1 of 2") == 1
    assert len(task.where(["sacs=1"]).rows("train")) == 4  # As the table has it.


@pytest.mark.parametrize(
    ("written", "columns", "message"),
    [
        (["0", "1,1"], {"et": ["1", "1", ""]}, "e2 implanted, and has no et"),
        (["0", "1", "0"], {"et": ["1", "1", "0"]}, "has 0, which names no transfer"),
        (["no", "yes", "no"], {"et": ["yes", "yes", "no"]}, "has no, which names no transfer"),
        (["0", "1,discarded"], {}, "e2 was discarded, and its et is not blank"),
        (["1", ",".join("0" * 9)], {}, "9 embryos, and a transfer has at most 8"),
        (["0", "2,1"], {}, "rows differ"),
        (["0", "1,0"], {"cycle": ["1", "1", "2"]}, "another cycle"),
        (["0", "0.07"], {}, "no number of embryos"),
        (["0", "1", "2", "2", "2"], {}, "many exceed their transfers"),
        (["no", "yes", "biochemical"], {}, "the first --task is the outcome"),
        ([*"000111", "-1"], {}, "sacs has -1"),
    ],
)
def test_a_table_that_cannot_be_right_is_refused(written, columns, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(transfers(tmp_path, *written, **columns))


@pytest.mark.parametrize(
    ("ids", "expected", "said"),
    [
        ("778", "1 of 2,yes,yes", "count as average ones: 1"),
        ("777", "yes,yes,yes", "Build"),
    ],
)
def test_earlier_shards_list_no_patient_for_a_rejected_embryo(ids, expected, said, tmp_path):
    shards = transfers(tmp_path, "0", "1", "2,2", et=["9", ids[0], ids[2], ids[2]])
    lost = {"embryo": ["x"], "reason": "empty well", "hpi": "", "detail": "", "et": ids[1], "sacs": "1"}
    write_table(pd.DataFrame(lost), Path(shards.location) / "rejected.csv")
    found, notes = read(shards)
    assert found == f"no,{expected}" and said in notes


def test_a_build_keeps_transfers_whole_across_times_and_rejections(tmp_path):
    """E1 has no images, and E3 has none on the later day."""
    rows = [f"E{n},P{n // 2},train,1,{count}" for n, count in enumerate("11112200")]
    labels = exports.save(tmp_path / "labels.csv", "\n".join(["embryo,patient,split,ET,sacs", *rows]))
    exports.stacks(tmp_path / "frames", [f"E{n}" for n in (0, 2, 4, 5, 6, 7)], (90, 115))
    images = exports.stacks(tmp_path / "frames", ["E3"], (90,))
    shards = exports.build(
        tmp_path / "out", images=images, labels=labels, pattern=exports.PATTERN, hpi=(90, 115)
    )
    assert read(shards)[0] == "1 of 2,1 of 2,1 of 2,yes,yes,no,no"
    for hpi, absent in ((90, 1), (115, 2)):
        task = choose(shards, task="sacs", transfer="et", hpi=hpi)
        samples, [target] = task.samples(task.rows("all")), task.targets
        assert len(target.groups(samples)[0]) - len(target.transfers(samples)[0]) == absent
