"""A user's own albumentations pipeline, in place of our augmentation."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from embryo_dist.config.schema import nearest
from embryo_dist.data.augment import Uniforms
from embryo_dist.errors import UserError
from embryo_dist.shards.reading import Pixels

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # It would ask the network for updates as it is imported.

import albumentations

Transforms = Mapping[str, Mapping[str, Any] | None]


def make_views(transforms: Transforms, pixels: Pixels, uniforms: Uniforms) -> Pixels:
    """Views [n, views, size, size, channels] of `pixels`, each seeded by its own `uniforms`."""
    pipeline = _compose(transforms)  # It holds the generator, so threads cannot share one.
    views = np.empty((*uniforms.shape[:2], *pixels.shape[1:]), np.uint8)
    for sample, view in np.ndindex(uniforms.shape[:2]):
        pipeline.set_random_seed(int(uniforms[sample, view, 0] * 2**53))
        image = np.atleast_3d(pipeline(image=pixels[sample])["image"])
        if image.shape != pixels.shape[1:] or image.dtype != np.uint8:
            raise UserError(
                f"The albumentations pipeline gave {image.dtype} of shape {image.shape}, but must keep "
                f"uint8 and {pixels.shape[1:]}: end it with a Resize, and leave out Normalize and ToTensorV2."
            )
        views[sample, view] = image
    return views


def check_pipeline(transforms: Transforms, shape: tuple[int, int, int]) -> None:
    random = np.random.default_rng(0)
    try:
        with warnings.catch_warnings(action="error", category=UserWarning):  # A misspelt argument only warns.
            make_views(
                transforms, random.integers(256, size=(1, *shape), dtype=np.uint8), random.random((1, 32, 1))
            )
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"The albumentations pipeline fails: {' '.join(str(error).split())}") from error


def _compose(transforms: Transforms) -> Any:
    for name in transforms:
        if not hasattr(albumentations, name):
            known = [name for name in dir(albumentations) if name[0].isupper()]
            raise UserError(f"albumentations has no transform {name}: {nearest(name, known)}")
    return albumentations.Compose(
        [getattr(albumentations, name)(**(arguments or {})) for name, arguments in transforms.items()]
    )
