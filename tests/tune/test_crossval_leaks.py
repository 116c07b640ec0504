"""No fold learns anything from those whom it is tested on, and no figure is of anyone whom a fold saw."""

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from sklearn.metrics import roc_auc_score

from embryo_dist import CrossvalConfig, EvaluateConfig, UserError, evaluate
from embryo_dist.evaluation.blind import UNCHECKED
from embryo_dist.models.saved import load_card
from embryo_dist.shards.reading import Shards, open_shards
from embryo_dist.tables import read_table
from embryo_dist.tune.crossval import check_crossval
from tests import packing
from tests.evaluation.finishing import finish
from tests.tune.cohort import FROZEN, cohort, cohort_shards, cross_validate

pytestmark = pytest.mark.usefixtures("no_pages")
TRAINED = {"unfreeze": "all", "epochs": 2}


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """Two times, blank labels, patients at two clinics, copies of images, and a patient spelt two ways."""
    pixels, samples = cohort()
    samples.loc[[4, 50, 51, 52, 53], ["viability", "gardner"]] = ""
    samples.loc[[0, 10], "clinic"] = "south"
    samples.loc[13, "patient"] = "P-4"
    samples["person"] = samples["patient"].replace("P-4", "p4")
    for copy, original in ((21, 60), (24, 64), (33, 71)):
        pixels[copy] = pixels[original]
        samples["person"] = samples["person"].replace(samples["person"][copy], samples["person"][original])
    samples["fold"] = np.where(samples.index // 3 % 2, "odd", "even")
    both = pd.concat([samples.assign(hpi=90.0), samples.assign(hpi=115.0)], ignore_index=True)
    return packing.pack(tmp_path_factory.mktemp("awkward"), np.r_[pixels // 2, pixels], both)


def planned(data, out, **options):
    return check_crossval(CrossvalConfig(data=data, out=out, **FROZEN | options))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"all_patients": True, "folds": 5},
        {"folds": "clinic"},
        {"folds": "fold", "hpi": 90},
        {"folds": "clinic", "where": ["clinic=east,south"], "all_patients": True},
        {"method": "simclr"},
        {"method": "simclr", "folds": "clinic", "where": ["fold=odd"]},
        {"task": "implanted", "transfer": "transfer", "covariates": ["age", "clinic"]},
        {"task": ["gardner", "diameter"], "numeric": ["diameter"]},
    ],
    ids=str,
)
def test_everyone_is_tested_once_by_a_fold_that_has_nothing_of_her(options, awkward, tmp_path):
    samples, tested = open_shards(awkward).samples, []
    wanted = samples[(samples["split"] != "test") | options.get("all_patients", False)]
    for name, values in (condition.split("=") for condition in options.get("where", ())):
        wanted = wanted[wanted[name].isin(values.split(","))]
    for job in planned(awkward, tmp_path, **TRAINED | options):
        rows = np.union1d(job.rows, job.task.rows("train")), job.task.rows("val"), job.task.rows("test")
        train, val, test = (set(samples["person"][each]) for each in rows)
        assert train and val and test and not train & val and not (train | val) & test
        assert set(np.concatenate(rows)) <= set(wanted.index)
        tested += list(rows[2])
    labelled = wanted[(wanted["viability"] != "") | ("task" in options)]
    assert sorted(tested) == list(labelled.index[labelled["hpi"] == options.get("hpi", 115)])


