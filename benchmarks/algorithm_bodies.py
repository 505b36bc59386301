"""Operators with loops, branches, sorting, scatters and FFTs, as people write them in numpy, with inputs."""

# They stay as they were written.
# mypy: ignore-errors
# ruff: noqa: E741, RUF046, RUF059

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

F, I, I32, U8 = NDArray[np.float32], NDArray[np.int64], NDArray[np.int32], NDArray[np.uint8]


def selective_scan(u: F, delta: F, A: F, B: F, C: F, D: F) -> F:
    """Mamba. u, delta: BxLxD; A: DxN; B, C: BxLxN."""
    b, length, d = u.shape
    delta = np.logaddexp(0, delta)
    h = np.zeros((b, d, A.shape[1]), np.float32)
    ys = []
    for t in range(length):
        h = np.exp(delta[:, t, :, None] * A) * h + (delta[:, t] * u[:, t])[:, :, None] * B[:, t, None, :]
        ys.append(np.einsum("bdn,bn->bd", h, C[:, t]))
    return np.stack(ys, 1) + u * D


def viterbi(emissions: F, transitions: F) -> I:
    """CRF decoding, BxTxK."""
    b, t, k = emissions.shape
    score = emissions[:, 0]
    back = np.zeros((t, b, k), np.int64)
    for i in range(1, t):
        total = score[:, :, None] + transitions
        back[i] = total.argmax(1)
        score = total.max(1) + emissions[:, i]
    path = np.zeros((b, t), np.int64)
    path[:, -1] = score.argmax(-1)
    for i in range(t - 1, 0, -1):
        path[:, i - 1] = back[i, np.arange(b), path[:, i]]
    return path


def ema(x: F, *, alpha: float = 0.1) -> F:
    """Over time, BxTxC."""
    y = np.empty_like(x)
    y[:, 0] = x[:, 0]
    for t in range(1, x.shape[1]):
        y[:, t] = alpha * x[:, t] + (1 - alpha) * y[:, t - 1]
    return y


def correlation_volume(left: F, right: F, *, max_disp: int = 48) -> F:
    """Stereo cost volume, NCHW."""
    n, c, h, w = left.shape
    out = np.zeros((n, max_disp, h, w), np.float32)
    for d in range(max_disp):
        out[:, d, :, d:] = (left[..., d:] * right[..., : w - d]).mean(1)
    return out


def biquad(x: F, b: F, a: F) -> F:
    y = np.empty_like(x)
    for c in range(x.shape[0]):
        z1 = np.float32(0)
        z2 = np.float32(0)
        for n in range(x.shape[1]):
            out = b[0] * x[c, n] + z1
            z1 = b[1] * x[c, n] - a[1] * out + z2
            z2 = b[2] * x[c, n] - a[2] * out
            y[c, n] = out
    return y


def connected_components(mask: U8) -> I32:
    """4-connected flood fill (DBNet's post-processing)."""
    h, w = mask.shape
    labels = np.zeros((h, w), np.int32)
    stack = np.empty(h * w, np.int64)
    count = 0
    for i in range(h):
        for j in range(w):
            if mask[i, j] == 0 or labels[i, j] != 0:
                continue
            count += 1
            labels[i, j] = count
            stack[0] = i * w + j
            top = 1
            while top > 0:
                top -= 1
                y, x = divmod(stack[top], w)
                for ny, nx in ((y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1)):
                    if 0 <= ny < h and 0 <= nx < w and mask[ny, nx] != 0 and labels[ny, nx] == 0:
                        labels[ny, nx] = count
                        stack[top] = ny * w + nx
                        top += 1
    return labels


def top_k_top_p(logits: F, uniform: F, *, k: int = 50, p: float = 0.9, temperature: float = 0.8) -> I:
    top = np.argpartition(-logits, k, axis=-1)[:, :k]
    values = np.take_along_axis(logits, top, -1) / temperature
    order = np.argsort(-values, axis=-1)
    top, values = np.take_along_axis(top, order, -1), np.take_along_axis(values, order, -1)
    probs = np.exp(values - values[:, :1])
    probs /= probs.sum(-1, keepdims=True)
    probs[np.cumsum(probs, -1) - probs > p] = 0
    cdf = np.cumsum(probs, -1)
    choice = (cdf < uniform[:, None] * cdf[:, -1:]).sum(-1)
    return top[np.arange(len(top)), choice]


