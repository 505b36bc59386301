"""Lists the public interface. surface.json is this script's output, with the release installed."""

import argparse
import contextlib
import importlib
import inspect
import itertools
import json

import numpy as np
import onnx
from numpy.typing import NDArray

import ort_lite
from ort_lite import graphs, kernels, ops
from ort_lite._cli import _parser

MODULES = ["ort_lite", *(f"ort_lite.{name}" for name in ("export", "graphs", "kernels", "ops", "simd", "testing"))]
# A kernel's arguments also have members that only the compiler uses. These are the ones in docs/kernels.md.
DOCUMENTED = {
    "tensor": "copy_from dtype holds itemsize load ndim prefetch read shape size store stream view window",
    "output": "allocate",
    "variadic output": "allocate",
    "vector": "astype dtype lanes view",
}


def is_ours(thing):
    return str(getattr(inspect.unwrap(thing), "__module__", "")).startswith("ort_lite")


def parameters(function):
    """A line for each: its name, its kind, and any default."""
    lines = []
    for name, found in inspect.signature(function).parameters.items():
        default = found.default.__name__ if callable(found.default) else repr(found.default)
        lines.append(f"{name} {found.kind.name}" + ("" if found.default is found.empty else f" {default}"))
    return lines


def members(title, instance, names=None):
    kind = type(instance)
    if names is None:  # what the runtime's classes give differs between its versions
        ours = [name for base in kind.__mro__ if is_ours(base) for name in vars(base)]
        names = [name for name in (*ours, *getattr(instance, "__dict__", ())) if not name.startswith("_")]
    for name in names:
        member = inspect.getattr_static(instance, name)
        if not inspect.isfunction(member):
            yield f"{title}.{name}", "field"
        else:
            yield f"{title}.{name}", parameters(getattr(instance, name)) if is_ours(member) else "the runtime's method"


def public_names():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            title, thing = f"{module.__name__}.{name}", getattr(module, name)
            if not inspect.isclass(thing):
                yield title, parameters(thing)
                continue
            is_constructed = inspect.isfunction(thing.__init__) and thing is not ort_lite.Builder
            yield title, parameters(thing) if is_constructed else "class"
            for base in thing.__mro__[1:-1]:
                if base.__module__.startswith(("builtins", "onnxruntime")):
                    yield f"{title} is a {base.__name__}", "base"
    for name, member in vars(ort_lite.Builder).items():
        if not name.startswith("_"):
            yield f"Builder.{name}", parameters(member)


def returned_objects():
    """Each is got as a program gets it, so its class may move or be renamed."""
    spec, graph = ort_lite.TensorSpec(np.float32, [2, 3]), graphs.Graph()
    graph.output("y", graph.call(ops.log_softmax, graph.input("x", spec.dtype, spec.dims)))
    session = ort_lite.InferenceSession(graph.model(), kernels="numpy")
    inspection, rewrite, schema = graphs.inspect(graph.model()), graphs.lower(graph.model()), ops.log_softmax.schema
    objects = {
        "Graph()": graph,
        "InferenceSession()": session,
        "InferenceSession().custom_nodes()[0]": session.custom_nodes()[0],
        "Operator()": ops.log_softmax,
        "Operator().schema": schema,
        "Operator().schema.attributes[0]": schema.attributes[0],
        "Operator().schema.inputs[0]": schema.inputs[0],
        "TensorSpec()": spec,
        "inspect()": inspection,
        "inspect().custom_nodes[0]": inspection.custom_nodes[0],
        "inspect().inputs[0]": inspection.inputs[0],
        "lower()": rewrite,
        "lower().changed[0]": rewrite.changed[0],
    }
    for title, instance in objects.items():
        yield from members(title, instance)
    data = inspection.as_data()
    for title, keys in (("", data), (".inputs", data["inputs"][0]), (".custom_nodes", data["custom_nodes"][0])):
        yield from ((f"inspect --json{title}.{key}", "key") for key in keys)


def kernel_arguments():
    found = {}

    def one(x: NDArray[np.float32]) -> NDArray[np.float32]: ...
    def many(x: NDArray[np.float32]) -> list[NDArray[np.float32]]: ...

    for body, output in ((one, "output"), (many, "variadic output")):

        @ort_lite.onnx_op("release::Arguments")(body).kernel
        @kernels.inline
        def resize(x, out):
            for title, argument in {"tensor": x, "vector": x.load(0, 4), output: out}.items():  # noqa: B023
                found.update(members(f"a kernel's {title}", argument, DOCUMENTED[title].split()))
            raise NotImplementedError("nothing needs compiling")

        model = onnx.parser.parse_model(
            '<ir_version: 10, opset_import: ["": 21, "release": 1]> g (float[4] x) => (float[4] y) '
            "{ y = release.Arguments(x) }"
        )
        with contextlib.suppress(Exception):  # any other error leaves members missing
            ort_lite.InferenceSession(model)
    return found.items()


def flags(title, parser):
    positions = itertools.count()
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                yield from flags(f"{title} {name}", command)
            continue
        kind = type(action).__name__.strip("_").removesuffix("Action")
        converter = getattr(action.type, "__name__", None)
        for flag in action.option_strings or [f"argument {next(positions)}"]:
            yield f"{title} {flag}", f"{kind}, count {action.nargs}, type {converter}, default {action.default!r}"
            yield from ((f"{title} {flag} {choice}", "choice") for choice in action.choices or ())
            yield f"{title} {flag} is", "required" if action.required else "optional"


def surface():
    return dict([*public_names(), *returned_objects(), *kernel_arguments(), *flags("ort-lite", _parser())])


if __name__ == "__main__":
    lines = (f"  {json.dumps(title)}: {json.dumps(entry)}" for title, entry in sorted(surface().items()))
    print("{", ",\n".join(lines), "}", sep="\n")
