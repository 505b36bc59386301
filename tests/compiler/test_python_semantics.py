"""A compiled body means what Python says: its tests of types, its globals, its handlers and its views of constants."""

import abc
import contextlib
import copy
import enum
import functools
import gc
import hashlib
import json
import sys
import threading
import types
import typing
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from compiling import assert_like_numpy, check, operator_for, run_on, session_of, with_numpy
from numpy.typing import NDArray

from ort_lite import InferenceSession
from ort_lite._compiler.machine import loader
from ort_lite._compiler.tracing import bodies
from support import assert_same, normal, python

WIDE, NARROW = normal(4, 20), normal(3, 2, seed=1)
HERE = r".*test_python_semantics.py:\d+ in "


def module_of(source, **names):
    module = types.ModuleType("elsewhere")
    vars(module).update(names)
    exec(source, vars(module))
    return module


def by_match(value):
    match value:
        case np.ndarray(ndim=2):
            return 1
        case bool():
            return 2
        case int(count):
            return 3 + (count > 0)
        case float() | np.floating():
            return 5
    return 6


by_dispatch = functools.singledispatch(lambda value: 0)
for answer, kind in enumerate([np.ndarray, int, bool, float, np.generic], 1):
    by_dispatch.register(kind, lambda value, answer=answer: answer)


class ArrayLike(abc.ABC):  # noqa: B024
    pass


ArrayLike.register(np.ndarray)
QUESTIONS = """[
    *(isinstance(v, kind) for kind in (np.ndarray, int, float, bool, np.generic, np.float32, int | float, type)),
    *(isinstance(v, kind) for kind in (numbers.Integral, numbers.Real, ArrayLike, collections.abc.Iterable)),
    isinstance(v, collections.abc.Sized), isinstance(v, (list, np.number)), issubclass(type(v), np.floating),
    type(v) is np.ndarray, type(v) is int, type(v) == float, type(v) in (bool, np.float32), v.__class__ is int,
    type(v).__name__ == "ndarray", type(type(v)) is type, np.isscalar(v),
    np.iterable(v), getattr(v, "step", None) is None,
    *(hasattr(v, name) for name in ("shape", "__len__", "__array__", "__index__", "flags", "storage")),
    "bit_length" in dir(v), by_match(v), by_dispatch(v),
]"""
ASKERS = module_of(
    f"""
import collections.abc, numbers

def function(v):
    return {QUESTIONS}

class Asker:
    __slots__ = ("value",)

    def __init__(self, value=None):
        self.value = value

    def method(self, v):
        return {QUESTIONS}

    @property
    def answers(self):
        v = self.value
        return {QUESTIONS}

asker = Asker()
""",
    **{name: globals()[name] for name in ("np", "ArrayLike", "by_match", "by_dispatch")},
)


@pytest.mark.parametrize(
    "ask",
    [ASKERS.function, ASKERS.asker.method, lambda v: ASKERS.Asker(v).answers],
    ids=["function", "method", "property"],
)
def test_a_test_of_types_sees_what_python_would(ask):
    def body(x):
        n = x.shape[1]
        values = (x, x[0, 0, ...], x.sum(), x.argmax(), n, n / 3, n > 12, np.ones(3))
        return np.array([[int(answer) for answer in ask(value)] for value in values]), x

    assert_like_numpy(run_on(session_of(body, WIDE, shapes="dynamic"), WIDE), body(WIDE))


class Mode(enum.Enum):
    DOUBLE = 2

    def by_type(self, x):
        return x * self.value if type(x) is np.ndarray else x

    def by_instance(self, x):
        return x * self.value if isinstance(x, np.ndarray) and self is Mode.DOUBLE else x


class Token:
    pass


class Holder(enum.Enum):
    FIRST = Token()


TOKEN, LOCAL = Token(), threading.local()
LOCAL.token = TOKEN


def keeps_identities(x):
    return x * isinstance(Holder.FIRST.value, Token) * (getattr(LOCAL, "token", TOKEN) is TOKEN) * copy.copy(len(x))


def matches_a_comparison(x):
    match x.shape[1] > 10:
        case True:
            return x * 2
    return x


