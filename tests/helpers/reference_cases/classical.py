"""The operators of ai.onnx.ml."""

import numpy as np
from onnx import numpy_helper

from reference_cases.drawing import case, recipe


def _floats(d, count):
    return d.rng.uniform(-1, 1, count).tolist()


@recipe("Binarizer")
def binarizer(d):
    return case(d.x(*d.shape(1)), threshold=d.factor())


@recipe("Imputer")
def imputer(d):
    x, values = d.tied(3, 4), d.ints(d.pick(1, 4), 5, 9)
    if d.is_float:
        x[0, 1] = np.nan
        return case(x, imputed_value_floats=[*map(float, values)], replaced_value_float=d.pick(None, 1.0, np.nan))
    return case(x, imputed_value_int64s=values, replaced_value_int64=d.maybe(1))


@recipe("OneHotEncoder")
def one_hot_encoder(d):
    x = d.tied(*d.shape(1, 2))
    return case(x, cats_strings=["2", "1"]) if d.dtype.kind == "O" else case(x, cats_int64s=[3, 0, 1])


@recipe("LabelEncoder")
def label_encoder(d):
    keys = d.typed(np.array([2, 1, 3]))
    lists = {"float32": "keys_floats", "int64": "keys_int64s", "object": "keys_strings"}
    values = d.pick(
        {"values_int64s": [7, 8, 9], "default_int64": d.maybe(4)},
        {"values_floats": [0.5, 8.0, 9.0], "default_float": d.maybe(4.0)},
        {"values_strings": ["7", "8", "9"], "default_string": d.maybe("4")},
    )
    x = d.tied(*d.shape(1, 2))
    if d.dtype == np.float32 and d.version >= 4:
        keys[0] = x.flat[0] = np.nan
    if d.dtype.name in lists:
        return case(x, **{lists[d.dtype.name]: keys.tolist()}, **values)
    equivalent = case(x.astype(np.int64), keys_int64s=[2, 1, 3], **values)
    return case(x, keys_tensor=numpy_helper.from_array(keys), equivalent=equivalent, **values)


@recipe("LinearRegressor")
def linear_regressor(d):
    targets, size = d.ints(2, 1, 3)
    coefficients = _floats(d, targets * size)
    return case(d.x(4, size), coefficients=coefficients, targets=targets, intercepts=d.maybe(_floats(d, targets)))


@recipe("SVMRegressor")
def support_vector_regressor(d):
    supports, size = d.int(0, 3), d.int(1, 3)
    return case(
        d.x(4, size),
        n_supports=supports,
        support_vectors=_floats(d, supports * size) or None,
        coefficients=_floats(d, supports or size),
        kernel_type=d.pick(None, "POLY", "RBF", "SIGMOID") if supports else None,
        kernel_params=[0.5, 0.25, d.pick(2.0, 3.0)],
        rho=_floats(d, 1),
        one_class=d.pick(None, None, 1),
    )


@recipe("TreeEnsembleRegressor")
def tree_regressor(d):
    """Each tree is a root with a leaf, and a branch with two more."""
    trees, targets = d.int(1, 3), d.int(1, 2)
    rules = [f"BRANCH_{rule}" for rule in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
    return case(
        d.x(5, 3),
        n_targets=targets,
        aggregate_function=d.pick(None, "AVERAGE", "MIN", "MAX"),
        base_values=d.maybe(_floats(d, targets)),
        nodes_treeids=[tree for tree in range(trees) for _ in range(5)],
        nodes_nodeids=[0, 1, 2, 3, 4] * trees,
        nodes_modes=[mode for _ in range(trees) for mode in (d.pick(*rules), "LEAF", d.pick(*rules), "LEAF", "LEAF")],
        nodes_featureids=d.ints(5 * trees, 0, 2),
        nodes_values=[d.int(-2, 2) / 2 for _ in range(5 * trees)],
        nodes_truenodeids=[1, 0, 3, 0, 0] * trees,
        nodes_falsenodeids=[2, 0, 4, 0, 0] * trees,
        target_treeids=[tree for tree in range(trees) for _ in range(3 * targets)],
        target_nodeids=[leaf for leaf in (1, 3, 4) for _ in range(targets)] * trees,
        target_ids=[*range(targets)] * 3 * trees,
        target_weights=_floats(d, 3 * trees * targets),
    )
