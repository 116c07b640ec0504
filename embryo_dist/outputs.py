"""The guard on output: a command replaces only what it made for that purpose, and stays out of its inputs.

Our files are known by what they hold, so those of any release are known, wherever they are moved.
"""

import glob
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from embryo_dist.errors import UserError
from embryo_dist.files import locked

HEAD_BYTES = 2**16

Recogniser = Callable[[Path], bool]
"""Whether an existing file is of the form that we write."""


@dataclass(frozen=True, eq=False)
class Output:
    """What one command writes in a folder."""

    noun: str
    maker: str
    files: Mapping[str, Recogniser]
    """All that it may replace or delete, by glob."""
    marks: tuple[str, ...] = ()
    """Those of `files` that show a folder to be this command's. One is written before any other file."""
    flag: str = "--out"

    def is_in(self, folder: Path) -> bool:
        return any(self.files[mark](path) for mark in self.marks for path in folder.glob(mark))


def _begins(pattern: bytes) -> Recogniser:
    def recognise(path: Path) -> bool:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return bool(re.match(pattern, file.read(HEAD_BYTES), re.DOTALL))

    return recognise


def _any(_: Path) -> bool:
    """For a file that is ours wherever its folder is."""
    return True


def figure_mark(path: Path) -> str:
    """In a figure's metadata. It holds the name, so that a copy under another name is the user's."""
    return f"embryo-dist figure {path.name}"


def _is_figure(path: Path) -> bool:
    return _begins(rb".*" + re.escape(figure_mark(path).encode(errors="replace")))(path)


_TASK_FIGURES = ("roc", "precision_recall", "decision_curve", "confusion", "scatter", "reliability")
FIGURES: dict[str, Recogniser] = {
    f"figures/{stem}.{suffix}": _is_figure
    for stem in ("tsne", "training", *(f"*_{kind}" for kind in _TASK_FIGURES))
    for suffix in ("svg", "png")
}
_PAGE = _begins(rb'<!DOCTYPE html>.*"Content-Security-Policy".*<link rel="icon" href="data:,">')
_PREDICTIONS = _begins(rb"embryo,patient,(cycle,)?(slide,)?split,([^,\n]*_|)label,\3score,\3prediction")
_REPORT = {
    "results.json": _begins(rb'\{\s*"task"'),
    "predictions.csv": _PREDICTIONS,
    "report.html": _PAGE,
    **FIGURES,
}
_TRAINING: dict[str, Recogniser] = {
    "metrics.jsonl": _any,
    "model.safetensors": _begins(rb'.{8}\{"__metadata__"'),
    "checkpoints/*": lambda path: bool(re.match(r"\.?step-\d+-[0-9a-f]{8}\.safetensors", path.name)),
}

RUN = Output(
    "a run",
    "`train`",
    {
        **dict.fromkeys(("shards.sha256", "config.yaml", "patients.csv", "images.csv"), _any),
        **_TRAINING,
        "provenance.json": _begins(rb'\{\s*"trained_with"'),
        "validation.csv": _PREDICTIONS,
        "predictions.csv": _PREDICTIONS,
        "report.html": _PAGE,
        **FIGURES,
        "results.json": _begins(rb'\{(\}|\s*"task")'),
    },
    marks=("shards.sha256",),
)
DETECTOR = Output(
    "a detector",
    "`shards detector`",
    {"config.yaml": _begins(rb".*\n# Frames and boxes: "), **_TRAINING, "results.json": _any},
    marks=("config.yaml",),
)
SWEEP = Output(
    "a sweep",
    "a sweep",
    {
        "sweep.json": _begins(rb'\{\s*("format": \d+,\s*)?"settings"'),
        "trials": _any,
        "trials.csv": _begins(rb"trial,"),
        "best.yaml": _any,
        "report.html": _PAGE,
    },
    marks=("sweep.json",),
)
STUDY = Output(
    "a study",
    "a study",
    {
        "runs.csv": _begins(rb"run,seed,status,cause,folder"),
        "tables.csv": _begins(rb"table,split,run,|\s*\Z"),
        "report.html": _PAGE,
    },
    marks=("runs.csv",),
)
CROSSVAL = Output(
    "a cross-validation",
    "`crossval`",
    {"crossval.json": _begins(rb'\{"folds"'), "folds": _any, **_REPORT},
    marks=("crossval.json",),
)
COMPARISON = Output(
    "a comparison",
    "`compare`",
    {
        "config.yaml": _begins(rb"# Shards and models: "),
        "changes.csv": _begins(rb"key,embryo,patient,perturbation,"),
        "sensitivity.csv": _begins(rb"perturbation,strength,"),
        "svcca.csv": _begins(rb"layer,pair,"),
        "report.html": _PAGE,
    },
    marks=("config.yaml", "changes.csv"),
)
EVALUATION = Output(
    "an evaluation",
    "`evaluate`",
    _REPORT,
    marks=("results.json", "predictions.csv"),
)
RECALIBRATION = Output(
    "a recalibrated model",
    "`evaluate --recalibrate`",
    {
        "recalibration.json": _begins(rb'\{\s*"model"'),
        "model.safetensors": _TRAINING["model.safetensors"],
        "images.csv": _any,
        **CROSSVAL.files,
    },
    marks=("recalibration.json",),
)
SHARDS = Output(
    "shards",
    "`shards build`",
    {
        ".build": _begins(rb'[0-9a-f]{64}|\{\s*"images"'),
        "manifest.json": _begins(rb'\{\s*"format".*"preprocessing"'),
        "[!.]*": _any,
    },
    marks=(".build", "manifest.json"),
)
DEMO = Output(
    "a demo",
    "the demo",
    {"synthetic.txt": _begins(rb"Synthetic embryos from: ")}
    | dict.fromkeys(("frames", "labels.csv", "shards", "run"), _any),
    marks=("synthetic.txt",),
)
EXPORT = Output(
    "an export",
    "`export`",
    {
        "model.onnx": lambda path: path.is_file() and b'"embryo-dist":' in path.read_bytes(),
        "model.json": _begins(rb'\{\s*"embryo-dist"'),
    },
)
ENCODER = Output(
    "an encoder",
    "`export --encoder`",
    {
        "model.safetensors": _begins(rb'.{8}\{"__metadata__":\{("format":"pt",)?"encoder"'),
        **dict.fromkeys(("config.json", "preprocessor_config.json"), _begins(rb'\{\s*"embryo-dist"')),
    },
)
EMBEDDING = Output(
    "features",
    "`embed`",
    {"config.yaml": _begins(rb"# Features of the shards "), "features.npy": _any, "samples.csv": _any},
    marks=("config.yaml",),
)
WORKSPACES = Output(
    "workspaces",
    "`dashboard`",
    dict.fromkeys(("training.json", "sweep.json", "throughput.json"), _begins(rb'\{\s*"section"')),
)

