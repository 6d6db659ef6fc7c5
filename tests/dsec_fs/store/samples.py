"""Blobs to store, and ways to look at a store."""

import io
import random

from dsec_fs.store import Manifest, keys

MIB = 1 << 20


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def put(store, data, parents=(), name=None):
    blob = store.put_blob(io.BytesIO(data), parents)
    if name:
        store.tag(name, Manifest(layers=(blob,)))
    return blob


def contents(store, *folders):
    """The size of each object, by key."""
    return {each.key: each.size for folder in folders or keys.FOLDERS for each in store.origin.list(folder)}


def packed_bytes(store):
    return sum(contents(store, keys.PACKS).values())


def flip(store, key, at):
    data = bytearray(store.origin.get(key))
    data[at] ^= 0x40
    store.origin.put(key, bytes(data))
