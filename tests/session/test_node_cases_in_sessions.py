"""Every one of ONNX's node cases on plain tensors, through a session; and each single node on the fallback alone."""

import collections
import warnings

import ml_dtypes
import numpy as np
import onnx
from onnx_cases import DISPUTED, MARKS, as_array, onnx_cases

from ort_lite import InferenceSession, LoadError
from ort_lite._base.domains import REFERENCE_DOMAIN, signature_in
from ort_lite._base.element_types import canonical, code_of
from ort_lite.graphs import _fallback
from ort_lite.graphs._definitions.node import Node
from ort_lite.graphs._fallback.coverage import CHECKED, objection_to
from support import RUNTIME, quiet_options

pytestmark = MARKS

HAS_KNOWN_VERSIONS = RUNTIME == (1, 32) and onnx.__version__.startswith("1.24.")


def tensors_of(case):
    """Its inputs and its expected outputs, or None if any is not a tensor."""
    sides = [[*map(as_array, side)] for side in case.data_sets[0]]
    are_declared = all(x.type.HasField("tensor_type") for x in (*case.model.graph.input, *case.model.graph.output))
    if not are_declared or not all(isinstance(x, np.ndarray | np.generic) for side in sides for x in side):
        return None
    return [[np.asarray(x).astype(canonical(x.dtype)) for x in side] for side in sides]


def closeness(case, results, expected):
    """Returns "passes" by the case's own tolerance, "rounding" within a few units of the largest result, or "wrong"."""
    if [(x.dtype, x.shape) for x in results] != [(x.dtype, x.shape) for x in expected]:
        return "wrong"
    if case.name.startswith(("test_bernoulli", "test_training_dropout")) and "zero_ratio" not in case.name:
        return "random"
    verdict = "passes"
    for found, wanted in zip(results, expected, strict=True):
        if "float" not in wanted.dtype.name:
            if not np.array_equal(found, wanted):
                return "wrong"
            continue
        unit, found, wanted = float(ml_dtypes.finfo(wanted.dtype).eps), found.astype(float), wanted.astype(float)
        if not np.allclose(found, wanted, case.rtol, case.atol, equal_nan=True):
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
            if not np.allclose(found, wanted, case.rtol, 4 * unit * largest, equal_nan=True):
                return "wrong"
            verdict = "rounding"
    return verdict


def in_a_session(case, inputs, expected):
    """Returns who serves the case, and how well."""
    options = quiet_options()
    options.log_severity_level = 4
    try:
        with warnings.catch_warnings(action="ignore"):
            session = InferenceSession(case.model, options)
    except LoadError as error:
        assert any(node.op_type in str(error) for node in case.model.graph.node), error
        return "nobody", "refused"
    try:
        results = session.run(None, {found.name: x for found, x in zip(case.model.graph.input, inputs, strict=True)})
    except Exception:
        return server_in(session), "fails"
    return server_in(session), closeness(case, results, expected)


def server_in(session):
    paths = {node.path for node in session.custom_nodes()}
    return "reference" if "reference" in paths else "repair" if paths else "runtime"


def test_every_case_on_plain_tensors_passes_or_is_refused():
    names = collections.defaultdict(set)
    for case in onnx_cases():
        sides = tensors_of(case)
        if sides and all(x.dtype.isbuiltin == 1 for side in sides for x in side):
            names[in_a_session(case, *sides)].add(case.name)
    assert not {key: found for key, found in names.items() if key[0] != "runtime" and key[1] in ("wrong", "fails")}
    assert len(names["repair", "passes"]) >= 100 and len(names["reference", "passes"]) >= 50  # with any versions
    if HAS_KNOWN_VERSIONS:
        assert names.pop(("runtime", "wrong")) == {DISPUTED}
        counts = collections.Counter()
        for (server, verdict), found in names.items():
            counts[server, "passes" if verdict == "rounding" else verdict] += len(found)  # rounding depends on the CPU
        assert counts == {
            ("runtime", "passes"): 1703,
            ("runtime", "random"): 4,
            ("repair", "passes"): 216,
            ("repair", "random"): 6,
            ("reference", "passes"): 66,
        }


def test_every_single_node_passes_on_the_fallback_alone():
    """These include bfloat16 and float8, and the operators that the runtime has nothing to compare with for."""
    names = collections.defaultdict(set)
    for case in onnx_cases():
        sides = tensors_of(case)
        if not sides or len(case.model.graph.node) > 1 or not all(code_of(x.dtype) for side in sides for x in side):
            continue
        (node,), (inputs, expected) = case.model.graph.node, sides
        opsets = {"": 21} | {found.domain: found.version for found in case.model.opset_import}
        feeds = {found.name: x for found, x in zip(case.model.graph.input, inputs, strict=True)}
        if objection_to(Node(node, opsets), [feeds[name].dtype if name else None for name in node.input]):
            names["refused"].add(node.op_type)
            continue
        arrays = [feeds[name].copy() for name in node.input if name]
        domain, holder = _fallback.stand_in_for(node, *([x.dtype for x in side] for side in (arrays, expected)), opsets)
        reference = _fallback.Reference(signature_in(domain, REFERENCE_DOMAIN))
        results = reference.operator(*arrays, original=holder.value)
        names[closeness(case, results, expected)].add(case.name)
    assert names["wrong"] == {DISPUTED}
    assert all("bf16" in name or "fp16" in name for name in names["rounding"])  # those cases round at every step
    assert len(names["passes"]) >= 1452
    assert names["refused"] & {op_type for _, op_type in CHECKED} == {"FlexAttention"}  # with subgraphs
