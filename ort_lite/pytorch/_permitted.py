"""Which of torch's operators a model may name. All that is not shown to be a function of its arguments is refused.

- It is in torch's dispatcher, so this process has registered it. TorchScript's built-ins, such as ``save``, are not.
- It is in ``aten`` or ``prims``, or comes from outside torch. torch's other namespaces are its own machinery.
- Its schema writes to no argument, and returns tensors alone.
- Its arguments are tensors, numbers and enumerations. Only a string can name a file, a host or a process group, so
  one is allowed only where its name says that it chooses a mode.
- It is not internal. torch's private, backward and unsafe operators, and those of one backend or layout, leave their
  checks to their callers. ``empty`` and ``resize`` would show old memory.
"""

import functools
import re
from typing import Any

import torch

Overload = Any  # torch._ops.OpOverload

_MACHINERY = re.compile(
    r"_.*|c10d.*|coor|debug.*|export|flex_lib|fsdp|inductor.*|mempool|mkl.*|onednn|onnx.*|ort_lite|prim|profiler"
    r"|quantiz.*|rngprims|sparse|static_runtime|streams|symm_mem"
)
_INTERNAL = re.compile(
    r"_.*|.*(backward|unsafe|empty|sparse).*|(cudnn|fbgemm|miopen|mkldnn|nested|quantize|resize).*|set|copy_strided"
)
# Export turns public operators into these, which check their arguments themselves.
_BEHIND_PUBLIC_ONES = re.compile(
    r"__\w+__|_linalg_\w+|_unique2?|_upsample_\w+(?<!backward)|_[cp]dist_forward|_ctc_loss|_logcumsumexp|_trilinear"
    r"|_embedding_bag(_forward_only)?|_histogramdd_\w+|_standard_gamma|_sample_dirichlet|_weight_norm_interface"
)
_MODE_WORDS = (
    *("activation", "algorithm", "approximate", "driver", "equation", "indexing", "interpolation", "kind", "layout"),
    *("method", "metric", "mode", "norm", "ord", "p", "padding", "reduce", "reduction", "side", "uplo"),
)
_PLAIN_TYPES = {"Tensor", "int", "float", "bool", "number", "complex"}
_ENUMERATIONS = {"ScalarType", "Layout", "Device", "MemoryFormat", "Generator"}


def find(name: str, overload_name: str) -> Overload:
    """The overload of ``"namespace::name"``, if it is permitted."""
    title = f"{name}.{overload_name}" if overload_name else name
    # Before any getattr, since torch.ops has other attributes than operators.
    if overload_name not in _overload_names(name):
        raise LookupError(f"torch has no operator {title}; if it is a custom one, import its module first")
    overload = _overload(name, overload_name)
    check(overload)
    return overload


def find_all(name: str) -> list[Overload]:
    """Every permitted overload, the default one first. Raises if there is none."""
    overloads = [_overload(name, overload_name) for overload_name in sorted(_overload_names(name))]
    return [overload for overload in overloads if not refusal(overload)] or [
        find(name, min(_overload_names(name), default=""))
    ]


def check(overload: Overload) -> None:
    if reason := refusal(overload):
        raise PermissionError(f"a model may not call {overload.name()}: {reason}")


def _overload_names(name: str) -> list[str]:
    schemas = torch._C._jit_get_schemas_for_operator(name) if re.fullmatch(r"\w+::\w+", name, re.ASCII) else []
    names = [schema.overload_name for schema in schemas]
    return [found for found in names if torch._C._dispatch_has_kernel(f"{name}.{found}" if found else name)]


def _overload(name: str, overload_name: str) -> Overload:
    namespace, _, function = name.partition("::")
    return getattr(getattr(getattr(torch.ops, namespace), function), overload_name or "default")


@functools.cache
def refusal(overload: Overload) -> str:
    """Why a model may not name it, or an empty string."""
    schema = overload._schema
    namespace, _, function = schema.name.partition("::")
    is_torchs = namespace in ("aten", "prims")
    if _MACHINERY.fullmatch(namespace):
        return "it is part of torch's own machinery"
    if schema.is_mutable:
        return "it mutates its arguments"
    if not schema.returns or any(item_type(found.real_type) != "Tensor" for found in schema.returns):
        return "it does not return tensors alone"
    for argument in schema.arguments:
        if reason := _refusal_of(argument):
            return reason
    if is_torchs and _INTERNAL.fullmatch(function) and not _is_checked(function, overload):
        return "it is internal to torch, and may not check its arguments or fill its result"
    if namespace in ("torchvision", "image") and function.startswith("_"):
        return "it is internal to torchvision, and may not check its arguments"
    return ""


def _is_checked(function: str, overload: Overload) -> bool:
    """The operators that torch tags as core are those that it offers to other runtimes."""
    is_core = torch.Tag.core in overload.tags and not _INTERNAL.fullmatch(function.lstrip("_"))
    return is_core or bool(_BEHIND_PUBLIC_ONES.fullmatch(function))


def _refusal_of(argument: Any) -> str:
    kind = item_type(argument.real_type)
    if kind == "str" and argument.name.lower().rpartition("_")[2] not in _MODE_WORDS:
        return (
            f"its string argument '{argument.name}' could name a file; "
            "one that chooses a mode must have a name that ends in mode, method or kind"
        )
    if kind not in {"str", *_PLAIN_TYPES, *_ENUMERATIONS}:
        return f"its argument '{argument.name}' is a {kind}, which no model can hold"
    return ""


def item_type(kind: Any) -> str:
    """The name of a type in a schema, without the lists and the optionals around it."""
    while isinstance(kind, torch.ListType | torch.OptionalType):
        kind = kind.getElementType()
    return str(kind)
