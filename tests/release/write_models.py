"""Wrote models/, with the release installed: on ONNX Runtime 1.24 and on 1.32. Never run it on later code."""

from pathlib import Path

import numpy as np
import onnxruntime
from cases import FEEDS, define_operators

import ort_lite
from ort_lite import graphs, ops

RUNTIME = ".".join(onnxruntime.__version__.split(".")[:2])
FOLDER = Path(__file__).parent / "models" / RUNTIME


def built_in_model():
    graph = graphs.Graph()
    x, picks, features, rois = (graph.input(name, array.dtype, array.shape) for name, array in FEEDS.items())
    graph.output("scores", graph.call(ops.log_softmax, x, axis=1))
    graph.output("power", graph.call(ops.pow_fusion, x, np.float32(2.5), scale=2.0, shift=1.0))
    graph.output("picked", graph.call(ops.gather, x, picks, np.int64(1)))
    pooling = {"pooled_h": 2, "pooled_w": 2, "box_order": "xyxy", "layout": "NCHW"}
    graph.output("pooled", graph.call(ops.roi_pooling, features, rois, **pooling))
    for number, row in enumerate(graph.call(ops.unstack, x)):
        graph.output(f"row{number}", row)
    return graph.model()


def model_with(operator, **attributes):
    graph = graphs.Graph()
    graph.output("y", graph.call(operator, graph.input("x", np.float32, ["rows", 2000]), **attributes))
    return graph.model()


def save_through_the_runtime(model, path, open_session):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED  # for any processor
    options.optimized_model_filepath = str(path)
    open_session(model.SerializeToString(), options)


def our_session(model, options):
    ort_lite.InferenceSession(model, options, kernels="numpy")


def stock_session(model, options):
    onnxruntime.InferenceSession(model, ort_lite.register(options, kernels="numpy"))


affine, scale = define_operators()
FOLDER.mkdir(parents=True, exist_ok=True)
built = {
    "built_in": built_in_model(),
    "users": model_with(affine, scale=3.0, shift=0.25),
    "contrib": model_with(scale, by=1.5),
}
for name, model in built.items():
    for suffix in ("onnx", "ort"):
        save_through_the_runtime(model, FOLDER / f"{name}-saved.{suffix}", our_session)
for suffix in ("onnx", "ort"):
    save_through_the_runtime(built["contrib"], FOLDER / f"contrib-registered.{suffix}", stock_session)
if RUNTIME == "1.24":  # what follows does not depend on the runtime
    for name, model in built.items():
        (FOLDER / f"{name}-built.onnx").write_bytes(model.SerializeToString())
    standard = graphs.lower(built["built_in"]).model
    graphs.optimize(standard).save(FOLDER / "built_in-optimized.onnx")
    graphs.move_to_domain(standard).save(FOLDER / "built_in-moved.onnx")
