"""model.safetensors: the weights and all that prediction needs, and nothing about any patient."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import torch
from pydantic import BeforeValidator, SerializeAsAny
from torch import Tensor, nn

from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.config.schema import record, to_values
from embryo_dist.errors import UserError
from embryo_dist.models.encoder import Encoder
from embryo_dist.models.networks.architecture import Architecture
from embryo_dist.models.tensor_files import TensorFormat
from embryo_dist.stats.bootstrap import Floats
from embryo_dist.targets.covariates import Covariate, covariate_values, encode
from embryo_dist.targets.scores import ABLATIONS, Scores
from embryo_dist.targets.target import Target, read_target

FORMAT = TensorFormat("model", version=3, marker="card", maker="`train`")
# transformers wants the key `format` for itself.
BARE_ENCODER = TensorFormat("encoder", 1, marker="encoder", maker="`export --encoder`", version_key="encoder")
_SUMMARY = "summary."


@record
class Card:
    backbone: str
    architecture: Architecture | None = None
    method: str
    """What trained the encoder in this run, or `frozen`."""
    preprocessing: Preprocessing
    hpi: float | None = None
    targets: tuple[Annotated[SerializeAsAny[Target], BeforeValidator(read_target)], ...] = ()
    """An encoder that was trained without labels has none, and no classifier."""
    covariates: tuple[Covariate, ...] = ()
    trained_on: str | None = None
    """One SHA-256 of the whole training split, by which the model knows its own shards and no one in them."""
    recalibrated_on: tuple[str, ...] = ()
    """Likewise, a hash of each set of shards on which it was recalibrated."""


def targets_of(card: Card) -> tuple[Target, ...]:
    if not card.targets:
        raise UserError("This model was trained without labels and gives no score: `train --init` from it.")
    return card.targets


class Model(nn.Module):
    """Maps images to logits: one a class, and those of several targets side by side."""

    def __init__(self, card: Card, encoder: Encoder) -> None:
        super().__init__()
        self.card = card
        self.encoder = encoder
        self.widths = [target.width for target in card.targets]
        shape = encoder.width + sum(covariate.width for covariate in card.covariates), sum(self.widths)
        self.classifier = nn.Linear(*shape) if card.targets else nn.Identity()
        self.ablations = nn.ModuleDict({name: nn.Linear(*shape) for name in ABLATIONS if card.covariates})
        """Classifiers of the images alone and of the covariates alone, for the report."""
        self.summary: dict[str, Tensor] = {}
        """What its training samples were like, if there were enough to say. Format 1 has none."""
        self.format = FORMAT.version
        self.eval()

    def forward(self, images: Tensor, covariates: Tensor | None = None) -> Tensor:
        """`covariates` are [images, covariates]: a number, or an index into `categories`, or NaN."""
        logits: Tensor = self.classifier(self.inputs(self.encoder(images), covariates))
        return logits

    def inputs(self, features: Tensor, covariates: Tensor | None = None) -> Tensor:
        if not self.card.covariates:
            return features
        if covariates is None:
            covariates = features.new_full((len(features), len(self.card.covariates)), torch.nan)
        return torch.cat([features, encode(self.card.covariates, covariates.to(features))], 1)

    def activate(self, logits: Tensor) -> list[Tensor]:
        """Each target's outputs."""
        parts = zip(self.card.targets, logits.split(self.widths, 1), strict=True)
        return [target.activate(part) for target, part in parts]

    @torch.no_grad()
    def outputs(self, features: Tensor, samples: pd.DataFrame, ablation: str | None = None) -> list[Floats]:
        """In float64 on the CPU, so that sure scores do not all round to 1. `samples` have the covariates."""
        classifier = self.ablations[ablation] if ablation else self.classifier
        weight, bias = (parameter.cpu().double() for parameter in classifier.parameters())
        inputs = self.inputs(features.cpu().double(), covariate_values(self.card.covariates, samples))
        if not (logits := inputs @ weight.T + bias).isfinite().all():
            raise UserError("The model's scores are not finite: train it again with a lower --lr.")
        return [each.numpy() for each in self.activate(logits)]

    def scores(self, features: Tensor, samples: pd.DataFrame) -> list[Scores]:
        both, alone = (
            self.outputs(features, samples),
            {name: self.outputs(features, samples, name) for name in self.ablations},
        )
        return [
            replace(
                Scores.of(target, samples, both[index]),
                ablations={name: target.score(alone[name][index]) for name in alone},
            )
            for index, target in enumerate(self.card.targets)
        ]


def save_model(model: Model, path: Path) -> None:
    tensors = model.state_dict() | {_SUMMARY + name: tensor for name, tensor in model.summary.items()}
    FORMAT.save(path, tensors, card=json.dumps(to_values(model.card)))


def load_model(path: Path, encoders: Sequence[Encoder] = ()) -> Model:
    """If one of these `encoders` equals the model's, it takes that one."""
    card, (tensors, metadata) = load_card(path), FORMAT.load(path)
    stored, known = card.preprocessing, next((each for each in encoders if _holds(each, card, tensors)), None)
    model = Model(card, known or Encoder(card.backbone, stored.channels, stored.size, card.architecture))
    summary = [name for name in tensors if name.startswith(_SUMMARY)]
    model.summary = {name.removeprefix(_SUMMARY): tensors.pop(name) for name in summary}
    model.format = int(metadata["format"])
    model.load_state_dict(tensors)
    return model


def _holds(encoder: Encoder, card: Card, tensors: dict[str, Tensor]) -> bool:
    """Whether `encoder` is the one that a model file describes."""
    described = card.backbone, card.architecture, card.preprocessing.size
    return (encoder.backbone, encoder.architecture, encoder.size) == described and all(
        torch.equal(tensors[name], tensor.cpu())
        for name, tensor in encoder.state_dict(prefix="encoder.").items()
    )


def load_card(path: Path) -> Card:
    values = json.loads(FORMAT.metadata(path)["card"])
    return Card(**values if "targets" in values else _migrated(**values))


def _migrated(
    task: str | None,
    classes: list[str],
    threshold: float,
    prevalence: list[float],
    calibrated: bool,
    **rest: Any,
) -> dict[str, Any]:
    """Formats 1 and 2 describe one target of classes, among the card's own fields."""
    rule = {"kind": "binary", "threshold": threshold} if len(classes) == 2 else {"kind": "multiclass"}
    target = {"name": task, "classes": classes, "prevalence": prevalence, "calibrated": calibrated, **rule}
    return rest | {"targets": [target] if task else []}