_EXCLUSIVE = (RUN, RECALIBRATION, DETECTOR, SWEEP, STUDY, CROSSVAL, COMPARISON, EVALUATION, SHARDS, EMBEDDING)
"""No two of these share a folder. A run holds an evaluation's files too, so it comes first."""


def scores_table(name: str) -> Output:
    """The table of `predict`, under the name that the user chose. One with a column added is the user's."""
    first = rb"embryo(,patient)?(,cycle)?(,slide)?,rank,score(,prediction)?"
    behind = rb"(?>,([^,\n]*_)?(score|prediction|spread|p_[^,\n]*))*"
    name = glob.escape(name)
    return Output("scores", "`predict`", {name: _begins(first + behind + rb",reason\r?\n")}, marks=(name,))


def gradcam_pictures(size: int) -> Output:
    """The pictures of `predict`: strips of two or more squares of this side."""

    def is_strip(path: Path) -> bool:
        from PIL import Image, UnidentifiedImageError

        try:
            with Image.open(path) as image:
                squares, rest = divmod(image.width, size)
                return (image.mode, image.height, rest) == ("RGB", size, 0) and squares > 1
        except UnidentifiedImageError:
            return False

    return Output("pictures", "`predict`", {"*.png": is_strip}, flag="--gradcam")


def check_output(
    output: Output, folder: Path, inputs: Iterable[Path | str | None] = (), record: str | None = None
) -> None:
    """Refuse to write `output` in `folder` if that could cost anything. This writes nothing.

    `inputs` are the files and folders that the command reads. `record` is what its first mark says, if
    the folder holds work of the same options and inputs.
    """
    fix = f"choose another {output.flag}"
    holder = next((kind for kind in _EXCLUSIVE if kind.is_in(folder)), output)
    if output in _EXCLUSIVE and holder is not output:
        raise UserError(f"{folder} holds {holder.noun}: {fix}.")

    resumed, sources = output.is_in(folder), {Path(place).resolve() for place in inputs if place}
    for place in () if resumed else (folder.resolve(), *folder.resolve().parents):
        if place in sources:
            raise UserError(f"{output.maker} reads {place}, and writes nothing there: {fix}.")
        if output in (RUN, EVALUATION) and any(kind.is_in(place) for kind in (RUN, SWEEP, STUDY, CROSSVAL)):
            break  # A part of work that was begun there.
    for pattern, recognise in output.files.items():
        for path in folder.glob(pattern):
            if path.resolve() in sources:
                raise UserError(f"{output.maker} reads {path}, and would write over it: {fix}.")
            # A mark vouches for the files beside it. Those in a subfolder have names that only we give.
            vouched = resumed or not output.marks or path.parent != folder
            if not (vouched and recognise(path)) and not (path.is_file() and path.stat().st_size == 0):
                raise UserError(f"{path} exists, and {output.maker} did not make it: {fix}.")

    if record and (mark := folder / output.marks[0]).exists() and mark.read_text("utf-8") != record:
        raise UserError(
            f"{folder} holds {output.noun} of other options or inputs: repeat that command, or {fix}."
        )


@contextmanager
def claimed(
    output: Output, folder: Path, inputs: Iterable[Path | str | None] = (), record: str | None = None
) -> Iterator[None]:
    """Pass `check_output`, and hold `folder` for this process."""
    check_output(output, folder, inputs, record)
    with locked(folder):
        check_output(output, folder, record=record)  # Another job may have had it meanwhile.
        yield
