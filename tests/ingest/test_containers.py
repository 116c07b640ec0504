"""Files that hold many frames are read as they describe themselves."""

import io
import itertools
import tarfile
from fractions import Fraction

import av
import numpy as np
import pytest
import tifffile

from embryo_dist.config.shards import SourceOptions
from embryo_dist.errors import UserError
from embryo_dist.ingest.frames import Frame
from embryo_dist.ingest.sources import videos
from tests.ingest.exports import build, encode, noise, pixels_of, reasons, save

HOURLY = {"start": 110, "interval": 60, "hpi": 115}


def hyperstack(path, axes, lengths, **options):
    """Each page is flat, and tells its place: 20 a moment, 2 a plane and 1 a channel."""
    worth = [{"T": 20, "Z": 2, "C": 1}.get(axis, 0) for axis in axes]
    values = np.tensordot(worth, np.indices(lengths), 1).astype(np.uint8)
    pages = np.broadcast_to(values[..., None, None], (*lengths, 8, 8))
    tifffile.imwrite(path, pages, photometric="minisblack", metadata={"axes": f"{axes}YX"}, **options)
    return path


@pytest.mark.parametrize(
    ("axes", "kind"),
    [
        ("TZC", {"imagej": True}),
        ("TZC", {"imagej": True, "truncate": True}),
        ("CZT", {}),
        *(("".join(axes), {"ome": True}) for axes in itertools.permutations("TZC")),
        ("ZTC", {"ome": True, "bigtiff": True, "compression": "zlib"}),
    ],
)
def test_a_hyperstack_is_read_by_its_own_axes(tmp_path, axes, kind):
    path = hyperstack(tmp_path / "E1.tif", axes, [{"T": 8, "Z": 5, "C": 2}[axis] for axis in axes], **kind)
    shards = build(tmp_path / "out", images=path, channel=2, **HOURLY)
    assert pixels_of(shards, "E1")[0, 0].tolist() == [103, 105, 107]


@pytest.mark.parametrize(
    ("axes", "options", "message"),
    [
        ("ZC", {}, "3 channels: choose one with --channel"),
        ("ZC", {"channel": 4}, "3 channels"),
        ("TZ", {}, "numbered but have no times"),
        ("TZ", HOURLY | {"page_planes": (0, 15)}, "has 3 focal planes: correct --page-planes"),
        ("QQ", HOURLY, "has the axes QQ"),
    ],
)
def test_what_a_tiff_leaves_open_is_asked(tmp_path, axes, options, message):
    with pytest.raises(UserError, match=message):
        build(tmp_path / "out", images=hyperstack(tmp_path / "E1.tif", axes, (6, 3)), **options)


def test_moments_are_never_taken_for_planes(tmp_path):
    path = hyperstack(tmp_path / "E1.tif", "T", [7], imagej=True)
    with pytest.raises(UserError, match="numbered but have no times"):
        build(tmp_path / "out", images=path)
    assert pixels_of(build(tmp_path / "out", images=path, **HOURLY), "E1")[0, 0].tolist() == [100]


@pytest.mark.parametrize("kind", [{"imagej": True}, {"ome": True}, {}])
@pytest.mark.parametrize("kept", [0.3, 0.6, 0.9])
def test_a_hyperstack_that_is_cut_off_never_gives_other_pixels(tmp_path, kind, kept):
    (tmp_path / "frames").mkdir()
    data = hyperstack(tmp_path / "frames/whole.tif", "TZ", (12, 3), **kind).read_bytes()
    save(tmp_path / "frames/cut.tif", data[: int(kept * len(data))])
    shards = build(tmp_path / "out", images=tmp_path / "frames", **HOURLY)
    assert {*shards.samples["embryo"], *reasons(shards)} == {"whole", "cut"}
    assert (shards.read(shards.samples.index)[:, 0, 0] == [100, 102, 104]).all()


def test_several_wells_in_one_tiff_are_never_taken_for_one(tmp_path):
    with tifffile.TiffWriter(tmp_path / "E1.tif", ome=True) as tiff:
        for well in range(3):
            tiff.write(noise(well))
    with pytest.raises(UserError, match="3 series of images"):
        build(tmp_path / "out", images=tmp_path / "E1.tif")


def film(path, codec, stamps, **options):
    """Frame n shows n in binary, as bars."""
    with av.open(path, "w") as video:
        stream = video.add_stream(codec, rate=25, options={"g": "8"} | options)
        stream.codec_context.width = stream.codec_context.height = 64
        stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        for number, stamp in enumerate(stamps):
            bars = np.tile(255 * np.unpackbits(np.uint8([number])).repeat(8), (64, 1))
            frame = av.VideoFrame.from_ndarray(bars, "gray")
            frame.pts, frame.time_base = stamp, Fraction(1, 25)
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    return path


UNEVEN = np.cumsum([0, *[1] * 10, 60, *[4] * 10, *[1] * 18]).tolist()


