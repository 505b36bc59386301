"""The operators of ``ai.onnx.ml``. onnx's own compute in the input's type, even if that is an integer."""

from typing import Any

import numpy as np

from ort_lite.graphs._fallback.corrections.table import corrects
from ort_lite.graphs._fallback.node import Array, Node


def _rows(x: Array) -> Array:
    return np.atleast_2d(x).astype(np.float64)


@corrects("LinearRegressor")
def _linear_regressor(node: Node, x: Array) -> Array:
    return _rows(x) @ np.reshape(node["coefficients"], (node["targets"], -1)).T + (node.get("intercepts") or 0)


@corrects("SVMRegressor")
def _support_vector_regressor(node: Node, x: Array) -> Array:
    scores = _rows(x)
    if node["n_supports"]:
        scores = _kernel(node, scores, np.reshape(node["support_vectors"], (node["n_supports"], -1)))
    scores = scores @ np.reshape(node["coefficients"], (-1, 1)) + node["rho"][0]
    return np.where(scores > 0, 1, -1) if node["one_class"] else scores


def _kernel(node: Node, rows: Array, supports: Array) -> Array:
    gamma, offset, degree = node.get("kernel_params") or (0, 0, 0)
    match node["kernel_type"]:
        case "LINEAR":
            return rows @ supports.T
        case "POLY":
            return (gamma * rows @ supports.T + offset) ** degree
        case "SIGMOID":
            return np.tanh(gamma * rows @ supports.T + offset)
        case "RBF":
            return np.stack([np.exp(-gamma * np.square(rows - support).sum(1)) for support in supports], 1)
    raise ValueError(f"ONNX has no kernel_type {node['kernel_type']!r}")


@corrects("TreeEnsembleRegressor")
def _tree_regressor(node: Node, x: Array) -> list[Array]:
    return node.on_reference(_rows(x))


@corrects("LabelEncoder")
def _label_encoder(node: Node, x: Array) -> Array:
    keys, values = (next(name for name in node.given if name.startswith(part)) for part in ("keys_", "values_"))
    labels = np.array(node[values], object if values == "values_strings" else None)
    kind = {"f": "float", "i": "int64", "O": "string"}[labels.dtype.kind]
    default = node["default_tensor"].item() if "default_tensor" in node.given else node[f"default_{kind}"]
    table = dict(zip(map(_as_key, np.array(node[keys], x.dtype).tolist()), labels.tolist(), strict=True))
    return np.array([table.get(_as_key(key), default) for key in x.ravel().tolist()], labels.dtype).reshape(x.shape)


def _as_key(value: Any) -> Any:
    """NaN matches NaN."""
    return value if value == value else None
