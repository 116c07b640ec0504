import shutil

import pytest

from embryo_dist import DashboardConfig, ExportConfig, UserError, dashboard, export, outputs
from embryo_dist.outputs import check_output, claimed
from tests.evaluation.finishing import clinic, finish

KINDS = {name: kind for name, kind in vars(outputs).items() if isinstance(kind, outputs.Output)}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    return finish(clinic(folder / "shards", count=12), folder / "run").folder


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (kind, pattern.replace("[!.]", "").replace("*", "mine"))
        for kind in KINDS
        for pattern in KINDS[kind].files
        if pattern != "shards.sha256"
    ],
)
def test_a_users_file_is_refused_and_nothing_is_written(kind, name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = set(tmp_path.rglob("*"))
    with pytest.raises(UserError, match="did not make it"), claimed(KINDS[kind], tmp_path):
        pass
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("kind", ["DETECTOR", "SWEEP", "STUDY", "COMPARISON", "EVALUATION", "SHARDS"])
def test_a_run_is_no_other_commands_folder(kind, run):
    check_output(outputs.RUN, run)
    with pytest.raises(UserError, match="holds a run"):
        check_output(KINDS[kind], run)


@pytest.mark.parametrize("kind", ["RUN", "SWEEP", "STUDY", "COMPARISON", "EVALUATION"])
def test_a_page_that_was_put_aside_is_kept(kind, run, tmp_path):
    shutil.copy(run / "report.html", tmp_path)
    with pytest.raises(UserError, match=r"report\.html exists"):
        check_output(KINDS[kind], tmp_path)


@pytest.mark.parametrize("name", ["report.html", "predictions.csv", "checkpoints/best.pt"])
def test_a_users_file_in_our_folder_is_kept(name, run, tmp_path):
    (shutil.copytree(run, tmp_path / "run") / "checkpoints").mkdir()
    (tmp_path / "run" / name).write_text("mine")
    with pytest.raises(UserError, match=f"{name} exists"):
        check_output(outputs.RUN, tmp_path / "run")


def test_no_work_begins_among_its_inputs_but_work_that_is_there_carries_on(run):
    inputs = [None, "s3://bucket/shards", run.parent]
    with pytest.raises(UserError, match="writes nothing there"):
        check_output(outputs.RUN, run.parent / "new" / "deeper", inputs)
    check_output(outputs.RUN, run, inputs)
    check_output(outputs.EVALUATION, run / "evaluations" / "new", inputs)


def test_export_and_dashboard_are_guarded(run, tmp_path):
    for _ in range(2):
        dashboard(DashboardConfig(out=tmp_path))
    for name in ("model.json", "sweep.json"):
        (tmp_path / name).write_text('{"settings": {}}')
    with pytest.raises(UserError, match=r"model\.json exists"):
        export(ExportConfig(run=run, out=tmp_path))
    with pytest.raises(UserError, match=r"sweep\.json exists"):
        dashboard(DashboardConfig(out=tmp_path))
