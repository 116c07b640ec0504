"""The layout of the public Nantes set (Gomez et al.): a folder a plane, and in it a folder a video."""

import re
from pathlib import Path

_FOLDER = re.compile(r"embryo_dataset(?:_F(-?\d+))?")
# Some videos hold a second copy of their frames in a folder F0, which this does not match.
_FRAME = re.compile(rf"/{_FOLDER.pattern}/([^/]+)/[^/]*RUN(\d+)\.jpe?g$", re.IGNORECASE)


def recognised(images: Path) -> bool:
    return (images / "embryo_dataset").is_dir() or bool(images.is_dir() and _FOLDER.fullmatch(images.name))


def match(path: str) -> dict[str, str] | None:
    if not (found := _FRAME.search(path)):
        return None
    focal, video, run = found.groups()
    return {"embryo": video, "patient": video.partition("-")[0], "focal": focal or "0", "run": run}


def times(images: Path) -> Path | None:
    """Where the time tables of a `recognised` folder are, if it has any."""
    root = images if (images / "embryo_dataset").is_dir() else images.parent
    folder = root / "embryo_dataset_time_elapsed"
    return folder / "{embryo}_timeElapsed.csv" if folder.is_dir() else None
