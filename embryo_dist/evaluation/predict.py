"""`predict`: score raw frames as the models' own shards were made, and rank each cycle's embryos."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import numpy as np
import pandas as pd
import torch
from PIL import Image

from embryo_dist.config.evaluation import PredictConfig
from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.distributed.world import alone
from embryo_dist.errors import UserError
from embryo_dist.evaluation.ensemble import combine, meaning, open_model
from embryo_dist.evaluation.features import over_symmetries, repeatable, samples_at_once
from embryo_dist.evaluation.gradcam import grad_cam, overlay, visible
from embryo_dist.evaluation.scores import Floats, call, cycles, logits
from embryo_dist.evaluation.words import sample_noun
from embryo_dist.files import atomic, make_folder
from embryo_dist.models.encoder import as_images
from embryo_dist.models.saved import Card, Model
from embryo_dist.outputs import check_output, gradcam_pictures, scores_table
from embryo_dist.shards.cropping import EMPTY_WELL
from embryo_dist.shards.reading import Pixels
from embryo_dist.shards.samples import Sample, read_samples
from embryo_dist.tables import write_table
from embryo_dist.terminal import counted, say


class Met(NamedTuple):
    embryo: str
    patient: str
    cycle: str
    slide: str
    reason: str
    """Why it has no score, if it has none."""


def predict(config: PredictConfig) -> pd.DataFrame:
    """Write and return a row for each embryo: its score and rank, or the reason why it has none."""
    models = [open_model(path).to(alone().device) for path in config.runs]
    cards = [model.card for model in models]
    explanation = meaning(cards)  # Refuses models that do not combine.
    readers: dict[Preprocessing, list[Model]] = defaultdict(list)  # Frames are read once for each.
    for model in models:
        readers[_preprocessing(model.card)].append(model)
    pictures = _check_out(config, list(readers))

    met: list[Met] = []
    scores: dict[Model, dict[str, Floats]] = {}
    for preprocessing, readership in readers.items():
        scores |= _score(readership, preprocessing, config, pictures.get(preprocessing), met)
    embryos = _embryos(met, scores.values())
    scored = embryos.index[embryos["reason"] == ""]
    noun, reasons = sample_noun(cards[0].preprocessing), embryos["reason"].drop(scored).value_counts()
    if scored.empty and EMPTY_WELL not in reasons:
        raise UserError(
            f"No {noun} could be read ({', '.join(reasons.index[:2])}): check the frames, and that --pattern "
            "tells the embryos, planes and times apart as it did for the shards."
        )
    probabilities = [
        np.reshape([scores[model][embryo] for embryo in scored], (-1, len(model.card.classes)))
        for model in models
    ]
    table = _ranked(embryos, combine(cards, probabilities).set_axis(scored))
    write_table(table, config.out)

    say(f"Scored {len(scored):,} of {counted(len(table), noun)}.")
    for reason, count in reasons.items():
        say(f"  {count} without a score: {reason}")
    say(explanation)
    if len(scored) > 1 and "patient" not in table and "cycle" not in table:
        say(
            f"No patient or cycle is known, so all {noun}s are ranked together: give --labels or {{patient}}."
        )
    if not all(card.calibrated for card in cards):
        say("A model had too little validation data for calibration: trust its order, not its probabilities.")
    say(f"Scores: {config.out}")
    return table


def _check_out(config: PredictConfig, readings: list[Preprocessing]) -> dict[Preprocessing, Path]:
    """Make sure of the folders to write in. Returns the one for each reading's pictures, if any."""
    inputs = config.images, config.labels, config.times, config.centres
    check_output(scores_table(config.out.name), config.out.parent, inputs)
    pictures = {}
    if config.gradcam:
        for number, reading in enumerate(readings, 1):
            pictures[reading] = config.gradcam / (str(number) if len(readings) > 1 else "")
            check_output(gradcam_pictures(reading.size), pictures[reading], inputs)
    for folder in (config.out.parent, *pictures.values()):
        make_folder(folder)
    return pictures


def _preprocessing(card: Card) -> Preprocessing:
    return replace(card.preprocessing, hpi=() if card.hpi is None else (card.hpi,))


def _score(
    models: list[Model],
    preprocessing: Preprocessing,
    config: PredictConfig,
    pictures: Path | None,
    met: list[Met],
) -> dict[Model, dict[str, Floats]]:
    """Each model's probabilities for each embryo. Everyone met, scored or not, is added to `met`."""
    scores: dict[Model, dict[str, Floats]] = {model: {} for model in models}
    at_once = samples_at_once(alone().device, preprocessing.size, views=8)
    stream = read_samples(config, preprocessing)
    while batch := list(itertools.islice(stream, at_once)):
        for item in batch:
            slide, reason = (item.slide, "") if isinstance(item, Sample) else ("", item.reason)
            met.append(Met(item.embryo, item.patient, item.cycle, slide, reason))
        if samples := [item for item in batch if isinstance(item, Sample)]:
            names = [sample.embryo for sample in samples]
            pixels = np.stack([sample.pixels for sample in samples])
            found = [_probabilities(model, pixels) for model in models]
            for model, each in zip(models, found, strict=True):
                scores[model].update(zip(names, each, strict=True))
            if pictures:
                _write_gradcams(models, found, names, pixels, pictures)
    return scores


@torch.no_grad()
def _probabilities(model: Model, pixels: Pixels) -> Floats:
    images = as_images(torch.as_tensor(pixels, device=model.encoder.mean.device))
    with repeatable():
        return logits(model, over_symmetries(model.encoder, images)).softmax(1).numpy()


def _write_gradcams(
    models: list[Model], found: list[Floats], names: list[str], pixels: Pixels, folder: Path
) -> None:
    """A picture for each embryo: the sample, then each model's evidence for its call."""
    maps = [
        grad_cam(model, pixels, call(model.card, each)) for model, each in zip(models, found, strict=True)
    ]
    for name, sample, *heats in zip(names, pixels, *maps, strict=True):
        image = visible(sample, models[0].card.preprocessing.colour)
        strip = np.hstack([image, *(overlay(image, heat) for heat in heats)])
        with atomic(folder / f"{quote(name, safe='')}.png") as scratch:
            Image.fromarray(strip).save(scratch, "PNG")


def _embryos(met: list[Met], scored: Iterable[Collection[str]]) -> pd.DataFrame:
    """A row for each embryo. One that any model could not score keeps that model's reason."""
    table = pd.DataFrame(met, columns=Met._fields, dtype=str).sort_values("reason", kind="stable")
    table = table.drop_duplicates("embryo", keep="last").set_index("embryo")
    for names in scored:  # Models of tiles may cut a slide differently.
        table.loc[~table.index.isin(names) & (table["reason"] == ""), "reason"] = "not read by every model"
    return table


def _ranked(embryos: pd.DataFrame, scores: pd.DataFrame) -> pd.DataFrame:
    """The final table: each cycle's embryos together, the highest score first."""
    table = embryos.join(scores).reset_index()
    owned = (table["patient"] != "") | (table["cycle"] != "")
    rank = table["score"].groupby(cycles(table)).rank(method="min", ascending=False)
    table["rank"] = (rank.where(owned) if owned.any() else rank).astype("Int64")
    table = table.sort_values(["patient", "cycle", "rank", "embryo"], ignore_index=True)
    names = [
        name
        for name in ("embryo", "patient", "cycle", "slide")
        if name == "embryo" or (table[name] != "").any()
    ]
    return table[[*names, "rank", *scores.columns, "reason"]]
