"""Which stored blobs a new image should look in for its chunks.

There is no table of all chunks. Each import leaves hints instead: one under each of its OCI layers, and one
for the latest imports. Finding parents then costs a few reads, however many images there are. Two imports
that race can lose a hint, which costs only sharing.
"""

import contextlib
import itertools
import logging

from dsec.errors import ImageNotFound
from dsec_fs.store import Blob, Damaged, Manifest, Missing, OriginFailed, Store, TooNew, keys
from dsec_fs.store.records import Hint, read_record, write_record

_REMEMBERED = 3

log = logging.getLogger(__name__)


def choose_parents(store: Store, name: str, manifest: Manifest) -> list[Blob]:
    """The name's last image, then those that share the most OCI layers, or else the latest imports."""
    parents: list[Blob] = []
    with contextlib.suppress(ImageNotFound, Damaged, TooNew):
        parents += store.resolve(name).blobs
    # From the top, since an image that has a high layer has, as a rule, those below it too.
    subjects, shared = (*reversed(manifest.oci_layers), _latest(manifest)), store.of(keys.SHARED)
    views = [store] if store.project == shared.project else [store, shared]
    hints = (_read_hint(view, subject) for subject in subjects for view in views)
    # Two, because the highest may be a small layer that unrelated images have too, such as an empty one.
    return parents + [blob for hint in itertools.islice(filter(None, hints), 2) for blob in hint]


def leave_hints(store: Store, manifest: Manifest) -> None:
    try:
        for subject in dict.fromkeys((*manifest.oci_layers, _latest(manifest))):
            blobs = tuple(dict.fromkeys((*manifest.blobs, *_read_hint(store, subject))))[:_REMEMBERED]
            write_record(store.origin, keys.hint(store.project, subject), Hint(blobs))
    except OriginFailed as error:  # the image itself is whole and named
        log.warning("later imports may share less with this one: %s", error)


def _latest(manifest: Manifest) -> str:
    return "latest-disk" if manifest.config.boot else "latest"


def _read_hint(store: Store, subject: str) -> tuple[Blob, ...]:
    try:
        return read_record(store.origin, keys.hint(store.project, subject), Hint).blobs
    except (Missing, Damaged, TooNew):
        return ()