def index_or_first(x):
    try:
        return x[:, 12]
    except IndexError:
        return x[:, 0]


def suppresses_a_reshape(x):
    with contextlib.suppress(ValueError):
        x = x.reshape(len(x), 5, -1).sum(1)
    return x


def catches_everything(x):
    try:
        return sum(x[:, at] for at in range(x.shape[1]))
    except:  # noqa: E722
        return x[:, 0]


def catches_another_error(x):
    try:
        with np.errstate(all="ignore"):
            return x[:, x.argmax(1)] / x.shape[0]
    except KeyError:
        return x


def follows_writes(x):
    table = np.ones(20, np.float32)
    same, copied = np.require(table, np.float32, "W"), np.sort(table[::-1])
    table *= 2
    same += 1
    return x * same[: x.shape[1]] + table[0] + copied[0]


def rounds_integers(x):
    table = np.arange(3)
    rounded = np.round(table)
    table *= 2
    return x * rounded[2].astype(np.float32)


class Tables:
    def ones(self):
        return np.ones(4, np.float32)

    def kept(self, table):
        return np.asarray(table)


class Layer:
    def __init__(self, below=None):
        self.table, self.below = np.arange(8, dtype=np.float32), below

    def __call__(self, x):
        return self.table[(np.asarray(x) > 0) * 5]


LAYER = functools.reduce(lambda below, _: Layer(below), range(1000), None)


def describes_its_shape(x):
    try:
        return x * len(json.dumps(x.shape))
    except TypeError:
        return x


def catches_its_own_type_error(x, window=3):
    class Window:
        unit = np.float32(2)

    try:
        height, _ = window
    except TypeError:
        height = window
    with contextlib.suppress(ValueError):
        height = x.shape.index(20)
    with contextlib.suppress(TypeError):
        x = Tables().kept(x, dtype=np.float32)
    return x * height * Window.unit


def follows_a_real_array(x):
    real = Tables().ones()
    part = np.reshape(real, (2, 2))
    real *= 3
    part[0] += 1
    return x * part[1, 1] + real[0]


@pytest.mark.parametrize(
    "body",
    [
        lambda x: Mode.DOUBLE.by_instance(x),
        matches_a_comparison,
        keeps_identities,
        index_or_first,
        suppresses_a_reshape,
        catches_everything,
        follows_writes,
        rounds_integers,
        follows_a_real_array,
        lambda x: LAYER.below(x),
        describes_its_shape,
        catches_its_own_type_error,
    ],
    ids=lambda body: body.__name__,
)
def test_each_size_gives_what_numpy_does(body):
    session = session_of(body, WIDE, shapes="dynamic")
    for x in (NARROW, WIDE):
        assert_like_numpy(run_on(session, x), with_numpy(body, x))


def test_an_inner_function_may_have_annotations():
    def body(x):
        def doubled(rows: NDArray[np.float32], scale: NDArray[np.int64] | None = None) -> NDArray[np.float32]:
            return rows * 2

        return doubled(x)

    check(body, WIDE)


def test_a_handler_for_another_error_changes_nothing():
    x = normal(9, 9)
    assert_like_numpy(run_on(session_of(catches_another_error, x), x), with_numpy(catches_another_error, x))


def traps_division(x):
    with np.errstate(divide="raise"):
        return 1 / x


def sets_errors(x):
    np.seterr(over="raise")
    return np.exp(x)


def raises_warnings(x):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return np.log(x)


def records_warnings(x):
    with warnings.catch_warnings(record=True) as seen:
        y = np.log(x)
    return x if seen else y


def catches_a_gather(x):
    try:
        return x[x.astype(np.int64)[:, 0]]
    except LookupError:
        return x


@contextlib.contextmanager
def forgiving():
    with contextlib.suppress(Exception):
        yield


def swallows_an_empty_maximum(x):
    with forgiving():
        return x - x[x > 0].max()
    return x


def catches_a_rejected_array(x):
    with contextlib.suppress(TypeError):
        return x * hashlib.sha1(x).digest_size
    return x


