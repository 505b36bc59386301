"""What a command runs: a model in ort-lite's session or on the stock runtime, or a compiled folder."""

import os
from argparse import Namespace
from typing import Any, NamedTuple

import onnxruntime

from ort_lite import InferenceSession
from ort_lite._cli.sizes import Sizes


class Contender(NamedTuple):
    model: str
    threads: int | None
    keywords: dict[str, Any] | None = None  # of ort-lite's session, or None for the stock runtime
    library: str | None = None

    @staticmethod
    def of(path: str, options: Namespace, sizes: Sizes, fuse: bool) -> "Contender":
        if not os.path.isdir(path):
            keywords = {"kernels": options.kernels, "fuse": fuse, "dims": sizes.middle()}
            return Contender(path, options.threads, keywords)
        model, library = os.path.join(path, "model.onnx"), os.path.abspath(os.path.join(path, "libmodel.so"))
        if not (os.path.isfile(model) and os.path.isfile(library)):
            raise IsADirectoryError(f"{path} is a folder without the model.onnx and libmodel.so of `ort-lite compile`")
        if fuse or options.kernels != "auto":
            raise ValueError(f"{path} is compiled already, so leave out {'--fuse' if fuse else '--kernels'}")
        if options.threads is not None and options.threads < 1:
            raise ValueError(f"--threads is {options.threads}, but must be 1 or more")
        return Contender(model, options.threads, library=library)

    def open(self, settings: onnxruntime.SessionOptions | None = None) -> onnxruntime.InferenceSession:
        if self.keywords is not None:
            return InferenceSession(self.model, settings, threads=self.threads, **self.keywords)
        settings = settings or onnxruntime.SessionOptions()
        settings.intra_op_num_threads = self.threads or 0
        if self.library:
            settings.register_custom_ops_library(self.library)
        return onnxruntime.InferenceSession(self.model, settings, ["CPUExecutionProvider"], enable_fallback=0)
