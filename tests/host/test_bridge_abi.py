"""The bridge declares the runtime's interface by hand. The compiler checks it against the real header."""

import re
import subprocess

from support import ROOT, outside_file

CONSTANTS = {
    "STATUS_FAIL": "ORT_FAIL",
    "LOG_FATAL": "ORT_LOGGING_LEVEL_FATAL",
    "OPTIMIZE_NOTHING": "ORT_DISABLE_ALL",
    "DEFAULT_MEMORY": "OrtMemTypeDefault",
    "TYPE_FLOAT32": "ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT",
    "TYPE_INT64": "ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64",
    "TYPE_STRING": "ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING",
    "TYPE_FLOAT64": "ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE",
    **{f"SLOT_{kind}": f"INPUT_OUTPUT_{kind}" for kind in ("REQUIRED", "OPTIONAL", "VARIADIC")},
    **{
        f"ATTR_{kind}": f"ORT_OP_ATTR_{kind}"
        for kind in ("INT", "INTS", "FLOAT", "FLOATS", "STRING", "STRINGS", "TENSOR")
    },
}
# Two functions are called alike if their parameters and results are passed alike.
SOURCE = """
#include <onnxruntime_c_api.h>
#include <tuple>
#include <type_traits>
#include "ort_api.h"
template <class T>
using Passed = std::conditional_t<std::is_pointer_v<T>, void*, std::conditional_t<std::is_enum_v<T>, int, T>>;
template <class R, class... A> std::tuple<Passed<R>*, Passed<A>...> passed(R (*)(A...));
#define ALIKE(a, b) static_assert(std::is_same_v<decltype(passed(a)), decltype(passed(b))>, #a);
#define CHECK(slot, result, name, parameters) \\
  static_assert(offsetof(OrtApi, name) == slot * sizeof(void*), #name); ALIKE(Api{}.name, OrtApi{}.name)
API_FUNCTIONS(CHECK)
static_assert(sizeof(CustomOp) == sizeof(OrtCustomOp) && sizeof(ApiBase) == sizeof(OrtApiBase));
#if ORT_API_VERSION >= 25
CHECK(STRING_LIST_SLOT, , KernelInfoGetAttributeArray_string, )
#endif
"""


def test_slots_signatures_and_constants_match_the_header():
    prefix = outside_file("ORT_LITE_RUNTIME_PREFIX", "an installation of ONNX Runtime with its headers")
    table = (ROOT / "ort_lite/bridge/ort_api.h").read_text().split("struct CustomOp {")[1]
    used, unused = re.findall(r"\(\*(\w+)\)", table), re.findall(r"AnyFunction (\w+);", table)
    assert len(used + unused) == 25
    lines = [f"static_assert(offsetof(CustomOp, {name}) == offsetof(OrtCustomOp, {name}));" for name in used + unused]
    lines += [f"ALIKE(CustomOp{{}}.{name}, OrtCustomOp{{}}.{name})" for name in used]
    lines += [f"static_assert(int({ours}) == int({theirs}));" for ours, theirs in CONSTANTS.items()]
    includes = ["-I", next(prefix.rglob("onnxruntime_c_api.h")).parent, "-I", ROOT / "ort_lite/bridge"]
    command = ["c++", "-std=c++17", "-fsyntax-only", *includes, "-x", "c++", "-"]
    result = subprocess.run(command, input=SOURCE + "\n".join(lines), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[:3000]
