"""model.safetensors: the weights and all that prediction needs, and nothing about any patient."""

import json
from pathlib import Path

from torch import Tensor, nn

from embryo_dist.config.preprocessing import Preprocessing
from embryo_dist.config.schema import record, to_values
from embryo_dist.models.encoder import Encoder
from embryo_dist.models.networks.architecture import Architecture
from embryo_dist.models.tensor_files import TensorFormat

FORMAT = TensorFormat("model", version=2, marker="card", maker="`train`")
_SUMMARY = "summary."


@record
class Card:
    backbone: str
    architecture: Architecture | None = None
    method: str
    preprocessing: Preprocessing
    task: str | None = None
    """None for an encoder that was trained without labels: it has no classifier."""
    hpi: float | None = None
    classes: tuple[str, ...] = ()
    """The positive class is the last."""
    threshold: float = 0.5
    """With two classes, the score from which an embryo is called positive."""
    prevalence: tuple[float, ...] = ()
    """With more classes, each one's share of validation: the call is the class most above its share."""
    calibrated: bool = False
    """Whether the threshold, and a calibration that is part of the classifier, were fitted on validation."""
    trained_on: str | None = None
    """One SHA-256 of the whole training split, by which the model knows its own shards and no one in them."""


class Model(nn.Module):
    """Maps images to one logit a class."""

    def __init__(self, card: Card, encoder: Encoder) -> None:
        super().__init__()
        self.card = card
        self.encoder = encoder
        self.classifier = nn.Linear(encoder.width, len(card.classes)) if card.classes else nn.Identity()
        self.summary: dict[str, Tensor] = {}
        """What its training samples were like, if there were enough to say. Format 1 has none."""
        self.format = FORMAT.version
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.encoder(images))
        return logits


def save_model(model: Model, path: Path) -> None:
    tensors = model.state_dict() | {_SUMMARY + name: tensor for name, tensor in model.summary.items()}
    FORMAT.save(path, tensors, card=json.dumps(to_values(model.card)))


def load_model(path: Path) -> Model:
    card, (tensors, metadata) = load_card(path), FORMAT.load(path)
    stored = card.preprocessing
    model = Model(card, Encoder(card.backbone, stored.channels, stored.size, card.architecture))
    summary = [name for name in tensors if name.startswith(_SUMMARY)]
    model.summary = {name.removeprefix(_SUMMARY): tensors.pop(name) for name in summary}
    model.format = int(metadata["format"])
    model.load_state_dict(tensors)
    return model


def load_card(path: Path) -> Card:
    return Card(**json.loads(FORMAT.metadata(path)["card"]))
