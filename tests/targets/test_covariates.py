from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from embryo_dist.config.shards import Grouping
from embryo_dist.errors import UserError
from embryo_dist.targets.binary import Binary
from embryo_dist.targets.covariates import Covariate, covariate_values, encode
from embryo_dist.targets.numeric import Numeric
from embryo_dist.training.readout import Examples, calibrate, fit_readout
from tests.targets.tables import choose, shards_of


def covariate(folder, name, written, columns=(), **options):
    shards = shards_of(folder, kid=np.resize(["yes", "no"], len(written)), **{name: written}, **dict(columns))
    return choose(shards, task="kid", covariates=name, **options).covariates[0]


def encoded(covariate, *written):
    return encode([covariate], covariate_values([covariate], pd.DataFrame({covariate.name: written}))).numpy()


def test_a_number_is_standardised_on_training_and_a_blank_takes_the_mean(tmp_path):
    split = {"split": ["train"] * 11 + ["val", "test"]}
    age = covariate(tmp_path, "age", ["30", "40"] * 5 + ["unknown", "90", "99"], split)
    assert encoded(age, "45", "", "unknown").tolist() == [[2], [0], [0]]


def test_enough_blanks_get_a_weight_of_their_own(tmp_path):
    age = covariate(tmp_path, "age", ["30", "40", "", ""] * 5)
    assert encoded(age, "45", "").tolist() == [[2, -0.5], [0, 0.5]]


def test_a_rare_category_is_missing_and_is_not_stored(tmp_path):
    written = ["ivf"] * 6 + ["icsi"] * 6 + ["smith"] * 4 + ["smith", "pesa"] * 5
    method = covariate(tmp_path, "method", written, {"split": ["train"] * 16 + ["test"] * 10})
    assert method.categories == ("icsi", "ivf")
    assert encoded(method, "icsi", "smith", "").tolist() == [[0.5, -0.5], [0, 0], [0, 0]]
    assert "2 of 3, counting 1 with a value too rare" in method.note(
        pd.DataFrame({"method": ["ivf", "x", ""]})
    )


def test_the_clinic_that_a_fold_leaves_out_is_missing():
    clinic = Covariate(name="clinic", categories=tuple("abc"), mean=(0.25, 0.75, 0))
    assert encoded(clinic, "a", "c").tolist() == [[0.75, -0.75, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    ("name", "values", "described"),
    [
        ("clinic", "1 2 3", "1, 2, 3"),
        ("site_id", "1 2 3", "1, 2, 3"),
        ("protocol", "01 02 03", "01, 02, 03"),
        ("clinical pregnancies", "1 2 3", "a number"),
        ("amh", "0.5 1,5 2", "a number"),
    ],
)
def test_numbers_that_name_things_are_categories(name, values, described, tmp_path):
    assert str(covariate(tmp_path, name, values.split() * 5)) == f"{name} ({described})"


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (["35"] * 10, "does not vary"),
        ([""] * 10, "does not vary"),
        (["35", *[""] * 9], "does not vary"),  # The mean would be one patient's age.
        (list("aabbccddee"), "does not vary"),
        ([f"name{n}" for n in range(10)], "holds ids"),
        ([f"4700{n}" for n in range(10)], "holds ids.*add --numeric amh"),
        ([*"123456789", "<0.1"], "should hold numbers, and has <0.1"),
    ],
)
def test_a_useless_column_is_refused(written, message, tmp_path):
    with pytest.raises(UserError, match=message):
        covariate(tmp_path, "amh", written)


