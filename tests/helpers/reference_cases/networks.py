"""Normalizations, losses, recurrent layers and attention."""

import numpy as np

from reference_cases.drawing import case, recipe


@recipe("BatchNormalization")
def batch_normalization(d):
    shape = [3, *d.shape(1, 3)]
    spatial, training = d.flag() if d.version == 7 else None, d.flag() if d.version >= 14 else None
    each = shape[1:] if spatial == 0 else shape[1:2]
    return case(
        *(d.x(*shape), d.x(*each), d.x(*each), d.x(*each), d.positive(*each)),
        **{"epsilon": d.factor(), "momentum": d.maybe(0.75), "spatial": spatial, "is_test": 1},
        consumed_inputs=[0, 0, 0, 1, 1],
        training_mode=training,
        outputs=3 if training else 1,
    )


@recipe("InstanceNormalization GroupNormalization")
def group_normalization(d):
    groups = d.int(1, 3)
    channels = groups * d.int(1, 2)
    each = groups if d.version == 18 else channels
    x = d.x(d.int(1, 2), channels, 4, *d.shape(0, 2))
    return case(x, d.x(each), d.x(each), num_groups=groups, epsilon=d.factor())


@recipe("LayerNormalization RMSNormalization")
def layer_normalization(d):
    shape = [*d.shape(0, 3), 5]
    axis = d.maybe(d.axis(len(shape)))
    each, is_rms = shape[-1 if axis is None else axis :], d.op_type == "RMSNormalization"
    bias = None if is_rms else d.maybe(d.x(*each))
    return case(d.x(*shape), d.x(*each), bias, axis=axis, epsilon=d.factor(), outputs=1 if is_rms else d.int(1, 3))


@recipe("LpNormalization")
def lp_normalization(d):
    shape = d.shape(1)
    return case(d.pick(d.x, d.tied)(*shape), axis=d.maybe(d.axis(len(shape))), p=d.pick(None, 1, 2))


@recipe("MeanVarianceNormalization")
def mean_variance_normalization(d):
    return case(d.x(*d.ints(3, 1, 3), 6), axes=d.pick(None, [3], [2, 3], [1, 2, 3]), epsilon=d.factor())


