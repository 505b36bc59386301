"""Learns what a SessionOptions holds but will not list, from what the runtime makes of tiny models.

The models are written without onnx. The numbers of their fields are those of onnx.proto.
"""

from collections.abc import Collection, Iterable, Mapping

import onnxruntime

from ort_lite._base.domains import REGION_DOMAIN
from ort_lite._host import options
from ort_lite._host.bridge import library
from ort_lite._session.outline import Message, Outline, declared_dims

_WRITES_CONTEXT_KEY = "ep.context_enable"


def _varint(number: int) -> bytes:
    number %= 1 << 64
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _field(number: int, value: int | str | bytes) -> bytes:
    """A message is its fields, joined."""
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    content = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _float_type(dims: Iterable[Message]) -> bytes:
    numbers = {"dim_value": 1, "dim_param": 2, "denotation": 3}
    shape = b"".join(_field(1, b"".join(_field(numbers[key], value) for key, value in dim.items())) for dim in dims)
    return _field(1, _field(1, 1) + _field(2, shape))


def _sequence_type(element: bytes) -> bytes:
    return _field(4, _field(1, element))


def _declaration(name: str, declared_type: bytes) -> bytes:
    return _field(1, name) + _field(2, declared_type)


def _model(
    nodes: Iterable[bytes], inputs: Iterable[bytes], outputs: Iterable[bytes], opsets: Mapping[str, int]
) -> bytes:
    fields = {1: nodes, 11: inputs, 12: outputs}
    graph = b"".join(_field(number, part) for number, parts in fields.items() for part in parts)
    imports = b"".join(_field(8, _field(1, domain) + _field(2, version)) for domain, version in opsets.items())
    return _field(1, 8) + _field(7, graph) + imports


def faulty_model(domain: str, op_type: str, opsets: Mapping[str, int]) -> bytes:
    """The runtime objects to its one node in words from the node's schema.

    No operator takes the input's type, so it does so before inference, which some runtimes abort for want of an output.
    """
    node = _field(1, "x") + _field(4, op_type) + _field(7, domain)
    return _model([node], [_declaration("x", _sequence_type(_sequence_type(_float_type([]))))], [], opsets)


def a_copy_serves(
    given: onnxruntime.SessionOptions | None, outline: Outline, registered: Collection[tuple[str, str]] = ()
) -> bool:
    """A copy lacks the options' libraries. One has an operator if the runtime then judges its node differently.

    ``registered`` has the domain and the ``op_type`` of each operator that the session will add to the copy.
    """
    if given is None:
        return False
    copy = options.copy_of(given)
    for domain, op_type in outline.nodes:
        if ((domain, op_type) in registered or domain.startswith(REGION_DOMAIN)) and library.has_any(given, [domain]):
            continue
        trial = faulty_model(domain, op_type, outline.opsets)
        if _complaint(given, trial) != _complaint(copy, trial):
            return False
    return True


def supplies_external_data(given: onnxruntime.SessionOptions | None, outline: Outline) -> bool:
    """Whether the options have values or files that the runtime takes in place of those on disk."""
    names = (found.get("name", "") for found in outline.given_values())
    return bool(options.injected_among(given, names) or options.in_memory_among(given, outline.data_files()))


def _complaint(session_options: onnxruntime.SessionOptions, trial: bytes) -> str:
    try:
        options.read_with(session_options, trial)
    except Exception as error:
        return str(error)
    return ""


def overridden_dims(given: onnxruntime.SessionOptions, outline: Outline) -> list[tuple[Message, int]]:
    """The dimensions of the model's inputs to which the options give a size. It raises if the runtime objects."""
    declared = (dim for declaration in outline.inputs for dim in declared_dims(declaration))
    dims = list({repr(dim): dim for dim in declared if dim.keys() - {"dim_value"}}.values())
    if not dims:
        return []
    inputs = [_declaration(f"x{position}", _float_type([dim])) for position, dim in enumerate(dims)]
    copy = options.copy_of(given)
    copy.add_session_config_entry(_WRITES_CONTEXT_KEY, "0")
    model = _model([], inputs, inputs, {"": 13})
    with options.changed(copy, {"optimized_model_filepath": "", **options.trial_settings(copy)}):
        probe = onnxruntime.InferenceSession(model, copy, ["CPUExecutionProvider"], enable_fallback=0)
    sizes = (found.shape[0] for found in probe.get_inputs())
    pairs = zip(dims, sizes, strict=True)
    return [(dim, size) for dim, size in pairs if isinstance(size, int) and size != dim.get("dim_value")]