def moe_route(logits: F, *, k: int = 8) -> tuple[F, I]:
    probs = np.exp(logits - logits.max(-1, keepdims=True))
    probs /= probs.sum(-1, keepdims=True)
    experts = np.argsort(-probs, axis=-1)[:, :k]
    weights = np.take_along_axis(probs, experts, -1)
    return weights / weights.sum(-1, keepdims=True), experts


def median_filter(image: F, *, k: int = 3) -> F:
    padded = np.pad(image, k // 2, mode="reflect")
    return np.median(sliding_window_view(padded, (k, k)), axis=(-2, -1))


def yolo_nms(pred: F, *, conf: float = 0.25, iou: float = 0.45, max_det: int = 300) -> F:
    """YOLOv8 head 1x84x8400 -> Nx6 (x1, y1, x2, y2, score, class)."""
    p = pred[0].T
    scores, classes = p[:, 4:].max(1), p[:, 4:].argmax(1)
    mask = scores > conf
    p, scores, classes = p[mask], scores[mask], classes[mask]
    boxes = np.concatenate([p[:, :2] - p[:, 2:4] / 2, p[:, :2] + p[:, 2:4] / 2], axis=1)
    shifted = boxes + classes[:, None].astype(np.float32) * 4096
    x1, y1, x2, y2 = shifted.T
    areas = (x2 - x1) * (y2 - y1)
    order = np.argsort(-scores, kind="stable")
    keep = []
    while order.size > 0 and len(keep) < max_det:
        i, rest = order[0], order[1:]
        keep.append(i)
        w = np.maximum(0, np.minimum(x2[i], x2[rest]) - np.maximum(x1[i], x1[rest]))
        h = np.maximum(0, np.minimum(y2[i], y2[rest]) - np.maximum(y1[i], y1[rest]))
        order = rest[w * h / (areas[i] + areas[rest] - w * h) <= iou]
    keep = np.array(keep, np.int64)
    return np.concatenate([boxes[keep], scores[keep, None], classes[keep, None].astype(np.float32)], axis=1)


def ctc_greedy(logits: F, *, blank: int = 0) -> I:
    best = logits.argmax(-1)
    changed = np.concatenate([[True], best[1:] != best[:-1]])
    return best[changed & (best != blank)]


def letterbox(image: U8, *, size: int = 640, fill: int = 114) -> F:
    """HWC uint8 -> 1x3xSxS float, bilinear, aspect kept (ultralytics)."""
    h, w = image.shape[:2]
    r = min(size / h, size / w)
    nh, nw = int(round(h * r)), int(round(w * r))
    ys = np.clip((np.arange(nh) + 0.5) * (h / nh) - 0.5, 0, h - 1)
    xs = np.clip((np.arange(nw) + 0.5) * (w / nw) - 0.5, 0, w - 1)
    y0, x0 = np.floor(ys).astype(np.int64), np.floor(xs).astype(np.int64)
    y1, x1 = np.minimum(y0 + 1, h - 1), np.minimum(x0 + 1, w - 1)
    wy = (ys - y0).astype(np.float32)[:, None, None]
    wx = (xs - x0).astype(np.float32)[None, :, None]
    img = image.astype(np.float32)
    top = img[y0][:, x0] * (1 - wx) + img[y0][:, x1] * wx
    bottom = img[y1][:, x0] * (1 - wx) + img[y1][:, x1] * wx
    canvas = np.full((size, size, 3), fill, np.float32)
    dy, dx = (size - nh) // 2, (size - nw) // 2
    canvas[dy : dy + nh, dx : dx + nw] = top * (1 - wy) + bottom * wy
    return (canvas / 255).transpose(2, 0, 1)[None]


def scatter_mean(x: F, edges: I) -> F:
    """GraphSAGE aggregation."""
    src, dst = edges
    out = np.zeros_like(x)
    np.add.at(out, dst, x[src])
    degree = np.bincount(dst, minlength=len(x))
    return out / np.maximum(degree, 1)[:, None].astype(np.float32)


def equalize_hist(image: U8) -> U8:
    hist = np.bincount(image.ravel(), minlength=256)
    cdf = np.cumsum(hist)
    lut = np.round(255 * cdf / cdf[-1]).astype(np.uint8)
    return lut[image]


def log_mel(audio: F, filters: F, *, n_fft: int = 400, hop: int = 160) -> F:
    """Whisper's front end."""
    window = np.hanning(n_fft + 1)[:-1].astype(np.float32)
    frames = sliding_window_view(np.pad(audio, n_fft // 2, mode="reflect"), n_fft)[::hop]
    power = np.abs(np.fft.rfft(frames * window, axis=-1)[:-1]) ** 2
    log = np.log10(np.maximum(filters @ power.T, 1e-10))
    return ((np.maximum(log, log.max() - 8) + 4) / 4).astype(np.float32)


def istft(magnitude: F, phase: F, *, n_fft: int = 1024, hop: int = 256) -> F:
    """Vocos' head. FxT in."""
    window = np.hanning(n_fft + 1)[:-1].astype(np.float32)
    frames = np.fft.irfft(magnitude * np.exp(1j * phase), n_fft, axis=0).T * window
    count = frames.shape[0]
    out = np.zeros(n_fft + hop * (count - 1), np.float32)
    norm = np.zeros_like(out)
    for t in range(count):
        out[t * hop : t * hop + n_fft] += frames[t]
        norm[t * hop : t * hop + n_fft] += window**2
    return (out / np.maximum(norm, 1e-8))[n_fft // 2 : -(n_fft // 2)]


def batched_inverse(a: F) -> F:
    return np.linalg.inv(a)


_rng = np.random.default_rng(0)


def _n(*shape, scale=1.0):
    return (_rng.standard_normal(shape) * scale).astype(np.float32)


def _u(*shape, low=0.0, high=1.0):
    return _rng.uniform(low, high, shape).astype(np.float32)


def _u8(*shape):
    return _rng.integers(0, 256, shape, dtype=np.uint8)


def _yolo():
    pred = np.concatenate([_u(2, 8400, high=640), _u(2, 8400, low=10, high=200), _u(80, 8400, high=0.05)])
    for anchors in _rng.permutation(8400)[:300].reshape(25, 12):  # 25 objects, 12 anchors each
        pred[:4, anchors] = pred[:4, anchors[:1]] + _n(4, 12, scale=4)
        pred[4 + _rng.integers(80), anchors] = _u(12, low=0.2, high=0.95)
    return pred[None]


def _ctc():
    logits = _n(500, 1024)
    logits[np.arange(500), np.repeat(_rng.integers(0, 1024, 250) * (_rng.random(250) < 0.5), 2)] += 10
    return logits


def _spd(n, d):
    a = _n(n, d, d)
    return a @ a.transpose(0, 2, 1) + d * np.eye(d, dtype=np.float32)


def _mel():
    edges = 700 * (10 ** (np.linspace(0, 2595 * np.log10(1 + 8000 / 700), 82) / 2595) - 1)
    f = np.linspace(0, 8000, 201)
    up = (f - edges[:-2, None]) / np.diff(edges)[:-1, None]
    down = (edges[2:, None] - f) / np.diff(edges)[1:, None]
    return (np.maximum(0, np.minimum(up, down)) * 2 / (edges[2:] - edges[:-2])[:, None]).astype(np.float32)


CASES: dict[Callable[..., Any], tuple[NDArray[Any], ...]] = {
    selective_scan: (
        _n(1, 256, 512),
        _n(1, 256, 512) - 3,
        -_u(512, 16, low=1, high=16),
        _n(1, 256, 16),
        _n(1, 256, 16),
        _n(512),
    ),
    viterbi: (_n(8, 128, 17), _n(17, 17)),
    ema: (_n(4, 1000, 80),),
    correlation_volume: (_n(1, 32, 64, 128), _n(1, 32, 64, 128)),
    biquad: (_n(2, 16000), np.array([0.0675, 0.135, 0.0675], np.float32), np.array([1, -1.143, 0.4128], np.float32)),
    connected_components: ((np.kron(_u(40, 40), np.ones((4, 4))) > 0.55).astype(np.uint8),),
    top_k_top_p: (_n(4, 50257, scale=3), _u(4)),
    moe_route: (_n(1024, 64),),
    median_filter: (_u(480, 640),),
    yolo_nms: (_yolo(),),
    ctc_greedy: (_ctc(),),
    letterbox: (_u8(720, 1280, 3),),
    scatter_mean: (_n(5000, 64), _rng.integers(0, 5000, (2, 50000))),
    equalize_hist: (np.clip(_n(720, 1280, scale=30) + 100, 0, 255).astype(np.uint8),),
    log_mel: (_n(160000, scale=0.1), _mel()),
    istft: (_u(513, 400), _u(513, 400, low=-3.14, high=3.14)),
    batched_inverse: (_spd(4096, 4),),
}
