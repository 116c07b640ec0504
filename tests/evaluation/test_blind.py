"""What a model has seen cannot judge it, whatever the ids, the channels or the folds."""

import shutil

import cv2
import numpy as np
import pandas as pd
import pytest

from embryo_dist import CompareConfig, EvaluateConfig, TrainConfig, UserError, compare, evaluate, train
from embryo_dist.runs import Run
from embryo_dist.tables import read_table, write_table
from embryo_dist.training.plan import plan
from tests import packing
from tests.browser import Page, open_page

QUICK = {"backbone": "cbr-tiny", "unfreeze": 0, "devices": 1, "wandb": "disabled"}
TRAINED, VALIDATED, TESTED = range(16), range(16, 24), range(24, 32)
NEW = range(32, 200)


def image(number):
    """Synthetic, and like no other number's."""
    coarse = np.random.default_rng(number).integers(40, 216, (16, 16), np.uint8)
    return cv2.resize(coarse, (32, 32), interpolation=cv2.INTER_CUBIC)


def shards(folder, train=(), val=(), test=(), *, prefix=None, change=None, colour=False, **columns):
    """The images of these numbers, two to a patient, with ids that begin as the folder's name does."""
    numbers, prefix = [*train, *val, *test], prefix or folder.name
    pixels = np.stack([np.atleast_3d((change or np.asarray)(image(number))) for number in numbers])
    samples = pd.DataFrame({
        "embryo": [f"{prefix}-e{n}" for n in range(len(numbers))],
        "patient": [f"{prefix}-{n // 2}" for n in range(len(numbers))],
        "split": np.repeat(["train", "val", "test"], [len(train), len(val), len(test)]),
        "viability": [("nonviable", "viable")[number % 2] for number in numbers],
    } | columns)  # fmt: skip
    return packing.pack(folder, pixels, samples, colour=colour)


def trained(data, out, **options):
    train(TrainConfig(data=data, out=out, **QUICK | options))
    return Run(out)


def planned(data, init, **options):
    return plan(TrainConfig(data=data, out=data.with_name("child"), init=init, **QUICK | options))


def on(model, data, **options):
    return evaluate(EvaluateConfig(runs=[model], data=data, out=data.with_suffix(".report"), **options))


def recompressed(pixels):
    larger = cv2.resize(pixels, (96, 96), interpolation=cv2.INTER_CUBIC)
    decoded = cv2.imdecode(cv2.imencode(".jpg", larger, [cv2.IMWRITE_JPEG_QUALITY, 80])[1], 0)
    return cv2.resize(decoded, (32, 32), interpolation=cv2.INTER_AREA)


def as_colour(pixels):
    return np.dstack([pixels] * 3)


@pytest.fixture(scope="module")
def ancestor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ancestor")
    return trained(shards(folder / "home", TRAINED, VALIDATED, TESTED), folder / "run")


@pytest.fixture
def released(ancestor, tmp_path):
    """The same run as 0.2.0 left it, with no record of images."""
    run = Run(shutil.copytree(ancestor.folder, tmp_path / "released"))
    run.images_file.unlink()
    return run


@pytest.mark.parametrize("form", [{}, {"change": recompressed}, {"change": as_colour, "colour": True}])
def test_seen_images_under_other_ids_are_left_out_with_their_patients(ancestor, tmp_path, form):
    away = shards(tmp_path / "away", test=[0, NEW[1], 16, 17, *TESTED, *NEW[2:6]], **form)
    results = on(ancestor.folder, away, unrelated_ids=True)
    assert list(read_table(tmp_path / "away.report/predictions.csv")["embryo"]) == [
        f"away-e{n}" for n in range(4, 16)
    ]
    assert results["left_out"]["seen"] == {"nonviable": 2, "viable": 2}
    assert "Left out of the test: 4 of 16 embryos" in results["notes"][-1]
    assert "Left out, as already seen 2 2" in Page((tmp_path / "away.report/report.html").read_text()).text


