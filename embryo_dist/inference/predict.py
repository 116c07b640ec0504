"""`predict`: score raw frames as the models' own shards were made, and rank each cycle's embryos."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from PIL import Image

from embryo_dist.config.evaluation import PredictConfig
from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.distributed.world import alone
from embryo_dist.errors import UserError
from embryo_dist.files import atomic, make_folder
from embryo_dist.formatting import sample_noun
from embryo_dist.inference.ensemble import combine, meaning, open_models, stages
from embryo_dist.inference.gradcam import grad_cam, overlay, visible
from embryo_dist.inference.outliers import excess, no_limits
from embryo_dist.ingest.crop.cropping import EMPTY_WELL, TWO_EMBRYOS
from embryo_dist.ingest.samples import Sample, read_samples
from embryo_dist.models.encoder import Encoder, as_images
from embryo_dist.models.features import over_symmetries, repeatable, samples_at_once
from embryo_dist.models.saved import Card, Model
from embryo_dist.outputs import check_output, gradcam_pictures, scores_table
from embryo_dist.runs import find_models
from embryo_dist.shards.reading import Pixels
from embryo_dist.stats.bootstrap import Floats
from embryo_dist.tables import write_table
from embryo_dist.targets.scores import cycles
from embryo_dist.terminal import counted, say

OUTLIER = "unlike the training images"
UNTIMED = "not known to be of the model's time"


class Met(NamedTuple):
    embryo: str
    patient: str
    cycle: str
    slide: str
    reason: str
    """Why it could not be read, if so."""
    labels: Mapping[str, str]


class Scored(NamedTuple):
    """What one model made of one embryo."""

    outputs: tuple[Floats, ...]
    """For each target."""
    excess: float
    """Above 1 for an outlier."""
    timed: bool
    """Whether its frames are known to be of the model's time, if it has one."""


def predict(config: PredictConfig) -> pd.DataFrame:
    """Write and return a row for each embryo: its score and rank, or the reason why it has none."""
    models = open_models([source for path in config.runs for source in find_models(path)], alone().device)
    cards = [model.card for model in models]
    explanation = meaning(cards)  # Refuses models that do not combine.
    readers: dict[Preprocessing, list[Model]] = defaultdict(list)  # Frames are read once for each.
    for model in models:
        readers[_preprocessing(model.card)].append(model)
    if (covariates := {each.name: each for card in cards for each in card.covariates}) and not config.labels:
        columns = dict.fromkeys(each.gardner or each.name for each in covariates.values())
        raise UserError(f"The model also predicts from {', '.join(columns)}: give those columns in --labels.")
    pictures = _check_out(config, list(readers))

    met: list[Met] = []
    scores: dict[Model, dict[str, Scored]] = {}
    for preprocessing, readership in readers.items():
        scores |= _score(readership, preprocessing, config, pictures.get(preprocessing), met)
    embryos = _embryos(met, scores.values())
    read, unread = embryos.index[embryos["reason"] == ""], embryos["reason"].value_counts().index
    noun = sample_noun(cards[0].preprocessing)
    if read.empty and not {EMPTY_WELL, TWO_EMBRYOS} & set(unread):
        raise UserError(
            f"No {noun} could be read ({', '.join(unread[:2])}): check the frames, and that --pattern "
            "tells the embryos, planes and times apart as it did for the shards."
        )
    found = {model: [scores[model][embryo] for embryo in read] for model in models}
    outputs = [
        [
            np.reshape([each.outputs[index] for each in found[model]], (-1, width))
            for index, width in enumerate(model.widths)
        ]
        for model in models
    ]
    first_stage = [models[index] for index in stages(cards)[0]]
    embryos.loc[read, "reason"] = doubts = _doubts(found, first_stage)
    combined = combine(cards, outputs).set_axis(read)
    table = _ranked(embryos, combined if config.score_all else combined[doubts == ""])
    write_table(table, config.out)

    _announce(table, noun)
    say(explanation)
    known = pd.DataFrame(embryos["labels"][read].tolist())
    missing = (covariate.note(known) for covariate in covariates.values() if len(read))
    for note in (*filter(None, missing), *_limitations(found, first_stage)):
        say(note)
    say(f"Scores: {config.out}")
    return table


def _doubts(found: dict[Model, list[Scored]], first_stage: list[Model]) -> NDArray[np.str_]:
    """For each embryo that was read, why its score is not to be trusted, or "".

    A second stage learnt from embryos that pass the first, and would take the others for outliers.
    """
    doubts = np.full(len(found[first_stage[0]]), "")
    if excesses := [[each.excess for each in found[model]] for model in first_stage if model.summary]:
        doubts = np.where(np.mean(excesses, axis=0) > 1, OUTLIER, doubts)
    for model in (model for model in found if model.format > 1):
        doubts = np.where([each.timed for each in found[model]], doubts, UNTIMED)
    return doubts