def test_each_row_is_its_own_folds_and_the_test_split_is_not_read(awkward, tmp_path, monkeypatch):
    read, rows = Shards.read, set()
    monkeypatch.setattr(Shards, "read", lambda self, some, *out: rows.update(some) or read(self, some, *out))
    results, table = cross_validate(awkward, tmp_path, folds="fold", subgroups=["fold"])
    samples = open_shards(awkward).samples
    assert set(samples["split"][list(rows)]) == {"train", "val"}
    wanted = samples.query("split != 'test' and hpi == 115 and viability != ''")
    assert table[["label", "fold"]].reset_index().values.tolist() == (
        wanted[["embryo", "viability", "fold"]].values.tolist()
    )
    for number, name in enumerate(["even", "odd"]):
        own = read_table(tmp_path / f"folds/{number}/predictions.csv").set_index("embryo")
        assert own["score"].equals(table["score"][table["fold"] == name])

    def auc(rows):
        return roc_auc_score(rows["label"] == "viable", rows["score"].astype(float))

    found, by_fold = results["out_of_fold"], table.groupby("fold")
    assert found["auc"] == pytest.approx(auc(table))
    assert found["within_folds"]["mean"] == pytest.approx(
        np.average(by_fold.apply(auc), weights=by_fold.size())
    )
    assert sum(results["left_out"]["blind"].values()) == 24


@pytest.mark.parametrize("options", [{}, TRAINED], ids=["frozen", "trained"])
def test_a_folds_own_labels_and_images_change_nothing_in_its_model(options, tmp_path):
    pixels, samples = cohort(240)
    samples["half"] = np.where(samples.index // 3 % 2, "b", "a")
    held = ((samples["half"] == "a") | (samples["split"] == "test")).to_numpy()
    other_pixels, others = cohort(240, seed=1)
    others["age"] = "50"
    options = options | {"folds": "half", "task": ["viability", "grade"], "covariates": ["age"]}
    cross_validate(packing.pack(tmp_path / "shards", pixels, samples), tmp_path / "before", **options)
    pixels[held] = other_pixels[held]
    others["age"] = others["age"].mask(others.index % 2 == 0, "20")
    samples.loc[held, ["viability", "grade", "age"]] = others.loc[held, ["viability", "grade", "age"]]
    cross_validate(packing.pack(tmp_path / "changed", pixels, samples), tmp_path / "after", **options)

    def same(fold):
        files = [tmp_path / f"{name}/folds/{fold}/model.safetensors" for name in ("before", "after")]
        (first, second), cards = map(load_file, files), [*map(load_card, files)]
        rules = [(card.targets, card.covariates) for card in cards]
        return rules[0] == rules[1] and all(np.array_equal(first[name], second[name]) for name in first)

    assert same(0) and not same(1)


def test_a_slides_tiles_share_a_fold_and_are_aggregated(tmp_path):
    pixels, samples = cohort()
    samples["slide"] = "s" + samples["patient"]
    samples["viability"] = samples.groupby("slide")["viability"].transform("first")
    shards = packing.pack(tmp_path / "shards", pixels, samples)
    results, table = cross_validate(shards, tmp_path / "cv", aggregate="slide")
    assert (table.groupby("slide")["fold"].nunique() == 1).all()
    slides = table.astype({"score": float}).groupby("slide").agg({"label": "first", "score": "mean"})
    expected = roc_auc_score(slides["label"] == "viable", slides["score"])
    assert results["out_of_fold"]["aggregate"]["auc"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": "age"}, "Column age is blank for 18 samples"),
        ({"folds": "patient"}, "Column patient holds ids"),
        ({"folds": "clinik"}, "no column clinik.*clinic"),
        ({"folds": "clinic", "where": ["clinic=east"]}, "Column clinic has 1 value here"),
        ({"folds": 40}, "only 2. patients, too few for --folds 40: use fewer folds"),
        ({"task": "rare", "positive": "viable"}, "One class of rare has only 1 patient"),
        (
            {"task": "rare", "positive": "viable", "folds": "clinic"},
            "With clinic east held out: .* class odd",
        ),
        ({"task": "southern", "folds": "clinic"}, "With clinic east held out: .* no labelled embryo"),
        ({"fold": 1}, "leave out --fold"),
    ],
)
def test_folds_that_cannot_serve_are_refused_before_any_work(options, message, tmp_path):
    pixels, samples = cohort()
    samples["rare"] = samples["viability"].mask(samples.index == 0, "odd")
    samples["southern"] = samples["viability"].mask(samples["clinic"] == "east", "")
    with pytest.raises(UserError, match=message):
        cross_validate(packing.pack(tmp_path / "shards", pixels, samples), tmp_path / "cv", **options)
    assert not (tmp_path / "cv").exists()