def test_a_test_that_is_mostly_seen_is_refused(ancestor, tmp_path):
    with pytest.raises(UserError, match="already seen 8 of the 9 patients to be tested, or their images"):
        on(ancestor.folder, shards(tmp_path / "away", test=[*TRAINED, *NEW[:2]]))


def test_an_embryo_is_known_by_a_frame_of_another_time(tmp_path):
    home = shards(tmp_path / "home", TRAINED, hpi=[90.0, 115.0] * 8, viability=["no", "no", "yes", "yes"] * 4)
    run = trained(home, tmp_path / "run", hpi=115)
    with pytest.raises(UserError, match="already seen"):
        on(run.folder, shards(tmp_path / "away", test=TRAINED[::2], viability=["no", "yes"] * 4))


def test_each_split_takes_only_what_it_may(ancestor, tmp_path):
    val, test = [0, 1, *VALIDATED[:4], 24, 25], [2, 3, 20, 21, *TESTED[2:]]
    run = trained(shards(tmp_path / "next", NEW[:8], val, test), tmp_path / "run", init=ancestor.folder)
    results, table = run.results(), read_table(run.predictions_file)
    assert list(table["embryo"]) == [f"next-e{n}" for n in (*range(10, 16), *range(20, 26))]
    assert [note.partition(",")[0] for note in results["notes"]] == [
        "Left out of validation: 2 of 8 embryos",
        "Left out of the test: 4 of 10 embryos",
    ]
    assert evaluate(EvaluateConfig(runs=[run.folder])) == results


def test_an_unlabelled_grandparent_is_remembered_once_it_is_gone(tmp_path):
    table = pd.DataFrame({"embryo": TRAINED, "patient": TRAINED, "split": "train"}).astype(str)
    frames = packing.pack(tmp_path / "frames", np.stack([image(n)[..., None] for n in TRAINED]), table)
    first = trained(frames, tmp_path / "first", method="simclr")
    second = trained(shards(tmp_path / "other", NEW[:8]), tmp_path / "second", init=first.folder)
    for folder in (frames, first.folder):
        shutil.rmtree(folder)
    with pytest.raises(UserError, match="already seen 4 of the 4 patients to be tested"):
        planned(shards(tmp_path / "next", NEW[8:16], test=TRAINED[:8]), second.folder)


def test_folds_cannot_validate_on_what_an_ancestor_trained_on(ancestor, tmp_path):
    home = shutil.copytree(ancestor.config().data, tmp_path / "moved")
    for unrelated in (False, True):
        with pytest.raises(UserError, match=r"to be validated on.*use its --folds and --fold"):
            planned(home, ancestor.folder, folds=2, unrelated_ids=unrelated)
    folded = trained(home, tmp_path / "folded", folds=2)
    assert not planned(home, folded.folder, folds=2).notes
    with pytest.raises(UserError, match="to be validated on"):
        planned(home, folded.folder, folds=2, fold=1)


@pytest.mark.parametrize("split", ["val", "test"])
def test_an_id_that_is_spelt_another_way_is_a_question(ancestor, tmp_path, split):
    data = shards(tmp_path / "next", NEW[:4], **{split: NEW[4:6]}, patient=[*"aabb", "HOME 03", "HOME 03"])
    with pytest.raises(UserError, match=r"already seen 1 of the 1 patients.*--unrelated-ids"):
        planned(data, ancestor.folder)
    assert len(planned(data, ancestor.folder, unrelated_ids=True).task.rows(split)) == 2


def test_compare_leaves_out_seen_images(ancestor, tmp_path):
    away, out = shards(tmp_path / "away", val=[0, 1, 16, 17, *NEW[:2]]), tmp_path / "out"
    compare(CompareConfig(runs=[ancestor.folder] * 2, data=away, out=out, texture_window=3))
    assert set(read_table(out / "changes.csv")["patient"]) == {"away-1", "away-2"}