def test_numeric_says_that_large_numbers_are_no_ids(tmp_path):
    assert covariate(tmp_path, "area", [f"4700{n}" for n in range(10)], numeric="area").mean == (47004.5,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "kid", "covariates": "KID"}, "kid is to be predicted"),
        ({"task": "icm", "covariates": "grade"}, "icm is to be predicted"),
        ({"task": "grade", "covariates": "icm"}, "icm is to be predicted"),
        ({"task": "grade", "covariates": "grade", "positive": "4aa"}, "grade is to be predicted"),
        ({"task": "kid", "covariates": "et", "transfer": "ET"}, "made from column et"),
        ({"task": "quality", "covariates": "grade"}, "made from column grade"),
        ({"task": "kid", "covariates": "patient"}, "patient holds ids"),
    ],
)
def test_a_covariate_may_not_give_the_answer_away(options, message, tmp_path):
    columns = {"kid": ["yes", "no"], "grade": ["4aa", "3bb"], "icm": ["a", "b"], "quality": ["good", "poor"]}
    shards = shards_of(tmp_path, et="1", **columns)
    made = {"quality": Grouping(column="Grade", values={"good": ("4aa",), "poor": ("3bb",)})}
    with pytest.raises(UserError, match=message):
        choose(replace(shards, manifest=replace(shards.manifest, classes=made)), **options)


def cohort(random, count, *, memorised=False, seen=1.0):
    """The outcome depends on age, and by `seen` on a quality that the features show.

    The features of `memorised` samples show their outcome in its place.
    """
    age, quality = random.normal(size=(2, count))
    outcome = random.random(count) < expit(seen * quality - age - 0.5)
    shown = np.where(outcome, 1.5, -1.5) if memorised else quality
    features = shown[:, None] * np.linspace(-1, 1, 32) + random.normal(size=(count, 32))
    samples = pd.DataFrame({"t": np.where(outcome, "yes", "no")})
    return Examples({"images": features, "covariates": age[:, None]}, samples)


def added(target, train, val):
    alone = {part: fit_readout(target, part, train) for part in train.parts}
    held_out = Examples({part: readout.logits(val) for part, readout in alone.items()}, val.samples)
    return alone | {"both": calibrate(list(alone.values()), held_out)[0]}


def mean_aucs(validation, memorised, seen):
    random, target, found = np.random.default_rng(0), Binary(name="t", classes=("no", "yes")), []
    test = cohort(random, 2000, seen=seen)
    for _ in range(10):
        train, val = (
            cohort(random, 400, memorised=memorised, seen=seen),
            cohort(random, validation, seen=seen),
        )
        each = {name: readout.logits(test) @ [-1, 1] for name, readout in added(target, train, val).items()}
        found.append({name: roc_auc_score(test.samples["t"], score) for name, score in each.items()})
    print(validation, memorised, seen, (means := pd.DataFrame(found).mean()).round(3).to_dict())
    return means


@pytest.mark.parametrize("memorised", [False, True])
@pytest.mark.parametrize("validation", [0, 16, 100])
def test_both_beat_age_alone_and_images_alone(validation, memorised):
    aucs = mean_aucs(validation, memorised, seen=1)
    assert aucs["both"] > max(aucs["images"], aucs["covariates"]) + 0.03


@pytest.mark.parametrize(("validation", "loss"), [(16, 0.05), (100, 0.01)])
def test_memorised_images_that_say_nothing_cost_little(validation, loss):
    aucs = mean_aucs(validation, memorised=True, seen=0)
    assert aucs["both"] > aucs["covariates"] - loss


@pytest.mark.parametrize("validation", [0, 12])
def test_a_numbers_mean_counts_once_without_calibration(validation):
    random = np.random.default_rng(0)

    def sized(count):
        image, age, noise = random.normal(size=(3, count, 1))
        numbers = 1000 + (image + age + noise / 2)[:, 0]
        return Examples({"images": image, "covariates": age}, pd.DataFrame({"t": numbers.astype(str)}))

    test = sized(1000)
    readouts = added(Numeric(name="t"), sized(400), sized(validation))
    errors = {name: readout.scores(test).metrics()["mae"] for name, readout in readouts.items()}
    assert errors["both"] < 0.55 * min(errors["images"], errors["covariates"])