def test_a_grade_of_one_patient_is_in_every_folds_scale(tmp_path):
    pixels, samples = cohort()
    samples.loc[0, "grade"] = "d"
    results, table = cross_validate(
        packing.pack(tmp_path / "s", pixels, samples), tmp_path / "cv", task="grade"
    )
    assert (results["classes"], table["label"]["e0"]) == (["d", "c", "b", "a"], "d")


@pytest.fixture(scope="module")
def blind(tmp_path_factory):
    """Shards, and a cross-validation that left their test split alone."""
    folder = tmp_path_factory.mktemp("blind")
    cross_validate(cohort_shards(folder / "shards"), folder / "cv")
    return folder / "shards", folder / "cv"


def with_copies(folder):
    """New patients, of whom the first nine have an image of one of the first nine in `cohort()`."""
    pixels, samples = cohort(prefix="new", seed=1)
    pixels[:27:3] = cohort()[0][:27:3]
    return packing.pack(folder, pixels, samples)


def evaluated(run, out, **options):
    results = evaluate(EvaluateConfig(runs=[run], out=out, **options))
    return results, list(read_table(out / "predictions.csv").query("split == 'test'")["embryo"])


def test_the_ensemble_is_tested_on_no_one_whom_any_fold_has_seen(blind, tmp_path):
    _, cv = blind
    assert read_table(cv / "predictions.csv")["fold"][:27].nunique() == 3
    assert evaluated(cv, tmp_path / "own")[1] == [f"e{n}" for n in range(96, 120)]
    with pytest.raises(UserError, match="leave out --split all"):
        evaluated(cv, tmp_path / "all", split="all")
    _, tested = evaluated(cv, tmp_path / "new", data=with_copies(tmp_path / "copies"))
    assert sorted(tested) == sorted(f"newe{n}" for n in range(27, 120))
    with pytest.raises(UserError, match="already seen"):
        evaluated(cv, tmp_path / "ids", data=cohort_shards(tmp_path / "ids-again", count=90, seed=2))
    held = read_table(cv / "predictions.csv").query("fold == '1'")["embryo"]
    assert evaluated(cv / "folds/1", tmp_path / "fold")[1] == list(held)


def test_with_all_patients_nothing_is_left_to_test_on(blind, tmp_path):
    shards, cv = blind[0], tmp_path / "cv"
    assert len(cross_validate(shards, cv, all_patients=True)[1]) == 120
    with pytest.raises(UserError, match="trained on every patient"):
        evaluated(cv, tmp_path / "out")
    shared = (cv / "folds/0/model.safetensors").rename(tmp_path / "shared.safetensors")
    with pytest.raises(UserError, match="already seen 8 of the 8 patients"):
        evaluated(shared, tmp_path / "out", data=shards)


def test_what_an_ancestor_has_seen_is_refused_or_left_out(blind, tmp_path):
    shards, cv = blind
    with pytest.raises(UserError, match=r"Fold 1: .*already seen.*a model of other patients"):
        planned(shards, tmp_path / "again", init=cv / "folds/0")
    with pytest.raises(UserError, match=r"a model for each fold.*folds/0"):
        planned(shards, tmp_path / "again", init=cv)

    copies, ancestor = with_copies(tmp_path / "copies"), finish(shards, tmp_path / "ancestor")
    results, table = cross_validate(copies, tmp_path / "cv", init=ancestor.folder, all_patients=True)
    assert list(table.index) == [f"newe{n}" for n in range(27, 120)]
    assert sum(results["left_out"]["seen"].values()) == 27
    assert sum(int(note.split()[7]) for note in results["notes"]) == 27

    shared = ancestor.model_file.rename(tmp_path / "shared.safetensors")
    assert cross_validate(copies, tmp_path / "unknown", init=shared)[0]["notes"] == [UNCHECKED]
    assert UNCHECKED in evaluated(tmp_path / "unknown", tmp_path / "out")[0]["notes"]