def test_a_model_file_is_enough_and_every_report_says_what_is_unchecked(ancestor, tmp_path):
    model = shutil.copy(ancestor.model_file, tmp_path / "shared.safetensors")
    away = shards(tmp_path / "away", NEW[:8], NEW[8:12], NEW[12:16])
    with pytest.raises(UserError, match="name the shards with --data"):
        evaluate(EvaluateConfig(runs=[model]))
    results = evaluate(EvaluateConfig(runs=[model], data=away))
    assert results["test"] == on(ancestor.folder, away)["test"]
    (page,) = tmp_path.glob("evaluations/*/report.html")
    child = trained(away, tmp_path / "child", init=model)
    on(child.folder, shards(tmp_path / "third", test=NEW[16:20]))
    evaluate(EvaluateConfig(runs=[child.folder, model], out=tmp_path / "both"))
    others = [(tmp_path / name / "report.html").read_text() for name in ("child", "third.report", "both")]
    for text in (open_page(page).text, *others):
        assert "Overlap could not be checked" in text and "all new to" not in text


def test_a_model_file_alone_still_knows_its_own_shards(ancestor, tmp_path):
    model = shutil.copy(ancestor.model_file, tmp_path / "shared.safetensors")
    results = on(model, shutil.copytree(ancestor.config().data, tmp_path / "moved"))
    assert (results["split"], results["test"]["embryos"]) == ("test", len(TESTED))


def test_a_model_file_within_its_run_is_checked_and_holds_no_record(ancestor, tmp_path):
    with pytest.raises(UserError, match="already seen"):
        on(ancestor.model_file, shards(tmp_path / "away", test=TRAINED))
    content, record = ancestor.model_file.read_bytes(), read_table(ancestor.images_file)
    assert record["split"].value_counts().to_dict() == {"train": 16, "val": 8, "test": 8}
    assert not any(cell.encode() in content for cell in [*record["patient"], *record["hash"]])


def test_colour_and_grey_convert(ancestor, tmp_path):
    def tinted(pixels):
        return np.dstack([pixels, pixels // 2, 255 - pixels])

    def greyed(pixels):
        return cv2.cvtColor(tinted(pixels), cv2.COLOR_RGB2GRAY)

    def scores(run, name, **form):
        on(run.folder, shards(tmp_path / name, test=NEW[:6], **form))
        return list(read_table(tmp_path / f"{name}.report/predictions.csv")["score"])

    assert scores(ancestor, "a", change=tinted, colour=True) == scores(ancestor, "b", change=greyed)
    in_colour = trained(shards(tmp_path / "home", TRAINED, change=tinted, colour=True), tmp_path / "run")
    assert scores(in_colour, "c") == scores(in_colour, "d", change=as_colour, colour=True)


def test_a_run_of_0_2_0_is_checked_through_its_shards(released, tmp_path):
    assert evaluate(EvaluateConfig(runs=[released.folder]))["test"]["embryos"] == 8
    away = shards(tmp_path / "away", NEW[:8], test=[0, 1, *NEW[8:12]])
    assert on(released.folder, away)["test"]["embryos"] == 12
    assert len(planned(away, released.folder).task.rows("test")) == 4


def test_a_run_of_0_2_0_without_its_shards_is_checked_by_ids_and_says_so(released, ancestor, tmp_path):
    home = ancestor.config().data
    released.config_file.write_text(released.config_file.read_text().replace(home, str(tmp_path / "gone")))
    assert "by patient ids alone" in on(released.folder, shards(tmp_path / "away", test=NEW[:4]))["notes"][1]
    with pytest.raises(UserError, match="already seen 2 of the 2"):
        on(released.folder, shards(tmp_path / "same", test=NEW[:4], prefix="home"))

    digests = [f"{number:016x}" for number in range(16)]
    write_table(read_table(released.predictions_file).assign(digest=digests), released.predictions_file)
    renamed = shards(tmp_path / "renamed", test=NEW[:4], digest=digests[-4:])
    with pytest.raises(UserError, match="recorded only ids"):
        on(released.folder, renamed)
