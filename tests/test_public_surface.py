"""What is promised from release to release. `python -m tests.test_public_surface` prints it as it is now."""

import dataclasses
import inspect
import re
from pathlib import Path

import dsec
import dsec_vmm
from dsec_vmm.agent import Chunk, Process, Shell
from dsec_vmm.backends.choice import Support

PINNED = Path(__file__).with_name("public_surface.txt")

RETURNED = [Process, Shell, Chunk, Support]
"""By the calls of `dsec_vmm`, which does not export them."""
MADE_BY_USERS = {
    dsec.AsyncClient,
    dsec.Client,
    dsec.Result,
    dsec.SandboxLost,
    dsec.Spec,
    dsec_vmm.NetworkSettings,
}


def parameters(function):
    """Without annotations, whose text differs from one Python to the next."""
    every = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in every if each.name != "self"]
    return str(inspect.Signature(bare))


def describe(name, value):
    if inspect.isfunction(value):
        return name + parameters(value) + " async" * inspect.iscoroutinefunction(value)
    return name


def attributes(kind):
    """Those of its instances too, and the special methods that make it a context manager or an iterable."""
    names = set()
    for base in kind.__mro__:
        if base.__module__.startswith("dsec"):
            names |= {*vars(base), *inspect.get_annotations(base)}
            if inspect.isfunction(init := vars(base).get("__init__")) and not dataclasses.is_dataclass(base):
                names |= set(re.findall(r"self\.(\w+)(?=[^=\n(]* = )", inspect.getsource(init)))
    return sorted(name for name in names if re.fullmatch(r"[^_].*|__(a?enter|a?iter|await)__", name))


def describe_class(name, kind):
    bases = ", ".join(base.__name__ for base in kind.__bases__)
    yield f"{name} is {bases}" if issubclass(kind, Exception) else name
    if kind in MADE_BY_USERS:
        yield name + parameters(kind)
    for attribute in attributes(kind):
        yield describe(f"{name}.{attribute}", getattr(kind, attribute, None))


def surface():
    named = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (dsec, dsec_vmm)
        for name in module.__all__
    }
    for name, value in (named | {f"(dsec_vmm) {kind.__name__}": kind for kind in RETURNED}).items():
        yield from describe_class(name, value) if inspect.isclass(value) else [describe(name, value)]


def test_nothing_that_was_promised_has_gone_or_changed():
    assert sorted(set(PINNED.read_text().splitlines()) - set(surface())) == []


def test_nothing_is_public_by_accident():
    """Give it an underscore. Or, if it is to be kept for good, add it to the file."""
    assert sorted(set(surface()) - set(PINNED.read_text().splitlines())) == []


if __name__ == "__main__":
    print(*surface(), sep="\n")
