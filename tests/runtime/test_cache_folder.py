"""The cache's folder, under races, kills, damage, full disks and other users."""

import functools
import os
import signal
import stat
import warnings

import pytest
from children import FORK, in_children, limit_file_size

from treadle.runtime import _cache, cached
from treadle.runtime._cache import entries, evict, read_entry, write_entry

KEYS = [str(digit) * 64 for digit in range(8)]
KEY = KEYS[0]

pytestmark = pytest.mark.filterwarnings("error:Treadle")


@pytest.fixture
def entry(cache):
    write_entry(KEY, b"old" * 100)
    return cache / f"{KEY}.treadle"


def held(cache):
    return sum(file.stat().st_size for file in cache.iterdir())


@pytest.mark.slow
def test_racing_writers_readers_and_evictions_see_only_whole_entries(cache, monkeypatch):
    monkeypatch.setattr(_cache, "LIMIT_BYTES", 100_000)
    start = FORK.Barrier(4)

    def work(number):
        start.wait(60)
        for turn in range(60):
            key = KEYS[turn * (number + 1) % len(KEYS)]
            write_entry(key, key.encode() * (300 + number))
            assert read_entry(key) in [None, *(key.encode() * (300 + n) for n in range(4))]
            if number == 0 and turn % 20 == 0:
                evict(0)

    assert in_children(*(functools.partial(work, number) for number in range(4))) == [0] * 4
    assert 0 < held(cache) <= 100_000
    assert all(read_entry(file.stem) for file in cache.iterdir())


def test_a_reader_never_misses_an_entry_that_is_being_replaced(entry):
    start, done = FORK.Barrier(2), FORK.Event()

    def write():
        start.wait(60)
        for _ in range(40):
            write_entry(KEY, bytes(100_000))
        done.set()

    def read():
        start.wait(60)
        while not done.is_set():
            assert read_entry(KEY) in (b"old" * 100, bytes(100_000))

    assert in_children(write, read) == [0, 0]


def test_a_kill_during_a_write_keeps_the_old_entry_and_its_remains_are_evicted(
    entry, cache, monkeypatch
):
    def write():
        limit_file_size(5000)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        write_entry(KEY, bytes(10_000))

    assert in_children(write) == [-signal.SIGXFSZ]
    (remains,) = set(cache.iterdir()) - {entry}
    assert remains.stat().st_size == 5000
    os.utime(remains, (0, 0))
    assert read_entry(KEY) == b"old" * 100
    monkeypatch.setattr(_cache, "LIMIT_BYTES", 5000)
    write_entry(KEY, b"new")
    assert (read_entry(KEY), list(cache.iterdir())) == (b"new", [entry])


def test_a_full_disk_warns_and_leaves_nothing_behind(entry, cache):
    def write():
        limit_file_size(5000)
        with pytest.warns(UserWarning, match="cannot write its cache"):
            assert cached(KEYS[1], lambda: bytes(6000)) == bytes(6000)
        with pytest.warns(UserWarning, match="cannot write its cache"):
            write_entry(KEY, bytes(100_000))

    assert in_children(write) == [0]
    assert (read_entry(KEY), list(cache.iterdir())) == (b"old" * 100, [entry])


def test_a_read_only_folder_still_serves(entry, cache):
    def use():
        if os.geteuid() == 0:  # whom no mode stops
            os.chdir(cache)
            os.environ["TREADLE_CACHE_DIR"] = "."
            for path in (cache, entry):
                os.chown(path, 65534, -1)
            os.setuid(65534)
        assert cached(KEY, bytes) == b"old" * 100
        with pytest.warns(UserWarning, match="cannot write its cache .* Permission denied"):
            assert cached(KEYS[1], lambda: b"new") == b"new"

    entry.chmod(0o400)
    cache.chmod(0o500)
    assert in_children(use) == [0]
    cache.chmod(0o700)
    assert list(cache.iterdir()) == [entry]


def test_no_cut_and_no_changed_bit_goes_unseen(entry):
    write_entry(KEY, b"payload")
    whole = entry.read_bytes()
    for k in range(len(whole)):
        for damaged in (whole[:k], whole[:k] + bytes([whole[k] ^ 1]) + whole[k + 1 :]):
            entry.write_bytes(damaged)
            assert read_entry(KEY) is None
    entry.write_bytes(whole + b"\0")
    assert cached(KEY, lambda: b"rebuilt") == read_entry(KEY) == b"rebuilt"


@pytest.mark.parametrize("kind", ["another entry", "a link", "a pipe", "writable by others"])
def test_what_stands_in_an_entrys_place_is_replaced(entry, cache, tmp_path, kind):
    original = entry.rename(tmp_path / "original")
    content = original.read_bytes()
    if kind == "another entry":
        write_entry(KEYS[1], b"other")
        (cache / f"{KEYS[1]}.treadle").rename(entry)
    elif kind == "a link":
        entry.symlink_to(original)
    elif kind == "a pipe":
        os.mkfifo(entry, 0o600)
    else:
        entry.write_bytes(content)
        entry.chmod(0o666)
    assert cached(KEY, lambda: b"rebuilt") == read_entry(KEY) == b"rebuilt"
    assert original.read_bytes() == content


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777, "another user's"])
def test_a_folder_that_others_control_is_neither_read_nor_written(entry, cache, monkeypatch, mode):
    if isinstance(mode, int):
        cache.chmod(mode)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: cache.stat().st_uid + 1)
    content = entry.read_bytes()
    with pytest.warns(UserWarning, match="chmod 700" if isinstance(mode, int) else "another user"):
        assert cached(KEY, lambda: b"built") == b"built"
    with pytest.raises(PermissionError):
        evict(0)
    assert [file.read_bytes() for file in cache.iterdir()] == [content]


def test_the_folder_and_its_entries_are_private_under_any_umask(cache):
    before = os.umask(0)
    try:
        write_entry(KEY, b"")
    finally:
        os.umask(before)
    assert [stat.S_IMODE(p.stat().st_mode) for p in (cache, *cache.iterdir())] == [0o700, 0o600]


def test_the_least_recently_used_entries_go_first(cache, monkeypatch):
    monkeypatch.setattr(_cache, "LIMIT_BYTES", 3500)
    for age, key in enumerate(KEYS[:3]):
        write_entry(key, bytes(1000))
        os.utime(cache / f"{key}.treadle", (age, age))
    read_entry(KEYS[0])
    write_entry(KEYS[3], bytes(1000))
    assert [read_entry(key) is not None for key in KEYS[:4]] == [True, False, True, True]


def test_an_entry_above_the_limit_pushes_out_no_other(entry, cache, monkeypatch):
    monkeypatch.setattr(_cache, "LIMIT_BYTES", 1000)
    with pytest.warns(UserWarning, match="larger than the whole cache"):
        write_entry(KEYS[1], bytes(1000))
    assert list(cache.iterdir()) == [entry]


def test_a_folder_in_an_entrys_place_does_not_stop_eviction(entry, cache):
    (cache / f"{KEYS[1]}.treadle").mkdir()
    with warnings.catch_warnings(action="ignore"):
        assert cached(KEYS[1], lambda: b"built") == b"built"
    assert (evict(0), entries()) == (1, [])


def test_a_cache_folder_may_start_with_a_tilde_that_names_no_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TREADLE_CACHE_DIR", "~no-such-user")
    assert cached(KEY, lambda: b"kept") == b"kept"
    assert len(list((tmp_path / "~no-such-user").iterdir())) == 1
