"""Find copies of an image: exact, compressed again or resized, in grey or colour, with any planes.

An image hash is a text of parts, separated by spaces. Images are copies if any of their parts agree:

    digest   16 hex digits of a SHA-256 of the pixels, which must be equal
    pHash    512 bits in base 64, of the frame or of the crop, which must be near
"""

import base64
import hashlib
import math
from collections.abc import Iterable, Iterator

import cv2
import imagehash
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image

from embryo_dist.shards.reading import Pixels, Shards

BITS = 512
MAX_DISTANCE = 56
"""The most bits in which copies differ. The most alike of real embryos differ in twice as many."""
TABLES, KEY_BITS, NEIGHBOURS = 64, 24, 8
"""Each table sorts the hashes by a few of their bits, and compares each with the next that share them."""
READ_BYTES = 2**25
_DIGEST_LENGTH = 16


def digest_of(pixels: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(pixels).data).hexdigest()[:_DIGEST_LENGTH]


def phash(image: Pixels) -> str:
    """The perceptual hash of a grey or RGB image. A blank one has only a digest.

    Half of it is of the image's middle: in a hash of the whole, a well's rim outweighs the embryo.
    """
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) if image.ndim == 3 else image
    shrinks = min(grey.shape) >= 128
    small = cv2.resize(grey, (128, 128), interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_CUBIC)
    if small.min() == small.max():
        return digest_of(small)
    views = cv2.resize(small, (64, 64), interpolation=cv2.INTER_AREA), small[32:96, 32:96]
    bits = [imagehash.phash(Image.fromarray(view), hash_size=16).hash for view in views]
    return base64.b64encode(np.packbits(bits).tobytes()).decode()


def central_image(sample: Pixels, colour: bool) -> Pixels:
    """A colour sample itself, or the middle plane of a focal stack."""
    return np.ascontiguousarray(sample if colour else sample[..., sample.shape[2] // 2])


def image_hashes(shards: Shards, rows: NDArray[np.int64] | None = None) -> list[str]:
    """The image hash of each of these rows of `shards.samples`; by default, of all."""
    rows = np.arange(len(shards.samples)) if rows is None else np.asarray(rows)
    return listed_hashes(shards.samples.iloc[rows].assign(phash=listed_phashes(shards, rows)))


def listed_phashes(shards: Shards, rows: NDArray[np.int64]) -> list[str]:
    """The column `phash` of these rows. Format 1 has none, so there it is made from the stored pixels."""
    if "phash" in shards.samples and "phash" not in shards.manifest.labels:
        return list(shards.samples["phash"].iloc[rows])
    colour, at_once = shards.manifest.preprocessing.colour, max(READ_BYTES // math.prod(shards.shape), 1)
    batches = (shards.read(rows[start : start + at_once]) for start in range(0, len(rows), at_once))
    return [phash(central_image(sample, colour)) for batch in batches for sample in batch]


def listed_hashes(samples: pd.DataFrame) -> list[str]:
    """The image hashes that a table holds in its columns `digest` and `phash`."""
    parts = samples.reindex(columns=["digest", "phash"], fill_value="")
    return [f"{digest} {near}".strip() for digest, near in parts.itertuples(index=False)]


def find_copies(hashes: Iterable[str], known: Iterable[str]) -> NDArray[np.int64]:
    """For each of `hashes`, the index of its first copy in `known`, or -1 if it has none."""
    known = list(known)
    first = group_copies([*known, *hashes])[len(known) :]
    return np.where(first < len(known), first, -1)


def group_copies(hashes: Iterable[str]) -> NDArray[np.int64]:
    """For each hash, the index of the first that is a copy of it, or a copy of a copy; else its own."""
    split = [text.split() for text in hashes]
    owners = np.repeat(np.arange(len(split)), [len(parts) for parts in split])
    numbers, parts = pd.factorize(np.array([part for parts in split for part in parts], object))
    perceptual = np.flatnonzero([len(part) > _DIGEST_LENGTH for part in parts])
    codes = np.frombuffer(b"".join(map(base64.b64decode, parts[perceptual])), np.uint8)
    # A graph in which each image is joined to its parts, and each pHash to those near it.
    size, nodes = len(split) + len(parts), len(split) + perceptual
    group = components(size, owners, len(split) + numbers)
    for one, other in _near_pairs(codes.reshape(-1, BITS // 8)):
        one, other = group[nodes[one]], group[nodes[other]]
        if (one != other).any():
            group = components(size, one, other)[group]
    _, first, inverse = np.unique(group[: len(split)], return_index=True, return_inverse=True)
    return first[inverse]


def components(size: int, one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The connected component of each node of a graph, whose edges run from `one` to `other`."""
    from scipy.sparse import coo_array  # Not at the top: `predict` would wait for it.
    from scipy.sparse.csgraph import connected_components

    edges = coo_array((np.ones(len(one), bool), (one, other)), (size, size))
    return connected_components(edges, directed=False)[1]


def _near_pairs(codes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pairs of rows within `MAX_DISTANCE` bits, by locality-sensitive hashing: a batch for each table."""
    words, by_byte = codes.view(np.uint64), np.ascontiguousarray(codes.T)
    random = np.random.default_rng(0)
    for _ in range(TABLES):
        keys = np.zeros(len(codes), np.uint32)
        for bit in random.choice(BITS, KEY_BITS, replace=False).tolist():
            keys = keys << 1 | by_byte[bit // 8] >> bit % 8 & 1
        order = np.argsort(keys)
        keys = keys[order]
        pairs = []
        for step in range(1, NEIGHBOURS + 1):
            at = np.flatnonzero(keys[:-step] == keys[step:])
            one, other = order[at], order[at + step]
            near = np.bitwise_count(words[one] ^ words[other]).sum(axis=1) <= MAX_DISTANCE
            pairs.append([one[near], other[near]])
        one, other = np.concatenate(pairs, axis=1)
        yield one, other
