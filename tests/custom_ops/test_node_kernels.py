"""A compiled node gets all of its kernels when the session opens, and what tracing gave is cached but never stale."""

import dataclasses
import itertools
import operator
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from authoring import F32, run, unary
from compiling import assert_like_numpy, check, operator_for, run_on, session_of, with_numpy
from onnx import helper

import ort_lite
from ort_lite import TensorSpec
from ort_lite._compiler.machine import loader
from ort_lite._custom_ops.compiled_body import CompiledBody
from ort_lite._custom_ops.operator import operator_fingerprint
from support import f32, model_of, normal, quiet_options

X = normal(3, 20)


@pytest.fixture
def forbid_tracing(monkeypatch):
    def fail(*unused):
        raise AssertionError("it was traced or compiled")

    def forbid():
        monkeypatch.setattr(CompiledBody, "traced", fail)
        monkeypatch.setattr(loader, "object_code", fail)

    return forbid


def masked_softmax(x, bias, mask):
    e = np.exp(np.where(mask, x + bias, -20))
    return e / e.sum(-1, keepdims=True)


def test_no_broadcast_and_no_size_compiles_in_a_run(forbid_tracing):
    session = session_of(masked_softmax, X, X, X > 0, shapes="dynamic")
    forbid_tracing()
    for rows, columns in [(0, 5), (3, 0), (1, 1), (2, 3), (5, 71)]:
        shapes = [(rows, columns), (1, columns), (rows, 1), (1, 1)]
        for own in itertools.product(shapes, repeat=3):
            x, bias, mask = (normal(*shape, seed=seed) for seed, shape in enumerate(own))
            assert_like_numpy(run_on(session, x, bias, mask > 0), with_numpy(masked_softmax, x, bias, mask > 0))
    with pytest.raises(Exception, match=r"the shapes \[3, 20\] and \[2, 20\] do not broadcast"):
        run_on(session, X, X[:2], X > 0)


def test_nor_does_either_side_of_a_branch_or_a_slice_past_the_end(forbid_tracing):
    def body(x):
        return x[:, 2:6] * 2 if len(x) > 2 else x[::-1]

    session = session_of(body, X, shapes="dynamic")
    forbid_tracing()
    for shape in itertools.product(range(4), (0, 1, 4, 9)):
        assert_like_numpy(run_on(session, normal(*shape)), [body(normal(*shape))])


def test_an_error_that_a_sizes_placeholder_causes_is_not_compiled():
    def body(x):
        return x if x.shape[0] > 2 else x * {"1": 5, "2": 7}[str(x.shape[0])]

    session = session_of(body, X, shapes="dynamic")
    for rows in (3, 2):
        assert_like_numpy(run_on(session, X[:rows]), [body(X[:rows])])


def programs_of(body, *dims, **typical):
    specs = [TensorSpec(np.float32, own) for own in dims]
    return operator_for(body, [X] * len(dims))._compiled_node(specs, {}, None).kernel_programs(typical)


def test_a_kernel_that_no_run_would_reach_is_left_out():
    assert len(programs_of(np.tanh, ["n", "m"])) == 1
    assert len(programs_of(np.add, [3, 20], [3, 20])) == 1
    assert len(programs_of(np.add, ["n", 20], ["n", 20])) == 2  # the runtime does not hold a run to names
    assert len(programs_of(np.tanh, ["n", "m"], n=2, m=64)) == 1
    assert [program.outputs[0].shape[1] == 4 for program in programs_of(np.tanh, ["n", "m"], m=4)] == [True, False]


def test_only_a_general_program_with_barriers_is_a_fallback():
    assert [x.is_fallback for x in programs_of(lambda x, y: np.sort(x + y), ["n", "m"], ["k", "l"])] == [False, True]
    assert [x.is_fallback for x in programs_of(np.add, ["n", "m"], ["k", "l"])] == [False, False]
    assert [x.is_fallback for x in programs_of(lambda x: np.sort(x), ["n", "m"])] == [False]


def test_a_fallback_gives_the_same_bits_as_the_usual_kernel():
    def body(x, y):
        state = np.zeros_like(x + y)
        for _ in range(x.shape[0]):
            state = np.tanh(state / 3 + x) * y
        return state

    operator_for(body, [X, X])
    inputs = {"x0": (np.float32, ["n", "m"]), "x1": (np.float32, ["k", "l"])}
    model = model_of([helper.make_node("Body", ["x0", "x1"], ["y"], domain="test")], inputs, ["y"])
    session = ort_lite.InferenceSession(model, quiet_options())
    for x, y in [(normal(5, 77), normal(1, 77)), (normal(3, 64), normal(3, 1))]:
        found = run_on(session, x, y)
        assert_like_numpy(found, [body(x, y)])
        np.testing.assert_array_equal(found, run_on(session, x, np.broadcast_to(y, x.shape).copy()))


