"""One video a well."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import numpy as np

from embryo_dist.config.shards import SourceOptions
from embryo_dist.shards.frames import Frame, Unreadable
from embryo_dist.shards.sources.decoding import check_size, recolour

SUFFIXES = (".avi", ".mp4", ".mov", ".mkv", ".wmv")
MAX_FRAMES = 100_000


@contextmanager
def _opened(path: str) -> Iterator[cv2.VideoCapture]:
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # quiet
    video = cv2.VideoCapture(path, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    try:
        check_size(int(video.get(cv2.CAP_PROP_FRAME_HEIGHT)), int(video.get(cv2.CAP_PROP_FRAME_WIDTH)))
        yield video
    finally:
        video.release()


def frames(named: Frame, source: SourceOptions) -> Iterator[Frame]:
    with _opened(named.path) as video:
        count = int(video.get(cv2.CAP_PROP_FRAME_COUNT))
    if count < 1:
        raise Unreadable("it is not a video that FFmpeg reads")
    if count > MAX_FRAMES:
        raise Unreadable(f"it is over the limit of {MAX_FRAMES} frames")
    for number in range(count):
        yield named._replace(part=number, run=number + 1, hpi=None)


def read(frame: Frame, colour: bool) -> np.ndarray:
    with _opened(frame.path) as video:
        video.set(cv2.CAP_PROP_POS_FRAMES, frame.part)
        found, pixels = video.read()
    if not found:
        raise Unreadable(f"the video is cut off before frame {frame.run}")
    # An incubator films in grey: any colour is the codec's.
    return recolour(cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY), colour)