def _announce(table: pd.DataFrame, noun: str) -> None:
    scored, marked = table["score"].notna(), table["reason"] != ""
    say(f"Scored {scored.sum():,} of {counted(len(table), noun)}.")
    for (has_score, reason), count in table[marked].groupby([scored, "reason"]).size().items():
        say(f"  {count} {'with a doubtful' if has_score else 'without a'} score: {reason}")
    if (table["reason"][~scored] == OUTLIER).any():
        say("Look at those frames. --score-all scores them anyway.")
    if scored.sum() > 1 and "patient" not in table and "cycle" not in table:
        say(
            f"No patient or cycle is known, so all {noun}s are ranked together: give --labels or {{patient}}."
        )


def _limitations(found: dict[Model, list[Scored]], first_stage: list[Model]) -> list[str]:
    notes = [
        f"A model reads {model.card.hpi:g} hpi, and frames are not known to be of that time: put {{hpi}} in "
        f"--pattern, or give --hpi {model.card.hpi:g} if that is when they were taken."
        for model in found
        if not all(each.timed for each in found[model])
    ]
    notes += [no_limits(model) for model in first_stage if not model.summary]
    if not all(target.calibrated for model in found for target in model.card.targets):
        notes += [
            "A model had too little validation data for calibration: trust its order, not its probabilities."
        ]
    return list(dict.fromkeys(notes))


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
) -> dict[Model, dict[str, Scored]]:
    """What each model makes of each embryo. Everyone met, scored or not, is added to `met`."""
    scores: dict[Model, dict[str, Scored]] = {model: {} for model in models}
    at_once = samples_at_once(alone().device, preprocessing.size, views=8)
    stream = read_samples(config, preprocessing)
    while batch := list(itertools.islice(stream, at_once)):
        for item in batch:
            slide, reason = (item.slide, "") if isinstance(item, Sample) else ("", item.reason)
            met.append(Met(item.embryo, item.patient, item.cycle, slide, reason, getattr(item, "labels", {})))
        if samples := [item for item in batch if isinstance(item, Sample)]:
            names = [sample.embryo for sample in samples]
            pixels = np.stack([sample.pixels for sample in samples])
            timed = [_is_timed(sample, preprocessing, config.hpi) for sample in samples]
            known = pd.DataFrame([sample.labels for sample in samples])
            features = {
                encoder: _features(encoder, pixels) for encoder in {model.encoder for model in models}
            }
            found = []
            for model in models:
                outputs = model.outputs(features[model.encoder], known)
                excesses = excess(
                    model.summary, pixels.__getitem__, np.arange(len(pixels)), features[model.encoder]
                )
                by_sample = map(Scored, zip(*outputs, strict=True), excesses.tolist(), timed)
                scores[model].update(zip(names, by_sample, strict=True))
                found.append(outputs[0])
            if pictures:
                _write_gradcams(models, found, names, pixels, pictures)
    return scores


def _is_timed(sample: Sample, preprocessing: Preprocessing, declared: float | None) -> bool:
    if sample.hpi is None or sample.frame_hpi is not None:  # The reader has chosen a frame near the time.
        return True
    return declared is not None and abs(declared - sample.hpi) <= preprocessing.tolerance


@torch.no_grad()
def _features(encoder: Encoder, pixels: Pixels) -> torch.Tensor:
    with repeatable():
        return over_symmetries(encoder, as_images(torch.as_tensor(pixels, device=encoder.mean.device)))


def _write_gradcams(
    models: list[Model], found: list[Floats], names: list[str], pixels: Pixels, folder: Path
) -> None:
    """A picture for each embryo: the sample, then each model's evidence for its prediction."""
    maps = [
        grad_cam(model, pixels, model.card.targets[0].predict(each))
        for model, each in zip(models, found, strict=True)
    ]
    for name, sample, *heats in zip(names, pixels, *maps, strict=True):
        image = visible(sample, models[0].card.preprocessing.colour)
        strip = np.hstack([image, *(overlay(image, heat) for heat in heats)])
        with atomic(folder / f"{quote(name, safe='')}.png") as scratch:
            Image.fromarray(strip).save(scratch, "PNG")


def _embryos(met: list[Met], scored: Iterable[Collection[str]]) -> pd.DataFrame:
    """A row for each embryo. One that any model could not score keeps that model's reason."""
    table = pd.DataFrame(met, columns=Met._fields).sort_values("reason", kind="stable")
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
