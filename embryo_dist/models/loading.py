"""`embryo_dist.load_model`."""

from pathlib import Path

from embryo_dist.models import saved
from embryo_dist.runs import find_model


def load_model(path: str | Path) -> saved.Model:
    """The model of a run folder or a file, on the CPU and in eval mode.

    Its `encoder` maps images [n, channels, size, size] in 0..1 to features [n, encoder.width].
    """
    return saved.load_model(find_model(Path(path).expanduser()).file)
