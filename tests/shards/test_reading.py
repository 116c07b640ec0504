import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from embryo_dist.config.shards import VerifyConfig
from embryo_dist.errors import UserError
from embryo_dist.ingest import packing
from embryo_dist.shards import storage, writing
from embryo_dist.shards.reading import open_shards
from embryo_dist.shards.verify import verify_shards
from tests.ingest.exports import build, clinic, stack

TAR = "train-000000.tar"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reading")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writing, "MOST_SAMPLES", 5)
        build(folder / "out", **clinic(folder))
    return folder / "out"


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original, tmp_path / "odd {1..2} #?")


def assert_reads_right(shards):
    batches = np.random.default_rng(0).integers(0, len(shards.samples), (6, 12))
    with ThreadPoolExecutor(3) as pool:
        for rows, pixels in zip(batches, pool.map(shards.read, batches), strict=True):
            np.testing.assert_array_equal(pixels, [stack(name) for name in shards.samples["embryo"][rows]])


def flipped(data):
    return data[:700] + bytes([data[700] ^ 1]) + data[701:]


def test_rows_come_in_the_order_asked_from_any_thread(copy):
    shards = open_shards(copy)
    assert len(shards.manifest.shards) > 4
    assert_reads_right(shards)
    assert shards.read(np.array([], np.int64)).shape == (0, 32, 32, 3)


def test_shards_travel_to_a_rank_without_their_caches(original):
    shards = open_shards(original)
    shards.read(np.arange(3))
    sent = pickle.loads(pickle.dumps(shards))
    assert set(vars(sent)) == {"location", "manifest", "fingerprint", "samples"}
    assert_reads_right(sent)


@pytest.mark.parametrize(("unit", "message"), [("embryo", "A patient"), ("patient", "A copy of an image")])
def test_verifying_finds_a_leak_between_splits(tmp_path, monkeypatch, unit, message):
    options = clinic(tmp_path, range(12))
    for n in range(1, 12):
        shutil.copy(options["images"] / "E0_115_0.png", options["images"] / f"E{n}_115_0.png")
    monkeypatch.setattr(packing, "link_patients", lambda samples: samples[unit])
    build(tmp_path / "out", **options)
    with pytest.raises(UserError, match=f"{message} is in two splits"):
        verify_shards(VerifyConfig(shards=tmp_path / "out"))


@pytest.mark.parametrize("kept", [0, 1000, 4096, 4096 + 100, -1])
def test_a_tar_cut_anywhere_is_refused_by_name(copy, kept):
    (copy / TAR).write_bytes((copy / TAR).read_bytes()[:kept])
    with pytest.raises(UserError, match=f"{TAR} is cut off"):
        open_shards(copy)


def test_one_flipped_bit_is_found_by_reading_and_by_verifying(copy):
    (copy / TAR).write_bytes(flipped((copy / TAR).read_bytes()))
    with pytest.raises(UserError, match=f"{TAR} is damaged"):
        open_shards(copy).read(np.arange(5))
    with pytest.raises(UserError, match=f"{TAR} is damaged"):
        verify_shards(VerifyConfig(shards=copy))


def test_a_tar_overwritten_after_it_was_read_is_refused(copy):
    shards = open_shards(copy)
    shards.read(np.arange(5))
    shutil.copy(copy / "train-000001.tar", copy / TAR)
    with pytest.raises(UserError, match=f"{TAR} is damaged, or has been overwritten"):
        shards.read(np.arange(5))


@pytest.mark.parametrize(
    "name", ["../train-000000.tar", "/tmp/a.tar", "pipe:touch ran; a.tar", "s3://b/a.tar"]
)
def test_an_entry_outside_the_folder_is_refused_unopened(copy, name):
    manifest = json.loads((copy / "manifest.json").read_text())
    manifest["shards"][0]["name"] = name
    (copy / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(UserError, match=f"{name}' is not a tar in the shards' own folder"):
        open_shards(copy)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("samples.csv", "key\n", "samples.csv is missing or has been changed"),
        ("manifest.json", "{", "manifest.json is damaged"),
        ("manifest.json", '{"format": 9}', "format 9: upgrade"),
        ("manifest.json", None, "holds no manifest.json"),
        (TAR, None, f"{TAR} is missing"),
    ],
)
def test_other_damage_is_named(copy, name, content, message):
    (copy / name).write_text(content) if content else (copy / name).unlink()
    with pytest.raises(UserError, match=message):
        open_shards(copy)