def writes_under(view):
    def body(x):
        table = np.ones((4, 20), np.float32)
        same = view(table)
        table *= 2
        return x * same

    return body


def long_loop(x):
    for step in range(10**9):
        x = x * 0.5 + [1, 2][step % 2]  # a list needs the index as a number, so the loop is unrolled
    return x


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: Mode.DOUBLE.by_type(x), rf"type\(\) in Mode.by_type{HERE}by_type.* use isinstance"),
        (lambda x: x * isinstance(len(x) / 3, typing.SupportsIndex), "(?s)a test for SupportsIndex" + HERE),
        (traps_division, r"np.errstate\(divide='raise'\)" + HERE + "traps"),
        (sets_errors, r"np.errstate\(over='raise'\)" + HERE + "sets"),
        (raises_warnings, "warnings are raised" + HERE + "raises"),
        (records_warnings, "warnings are raised or recorded" + HERE + "records"),
        (catches_a_gather, r"depends on the data \(IndexError\)" + HERE + "catches"),
        (catches_a_rejected_array, "catching the TypeError" + HERE + "catches"),
        (swallows_an_empty_maximum, r"depends on the data \(ValueError\)" + HERE + "swallows"),
        (writes_under(lambda t: np.lib.stride_tricks.as_strided(t, writeable=False)), "a view or a copy" + HERE),
        (writes_under(lambda t: np.asfortranarray(t.T).T), "a view or a copy" + HERE),
        (writes_under(lambda t: Tables().kept(t)), "a method or another library also holds" + HERE),
        (lambda x: x * ("nan" in str(x)), "the text of an array" + HERE),
        (lambda x: x * len(f"{x.max()}!"), "the text of an array" + HERE),
        (long_loop, "a loop's index.* index an array in place of a list" + HERE + "long_loop"),
    ],
    ids=lambda row: getattr(row, "__name__", ""),
)
def test_what_a_kernel_cannot_do_is_refused_with_its_line(body, message):
    with pytest.raises(Exception, match=message):
        session_of(body, WIDE, results=[WIDE], shapes="dynamic")


def test_a_body_may_print_an_array(capsys):
    def body(x):
        print(f"given {x}")
        return -x

    assert_like_numpy(run_on(session_of(body, WIDE, results=[WIDE]), WIDE), [-WIDE], tolerance=0)
    assert "given <float32 array" in capsys.readouterr().out


SETTINGS = """
import abc, collections, dataclasses, functools, types, typing
import numpy as np

GAIN, GAINS, TABLE = 2, {"left": [2]}, np.full(3, 2, np.float32)
SPACE, QUEUE = types.SimpleNamespace(gain=2), collections.deque([2])
T = typing.TypeVar("T")

class Base(abc.ABC, typing.Generic[T]):
    shared, subclasses = 2, []

    def __init_subclass__(cls):
        super().__init_subclass__()
        Base.subclasses.append(cls)

    def total(self):
        return GAIN * len(Base.subclasses)

@dataclasses.dataclass
class Layer(Base[int]):
    gain: float

    def total(self):
        return super().total()

    @functools.singledispatchmethod
    def scaled(self, x):
        return 0

    @scaled.register
    def _(self, x: np.ndarray):
        return GAIN

class Pair(typing.NamedTuple):
    gains: list

LAYER, PAIR = Layer(2), Pair([2])

@functools.cache
def cached(count):
    return GAIN

def helper():
    return 2

def change():
    global GAIN, helper
    GAIN = GAINS["left"][0] = TABLE[1] = SPACE.gain = QUEUE[0] = Base.shared = LAYER.gain = PAIR.gains[0] = 3
    helper = lambda: 3

def body(x):
    from settings import GAIN as imported
    name = "ga" + "in"
    gains = [GAIN, GAINS["left"][0], TABLE[1], SPACE.gain, QUEUE[0], LAYER.shared, LAYER.gain, PAIR.gains[0], helper()]
    gains += [LAYER.total(), LAYER.scaled(x), getattr(LAYER, name), cached(x.shape[1]), imported]
    return x[0, 0] * np.array(gains, np.float32)
"""


