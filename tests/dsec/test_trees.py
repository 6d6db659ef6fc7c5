import contextlib
import errno
import io
import os
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsec.client.trees import BadArchive, Unpacker, pack

FILE, DIRECTORY, SYMLINK, LINK = tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE


def tar_of(*entries, format=tarfile.GNU_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as archive:
        for name, kind, link in entries:
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.mode = kind, link, 0o4777
            member.size = 4 if kind == FILE else 0
            archive.addfile(member, io.BytesIO(b"evil"))
    return buffer.getvalue()


def unpack(data, directory, step=1 << 20, max_bytes=None):
    with contextlib.closing(Unpacker(directory, max_bytes)) as unpacker:
        for start in range(0, len(data), step):
            unpacker.feed(data[start : start + step])
    return unpacker.whole


def contents(root):
    def of(path):
        what = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        return path.lstat().st_mode, path.is_file() and path.lstat().st_nlink, what

    return {path.relative_to(root): of(path) for path in root.rglob("*")}


file_names = st.binary(min_size=1, max_size=150).filter(
    lambda name: not {0, 47} & set(name) and name.strip(b".")
)
trees = st.recursive(
    st.binary(max_size=2000), lambda inner: st.dictionaries(file_names, inner, max_size=3), max_leaves=6
)


def plant(path, tree):
    if isinstance(tree, bytes):
        path.write_bytes(tree)
        return
    path.mkdir()
    for name, inner in tree.items():
        plant(path / os.fsdecode(name), inner)


@given(trees, st.integers(1, 3000))
def test_a_tree_comes_back_the_same_wherever_the_stream_is_cut(tree, step):
    with tempfile.TemporaryDirectory() as folder:
        plant(source := Path(folder, "source"), {b"top": tree})
        (source / "link").symlink_to("x" * 200)
        assert unpack(b"".join(pack(source)), Path(folder, "copy"), step)
        assert contents(Path(folder, "copy")) == contents(source)


paths = st.sampled_from(
    [
        "a",
        "a/secret",
        "a/new",
        "b",
        "b/a",
        ".",
        "..",
        "../out/new",
        "../out/secret",
        "../out",
        "OUT",
        "OUT/secret",
    ]
)


@given(st.lists(st.tuples(paths, st.sampled_from([FILE, DIRECTORY, SYMLINK, LINK]), paths), max_size=5))
def test_no_archive_changes_anything_outside(entries):
    check_contained(entries)


@pytest.mark.parametrize(
    "entries",
    [
        [("../out/new", FILE, "")],
        [("OUT/new", FILE, "")],
        [("a", SYMLINK, "OUT"), ("a/new", FILE, "")],
        [("a", SYMLINK, "OUT"), ("a", DIRECTORY, "")],
        [("a", SYMLINK, "OUT/secret"), ("a", FILE, "")],
        [("a", SYMLINK, "OUT/secret"), ("b", LINK, "a"), ("b", FILE, "")],
        [("a", SYMLINK, "OUT"), ("b", LINK, "a/secret")],
        [("b", LINK, "../out/secret")],
    ],
)
def test_the_known_ways_out_are_shut(entries):
    check_contained(entries)


def check_contained(entries):
    with tempfile.TemporaryDirectory() as folder:
        plant(out := Path(folder, "out"), {b"secret": b"mine"})
        before = contents(Path(folder))
        data = tar_of(
            *(
                (name.replace("OUT", str(out)), kind, link.replace("OUT", str(out)))
                for name, kind, link in entries
            )
        )
        with contextlib.suppress(BadArchive, OSError):
            unpack(data, Path(folder, "in"))
        assert {
            path: what for path, what in contents(Path(folder)).items() if path.parts[0] != "in"
        } == before


@given(st.lists(st.tuples(st.integers(0, 2047), st.integers(0, 255)), min_size=1, max_size=8), st.booleans())
def test_a_damaged_archive_is_an_error_of_ours(damage, pax):
    data = bytearray(tar_of(("n" * 120, FILE, ""), format=tarfile.PAX_FORMAT if pax else tarfile.GNU_FORMAT))
    for at, byte in damage:
        data[at] = byte
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.suppress(BadArchive, OSError):
            unpack(bytes(data), Path(folder, "in"))
        assert os.listdir(folder) == ["in"]


def test_devices_and_setuid_bits_are_dropped_and_hard_links_kept(tmp_path):
    assert unpack(tar_of(("disk", tarfile.BLKTYPE, ""), ("d/a", FILE, ""), ("b", LINK, "d/a")), tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["b", "d"]
    assert contents(tmp_path)[Path("b")] == (0o100777, 2, b"evil")


def test_an_archive_that_is_cut_short_or_too_large_is_noticed(tmp_path):
    data = tar_of(("a", FILE, ""), ("b", FILE, ""))
    assert not unpack(data[:1024], tmp_path)
    with pytest.raises(OSError, match="max_bytes") as caught:
        unpack(data, tmp_path, max_bytes=600)
    assert caught.value.errno == errno.EFBIG
    with pytest.raises(BadArchive, match="too long"):
        unpack(tar_of(("n" * 100_000, FILE, "")), tmp_path)
