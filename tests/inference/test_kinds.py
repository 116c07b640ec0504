"""`predict`, `evaluate` and `export` agree, for every kind of target and for a cross-validation."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from PIL import Image

import embryo_dist
from embryo_dist import (
    BuildConfig,
    EvaluateConfig,
    ExportConfig,
    PredictConfig,
    UserError,
    build_shards,
    evaluate,
    export,
    predict,
)
from embryo_dist.cli import main
from embryo_dist.models.encoder import Encoder
from embryo_dist.reports import report
from embryo_dist.shards.reading import open_shards
from embryo_dist.tables import read_table
from tests.evaluation.finishing import finish
from tests.tune.cohort import cohort, cross_validate

RUNS = {
    "binary": {"task": "viability"},
    "ordinal": {"task": "grade"},
    "numeric": {"numeric": ["diameter"]},
    "gardner": {"task": "gardner"},
    "transfer": {"task": "implanted", "transfer": "transfer", "covariates": ["age", "clinic", "gardner"]},
}
CROSSVALS = {
    "frozen": {
        "task": ["viability", "grade", "diameter"],
        "numeric": ["diameter"],
        "covariates": ["age", "clinic"],
    },
    "trained": {"task": "viability", "unfreeze": "all", "epochs": 1},
}
TESTED = [f"e{n}" for n in range(120, 150)]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Synthetic frames, their labels and shards, and each of RUNS and CROSSVALS."""
    folder, (pixels, samples) = tmp_path_factory.mktemp("kinds"), cohort(150)
    (folder / "frames").mkdir()
    for embryo, frame in zip(samples["embryo"], pixels, strict=True):
        Image.fromarray(frame[..., 0]).resize((64, 64), Image.Resampling.NEAREST).save(
            folder / f"frames/{embryo}.png"
        )
    samples.to_csv(folder / "labels.csv", index=False)
    source = {"images": folder / "frames", "labels": folder / "labels.csv"}
    build_shards(BuildConfig(**source, crop="none", size=16, out=folder / "shards"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "_draw", lambda *_: None)
        for name, options in RUNS.items():
            finish(folder / "shards", folder / name, **options)
        for name, options in CROSSVALS.items():
            cross_validate(folder / "shards", folder / name, **options)
    return folder


def predicted(study, out, *runs, **options):
    source = {"images": study / "frames", "labels": study / "labels.csv", "score_all": True} | options
    predict(PredictConfig(runs=[study / run for run in runs], out=out / "scores.csv", **source))
    return read_table(out / "scores.csv").set_index("embryo")


def numbers(cells):
    return cells.to_numpy(object).astype(float)


def relabelled(study, folder, change):
    change(read_table(study / "labels.csv")).to_csv(folder / "changed.csv", index=False)
    return folder / "changed.csv"


@pytest.mark.parametrize("name", [*RUNS, *CROSSVALS])
def test_predict_gives_what_evaluate_tested(name, study, tmp_path):
    evaluate(EvaluateConfig(runs=[study / name], out=tmp_path / "report"))
    expected = read_table(tmp_path / "report/predictions.csv").set_index("embryo").loc[TESTED]
    predicted(study, tmp_path, name)
    found = predicted(study, tmp_path, name).loc[TESTED]  # It knows its own table, and replaces it.
    for column in expected.filter(regex="(^|_)(score$|p_)"):
        assert numbers(found[column]) == pytest.approx(numbers(expected[column]), rel=1e-4, abs=1e-4)
    for column in expected.filter(regex="^(?!diameter).*prediction") if name != "numeric" else ():
        assert list(found[column]) == list(expected[column])
    assert numbers(found["score"]).std() > 0.02
    best = found.sort_values("score", key=numbers).groupby("patient").tail(1)
    assert set(best["rank"]) == {"1"}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name != "frozen")) for name in (*RUNS, *CROSSVALS)],
)
def test_onnx_and_its_description_give_what_predict_does(name, study, tmp_path):
    path = export(ExportConfig(run=study / name, out=tmp_path))
    described, shards = json.loads((tmp_path / "model.json").read_text()), open_shards(study / "shards")
    table, samples = predicted(study, tmp_path, name).loc[shards.samples["embryo"]], shards.samples
    inputs = {"pixels": shards.read(np.arange(len(samples)))}
    if "covariates" in described:
        parts = {part: samples["gardner"].str[n] for n, part in enumerate(["expansion", "icm", "te"])}
        columns = [
            pd.to_numeric(cells if known == "a number" else cells.map(dict(map(reversed, enumerate(known)))))
            for cells, known in (
                (samples.assign(**parts)[column], known)
                for column, known in described["covariates"]["columns"].items()
            )
        ]
        inputs["covariates"] = np.column_stack(columns).astype(np.float32)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    tasks = {f"{task}_": each for task, each in described.get("tasks", {}).items()} or {"": described}
    for prefix, task in tasks.items():
        (outputs,) = session.run([task["output"]["name"]], inputs)
        score = outputs @ task["grades"] if "grades" in task else outputs[:, -1]
        assert score == pytest.approx(numbers(table[f"{prefix}score"]), rel=1e-4, abs=1e-4)
        if task["classes"]:
            called = np.searchsorted(task.get("cuts") or [task["threshold"]], score)
            assert (np.array(task["classes"])[called] != table[f"{prefix}prediction"]).sum() <= 1  # On a cut.