@pytest.mark.parametrize(
    ("name", "codec", "stamps", "options"),
    [
        ("v.mp4", "libx264", UNEVEN, {"x264-params": "bframes=3:b-adapt=0:scenecut=0:open-gop=1:qp=4"}),
        ("v.mkv", "libx264", UNEVEN, {"qp": "4"}),
        ("v.mov", "mpeg4", UNEVEN, {"bf": "2"}),
        ("v.avi", "libx264", range(40), {"x264-params": "bframes=3:b-adapt=0:scenecut=0:qp=4"}),
        ("v.avi", "mpeg4", range(40), {"bf": "2"}),
        ("v.avi", "mjpeg", range(40), {}),
        ("v.wmv", "wmv2", UNEVEN, {}),
    ],
)
def test_every_frame_of_a_video_is_found_by_its_index(tmp_path, name, codec, stamps, options):
    path = film(tmp_path / name, codec, stamps, **options)
    frames = videos.frames(Frame("v", str(path)), SourceOptions(images=path))
    assert [np.packbits(videos.read(frame, False)[32, 4::8] > 128).item() for frame in frames] == [*range(40)]


def test_a_video_that_is_cut_off_gives_its_whole_frames(tmp_path):
    path = film(tmp_path / "v.avi", "mjpeg", range(40))
    data = path.read_bytes()
    path.write_bytes(data[: data.index(b"idx1") - 20])
    assert len([*videos.frames(Frame("v", str(path)), SourceOptions(images=path))]) == 39


def packed(members, **options):
    """`members` are names with their bytes, or with the name of the member that they link to."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", **options) as tar:
        for name, data in members:
            header = tarfile.TarInfo(name)
            if isinstance(data, str):
                header.type, header.linkname, data = tarfile.LNKTYPE, data, b""
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
    return file.getvalue()


def image(number, name="{}.png"):
    return name.format(number), encode(noise(number), "PNG")


def label(number, name="{}.cls"):
    return name.format(number), b"class%d" % number


def renumbered(numbers):
    return [(f"{n % 2}.{make(n)[0][-3:]}", make(n)[1]) for n in numbers for make in (image, label)]


FOUR = range(4)
PLAIN = [make(n) for n in FOUR for make in (image, label)]
TARS = {
    "labels last, in reverse": [packed([*map(image, FOUR), *map(label, FOUR[::-1])])],
    "packed by macOS": [
        packed(
            [
                (f"./d/{fork}{name}", b"\0\5\x16\xff" if fork else data)
                for name, data in PLAIN
                for fork in ("._", "")
            ]
        )
    ],
    "long names, by GNU": [
        packed([("x" * 150 + name, data) for name, data in PLAIN], format=tarfile.GNU_FORMAT)
    ],
    "dots in ids": [packed([m for n in FOUR for m in (image(n, "D1.2.{}.PNG"), label(n, "D1.2.{}.CLS"))])],
    "named fields": [packed([m for n in FOUR for m in (image(n, "{}.image.png"), label(n, "{}.grade.cls"))])],
    "a corrected label": [packed([("0.cls", b"wrong"), *PLAIN])],
    "links": [packed([("first", image(0)[1]), ("0.png", "first"), *PLAIN[1:]])],
    "keys restart": [packed(renumbered([0, 1])), packed(renumbered([2, 3]))],
    "joined by cat": [packed(renumbered([0, 1])) + packed(renumbered([2, 3]))],
}


@pytest.mark.parametrize("tars", TARS.values(), ids=TARS)
def test_each_image_of_a_tar_gets_its_own_label(tmp_path, tars):
    for number, data in enumerate(tars):
        save(tmp_path / f"tars/{number}/0.tar", data)
    save(tmp_path / "tars/more.tar.gz", b"")
    shards = build(tmp_path / "out", images=tmp_path / "tars")
    assert reasons(shards) == {"more.tar": "compressed tar"}
    order = shards.samples.sort_values("label")
    assert order["label"].tolist() == [f"class{n}" for n in FOUR]
    np.testing.assert_array_equal(shards.read(order.index)[..., 0], [noise(n) for n in FOUR])


def test_an_embryo_named_in_several_tars_stays_one(tmp_path):
    for hour in (90, 115):
        note = b'{"embryo": "E1", "hpi": %d}' % hour
        save(tmp_path / f"tars/{hour}.tar", packed([image(hour, "0.png"), ("0.json", note)]))
    assert build(tmp_path / "out", images=tmp_path / "tars").samples["embryo"].tolist() == ["E1", "E1"]


def test_a_stack_within_a_tar_is_not_taken_for_its_first_page(tmp_path):
    members = []
    for name, pages in (("one", noise(1)), ("stack", np.stack([noise(2), noise(3)]))):
        tifffile.imwrite(file := io.BytesIO(), pages, photometric="minisblack")
        members.append((f"{name}.tif", file.getvalue()))
    save(tmp_path / "tars/0.tar", packed(members))
    shards = build(tmp_path / "out", images=tmp_path / "tars")
    assert (list(shards.samples["embryo"]), reasons(shards)) == (["one"], {"stack": "unreadable image"})
