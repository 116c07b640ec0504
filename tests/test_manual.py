"""Every command and Python example in the manual runs, on synthetic stand-ins and with small options."""

import re
import runpy
import shlex
import shutil
from contextlib import ExitStack, chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import embryo_dist
from embryo_dist.cli import main
from embryo_dist.config.commands import COMMANDS
from embryo_dist.config.schema import flag
from embryo_dist.synthetic.cohort import simulate
from tests.cluster.isolation import require_isolation
from tests.cluster.local_slurm import running_slurm
from tests.ingest.exports import noise, save
from tests.tracking.wandb_server import serving

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SLOW = {"clusters", "sweeps"}

TINY = {"backbone": "cbr-tiny", "epochs": 1}
SMALL = {
    "demo": {"patients": 16, "epochs": 1},
    "shards build": {"size": 16},
    "shards detector": {"epochs": 1},
    "train": TINY,
    "crossval": TINY | {"folds": 2},
    "sweep": TINY | {"trials": 2},
    "study": TINY | {"seeds": 1},
    "compare": {"samples": 8, "texture_window": 3},
}


def examples(page):
    """Python blocks as text, and our commands as lists of words."""
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            yield block
            continue
        for words in (shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines()):
            if words[:1] == ["embryo-dist"]:
                yield words[1:]


def run(words):
    inner = " ".join(words[words.index("--") + 1 :] if "--" in words else words)
    small = next((options for name, options in SMALL.items() if inner.startswith(name)), {})
    assert main([*words, *(f"{flag(name)}={value}" for name, value in small.items())]) == 0, words


def export(folder, patients, seed):
    """Frames named `{embryo}_{hpi}_{focal}.jpg`, and their labels. The seed is in every id."""
    labels = simulate(folder, patients, seed)
    for frame in list(folder.glob("*/*.jpg")):
        frame.rename(folder / f"S{seed}{frame.parent.name}_{frame.name.replace('h_F', '_')}")
    random, cycle = np.random.default_rng(seed), labels["cycle"]
    moved = (labels["viability"] == "viable") & (labels.groupby(["cycle", "viability"]).cumcount() < 2)
    implanted = pd.Series(random.random(len(labels)) < 0.5)[moved].groupby(cycle).transform("sum")
    labels = labels.assign(
        gardner=["".join(random.choice([*part]) for part in ("345", "ABC", "ABC")) for _ in cycle],
        age=25 + labels["patient"].factorize()[0],
        transfer=cycle.where(moved, ""),
        implanted=implanted.reindex(labels.index, fill_value=0),
    )
    return labels.assign(**{name: f"S{seed}" + labels[name] for name in ("embryo", "patient", "cycle")})


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("stand-ins")):
        export(Path("exports"), 16, seed=0).to_excel("grades.xlsx", index=False)
        export(Path("new"), 12, seed=1).to_csv("new.csv", index=False)
        marked = sorted(frame.name for frame in Path("exports").glob("*_0.jpg"))[:20]
        Path("boxes.csv").write_text(
            "image,x,y,diameter\n" + "".join(f"{name},125,125,110\n" for name in marked)
        )
        for label, number in ((label, number) for label in ("benign", "cancer") for number in range(4)):
            save(Path(f"gleason/{label}/{label}{number}.jpg"), noise(label, number, shape=(500, 500, 3)))
        build = "shards build --pattern {embryo}_{hpi}_{focal}.jpg --synthetic"
        for line in (
            f"{build} --images exports --labels grades.xlsx --out data",
            f"{build} --images new --labels new.csv --out external",
            "train --data data --wandb disabled --out runs/day5",
            "train --data data --wandb disabled --method ce --out runs/ce",
            "train --data data --wandb disabled --task quality --out runs/quality",
        ):
            run(line.split())
        Path("shared").mkdir()
        shutil.copy("runs/day5/model.safetensors", "shared")
    return folder


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.slow] * (page.stem in SLOW))
        for page in PAGES
        if any(examples(page))
    ],
)
def test_the_examples_run(page, stand_ins, tmp_path, monkeypatch):
    shutil.copytree(stand_ins, tmp_path, dirs_exist_ok=True)
    for made in re.findall(r"--out (\w\S*)", page.read_text()):
        shutil.rmtree(tmp_path / made, ignore_errors=True)
    monkeypatch.chdir(tmp_path)
    named = {words[0] for words in examples(page) if isinstance(words, list)}
    with ExitStack() as services:
        if named & {"sweep", "study", "doctor"}:
            require_isolation()
        if "submit" in named:
            services.enter_context(running_slurm())
        if "dashboard" in named:
            monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
            monkeypatch.setenv("WANDB_BASE_URL", services.enter_context(serving()).url)
        for example in examples(page):
            if isinstance(example, list):
                run(example)
            elif "init_process_group" not in example:  # test_library.py runs that one under torchrun.
                execute(example)


def test_the_tutorial_of_0_2_0_runs_as_written():
    """Each of its examples is in today's tutorial, in order, which `test_the_examples_run` runs."""
    released, today = (
        list(examples(ROOT / "tests/formats/1/tutorial.md")),
        examples(ROOT / "docs/tutorial.md"),
    )
    assert len(released) == 10
    assert [example for example in released if example not in today] == []  # `in` moves `today` on.


def execute(program):
    def shrunk(cls, small):
        return lambda **options: cls(**options | small)

    with pytest.MonkeyPatch.context() as patch:
        for name, small in SMALL.items():
            patch.setattr(embryo_dist, COMMANDS[name].options, shrunk(COMMANDS[name].options_class(), small))
        exec(program, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_reference_is_current():
    generator = runpy.run_path(str(ROOT / "docs" / "reference.py"))
    assert generator["PAGE"].read_text(encoding="utf-8") == generator["text"](), "run `make docs`"
