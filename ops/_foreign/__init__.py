"""Other projects' operators, which load when a model needs them. docs/foreign-operators.md defines them.

Each module here holds one family, as ordinary operators in the domain ``ort_lite.foreign``, which the registry
does not list. The table gives the names that models use for them.
"""

import functools
import importlib
from typing import Any, NamedTuple

from ort_lite import Operator

MICROSOFT = "com.microsoft"
_TENSORRT = ("TRT", "trt.plugins", "")


class Name(NamedTuple):
    op_type: str
    domains: tuple[str, ...] | None  # None is every domain, and "" the default one
    definition: str  # module.function
    only_where: tuple[str, str] | None = None  # a string attribute, and the value that it must have
    # Whether a session puts the standard form in its place, since the runtime's kernels are the faster ones.
    is_lowered: bool = False
    only_without: int | None = None  # an input that the node lacks; with it, the node is the runtime's own


NAMES = (
    Name("EfficientNMS_TRT", _TENSORRT, "efficient_nms.efficient_nms"),
    Name("BatchedNMS_TRT", _TENSORRT, "tensorrt_nms.fixed_nms"),
    Name("BatchedNMSDynamic_TRT", _TENSORRT, "tensorrt_nms.dynamic_nms"),
    Name("TRTBatchedNMS", ("mmdeploy",), "batched_nms.batched_nms"),
    Name("NMSRotated", ("mmdeploy",), "rotated_nms.rotated_nms"),
    Name("MMCVModulatedDeformConv2d", ("mmdeploy", "mmcv", ""), "deform_conv.modulated_deform_conv"),
    Name("MMCVDeformConv2d", ("mmdeploy", "mmcv"), "deform_conv.deform_conv"),
    Name("DCNv2", ("",), "deform_conv.dcn_v2"),
    Name("_DCNv2", None, "deform_conv.dcn_plugin"),
    Name("Plugin", ("",), "deform_conv.dcn_plugin", only_where=("name", "DCNv2")),
    Name("grid_sampler", ("mmdeploy", "mmcv"), "grid_sampler.grid_sampler"),
    Name("MMCVRoiAlign", ("mmcv",), "roi_align.roi_align"),
    Name("MMCVRoIAlignRotated", ("mmdeploy", "mmcv"), "roi_align.roi_align_rotated"),
    Name("GatherTopk", ("mmdeploy",), "gather_topk.gather_topk"),
    Name("GroupNorm", (MICROSOFT,), "group_norm.group_norm"),
    Name("SkipGroupNorm", (MICROSOFT,), "group_norm.skip_group_norm"),
    Name("BiasAdd", (MICROSOFT,), "bias.bias_add"),
    Name("BiasSplitGelu", (MICROSOFT,), "bias.bias_split_gelu"),
    Name("NhwcConv", (MICROSOFT,), "nhwc_conv.nhwc_conv", is_lowered=True),
    Name("MultiHeadAttention", (MICROSOFT,), "packed_attention.packed_attention", only_without=2),
)  # fmt: skip

_loaded: dict[tuple[str, str], Operator[..., Any]] = {}


@functools.lru_cache
def names_in(domain: str) -> dict[str, Name]:
    return {name.op_type: name for name in NAMES if name.domains is None or domain in name.domains}


def load(domain: str, op_type: str) -> Operator[..., Any]:
    """Import the definition, and return it under this name. It is the same object each time."""
    module, function = names_in(domain)[op_type].definition.split(".")
    definition = getattr(importlib.import_module(f"{__name__}.{module}"), function)
    return _loaded.setdefault((domain, op_type), definition._renamed(domain, op_type))
