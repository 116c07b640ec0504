"""What to call the things that are counted, on a page and in the terminal."""

from collections.abc import Mapping
from typing import Any

from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.shards.manifest import Manifest
from embryo_dist.terminal import counted


def sample_noun(stored: Preprocessing) -> str:
    return "tile" if stored.tiling else "embryo"


def patient_noun(manifest: Manifest) -> str:
    """What stands in the `patient` column: without patients, whatever the split went by."""
    if manifest.group_by == "patient":
        return "patient"
    return "slide" if manifest.preprocessing.tiling else "embryo"


def framing(stored: Preprocessing, hpi: float | None) -> str:
    """What one sample shows."""
    if stored.tiling:
        cut = f"a tile of {stored.tiling.side} px"
    elif stored.crop == "none":
        cut = "the whole image"
    else:
        cut = f"a square centred on the embryo, of {stored.window_at(hpi):g} of the frame's shorter side"
    planes = ", ".join(f"{plane:g}" for plane in stored.planes)
    grey = f"the focal planes {planes}" if len(stored.planes) > 1 else "grey"
    return f"{cut}, in {'colour' if stored.colour else grey}, resized to {stored.size} px"


def cohort(figures: Mapping[str, Any], manifest: Manifest) -> str:
    """Whom a block of results.json is about, such as "95 embryos of 25 patients"."""
    sample, patient = figures.get("by") or sample_noun(manifest.preprocessing), patient_noun(manifest)
    owners = "" if sample == patient else f" of {counted(figures['patients'], patient)}"
    return counted(figures["embryos"], sample) + owners
