"""The domains that a session makes up, and how each is written and read.

They say all that is needed to serve their nodes, so a model that the runtime saves can be opened again. Stored models
hold them, so their spelling must not change. The numbers are ONNX's codes of the inputs' and outputs' types::

    ort_lite.typed.my.domain/Split[1->1,7](axis=INT;)    a node of an operator with ``output_types``
    ort_lite.reference.Hardmax[11->11]                   a standard node on the fallback
    ort_lite.fused.9c1d...                               a fused region, by the digest of its nodes
    ort_lite.compiled.27be....3                          nodes of a compiled folder, by the digest of the whole
    ort_lite.moved.ai.onnx.contrib                       an alias, where onnxruntime-extensions claims the domain
    ort_lite.foreign.5f0a3c21.mmdeploy                   an alias, where the options already have the domain
"""

import contextlib
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import quote, unquote

import numpy as np

from ort_lite._base.element_types import ALL_CODES
from ort_lite._base.source import Source

TYPED_DOMAIN = "ort_lite.typed."
REFERENCE_DOMAIN = "ort_lite.reference."
REGION_DOMAIN = "ort_lite.fused."
COMPILED_DOMAIN = "ort_lite.compiled."
ABSENT = 0  # in place of a type's code, for an input that a node skips

# By onnx's name for a kind of attribute: the type of its items, and whether it is a list.
ATTRIBUTE_KINDS: dict[str, tuple[type, bool]] = {
    "INT": (int, False),
    "INTS": (int, True),
    "FLOAT": (float, False),
    "FLOATS": (float, True),
    "STRING": (str, False),
    "STRINGS": (str, True),
    "TENSOR": (np.ndarray, False),
}

_NAME = r"[\w.%~-]*"
_TYPES = r"\[(?P<inputs>[\d,]*)->(?P<outputs>[\d,]+)\]"
_ATTRIBUTES = rf"\((?P<attributes>(?:{_NAME}=(?:{'|'.join(ATTRIBUTE_KINDS)});)*)\)"
_PATTERNS = {
    TYPED_DOMAIN: re.compile(
        rf"{re.escape(TYPED_DOMAIN)}(?P<domain>{_NAME})/(?P<op_type>{_NAME}){_TYPES}{_ATTRIBUTES}"
    ),
    REFERENCE_DOMAIN: re.compile(rf"{re.escape(REFERENCE_DOMAIN)}(?:(?P<domain>[\w.]+)\.)?(?P<op_type>\w+){_TYPES}"),
}
_ALIAS = re.compile(r"ort_lite\.(?:moved|foreign\.\w+)\.(.*)")


@dataclass(frozen=True)
class NodeSignature:
    """``attributes`` has the name and the kind of each one that the operator does not name itself."""

    domain: str
    op_type: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    attributes: tuple[tuple[str, str], ...] = ()

    def as_domain(self, prefix: str = TYPED_DOMAIN) -> str:
        inputs, outputs = (",".join(map(str, codes)) for codes in (self.inputs, self.outputs))
        if prefix == REFERENCE_DOMAIN:
            return f"{prefix}{'.'.join(filter(None, [self.domain, self.op_type]))}[{inputs}->{outputs}]"
        attributes = "".join(f"{quote(name, safe='')}={kind};" for name, kind in self.attributes)
        title = f"{quote(self.domain, safe='')}/{quote(self.op_type, safe='')}"
        return f"{prefix}{title}[{inputs}->{outputs}]({attributes})"


def signature_in(domain: str, prefix: str) -> NodeSignature | None:
    """None for any other domain, and for text that only looks like one."""
    if not (found := _PATTERNS[prefix].fullmatch(domain)):
        return None
    parts = found.groupdict("")
    with contextlib.suppress(ValueError):
        inputs = tuple(map(int, parts["inputs"].split(","))) if parts["inputs"] else ()
        outputs = tuple(map(int, parts["outputs"].split(",")))
        pairs = (entry.split("=") for entry in parts.get("attributes", "").split(";") if entry)
        attributes = tuple((unquote(name), kind) for name, kind in pairs)
        given = set(inputs) - {ABSENT} if prefix == TYPED_DOMAIN else set(inputs)
        if given.union(outputs) <= set(ALL_CODES):
            return NodeSignature(unquote(parts["domain"]), unquote(parts["op_type"]), inputs, outputs, attributes)
    return None


def signatures_in(source: Source, prefix: str) -> list[NodeSignature]:
    """In a model of any format."""
    found = (signature_in(domain, prefix) for domain in sorted(source.find_all(_PATTERNS[prefix])))
    return [signature for signature in found if signature]


def moved(domain: str) -> str:
    return f"ort_lite.moved.{domain}"


def alias_for(domain: str, op_types: Iterable[str]) -> str:
    """Other operators give another alias."""
    return f"ort_lite.foreign.{zlib.crc32(repr(sorted(op_types)).encode()):x}.{domain}"


def aliased_by(alias: str) -> str | None:
    """The domain that it stands for, if it is an alias."""
    found = _ALIAS.fullmatch(alias)
    return found[1] if found else None
