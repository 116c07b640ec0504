"""A synthetic cohort: patients at two clinics, their embryos' frames, and the table of labels."""

from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from numpy.random import Generator

from embryo_dist.synthetic.anatomy import Fate, develop
from embryo_dist.synthetic.microscope import FOCALS, empty_well, photograph, resting_place
from embryo_dist.terminal import track

PATTERN = "{embryo}/{hpi}h_F{focal}.jpg"
TIMES = (90, 115)
FATES: dict[Fate, float] = {"high": 0.28, "low": 0.27, "hollow": 0.37, "arrested": 0.08}
GRADES: dict[Fate, int] = {"high": 4, "low": 3, "hollow": 2, "arrested": 1}
EMPTY_WELLS = 0.02
#  clinic: the angle that its light comes from, and the range of its exposures
CLINICS = {"A": (-np.pi / 2, (90, 165)), "B": (np.pi, (75, 150))}


def simulate(frames: Path, patients: int, seed: int) -> pd.DataFrame:
    """Write every embryo's frames under `frames`, named as PATTERN says. Returns their labels."""
    return pd.DataFrame(
        row
        for number in track(range(1, patients + 1), "simulating patients", patients)
        for row in _treat(f"P{number:03}", frames, np.random.default_rng([seed, number]))
    )


def _treat(patient: str, frames: Path, rng: Generator) -> list[dict[str, object]]:
    clinic = str(rng.choice(list(CLINICS)))
    rows: list[dict[str, object]] = []
    for cycle in (f"{patient}-C{number}" for number in range(1, 3 if rng.random() < 0.25 else 2)):
        for well in range(1, rng.integers(2, 7) + 1):
            embryo = f"{cycle}-W{well}"
            fate = list(FATES)[rng.choice(len(FATES), p=list(FATES.values()))]
            _record(frames, embryo, None if rng.random() < EMPTY_WELLS else fate, clinic, rng)
            viable = fate in ("high", "low")
            rows.append(
                {
                    "embryo": embryo,
                    "patient": patient,
                    "cycle": cycle,
                    "clinic": clinic,
                    "viability": "viable" if viable else "nonviable",
                    "quality": fate if viable else "",
                    "grade": int(np.clip(round(rng.normal(GRADES[fate], 1)), 1, 4)),
                }
            )
    return rows


def _record(frames: Path, embryo: str, fate: Fate | None, clinic: str, rng: Generator) -> None:
    """Photograph one well at each time. With no fate it is empty, though the table has a row for it."""
    light_angle, exposures = CLINICS[clinic]
    well, exposure, radius = empty_well(light_angle, rng), rng.uniform(*exposures), rng.uniform(0.22, 0.25)
    (frames / embryo).mkdir(parents=True, exist_ok=True)
    for time in TIMES:
        body = develop(fate, time, radius, rng) if fate else None
        stack = photograph(well, body, resting_place(well, body.radius if body else 0, rng), exposure, rng)
        hpi = f"{time + rng.uniform(-0.2, 0.2):.1f}"
        for focal, plane in zip(FOCALS, stack, strict=True):
            _, jpeg = cv2.imencode(".jpg", plane, [cv2.IMWRITE_JPEG_QUALITY, 85])
            (frames / PATTERN.format(embryo=embryo, hpi=hpi, focal=focal)).write_bytes(jpeg.tobytes())