def test_every_kernel_of_a_session_reads_the_globals_that_it_opened_with(monkeypatch):
    settings = types.ModuleType("settings")
    monkeypatch.setitem(sys.modules, "settings", settings)
    exec(SETTINGS, vars(settings))
    wide, narrow = np.ones((4, 20), np.float32), np.ones((4, 3), np.float32)
    first = session_of(settings.body, wide, results=[wide], shapes="dynamic")
    settings.change()
    second = session_of(settings.body, wide, results=[wide], shapes="dynamic")
    for x in (wide, narrow):
        assert run_on(first, x)[0].tolist() == [2] * 14
        assert run_on(second, x)[0].tolist() == [3] * 14
    assert settings.Base.subclasses == [settings.Layer]


def test_so_does_every_kernel_of_a_fused_region():
    settings = {"gain": 2}
    operator_for(lambda x: x * settings["gain"], [WIDE], name="test::Gain")
    text = "(float[4096, m] x0) => (float[4096, m] y) { a = Sin(x0) b = test.Gain(a) y = Neg(b) }"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18, "test": 1]> g {text}')
    session = InferenceSession(model, fuse=True)
    assert [len(found.replaced) for found in session.custom_nodes()] == [3]
    settings["gain"] = 3
    for x in (normal(4096, 20), normal(4096, 2)):
        assert_like_numpy(run_on(session, x), [-2 * np.sin(x)])


def test_what_cannot_be_copied_must_not_change(tmp_path):
    (path := tmp_path / "gain").write_text("2")
    session = session_of(lambda x: x * float(path.read_text()), WIDE, shapes="dynamic")
    unrolled = session_of(lambda x: np.stack([*x]) * float(path.read_text()), WIDE, shapes="dynamic")
    assert_same(run_on(unrolled, NARROW)[0], NARROW * 2)
    path.write_text("3")
    assert_same(run_on(session, WIDE)[0], WIDE * 2)
    assert_same(run_on(unrolled, NARROW)[0], NARROW * 2)
    with pytest.raises(Exception, match="has changed since the session opened"):
        run_on(unrolled, normal(4, 5))


def test_a_dropped_session_unloads_its_table_and_a_living_one_keeps_it():
    table = normal(40_000)
    places = np.arange(0, 40_000, 999)
    earlier = set(loader._libraries.values())
    one, other = (session_of(lambda at: table[at], places) for _ in range(2))
    (library,) = map(weakref.ref, set(loader._libraries.values()) - earlier)
    del one
    gc.collect()
    assert_same(run_on(other, places)[0], table[places])
    del other
    gc.collect()
    assert library() is None
    assert_same(run_on(session_of(lambda at: table[at], places), places)[0], table[places])


@pytest.mark.sweep
@pytest.mark.slow
def test_sessions_with_new_tables_do_not_grow_the_process(tmp_path):
    source = """
        import ctypes, gc
        from compiling import np, run_on, session_of

        def resident_after(seed):
            table, at = np.random.default_rng(seed).random(500_000), np.arange(9)
            assert (run_on(session_of(lambda at: table[at], at), at)[0] == table[at]).all()
            gc.collect(), ctypes.CDLL(None).malloc_trim(0)
            return int(open("/proc/self/statm").read().split()[1]) * 4096

        sizes = [*map(resident_after, range(5))]
        assert sizes[-1] - sizes[1] < 4e6, sizes
    """
    python(source, ORT_LITE_CACHE=tmp_path)


def test_threads_that_need_one_new_kernel_trace_it_once(monkeypatch):
    session = session_of(lambda x: np.tanh(np.stack([*x])) * 7, WIDE, shapes="dynamic")
    traced, program_for, start = [], bodies.program_for, threading.Barrier(12)
    monkeypatch.setattr(bodies, "program_for", lambda *given: traced.append(given) or program_for(*given))

    def run(_):
        start.wait()
        return run_on(session, NARROW)

    with ThreadPoolExecutor(12) as pool:
        for found in pool.map(run, range(12)):
            assert_like_numpy(found, [np.tanh(NARROW) * 7])
    assert len(traced) == 1
