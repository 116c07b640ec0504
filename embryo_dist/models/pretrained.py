"""Find a backbone's published weights: the one download that the product ever makes."""

import contextlib
import os
from pathlib import Path

import timm

from embryo_dist.errors import UserError
from embryo_dist.models import cbr
from embryo_dist.models.encoder import check_backbone
from embryo_dist.terminal import say

DEFAULT = "resnet50.tv_in1k"
SUFFIX = ".safetensors"


def find_weights(backbone: str, pretrained: bool) -> tuple[str, Path | None]:
    """The name of what `--backbone` gives, and the file of its weights unless it starts from random ones."""
    if backbone.endswith(SUFFIX) or os.path.exists(backbone):
        file = Path(backbone)
        if file.suffix != SUFFIX or not file.is_file() or not timm.is_model(file.stem):
            raise UserError(
                f"{file} should be a file of weights named after its timm model, such as {DEFAULT}{SUFFIX}."
            )
        return file.stem, file if pretrained else None
    check_backbone(backbone)
    return backbone, _download(backbone) if pretrained and backbone not in cbr.SHAPES else None


def _download(name: str) -> Path:
    import huggingface_hub as hub

    published = timm.get_pretrained_cfg(name)
    if not published or not published.hf_hub_id:
        raise UserError(
            f"timm publishes no weights for {name}: add --no-pretrained to start from random ones."
        )
    repository = published.hf_hub_id
    with contextlib.suppress(FileNotFoundError):
        return Path(hub.hf_hub_download(repository, f"model{SUFFIX}", local_files_only=True))
    say(f"downloading the weights of {name} from huggingface.co")
    hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    hub.logging.set_verbosity_error()
    try:
        # With no network this fails at once, where the download would go on trying for half a minute.
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, f"model{SUFFIX}"))
        return Path(hub.hf_hub_download(repository, f"model{SUFFIX}"))
    except Exception as error:
        raise UserError(
            f"The weights of {name} could not be downloaded ({type(error).__name__}): fetch "
            f"huggingface.co/{repository}/resolve/main/model{SUFFIX} elsewhere, save it as {name}{SUFFIX}, "
            "and give that file as --backbone."
        ) from error
