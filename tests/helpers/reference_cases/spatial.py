"""Windows and resampling."""

import math

import numpy as np

from reference_cases.drawing import case, recipe


def window(d, rank, auto_pad=True):
    """Returns spatial sizes and attributes.

    The runtime refuses SAME, or pads wrongly for it, with dilations or with a stride longer than the kernel.
    """
    kernel, strides = d.ints(rank, 1, 3), d.maybe(d.ints(rank, 1, 3))
    padding = d.pick(None, None, None, "VALID", "SAME_UPPER", "SAME_LOWER") if auto_pad else None
    dilations = d.maybe(d.ints(rank, 1, 2)) if d.has("dilations") and padding in (None, "VALID") else None
    if strides and padding in ("SAME_UPPER", "SAME_LOWER"):
        strides = [*map(min, strides, kernel)]
    pads = None if padding else d.maybe([d.int(0, size - 1) for size in kernel * 2])
    sizes = [(size - 1) * step + d.int(1, 5) for size, step in zip(kernel, dilations or [1] * rank, strict=True)]
    return sizes, {
        "kernel_shape": kernel,
        "strides": strides,
        "dilations": dilations,
        "pads": pads,
        "auto_pad": padding,
    }


@recipe("AveragePool LpPool MaxPool")
def pool(d):
    sizes, attributes = window(d, d.int(1, 3))
    x = d.pick(d.x, d.x, d.tied)(*d.ints(2, 1, 2), *sizes)
    flags = {name: d.flag() for name in ("ceil_mode", "count_include_pad", "storage_order")}
    outputs = d.int(1, 2) if d.has("storage_order") else 1
    if d.op_type == "LpPool" and d.version == 1:
        return case(x, p=3.0, equivalent=case(x, p=3, **attributes), **attributes)
    return case(x, p=d.pick(None, 1, 3), outputs=outputs, **attributes, **flags)


@recipe("GlobalAveragePool GlobalLpPool GlobalMaxPool")
def global_pool(d):
    x, p = d.x(*d.shape(3, 5)), d.pick(None, 1, 3) if d.has("p") else None
    return case(x, p=p and (float(p) if d.version == 1 else p), equivalent=case(x, p=p))


@recipe("MaxUnpool")
def unpool(d):
    rank = d.int(1, 3)
    shape, kernel, strides = d.ints(2 + rank, 1, 3), d.ints(rank, 2, 3), d.ints(rank, 1, 3)
    pads = d.maybe(d.ints(rank, 0, 1) + [0] * rank)
    grown = (np.array(shape[2:]) - 1) * strides + kernel - (pads[:rank] if pads else 0)
    whole = np.array([*shape[:2], *grown])
    indices = d.rng.permutation(whole.prod())[: math.prod(shape)].reshape(shape)
    return case(d.x(*shape), indices, d.maybe(whole), kernel_shape=kernel, strides=strides, pads=pads)


@recipe("Conv ConvTranspose")
def convolution(d):
    rank, groups, (inner, outer) = d.int(1, 3), d.int(1, 3), d.ints(2, 1, 2)
    sizes, attributes = window(d, rank)
    kernel = attributes["kernel_shape"]
    attributes["kernel_shape"] = d.maybe(kernel)
    x, bias = d.x(d.int(1, 2), groups * inner, *sizes), d.maybe(d.x(groups * outer))
    if d.op_type == "Conv":
        return case(x, d.x(groups * outer, inner, *kernel), bias, group=groups, **attributes)
    strides, dilations = (np.array(attributes[name] or [1] * rank) for name in ("strides", "dilations"))
    attributes["output_padding"] = d.maybe([d.int(0, stride - 1) for stride in strides])
    if not attributes["pads"] and d.flag():
        whole = (np.array(sizes) - 1) * strides + (np.array(kernel) - 1) * dilations + 1
        attributes["output_shape"] = [max(int(size) + d.int(-3, 1), 1) for size in whole]
    return case(x, d.x(groups * inner, outer, *kernel), bias, group=groups, **attributes)


