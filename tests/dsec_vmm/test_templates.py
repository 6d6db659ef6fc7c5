import io
import time

from dsec_fs.store import Manifest, Store
from dsec_vmm.backends.vm.templates import collect


def test_only_a_template_that_nobody_has_renewed_is_collected(tmp_path):
    store = Store(tmp_path, "system")
    manifest = Manifest(files={"state": store.put_blob(io.BytesIO(b"state"))})
    for name in ("template:old", "save:old"):
        store.tag(name, manifest)
    between = time.time()
    store.tag("template:renewed", manifest)
    collect(store, between + 14 * 86400)
    assert store.names() == ["save:old", "template:renewed"]