@recipe("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def loss(d):
    (batch, classes), rest = d.ints(2, 2, 4), d.shape(0, 2)
    labels, ignored = d.indices([batch, *rest], 0, classes - 1, d.pick(np.int32, np.int64)), d.pick(None, 1, -100)
    if ignored:
        labels.flat[:2] = [ignored, 0]
    return case(
        *(d.x(batch, classes, *rest), labels, d.maybe(d.positive(classes))),
        ignore_index=ignored,
        reduction=d.pick(None, "none", "sum"),
        outputs=d.int(1, 2) if d.op_type == "SoftmaxCrossEntropyLoss" else 1,
    )


_ACTIVATIONS = {
    **dict.fromkeys(["Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"], 0),
    **dict.fromkeys(["Elu", "LeakyRelu", "ThresholdedRelu"], 1),
    **dict.fromkeys(["Affine", "HardSigmoid", "ScaledTanh"], 2),
}


@recipe("GRU LSTM RNN")
def recurrent(d):
    gates, functions = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[d.op_type]
    (steps, batch, size, width), direction = d.ints(4, 1, 3), d.pick(None, "reverse", "bidirectional")
    count, is_lstm = 1 + (direction == "bidirectional"), d.op_type == "LSTM"

    def small(*shape):
        return d.x(*shape, low=-0.8, high=0.8)

    activations = d.pick(None, [d.pick(*_ACTIVATIONS) for _ in range(functions * count)])
    alphas, betas = ([d.pick(0.3, 0.6) for name in activations or () if _ACTIVATIONS[name] > at] for at in (0, 1))
    return case(
        *(small(steps, batch, size), small(count, gates * width, size), small(count, gates * width, width)),
        B=d.maybe(small(count, 2 * gates * width)),
        sequence_lens=d.maybe(d.indices([batch], 0, steps, np.int32)),
        **{name: d.maybe(small(count, batch, width)) for name in ("initial_h", "initial_c")},
        P=d.maybe(small(count, 3 * width)),
        **{"hidden_size": width, "direction": direction, "clip": d.pick(None, 0.4)},
        **{"activations": activations, "activation_alpha": alphas or None, "activation_beta": betas or None},
        **{"input_forget": d.flag(), "linear_before_reset": d.flag()},
        outputs=d.int(1, 2 + is_lstm),
    )


def _merged(x):
    """From batch, heads, sequence and size, to three axes."""
    return x.transpose(0, 2, 1, 3).reshape(len(x), x.shape[2], -1)


@recipe("Attention")
def attention(d):
    (batch, shared, repeats), (queries, keys, size, past) = d.ints(3, 1, 2), d.ints(4, 1, 4)
    heads, past = shared * repeats, d.pick(0, past)
    keys = 1 if past and queries == 1 else keys  # the runtime lets a lone query see every new key
    inputs = d.x(batch, heads, queries, size), d.x(batch, shared, keys, size), d.x(batch, shared, keys, 3)
    counts = d.pick({}, {"q_num_heads": heads, "kv_num_heads": shared})
    masked = [*d.narrowed([batch, heads]), queries, past + keys]
    allowed = d.indices(masked, 0, 1, bool)
    allowed[..., 0] = True
    mask, is_causal = d.pick(None, d.x(*masked), allowed), d.flag()
    hides = is_causal or mask is allowed  # then mode 2 holds -inf, for which the runtime writes the lowest float
    return case(
        *(map(_merged, inputs) if counts else inputs),
        mask,
        *((d.x(batch, shared, past, size), d.x(batch, shared, past, 3)) if past else ()),
        nonpad_kv_seqlen=None if past else d.pick(None, d.indices([batch], min(queries, keys), keys)),
        **{"is_causal": is_causal, "scale": d.factor(), "softcap": d.factor(), **counts},
        **{name: d.pick(None, d.int(0, 2)) for name in ("left_window_size", "right_window_size")},
        qk_matmul_output_mode=d.pick(None, 0, 1, 3, None if hides else 2),
        outputs=d.int(3, 4) if past else 1,
    )


@recipe("RotaryEmbedding")
def rotary(d):
    (batch, heads, steps), turned = d.ints(3, 1, 3), d.pick(None, 2, 4)
    x, positions, is_flat = d.x(batch, heads, steps, 6), d.maybe(d.indices([batch, steps], 0, 4)), d.flag()
    cached = [*([batch, steps] if positions is None else [5]), (turned or 6) // 2]
    return case(
        *(_merged(x) if is_flat else x, d.x(*cached), d.x(*cached), positions),
        num_heads=heads if is_flat else None,
        interleaved=d.flag(),
        rotary_embedding_dim=turned,
    )


@recipe("CausalConvWithState")
def causal_convolution(d):
    (batch, channels, steps, taps), dilation = d.ints(4, 1, 3), d.maybe(2) if d.has("dilation") else None
    state = d.maybe(d.x(batch, channels, (taps - 1) * (dilation or 1)))
    inputs = d.x(batch, channels, steps), d.x(channels, 1, taps), d.maybe(d.x(channels)), state
    return case(*inputs, activation=d.pick(None, "silu"), dilation=dilation, outputs=2)


@recipe("LinearAttention")
def linear_attention(d):
    (batch, steps, shared, repeats), rule = d.ints(4, 1, 2), d.pick("linear", "gated", "delta", "gated_delta")

    def small(*shape):
        return d.x(*shape, low=-1, high=1)

    return case(
        *(small(batch, steps, size) for size in (shared * repeats * 2, shared * 2, shared * 3)),
        past_state=d.maybe(small(batch, shared, 2, 3)),
        decay=small(batch, steps, shared * d.int(1, 2)) if "gated" in rule else None,
        beta=small(batch, steps, d.pick(1, shared)) if "delta" in rule else None,
        **{"q_num_heads": shared * repeats, "kv_num_heads": shared, "update_rule": rule, "scale": d.factor()},
        outputs=2,
    )
