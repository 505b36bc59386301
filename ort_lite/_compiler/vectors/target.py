"""The processor that code is compiled for."""

import functools
import hashlib
import itertools
import json
import os
from dataclasses import dataclass

import llvmlite
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from ort_lite._base import cache

_LASTING_FACTS = ("vendor_id", "cpu family", "model", "stepping", "microcode", "flags")
_X86_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "cx16", "sahf")
_X86_V3 = (*_X86_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe", "xsave")
_X86_LEVELS = {
    "baseline": ("x86-64", ()),
    "avx2": ("x86-64-v3", _X86_V3),
    "avx512": ("x86-64-v4", (*_X86_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")),
}


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    has_fma: bool
    has_float16: bool
    has_avx512: bool

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0]

    @property
    def is_arm(self) -> bool:
        return self.architecture == "aarch64"

    @property
    def has_dot_products(self) -> bool:
        """Whether one instruction multiplies bytes and adds them up."""
        return not {"+avxvnni", "+avx512vnni", "+dotprod"}.isdisjoint(self.features.split(","))

    @property
    def vector_registers(self) -> int:
        return 32 if self.is_arm or self.vector_bytes == 64 else 16


def _make(triple: str, cpu: str, features: str) -> Target:
    enabled = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    is_arm = triple.startswith("aarch64")
    has_fma, has_float16, has_avx512 = is_arm or "fma" in enabled, is_arm or "f16c" in enabled, "avx512bw" in enabled
    vector_bytes = 64 if has_avx512 else 32 if "avx2" in enabled else 16
    return Target(triple, cpu, features, vector_bytes, has_fma, has_float16, has_avx512)


def portable_targets(architecture: str | None = None) -> dict[str, Target]:
    """The builds that together serve every processor of an architecture, by default this machine's, lowest first."""
    is_own = architecture in (None, native_target().architecture)
    triple = native_target().triple if is_own else f"{architecture}-unknown-linux-gnu"
    levels = _X86_LEVELS if triple.startswith("x86_64") else {"baseline": ("generic", ())}
    return {
        level: _make(triple, cpu, ",".join(f"+{feature}" for feature in features))
        for level, (cpu, features) in levels.items()
    }


@functools.cache
def native_target() -> Target:
    """LLVM's answer is kept in the cache, since loading LLVM would be most of a warm start's memory."""
    key = _key_of_processor()
    if stored := key and cache.read(key):
        return _make(*json.loads(stored))
    import llvmlite.binding as llvm

    found = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    if key:
        cache.write(key, json.dumps(found).encode())
    return _make(*found)


def _key_of_processor() -> str | None:
    """From the kernel's view and from numpy's, which asks the processor itself and so sees an emulator."""
    try:
        with open("/proc/cpuinfo") as listing:
            facts = [line for line in itertools.takewhile(str.strip, listing) if line.startswith(_LASTING_FACTS)]
    except (OSError, UnicodeError):
        return None
    features = getattr(_multiarray_umath, "__cpu_features__", None)
    if not features or not any(fact.startswith("flags") for fact in facts):  # only x86-64 lists them so
        return None
    return "processor_" + hashlib.sha256(repr((facts, features, llvmlite.__version__)).encode()).hexdigest()


def session_target() -> Target:
    """This processor, or the lower level that ORT_LITE_CPU names."""
    level = os.environ.get("ORT_LITE_CPU") or "native"
    if level == "native":
        return native_target()
    levels = portable_targets()
    if level not in levels:
        raise ValueError(f"ORT_LITE_CPU is {level!r}, but must be one of native, {', '.join(levels)}")
    return levels[level] if _runs_on(levels[level], native_target()) else native_target()


def highest_level() -> str:
    """The name of the best portable build that a session could run."""
    return [level for level, target in portable_targets().items() if _runs_on(target, session_target())][-1]


def _runs_on(build: Target, processor: Target) -> bool:
    return set(filter(None, build.features.split(","))) <= set(processor.features.split(","))
