"""Gives a StringNormalizer a locale that the machine has, in place of one that changes case in the same way."""

import functools
import re

import onnx
import onnx_ir as ir

from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.values import attributes_of, label_of, nodes_of, standard
from ort_lite.graphs._repair.changes import Changes, Fix

_DEFAULT, _BUILT_IN = "en_US.UTF-8", "C.UTF-8"
# The Turkic languages pair I and i with other letters. All other locales of glibc share one table of cases.
_ORDINARY = re.compile(r"(?!(az|crh|ku|tr|tt)(\b|_))[a-z]{2,3}([_.@-].*)?")


def repair_locales(document: Document, changes: Changes) -> None:
    for node in (node for node in nodes_of(document.model) if standard(node, "StringNormalizer")):
        attributes = attributes_of(node)
        locale = str(attributes.get("locale") or _DEFAULT)
        is_used = attributes.get("case_change_action", "NONE") != "NONE" or not attributes.get("is_case_sensitive")
        if is_used and _ORDINARY.fullmatch(locale) and not _is_installed(locale) and _is_installed(_BUILT_IN):
            node.attributes["locale"] = ir.AttrString("locale", _BUILT_IN)
            fault = f"this machine lacks the locale {locale}"
            changes.fixes.append(Fix(label_of(node), "declaration", fault, f"given the locale {_BUILT_IN}"))


@functools.cache
def _is_installed(locale: str) -> bool:
    node = onnx.helper.make_node("StringNormalizer", ["x"], ["y"], case_change_action="LOWER", locale=locale)
    return runtime.opens(node, onnx.TensorProto.STRING, {})
