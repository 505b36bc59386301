"""The types of one node, spelt as a domain. A model that the runtime saves thus has all that is needed to reopen it."""

import re
from dataclasses import dataclass
from urllib.parse import quote, unquote

import numpy as np

from ort_lite._base.element_types import ALL_CODES

TYPED_DOMAIN = "ort_lite.typed."
ABSENT = 0  # in place of a type's code, for an input that a node skips
ANY_NAME = "*"  # the name of an operator that serves its whole domain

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
PATTERN = re.compile(
    re.escape(TYPED_DOMAIN)
    + rf"(?P<domain>{_NAME})/(?P<op_type>{_NAME})\[(?P<inputs>[\d,]*)->(?P<outputs>[\d,]+)\]"
    + rf"\((?P<attributes>(?:{_NAME}=(?:{'|'.join(ATTRIBUTE_KINDS)});)*)\)"
)


@dataclass(frozen=True)
class NodeSignature:
    """``attributes`` has the name and the kind of each one that the operator does not name itself."""

    domain: str
    op_type: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    attributes: tuple[tuple[str, str], ...]

    def as_domain(self) -> str:
        inputs, outputs = (",".join(map(str, codes)) for codes in (self.inputs, self.outputs))
        attributes = "".join(f"{quote(name, safe='')}={kind};" for name, kind in self.attributes)
        title = f"{quote(self.domain, safe='')}/{quote(self.op_type, safe='')}"
        return f"{TYPED_DOMAIN}{title}[{inputs}->{outputs}]({attributes})"

    @staticmethod
    def from_domain(text: str) -> "NodeSignature":
        """Raises ``ValueError`` for text that only looks like one."""
        if not (parts := PATTERN.fullmatch(text)):
            raise ValueError(f"{text!r} is no signature")
        inputs = tuple(map(int, parts["inputs"].split(","))) if parts["inputs"] else ()
        outputs = tuple(map(int, parts["outputs"].split(",")))
        if not (set(inputs) <= {ABSENT, *ALL_CODES} and set(outputs) <= set(ALL_CODES)):
            raise ValueError(f"{text!r} names a type that no operator can have")
        pairs = (entry.split("=") for entry in parts["attributes"].split(";") if entry)
        attributes = tuple((unquote(name), kind) for name, kind in pairs)
        return NodeSignature(unquote(parts["domain"]), unquote(parts["op_type"]), inputs, outputs, attributes)
