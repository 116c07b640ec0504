"""One video a well. Frames are counted in the order shown, however uneven their timestamps are."""

import bisect
import functools
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import cv2
import numpy as np

from embryo_dist.config.shards import SourceOptions
from embryo_dist.ingest.frames import Frame, Unreadable
from embryo_dist.ingest.sources.decoding import check_size, recolour

if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import InputContainer

SUFFIXES = (".avi", ".mp4", ".mov", ".mkv", ".wmv")
MAX_FRAMES = 100_000
_CONTAINERS = "avi,mov,matroska,asf,mpeg,mpegts,flv"
"""Not playlists, which could name other files or hosts."""


@dataclass(frozen=True)
class _Timeline:
    count: int
    stamps: list[int]
    """Each frame's timestamp, rising. Empty if the file's cannot be trusted."""
    keyframes: list[int]
    """The timestamps at which decoding can start."""


@contextmanager
def _opened(path: str) -> Iterator["InputContainer"]:
    import av

    try:
        with av.open(path, container_options={"format_whitelist": _CONTAINERS}) as video:
            if not video.streams.video or not (codec := video.streams.video[0].codec_context):
                raise Unreadable("it holds no video that FFmpeg reads")
            check_size(codec.height, codec.width)
            codec.thread_count = 1
            yield video
    except av.FFmpegError as error:
        raise Unreadable(f"it is damaged, or is not a video that FFmpeg reads ({error.strerror})") from None


@functools.lru_cache(64)
def _timeline(path: str, modified: int) -> _Timeline:
    """From the packets alone: nothing is decoded."""
    with _opened(path) as video:
        stream = video.streams.video[0]
        whole = (packet for packet in video.demux(stream) if packet.size and not packet.is_corrupt)
        packets = [(p.pts, p.is_keyframe, p.is_discard) for p in itertools.islice(whole, MAX_FRAMES + 1)]
        # These two store only the order of decoding, and FFmpeg guesses the rest.
        guessed = video.format.name in ("avi", "asf") and stream.codec_context.has_b_frames
    if len(packets) > MAX_FRAMES:
        raise Unreadable(f"it is over the limit of {MAX_FRAMES} frames")
    shown = [stamp for stamp, _, trimmed in packets if not trimmed]
    stamps = sorted({stamp for stamp in shown if stamp is not None})
    keyframes = sorted(stamp for stamp, is_key, _ in packets if is_key and stamp is not None)
    return _Timeline(len(shown), [] if guessed or len(stamps) < len(shown) else stamps, keyframes)


def frames(named: Frame, source: SourceOptions) -> Iterator[Frame]:
    count = _timeline(named.path, os.stat(named.path).st_mtime_ns).count
    if not count:
        raise Unreadable("it holds no frames")
    for number in range(count):
        yield named._replace(part=number, run=number + 1, hpi=None)


def read(frame: Frame, colour: bool) -> np.ndarray:
    timeline = _timeline(frame.path, os.stat(frame.path).st_mtime_ns)
    if timeline.stamps:
        stamp = timeline.stamps[frame.part]
        before = timeline.keyframes[: bisect.bisect(timeline.keyframes, stamp)]
        # A seek can land late in a file whose index is poor.
        found = _decode_to(frame.path, stamp, before[-1]) if len(before) > 1 else None
        found = found or _decode_to(frame.path, stamp, None)
    else:
        with _opened(frame.path) as video:
            found = next(itertools.islice(video.decode(video=0), frame.part, None), None)
    if found is None or found.is_corrupt:
        raise Unreadable(f"the video is damaged or cut off at frame {frame.run}")
    # An incubator films in grey: any colour is the codec's.
    grey = cv2.cvtColor(found.to_ndarray(format="bgr24"), cv2.COLOR_BGR2GRAY)
    return recolour(np.ascontiguousarray(np.rot90(grey, round(found.rotation / 90))), colour)


def _decode_to(path: str, stamp: int, keyframe: int | None) -> "VideoFrame | None":
    """The frame of exactly this timestamp, decoded from `keyframe` or else from the start."""
    with _opened(path) as video:
        if keyframe is not None:
            video.seek(keyframe, stream=video.streams.video[0])
        found = next((shown for shown in video.decode(video=0) if (shown.pts or 0) >= stamp), None)
    return found if found and found.pts == stamp else None