@pytest.mark.parametrize(("name", "encoders"), [("frozen", 1), ("trained", 3)])
def test_an_ensemble_is_the_mean_of_its_folds_and_runs_equal_encoders_once(
    name, encoders, study, tmp_path, monkeypatch
):
    each = [numbers(predicted(study, tmp_path, f"{name}/folds/{n}")["score"][TESTED]) for n in range(3)]
    forward, views = Encoder.forward, []
    monkeypatch.setattr(Encoder, "forward", lambda self, x: views.append(len(x)) or forward(self, x))
    table = predicted(study, tmp_path, name).loc[TESTED]
    assert sum(views) == 8 * 150 * encoders
    assert numbers(table["score"]) == pytest.approx(np.mean(each, 0), abs=1e-5)
    assert numbers(table.filter(like="spread").iloc[:, 0]) == pytest.approx(np.std(each, 0, ddof=1), abs=1e-5)


def test_side_by_side_scores_the_ensemble_that_predict_uses(study, tmp_path):
    results = evaluate(EvaluateConfig(runs=[study / "trained", study / "binary"], out=tmp_path / "report"))
    table = predicted(study, tmp_path, "trained", "binary").loc[TESTED]
    labels = read_table(study / "labels.csv").set_index("embryo")["viability"][TESTED]
    brier = np.square(numbers(table["score"]) - (labels == "viable")).mean()
    assert results["ensemble"]["brier"] == pytest.approx(brier, abs=1e-5)
    assert results["ensemble"]["accuracy"] == pytest.approx((table["prediction"] == labels).mean())


def test_a_gardner_grade_is_written_whole(study, tmp_path):
    table = predicted(study, tmp_path, "gardner")
    whole = table["expansion_prediction"] + table["icm_prediction"] + table["te_prediction"]
    assert list(table["prediction"]) == list(whole.str.upper())
    assert table["prediction"].str.fullmatch("[345][ABC][ABC]").all() and table["prediction"].nunique() > 2
    assert numbers(table["score"]) == pytest.approx(numbers(table["icm_score"]) + numbers(table["te_score"]))


def test_unknown_categories_and_absent_rows_count_as_missing(study, tmp_path, capsys):
    def scored(change):
        labels = relabelled(study, tmp_path, change)
        return numbers(predicted(study, tmp_path, "transfer", labels=labels)["score"][TESTED])

    blank = scored(lambda table: table.assign(age="", clinic="", gardner=""))
    assert np.abs(blank - scored(lambda table: table)).max() > 0.01
    assert scored(lambda table: table[:120]) == pytest.approx(blank)
    capsys.readouterr()
    assert scored(lambda table: table.assign(age="", clinic="west", gardner="")) == pytest.approx(blank)
    assert "clinic is missing for 150 of 150, counting 150 with a value" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (None, "also predicts from age, clinic, gardner: give those columns in --labels"),
        (lambda table: table.drop(columns="age"), "no column age"),
        (lambda table: table.drop(columns="gardner"), "no column gardner"),
        (lambda table: table.replace({"age": {"32": "old"}}), "should hold numbers, and has old"),
    ],
)
def test_covariates_that_cannot_be_read_are_refused(change, message, study, tmp_path):
    with pytest.raises(UserError, match=message):
        predicted(study, tmp_path, "transfer", labels=change and relabelled(study, tmp_path, change))
    assert not (tmp_path / "scores.csv").exists()


@pytest.mark.parametrize(("name", "models"), [("numeric", 1), ("gardner", 1), ("frozen", 3)])
def test_each_model_has_a_gradcam(name, models, study, tmp_path):
    (tmp_path / "frames").mkdir()
    (tmp_path / "frames/e0.png").write_bytes((study / "frames/e0.png").read_bytes())
    predicted(study, tmp_path, name, images=tmp_path / "frames", gradcam=tmp_path / "maps")
    sample, *maps = np.hsplit(np.asarray(Image.open(tmp_path / "maps/e0.png")), 1 + models)
    assert sample.shape == (16, 16, 3) and all((each != sample).any() for each in maps)


def test_a_cascade_may_end_in_grades(study, tmp_path):
    gate, grade = (predicted(study, tmp_path, name).sort_index() for name in ("binary", "ordinal"))
    predicted(study, tmp_path, "ordinal", "binary")
    table = predicted(study, tmp_path, "ordinal", "binary").sort_index()
    expected = numbers(gate["score"]) * (numbers(grade[["p_c", "p_b", "p_a"]]) @ [1, 2, 3])
    assert numbers(table["score"]) == pytest.approx(expected)
    assert list(table["prediction"]) == list(
        grade["prediction"].mask(gate["prediction"] != "viable", "nonviable")
    )
    for second in ("numeric", "gardner"):
        with pytest.raises(UserError, match="A cascade has one task of classes in each stage"):
            predicted(study, tmp_path, "binary", second)


def test_what_needs_one_model_says_which_to_name(study, tmp_path, capsys):
    folder, out = study / "trained", f"--out={tmp_path / 'out'}"
    with pytest.raises(UserError, match=f"name {folder}/folds/0"):
        embryo_dist.load_model(folder)
    for words in (["embed", f"--data={study / 'shards'}"], ["export", "--encoder"]):
        assert main([*words, str(folder), out]) == 1
        assert f"name {folder}/folds/0" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_an_ensemble_too_large_for_one_file_is_refused(study, tmp_path, monkeypatch):
    one = (study / "trained/folds/0/model.safetensors").stat().st_size
    monkeypatch.setattr("embryo_dist.inference.export.MOST_BYTES", 2 * one)
    with pytest.raises(UserError, match="or export one fold"):
        export(ExportConfig(run=study / "trained", out=tmp_path))
