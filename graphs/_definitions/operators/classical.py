"""The operators of ``ai.onnx.ml``. onnx's own compute in the input's type, even if that is an integer."""

from typing import Any

import numpy as np

from ort_lite.graphs._definitions.calls import DTypes
from ort_lite.graphs._definitions.node import Node
from ort_lite.graphs._definitions.table import CLASSICAL, Tensor, any_of, defines, one_of

_GIVES_RAW_SCORES = one_of("post_transform", "NONE")


def _rows(x: Tensor) -> Tensor:
    return np.atleast_2d(x).astype(np.float64)


@defines("LinearRegressor", CLASSICAL, compiles=False, unless=_GIVES_RAW_SCORES)
def _linear_regressor(x: Tensor, *, node: Node) -> Tensor:
    return _rows(x) @ np.reshape(node["coefficients"], (node["targets"], -1)).T + (node.get("intercepts") or 0)


@defines("SVMRegressor", CLASSICAL, compiles=False, unless=_GIVES_RAW_SCORES)
def _support_vector_regressor(x: Tensor, *, node: Node) -> Tensor:
    scores = _rows(x)
    if node["n_supports"]:
        scores = _kernel(node, scores, np.reshape(node["support_vectors"], (node["n_supports"], -1)))
    scores = scores @ np.reshape(node["coefficients"], (-1, 1)) + node["rho"][0]
    return np.where(scores > 0, 1, -1) if node["one_class"] else scores


def _kernel(node: Node, rows: Tensor, supports: Tensor) -> Tensor:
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


def _has_float64_trees(node: Node, dtypes: DTypes) -> str | None:
    return next((f"it has the attribute {name}" for name in node.given if name.endswith("_as_tensor")), None)


@defines("TreeEnsembleRegressor", CLASSICAL, compiles=False, unless=any_of(_has_float64_trees, _GIVES_RAW_SCORES))
def _tree_regressor(x: Tensor, *, node: Node) -> list[Tensor]:
    return node.on_reference(_rows(x))


@defines("LabelEncoder", CLASSICAL, compiles=False)
def _label_encoder(x: Tensor, *, node: Node) -> Tensor:
    keys, values = (next(name for name in node.given if name.startswith(part)) for part in ("keys_", "values_"))
    labels = np.array(node[values], object if values == "values_strings" else None)
    kind = {"f": "float", "i": "int64", "O": "string"}[labels.dtype.kind]
    default = node["default_tensor"].item() if "default_tensor" in node.given else node[f"default_{kind}"]
    table = dict(zip(map(_as_key, np.array(node[keys], x.dtype).tolist()), labels.tolist(), strict=True))
    return np.array([table.get(_as_key(key), default) for key in x.ravel().tolist()], labels.dtype).reshape(x.shape)


def _as_key(value: Any) -> Any:
    """NaN matches NaN."""
    return value if value == value else None
