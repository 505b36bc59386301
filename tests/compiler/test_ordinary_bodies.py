"""Ordinary operators, written as a user would, with ``compiled=True`` and every size open."""

import math

import numpy as np
import pytest
from compiling import assert_like_numpy, operator_for, run_on, with_numpy
from numpy import sqrt, zeros
from scipy.special import erf, expit

import ort_lite
from ort_lite import graphs, require
from support import node_model, normal, quiet_options, stock

SCORES, TOKENS, WAVE, BOXES = normal(5, 6), normal(2, 5, 8), normal(41), abs(normal(7, 4))
IMAGES = (abs(normal(2, 6, 9, 3)) * 60).astype(np.uint8)
LABELS = np.array([0, 5, 2, 3, 1])
MEAN, POSITIONS = np.array([0.4, 0.5, 0.6], np.float32), normal(50, 8)
CASES = []


def case(*inputs):
    return lambda body: CASES.append(pytest.param(body, inputs, id=body.__name__)) or body


@case(BOXES)
def rescale_boxes(boxes):
    y = np.copy(boxes)
    y[..., 0] = boxes[..., 0] - boxes[..., 2] / 2
    y[..., [1, 3]] -= 2
    y[:, [0, 2]] = y[:, [0, 2]].clip(0, 1)
    y[:, :4] /= 3
    return y


@case(BOXES, normal(7, 5))
def best_detections(boxes, logits):
    require(boxes.shape[1] == 4, f"boxes have the shape {boxes.shape}")
    x1, y1, x2, y2 = boxes.T
    scores = expit(logits)
    is_kept = (scores.max(1) > 0.7) & ((x2 - x1).clip(min=0) * abs(y2 - y1) > 0.1)
    return np.column_stack((x1, y1)) * is_kept[:, None], np.where(is_kept, scores.argmax(1), -1)


@case(SCORES)
def anchor_grid(x):
    height, width = x.shape
    rows, columns = np.mgrid[:height, :width]
    return np.stack([columns + 0.5, rows + 0.5], -1).reshape(-1, 2).astype(x.dtype) * 8


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@case(SCORES, LABELS)
def smoothed_cross_entropy(x, labels):
    count, classes = x.shape
    assert labels.shape == (count,), f"bad shape {labels.shape}"
    targets = np.eye(classes, dtype=x.dtype)[labels] * 0.9 + 0.1 / classes
    return -(targets * log_softmax(x)).sum(1).mean(), log_softmax(x)[np.arange(count), labels]


@case(SCORES, normal(6, seed=1))
def huber_loss(x, target):
    error = np.abs(x - target)
    is_small = error < 1
    error[is_small] = 0.5 * error[is_small] ** 2
    error[~is_small] -= 0.5
    return error.sum() / error.size