@pytest.fixture(scope="module")
def s3():
    """A real S3 server on loopback, and a client with made-up keys that asks nobody for others."""
    fsspec, server = pytest.importorskip("fsspec"), pytest.importorskip("moto.server")
    pytest.importorskip("s3fs")
    running = server.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    running.start()
    with pytest.MonkeyPatch.context() as patch:
        settings = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{running.get_host_and_port()[1]}",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        client = fsspec.filesystem("s3")
        client.mkdir("clinic")
        yield client
    running.stop()


@pytest.fixture
def url(s3, original, tmp_path, monkeypatch):
    monkeypatch.setenv("EMBRYO_DIST_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(storage, "RETRY_PAUSES", (0, 0))
    s3.pipe({f"clinic/{tmp_path.name}/{file.name}": file.read_bytes() for file in original.glob("[!.]*")})
    return f"s3://clinic/{tmp_path.name}"


@pytest.mark.parametrize("limit", [0, 70_000, 10**9])
def test_a_store_gives_the_same_samples_within_any_cache(url, original, tmp_path, monkeypatch, limit):
    monkeypatch.setenv("EMBRYO_DIST_CACHE_GIB", str(limit / 2**30))
    shards = open_shards(url)
    assert shards.fingerprint == open_shards(original).fingerprint
    assert_reads_right(shards)
    cached = sum(file.stat().st_size for file in tmp_path.glob("cache/shards/*.tar"))
    assert min(limit, 1) <= cached <= limit
    assert shards.rejected().empty


def test_a_run_streamed_from_a_store_equals_a_resident_one(s3, blob_shards, tmp_path, monkeypatch):
    from embryo_dist.training.train import train
    from tests.training.stepping import tiny

    monkeypatch.setenv("EMBRYO_DIST_CACHE", str(tmp_path / "cache"))
    s3.pipe({f"clinic/blobs/{file.name}": file.read_bytes() for file in blob_shards.iterdir()})
    train(tiny("s3://clinic/blobs", tmp_path / "streamed", epochs=1, stream="always"))
    train(tiny(blob_shards, tmp_path / "resident", epochs=1, stream="never"))
    streamed, resident = (tmp_path / name / "predictions.csv" for name in ("streamed", "resident"))
    assert streamed.read_text() == resident.read_text()


def test_another_sets_shards_make_room_once_idle(url, tmp_path, monkeypatch):
    monkeypatch.setenv("EMBRYO_DIST_CACHE_GIB", str(50_000 / 2**30))
    (tmp_path / "cache/shards").mkdir(parents=True)
    other = tmp_path / f"cache/shards/{'0' * 64}.tar"
    other.write_bytes(bytes(40_000))
    shards = open_shards(url)
    shards.read(np.arange(1))
    assert list(tmp_path.glob("cache/shards/*.tar")) == [other]
    os.utime(other, (0, 0))
    shards.read(np.arange(1))
    assert [file.stem for file in tmp_path.glob("cache/shards/*.tar")] == [shards.manifest.shards[0].sha256]


@pytest.mark.parametrize("limit", ["0", "1"])
def test_a_damaged_object_is_refused_and_never_cached(url, s3, tmp_path, monkeypatch, limit):
    monkeypatch.setenv("EMBRYO_DIST_CACHE_GIB", limit)
    verify_shards(VerifyConfig(shards=url))
    s3.pipe(f"{url}/{TAR}", flipped(s3.cat(f"{url}/{TAR}")))
    with pytest.raises(UserError, match=TAR):
        open_shards(url).read(np.arange(5))
    with pytest.raises(UserError, match=TAR):
        verify_shards(VerifyConfig(shards=url))
    assert not list(tmp_path.glob("cache/shards/*.tar*"))


@pytest.mark.parametrize(("limit", "request_name"), [("0", "cat_ranges"), ("1", "get_file")])
def test_a_failed_request_is_tried_again_but_not_for_ever(url, monkeypatch, limit, request_name):
    monkeypatch.setenv("EMBRYO_DIST_CACHE_GIB", limit)
    client, _ = pytest.importorskip("fsspec").core.url_to_fs(url)
    failures, request = [ConnectionResetError("reset")] * 5, getattr(client, request_name)

    def flaky(*arguments):
        if failures:
            raise failures.pop()
        return request(*arguments)

    monkeypatch.setattr(client, request_name, flaky)
    shards = open_shards(url)
    with pytest.raises(UserError, match=r"cannot be read \(reset\)"):
        shards.read(np.arange(1))
    np.testing.assert_array_equal(shards.read(np.arange(1))[0], stack(shards.samples["embryo"][0]))