def positions(sizes, attributes):
    """How many windows fit along each axis."""
    rank = len(sizes)
    strides, dilations = (np.array(attributes[name] or [1] * rank) for name in ("strides", "dilations"))
    padded = np.reshape(attributes["pads"] or [0] * 2 * rank, (2, rank)).sum(0) + sizes
    return ((padded - (np.array(attributes["kernel_shape"]) - 1) * dilations - 1) // strides + 1).tolist()


@recipe("Col2Im")
def columns_to_image(d):
    sizes, attributes = window(d, d.int(1, 3), auto_pad=False)
    kernel, planes = attributes["kernel_shape"], d.ints(2, 1, 2)
    x = d.x(planes[0], planes[1] * math.prod(kernel), math.prod(positions(sizes, attributes)))

    def by_definition(x, *_):
        rank = len(sizes)
        strides, dilations = (np.array(attributes[name] or [1] * rank) for name in ("strides", "dilations"))
        pads, y = (attributes["pads"] or [0] * rank)[:rank], np.zeros([*planes, *sizes])
        for row, tap in enumerate(np.ndindex(*kernel)):
            for column, start in enumerate(np.ndindex(*positions(sizes, attributes))):
                place = start * strides + tap * dilations - pads
                if (place >= 0).all() and (place < sizes).all():
                    y[..., *place] += x[:, row :: math.prod(kernel), column]
        return y

    is_runtime_right = len(sizes) == 2 or not attributes["dilations"]
    return case(
        x, image_shape=sizes, block_shape=kernel, expected=None if is_runtime_right else by_definition, **attributes
    )


@recipe("DeformConv")
def deformable_convolution(d):
    sizes, attributes = window(d, 2, auto_pad=False)
    (batch, groups, offset_groups), kernel = d.ints(3, 1, 2), attributes["kernel_shape"]
    taps, places = offset_groups * math.prod(kernel), positions(sizes, attributes)
    inputs = d.x(batch, 2, *sizes), d.x(2, 2 // groups, *kernel), d.x(batch, 2 * taps, *places)
    optional = d.maybe(d.x(2)), d.maybe(d.x(batch, taps, *places))
    return case(*inputs, *optional, group=groups, offset_group=offset_groups, **attributes)


@recipe("LRN")
def response_normalization(d):
    return case(d.x(*d.shape(4, 4)), size=d.pick(1, 3, 5), alpha=d.factor(), beta=d.factor(), bias=d.factor())


@recipe("Resize Upsample")
def resize(d):
    is_new = d.op_type == "Resize" and d.version >= 11
    shape = [*d.ints(2, 1, 2), *d.ints(2, 1, 10)]
    mode = d.pick("nearest", "linear", "cubic" if is_new else None) if d.is_float else "nearest"
    scales = [d.pick(1, 1.5, 2, 2.3, 3, *((0.5, 0.6, 0.7) if d.op_type == "Resize" else ())) for _ in range(2)]
    scales = [scale if size > 1 else 2 for scale, size in zip(scales, shape[2:], strict=True)]
    if not is_new:
        scales = np.float32([1, 1, *scales])
        return case(d.x(*shape), scales=scales if d.version >= 9 else scales.tolist(), mode=mode)
    axes = d.pick(None, [2, 3], [3, 2]) if d.has("axes") else None
    transform = d.pick(
        None,
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_crop_and_resize",
        "half_pixel_symmetric" if d.version >= 19 else "tf_half_pixel_for_nn" if d.version == 11 else None,
    )
    kept = [] if axes else [1, 1]
    nothing = np.float32([]) if d.version == 11 else None
    crop = np.float32([0] * len(kept) + [d.pick(0, 0.2, -0.3) for _ in "hw"] + kept + [d.pick(0.7, 1.2) for _ in "hw"])
    by_sizes = transform == "tf_crop_and_resize" or d.flag()
    sizes = d.ints(2, 1, 12)
    if transform == "tf_crop_and_resize":
        sizes = d.ints(2, 11, 13)  # the runtime does not crop an axis that keeps its size
    return case(
        d.x(*shape),
        crop if transform == "tf_crop_and_resize" else nothing,
        nothing if by_sizes else np.float32(kept + scales),
        np.array(shape[: len(kept)] + sizes) if by_sizes else None,
        mode=mode,
        axes=axes,
        coordinate_transformation_mode=transform,
        nearest_mode=d.pick(None, "round_prefer_ceil", "floor", "ceil"),
        antialias=None if mode == "nearest" else d.flag(),
        exclude_outside=d.flag() if mode == "cubic" else None,
        cubic_coeff_a=d.maybe(-0.5),
        extrapolation_value=d.maybe(1.0),
        keep_aspect_ratio_policy=d.pick(None, "not_larger", "not_smaller") if axes and by_sizes else None,
    )


@recipe("GridSample")
def grid_sample(d):
    rank = d.int(2, 3) if d.version >= 20 else 2
    modes = ("bilinear", "bicubic") if d.version == 16 else ("linear", "cubic")[: 4 - rank]
    batch = d.int(1, 2)
    grid = d.rng.uniform(-2, 2, [batch, *d.ints(rank, 1, 3), rank]).astype(np.float32)
    return case(
        d.x(batch, d.int(1, 2), *d.ints(rank, 1, 4)),
        grid,
        mode=d.pick(None, "nearest", *modes) if d.is_float else "nearest",
        padding_mode=d.pick(None, "border", "reflection"),
        align_corners=d.flag(),
    )


@recipe("AffineGrid")
def affine_grid(d):
    rank, batch = d.int(2, 3), d.int(1, 2)
    return case(d.x(batch, rank, rank + 1), size=[batch, 1, *d.ints(rank, 2, 7)], align_corners=d.flag())


@recipe("RoiAlign")
def roi_align(d):
    count = d.int(1, 3)
    corners = np.sort(d.rng.uniform(-2, 8, [count, 2, 2]), 1).reshape(count, 4)
    return case(
        d.x(2, 2, *d.ints(2, 1, 7)),
        d.typed(corners),
        d.indices([count], 0, 1),
        mode=d.pick(None, "max"),
        **{name: d.maybe(d.int(1, 3)) for name in ("output_height", "output_width", "sampling_ratio")},
        spatial_scale=d.factor(),
        coordinate_transformation_mode=d.pick(None, "output_half_pixel"),
    )
