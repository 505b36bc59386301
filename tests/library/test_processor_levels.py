"""Which build an exported library picks on a processor that hides a feature."""

import shutil

import numpy as np
import pytest
from compiling import operator_for, run_on

from ort_lite._compiler.vectors.target import session_target
from ort_lite.export import export_library
from support import node_model, normal, stock

# It stands before the compiler's own header, and clears one bit of one leaf.
HIDING_HEADER = """
#include_next <cpuid.h>
#include <stdio.h>
static int hiding(unsigned leaf, unsigned sub, unsigned* a, unsigned* b, unsigned* c, unsigned* d) {
  unsigned hidden_leaf = 0, bit = 0;
  sscanf(getenv("HIDDEN"), "%u %u", &hidden_leaf, &bit);
  int found = __get_cpuid_count(leaf, sub, a, b, c, d);
  if (leaf == hidden_leaf) *(leaf == 7 ? b : c) &= ~(1u << bit);
  return found;
}
#define __get_cpuid(leaf, ...) hiding(leaf, 0, __VA_ARGS__)
#define __get_cpuid_count hiding
"""
FEATURES = {
    **{"SSE3": (1, 0), "SSSE3": (1, 9), "FMA": (1, 12), "CX16": (1, 13), "SSE4.1": (1, 19), "SSE4.2": (1, 20)},
    **{"MOVBE": (1, 22), "POPCNT": (1, 23), "OSXSAVE": (1, 27), "AVX": (1, 28), "F16C": (1, 29)},
    **{"BMI1": (7, 3), "AVX2": (7, 5), "BMI2": (7, 8), "LAHF": (0x80000001, 0), "LZCNT": (0x80000001, 5)},
}


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.skipif("+avx2" not in session_target().features, reason="needs AVX2")
def test_any_hidden_feature_gives_the_baseline_build(tmp_path, monkeypatch):
    (tmp_path / "cpuid.h").write_text(HIDING_HEADER)
    monkeypatch.setenv("CPATH", str(tmp_path))
    monkeypatch.setenv("ORT_LITE_CACHE", str(tmp_path / "cache"))  # the shared one has a bridge with the real header
    x = normal(1000)
    model, _ = node_model(operator_for(np.exp, [x], name="levels::Exp").schema.title, [x])
    export_library(model, tmp_path / "exp.so")

    def result(name, leaf=0, bit=0):
        """The builds round differently. A library asks the processor once, so each case gets a copy."""
        monkeypatch.setenv("HIDDEN", f"{leaf} {bit}")
        return run_on(stock(model, shutil.copy(tmp_path / "exp.so", tmp_path / f"{name}.so")), x)[0].tobytes()

    whole, hidden = result("whole"), {name: result(name, *place) for name, place in FEATURES.items()}
    monkeypatch.setenv("ORT_LITE_CPU", "baseline")
    baseline = result("baseline")
    assert whole != baseline
    assert [name for name, found in hidden.items() if found != baseline] == []
