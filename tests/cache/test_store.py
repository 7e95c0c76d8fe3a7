import os
import stat

import pytest

import oncemap
from oncemap.cache.store import Cache, MissingObjectError


def test_objects_and_records(cache):
    store = Cache(cache)
    digest = store.put_object(b"content")
    assert Cache(cache).get_object(digest).to_pybytes() == b"content"
    assert store.get_record("steps", "abcd", list[int]) is None
    store.put_record("steps", "abcd", [1, 2])
    assert Cache(cache).get_record("steps", "abcd", list[int]) == [1, 2]
    with pytest.raises(MissingObjectError):
        store.get_object("0" * len(digest))


def test_any_fsspec_filesystem_can_be_the_cache(calls):
    oncemap.configure(cache=f"memory://{os.urandom(4).hex()}")
    for _ in range(2):
        assert oncemap.Dataset.from_dict({"n": [1]}).map(lambda row: calls.note() or {"m": row["n"]})["m"] == [1]
    assert calls.take() == 1


def test_a_failed_write_leaves_nothing(tmp_path):
    with pytest.raises(TypeError):
        oncemap.cache.storage.LocalStorage().write(str(tmp_path / "folder" / "file"), "not bytes")
    assert list((tmp_path / "folder").iterdir()) == []


def test_the_tier_serves_s3_objects_and_stays_bounded(s3, bucket, tmp_path):
    store = Cache(bucket, tier_bytes=100_000)
    contents = [os.urandom(10_000) for _ in range(30)]
    digests = [store.put_object(content) for content in contents]
    copies = list((tmp_path / "xdg").rglob("*.arrow"))
    assert 0 < sum(copy.stat().st_size for copy in copies) <= 100_000
    for copy in copies:
        copy.write_bytes(b"damaged")
    assert [store.get_object(digest).to_pybytes() for digest in digests] == contents
    s3.rm(f"{bucket}/v1", recursive=True)
    assert store.get_object(digests[-1]).to_pybytes() == contents[-1]


def test_the_default_cache_is_private(tmp_path, monkeypatch):
    monkeypatch.delenv("ONCEMAP_CACHE")
    oncemap.Dataset.from_dict({"n": [1]}).map(lambda row: {"m": 1})
    assert stat.S_IMODE((tmp_path / "xdg" / "oncemap").stat().st_mode) == 0o700