@case(TOKENS)
def group_norm(x):
    batch, channels, *rest = x.mT.shape
    groups = x.mT.reshape(batch, 2, channels // 2, *rest)
    axes = tuple(range(2, groups.ndim))
    centred = groups - groups.mean(axis=axes, keepdims=True)
    return (centred / sqrt(groups.var(axis=axes, keepdims=True) + 1e-5)).reshape(batch, channels, *rest)


@case(SCORES)
def nearest_other_row(x):
    unit = x / np.linalg.norm(x, axis=1, keepdims=True).clip(1e-12)
    similarity = unit @ unit.T
    np.fill_diagonal(similarity, -np.inf)
    return similarity.argmax(1)


@case(TOKENS)
def positional_encoding(x):
    _, length, width = x.shape
    angles = np.arange(length)[:, np.newaxis] * np.exp(np.arange(0, width, 2) * -(math.log(10000.0) / width))
    table = zeros((length, width))
    table[:, 0::2], table[:, 1::2] = np.sin(angles), np.cos(angles)
    return x * math.sqrt(width) + table.astype(x.dtype) + POSITIONS[:length]


@case(TOKENS)
def rotary(x):
    width = x.shape[-1]
    frequencies = 1.0 / (10000 ** (np.arange(0, width, 2, dtype=np.float32) / width))
    angles = np.tile(np.einsum("i,j->ij", np.arange(x.shape[1], dtype=np.float32), frequencies), 2)
    first, second = np.split(x, 2, -1)
    return x * np.cos(angles) + np.concatenate((-second, first), -1) * np.sin(angles)


@case(TOKENS)
def geglu(x):
    value, gate = np.split(x, 2, axis=-1)
    return value * 0.5 * gate * (1 + erf(gate / math.sqrt(2)))


@case(IMAGES)
def normalize_image(images):
    deviation = np.array([0.2, 0.3, 0.4], dtype=np.float32)
    return ((images[..., ::-1].astype("float32") / 255 - MEAN) / deviation).transpose(0, 3, 1, 2)


@case(IMAGES)
def centre_crop(images):
    height, width = images.shape[1:3]
    side = min(height, width)
    top, left = (height - side) // 2, round((width - side) / 2.0)
    return images[:, top : top + side, left : left + side]


@case(IMAGES)
def letterbox(images):
    batch, height, width, channels = images.shape
    side = max(height, width)
    canvas = np.full((batch, side, side, channels), 114, np.uint8)
    canvas[:, :height, :width] = images
    return canvas


@case(IMAGES)
def pad_to_multiple(images):
    height, width = images.shape[1:3]
    return np.pad(images, ((0, 0), (0, -height % 4), (0, math.ceil(width / 5) * 5 - width), (0, 0)))


@case(SCORES)
def resize_nearest(x):
    height, width = x.shape
    return x[np.ix_((np.arange(4) * height / 4).astype(int), np.linspace(0, width - 1, 5).astype(np.intp))]


@case(WAVE)
def windowed_frames(wave):
    wave = np.append(wave[0], wave[1:] - 0.97 * wave[:-1])
    count = 1 + (len(wave) - 8) // 4
    return wave[np.arange(8)[None, :] + 4 * np.arange(count)[:, None]] * np.hanning(8).astype(np.float32)


@case(WAVE)
def pad_or_trim(wave):
    return wave[:48] if len(wave) > 48 else np.pad(wave, (0, 48 - len(wave)))


@case(SCORES)
def decibels(x):
    level = 10.0 * np.log10(np.maximum(1e-10, x * x))
    return np.maximum(level, level.max() - 8)


@case(SCORES)
def quantize_rows(x):
    scale = np.abs(x).max(axis=-1, keepdims=True) / np.iinfo(np.int8).max
    scale[scale == 0] = 1
    return np.clip(np.round(x / scale), -128, 127).astype(np.int8), scale


@case(IMAGES)
def unpack_nibbles(packed):
    return np.stack([packed & 0xF, packed >> 4], -1).reshape(*packed.shape[:-1], -1).astype(np.int8) - 8


@case(SCORES, LABELS)
def causal_and_padding_mask(x, lengths):
    y = x.copy()
    y[np.triu(np.ones(x.shape, dtype=bool), k=1)] = -np.inf
    is_token = np.arange(x.shape[1]) < lengths[:, None]
    return np.where(is_token, y, np.finfo(x.dtype).min), is_token.cumsum(1) * is_token


@pytest.mark.sweep
@pytest.mark.parametrize(("body", "inputs"), CASES)
def test_it_compiles_and_lowers(body, inputs):
    expected = with_numpy(body, *inputs)
    model, _ = node_model(operator_for(body, inputs).schema.title, inputs, len(expected))
    session = ort_lite.InferenceSession(model, quiet_options(), kernels="checked")
    assert_like_numpy(run_on(session, *inputs), expected)
    if body is pad_or_trim:  # a standard form cannot branch on an open size
        model, _ = node_model("test::Body", inputs, len(expected), "static")
    assert_like_numpy(run_on(stock(graphs.lower(model).model), *inputs), expected)