def test_typical_sizes_add_a_kernel_and_change_no_result(monkeypatch):
    operator_for(lambda x: x / x.sum(-1, keepdims=True), [X])
    model = model_of([helper.make_node("Body", ["x0"], ["y"], domain="test")], {"x0": (np.float32, ["n", "m"])}, ["y"])
    symbols, address = set(), loader._Library.address
    monkeypatch.setattr(loader._Library, "address", lambda self: symbols.add(self.symbol) or address(self))
    for dims, count in [(None, 1), ({"m": 4}, 2)]:
        session = ort_lite.InferenceSession(model, quiet_options(), dims=dims)
        assert len(symbols) == count
        for x in (abs(normal(50, 4)), abs(X)):
            assert_like_numpy(run_on(session, x), [x / x.sum(-1, keepdims=True)])


def test_a_scan_of_one_element():
    check(lambda x, y: x.take((y > 0).cumsum(-1) % x.size), f32([1, 2, 3]), f32([1]), shapes=["static"])


def test_a_second_opening_traces_nothing(forbid_tracing):
    scale = unary(lambda x: x * 3, compiled=True)
    run(scale, X)
    forbid_tracing()
    np.testing.assert_array_equal(run(scale, X), X * 3)


def test_attributes_and_globals_are_in_the_key():
    table = f32([1, 2])

    @ort_lite.onnx_op("test::Scale", compiled=True)
    def scale(x: F32, *, at: int = 0) -> F32:
        return x * table[at]

    assert [run(scale, f32([1]), attributes={"at": at}) for at in (0, 1)] == [1, 2]
    table[1] = 5
    assert run(scale, f32([1]), attributes={"at": 1}) == 5


settings = ModuleType("settings")
READERS = {
    "a module's member": lambda: settings.gain,
    "getattr": lambda: getattr(settings, "GAIN".lower()),
    "attrgetter": lambda: operator.attrgetter("gain")(settings),
    "a file, through an alias": lambda: (lambda library: library.load(settings.path))(np),
    "a local class": lambda: _from_a_class(),
}
GAIN = 0.0


def _from_a_class():
    class Local:
        gain = GAIN

    return Local.gain


@pytest.mark.parametrize("reader", READERS)
def test_no_way_of_reading_state_gives_a_stale_kernel(reader, tmp_path, monkeypatch):
    read, settings.path = READERS[reader], str(tmp_path / "gain.npy")
    scale = unary(lambda x: x * float(read()), compiled=True)
    for gain in (2.0, 3.0):
        np.save(settings.path, gain)
        monkeypatch.setattr(settings, "gain", gain, raising=False)
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert run(scale, f32([1])) == gain


def test_an_operators_fingerprint_has_what_decides_its_shapes_and_code():
    gain, state = [2.0], iter([])
    scale = unary(lambda x: x * gain[0], compiled=True)
    found = [operator_fingerprint(scale), operator_fingerprint(scale)]
    gain[0] = 3.0
    found.append(operator_fingerprint(scale))
    scale.shape(lambda x: x.shape)
    found.append(operator_fingerprint(scale))
    assert found[0] == found[1] and len({*found, None}) == 4
    assert operator_fingerprint(unary(lambda x: x * next(state), compiled=True)) is None
    assert operator_fingerprint(unary(lambda x: x * next(state))) is not None


@dataclasses.dataclass(frozen=True)
class Frozen:
    gain: float
    offset: float = 0.0


class Record(NamedTuple):
    gain: float


class Slotted:
    __slots__ = ("_gain",)

    def __init__(self, gain):
        self._gain = gain

    @property
    def gain(self):
        return self._gain


class Dotted(dict):
    def __getattr__(self, name):
        return self.get(name)


def _made_by_exec(gain):
    exec(f"class Settings: gain = {gain}", namespace := {})
    return namespace["Settings"]


HOLDERS = [Frozen, Record, Slotted, Dotted, SimpleNamespace, _made_by_exec]


@pytest.mark.parametrize("holder", HOLDERS, ids=lambda holder: holder.__name__)
def test_an_object_of_settings_counts_by_its_contents(holder):
    def scaling(settings):
        return unary(lambda x: x * settings.gain, compiled=True)

    first, same, other = (operator_fingerprint(scaling(holder(gain=gain))) for gain in (2.0, 2.0, 3.0))
    assert first == same and len({first, other, None}) == 3
    assert [run(scaling(holder(gain=gain)), f32([1])) for gain in (2.0, 3.0)] == [2, 3]
