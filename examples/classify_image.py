"""From the uint8 pixels of any image to its five likeliest classes, in one compiled folder for a stock runtime.

    python examples/classify_image.py compiled                                         # a classifier of colours
    python examples/classify_image.py compiled --model resnet50.onnx --image cat.npy   # your own

Your model must take ImageNet's usual input, float32 [batch, 3, size, size], and give logits. An image is a .npy file
of uint8 [height, width, 3], in RGB order.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from ort_lite import graphs, onnx_op
from ort_lite.export import compile_model

MEAN, DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
COLOURS = {
    "black": (0, 0, 0),
    "blue": (0, 0, 1),
    "green": (0, 1, 0),
    "cyan": (0, 1, 1),
    "red": (1, 0, 0),
    "magenta": (1, 0, 1),
    "yellow": (1, 1, 0),
    "white": (1, 1, 1),
}


def neighbours(length: int, side: int, size: int) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float32]]:
    """For ``size`` samples of the middle ``side`` pixels of an axis: the pixel before, the next, and its weight."""
    positions = np.clip((np.arange(size) + 0.5) * side / size - 0.5, 0, side - 1) + (length - side) // 2
    before = np.floor(positions).astype(np.int64)
    return before, np.ceil(positions).astype(np.int64), (positions - before).astype(np.float32)


def blend(first: NDArray[Any], second: NDArray[Any], weight: NDArray[np.float32]) -> NDArray[np.float32]:
    return first * (1 - weight) + second * weight


@onnx_op("example::Prepare", compiled=True)
def prepare(pixels: NDArray[np.uint8], *, size: int = 224) -> NDArray[np.float32]:
    """The image's middle square, resized bilinearly and normalized, as a batch of one."""
    height, width, _ = pixels.shape
    side = min(height, width)
    above, below, down = neighbours(height, side, size)
    left, right, across = neighbours(width, side, size)
    upper = blend(pixels[above[:, None], left], pixels[above[:, None], right], across[:, None])
    lower = blend(pixels[below[:, None], left], pixels[below[:, None], right], across[:, None])
    square = blend(upper, lower, down[:, None, None])
    return ((square / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)[None]


@onnx_op("example::TopFive", compiled=True)
def top_five(logits: NDArray[np.float32]) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    scores = logits.ravel()
    classes = np.argsort(-scores)[:5]
    weights = np.exp(scores - scores.max())
    return classes, weights[classes] / weights.sum()


def colour_classifier() -> onnx.ModelProto:
    """Stands in for a trained network. Each patch votes for the colour that is nearest to its mean."""
    centres = (np.array([*COLOURS.values()], np.float32) - MEAN) / DEVIATION
    graph = graphs.Graph(opset=13)
    image = graph.input("image", np.float32, ["batch", 3, 224, 224])
    filters = np.broadcast_to(centres[:, :, None, None] / 16, (len(centres), 3, 4, 4))
    nearness = graph.call("Conv", image, filters, -(centres**2).sum(1) / 2, strides=[4, 4])
    shares = graph.call("GlobalAveragePool", graph.call("Softmax", nearness, axis=1))
    graph.output("logits", graph.call("Log", graph.call("Flatten", shares)))
    return graph.model()


def flag() -> NDArray[np.uint8]:
    """A white cross on red."""
    pixels = np.full((300, 451, 3), (220, 20, 30), np.uint8)
    pixels[125:175] = pixels[:, 200:250] = 250
    return pixels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="the compiled folder to write")
    parser.add_argument("--model", type=Path, help="your own classifier")
    parser.add_argument("--size", type=int, default=224, help="the side of its input (default 224)")
    parser.add_argument("--image", type=Path, help="a .npy file")
    options = parser.parse_args()

    graph = graphs.Graph()
    pixels = graph.input("pixels", np.uint8, ["height", "width", 3])
    logits = graph.call(options.model or colour_classifier(), graph.call(prepare, pixels, size=options.size))
    classes, probabilities = graph.call(top_five, logits)
    graph.output("classes", classes)
    graph.output("probabilities", probabilities)
    compile_model(graph.model(), options.folder)

    # The rest needs no ort-lite, and is the same in C++, C# or Java.
    settings = onnxruntime.SessionOptions()
    settings.register_custom_ops_library(str(options.folder / "libmodel.so"))
    session = onnxruntime.InferenceSession(options.folder / "model.onnx", settings)
    answers = session.run(None, {"pixels": np.load(options.image) if options.image else flag()})
    for number, probability in zip(*answers, strict=True):
        print(f"{probability:6.1%}  {f'class {number}' if options.model else [*COLOURS][number]}")


if __name__ == "__main__":
    main()
