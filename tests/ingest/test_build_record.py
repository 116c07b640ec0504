"""The same command finds a finished build done, in any later release. Any other command is refused."""

import shutil
from pathlib import Path

import pytest

from embryo_dist.errors import UserError
from tests.ingest.exports import build, build_with, clinic, contents, copy_of_package, edit, save, stacks

FORMATS = Path(__file__).parents[1] / "formats"
REFUSED = "other options, images or labels"


def test_a_release_with_more_fields_knows_a_finished_build(tmp_path):
    options = clinic(tmp_path, range(4)) | {"hpi": 115, "out": tmp_path / "out"}
    build(**options)
    later = copy_of_package(tmp_path / "later")
    for file, field in (
        ("config/preprocessing.py", "    camera: Camera"),
        ("config/shards.py", "    synthetic: bool"),
        ("ingest/build_record.py", "    synthetic: bool"),
        ("ingest/frames.py", "    label: str"),
        ("ingest/frames.py", "    guide: Frame"),
    ):
        declared = next(line for line in (later / file).read_text().splitlines() if line.startswith(field))
        edit(later / file, declared, f"{declared}\n    gamma: float = 1.0")
    edit(later / "ingest/plan.py", "crop=crop,", "crop=crop, gamma=config.gamma,")
    assert build_with(later, **options) == f"{tmp_path / 'out'} is already done.\n"
    assert REFUSED in build_with(later, **options, gamma=2)


def test_another_version_knows_a_finished_build(tmp_path, monkeypatch, capsys):
    options = clinic(tmp_path, range(2))
    build(tmp_path / "out", **options)
    monkeypatch.setattr("embryo_dist.ingest.build.__version__", "9.0")
    build(tmp_path / "out", **options)
    assert "already done" in capsys.readouterr().out


@pytest.mark.parametrize("change", [{"seed": 1}, {"keep_empty": True}, {"synthetic": True}, {"tolerance": 2}])
def test_any_other_option_is_refused(tmp_path, change):
    options = clinic(tmp_path, range(2))
    build(tmp_path / "out", **options)
    with pytest.raises(UserError, match=REFUSED):
        build(tmp_path / "out", **options, **change)


def test_what_killed_builds_staged_does_not_stay_behind(tmp_path):
    for name in (".spool", ".spool-journal", f".staging-{'0' * 16}", ".mine"):
        save(tmp_path / "out" / name, "left")
    save(tmp_path / "out/.build", "0" * 64)
    build(tmp_path / "out", **clinic(tmp_path, range(2)))
    assert sorted(file.name for file in tmp_path.glob("out/.*")) == [".build", ".lock", ".mine"]


@pytest.fixture(params=["1", "2"], ids=["0.2.0", "0.3.0"])
def released(request, tmp_path):
    """The options of a build that this release made. It must not change."""
    options = clinic(tmp_path, range(6)) | {"size": 8, "synthetic": True}
    out = shutil.copytree(FORMATS / request.param / "finished-build", tmp_path / "out")
    before = contents(out), (out / ".build").read_text()
    yield options | {"out": out}
    assert (contents(out), (out / ".build").read_text()) == before


def test_a_released_build_is_done(released, capsys):
    assert len(build(**released).samples) == 6
    assert "already done. An earlier release built it" in capsys.readouterr().out


@pytest.mark.parametrize("change", [{"size": 16}, {"keep": "quality"}, {"group_by": "embryo"}], ids=str)
def test_a_released_build_refuses_other_options(released, change):
    with pytest.raises(UserError, match=REFUSED):
        build(**released | change)


@pytest.mark.parametrize("change", ["label", "fewer embryos", "more embryos"])
def test_a_released_build_refuses_other_inputs(released, change):
    frames = released["images"]
    if change == "label":
        edit(released["labels"], "E1,P0,Good", "E1,P0,Poor")
    elif change == "fewer embryos":
        for frame in frames.glob("E5_*"):
            frame.unlink()
    else:
        stacks(frames, ["E6"], (115,))
        edit(released["labels"], "E1,P0", "E6,P3,Poor,A,2023-01-04\nE1,P0")
    with pytest.raises(UserError, match=REFUSED):
        build(**released)


def test_a_released_extension_with_a_renamed_embryo_is_done(tmp_path, capsys):
    options = clinic(tmp_path, range(4))
    build(tmp_path / "old", **options)
    for frame in options["images"].glob("E0_*"):
        frame.rename(frame.with_name(frame.name.replace("E0", "E9")))
    edit(options["labels"], "E0,", "E9,")
    options |= {"out": tmp_path / "out", "extend": tmp_path / "old"}
    assert "E9" not in set(build(**options).samples["embryo"])
    save(tmp_path / "out/.build", "0" * 64)  # As 0.3.0 wrote it.
    build(**options)
    assert "already done. An earlier release built it" in capsys.readouterr().out

    stacks(options["images"], ["E6"], (115,))
    edit(options["labels"], "E1,P0", "E6,P3,Poor,A,2023-01-04\nE1,P0")
    with pytest.raises(UserError, match=REFUSED):
        build(**options)
