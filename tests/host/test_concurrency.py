"""Many threads, many ways to run, other processes, and the end of the interpreter."""

import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from authoring import F32, run, session_for, unary
from onnx import helper
from onnx.helper import make_node as node

from ort_lite import InferenceSession, onnx_op, ops
from support import DOMAIN, IS_SOAK, assert_same, declared, f32, model_of, node_model, normal, python, quiet_options

pytestmark = pytest.mark.bridge
PATHS = pytest.mark.parametrize(
    "keywords",
    [{"kernels": "compiled"}, {"kernels": "numpy"}, {"host": "extensions"}],
    ids=["compiled", "numpy", "extensions"],
)
# A process that imports onnxruntime-extensions is slow to start.
EXTENSIONS = pytest.param("extensions", marks=pytest.mark.sweep)
HOSTS = pytest.mark.parametrize("host", ["bridge", EXTENSIONS])
KERNELS = pytest.mark.parametrize("kernels", ["compiled", "numpy"])


@PATHS
def test_sixteen_threads_each_get_their_own_result_or_error(keywords):
    nodes = [node("Gather", ["x", "at"], ["g"], domain=DOMAIN), node("PowFusion", ["g", "two"], ["y"], domain=DOMAIN)]
    model = model_of(nodes, {"x": (np.float32, [None, None]), "at": (np.int64, [None])}, ["y"], {"two": f32(2)})
    session, finished = InferenceSession(model, quiet_options(3), **keywords), threading.Event()

    def call(number):
        generator = np.random.default_rng(number)
        x = normal(generator.integers(1, 50), generator.integers(1, 200), seed=number)
        at = generator.integers(0, len(x), 1500 if number % 16 == 1 else generator.integers(1, 20))
        if number % 5:
            assert_same(session.run(None, {"x": x, "at": at})[0], x[at] * x[at])
        else:
            with pytest.raises(Exception, match=f"index {1000 + number} at position {len(at)} "):
                session.run(None, {"x": x, "at": np.append(at, 1000 + number)})

    def churn():
        rounds = 0
        while not finished.is_set() or not rounds:
            rounds += 1

            @onnx_op(f"churn::Add{rounds % 3}")
            def add(x: F32, *, addend: int = rounds % 7) -> F32:
                return x + addend

            assert run(add, f32(0), **{"host": keywords.get("host", "bridge")}) == rounds % 7

    with ThreadPoolExecutor(17) as pool:
        churning = pool.submit(churn)
        try:
            list(pool.map(call, range(50_000 if IS_SOAK else 480)))
        finally:
            finished.set()
        churning.result()


@PATHS
def test_run_async_reports_results_and_errors_after_the_session_is_dropped(keywords):
    session, feeds = session_for(ops.gather, f32([5, 6]), np.array(1), threads=2, **keywords)
    reports = queue.Queue()
    for index in (1, 2):
        session.run_async(None, feeds | {"x1": np.array(index)}, lambda *report: reports.put(report), index)
    del session
    by_index = {index: (outputs, error) for outputs, index, error in (reports.get(timeout=60) for _ in range(2))}
    assert by_index[1] == ([6], "") and "index 2 at position 0" in by_index[2][1]


@KERNELS
@pytest.mark.parametrize("shift", [0, 3])
def test_an_output_bound_over_an_input(kernels, shift):
    memory = normal(100_003)
    x, y = memory[:100_000], memory[shift : shift + 100_000]
    expected = x[::-1].copy()
    session, feeds = session_for(ops.gather, x, np.arange(100_000)[::-1].copy(), kernels=kernels, threads=2)
    binding = session.io_binding()
    binding.bind_input("x0", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_cpu_input("x1", feeds["x1"])
    binding.bind_output("y0", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    assert_same(y, expected)
    binding.bind_output("y0", "cpu", 0, np.float32, [5], y.ctypes.data)
    with pytest.raises(Exception, match=r"(?i)shape|size"):
        session.run_with_iobinding(binding)


@KERNELS
def test_outputs_bound_crosswise_over_their_input(kernels):
    x = f32([[1, 2], [3, 4]])
    session, _ = session_for(ops.unstack, x, outputs=2, kernels=kernels)
    binding = session.io_binding()
    binding.bind_input("x0", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    for position, row in enumerate(x[::-1]):
        binding.bind_output(f"y{position}", "cpu", 0, np.float32, row.shape, row.ctypes.data)
    session.run_with_iobinding(binding)
    assert x.tolist() == [[3, 4], [1, 2]]


@PATHS
def test_parallel_execution_with_nodes_inside_loop_and_if(keywords):
    def branch(exponent):
        return helper.make_graph(
            [node("PowFusion", ["state", exponent], ["p"], domain=DOMAIN)], "branch", [], [declared("p", np.float32)]
        )

    steps = [
        node("If", ["square"], ["next"], then_branch=branch("two"), else_branch=branch("three")),
        node("Identity", ["go"], ["still"]),
    ]
    ins = [declared("step", np.int64, []), declared("go", bool, []), declared("state", np.float32, [2])]
    body = helper.make_graph(steps, "body", ins, [declared("still", bool, []), declared("next", np.float32, [2])])
    nodes = [node("Loop", ["times", "", "x"], ["a"], body=body), node("Gather", ["x", "at"], ["b"], domain=DOMAIN)]
    feeds = {"x": f32([2, 1]), "square": np.array(True), "at": np.array(1)}
    options = quiet_options(2)
    options.execution_mode, options.inter_op_num_threads = onnxruntime.ExecutionMode.ORT_PARALLEL, 2
    model = model_of(nodes, feeds, ["a", "b"], {"times": 2, "two": f32(2), "three": f32(3)})
    session = InferenceSession(model, options, **keywords)
    assert len(session.custom_nodes()) == 3
    with pytest.raises(Exception, match="index 5"):
        session.run(None, feeds | {"at": np.array(5)})
    for square, expected in [(True, 16), (False, 512)]:
        assert [result.tolist() for result in session.run(None, feeds | {"square": np.array(square)})] == [
            [expected, 1],
            1,
        ]


@pytest.mark.sweep
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_multiprocessing(tmp_path, method):
    onnx.save(node_model(f"{DOMAIN}::PowFusion", [f32([1]), f32(1)])[0], tmp_path / "model.onnx")
    (tmp_path / "main.py").write_text(
        """
import multiprocessing, sys, numpy as np, ort_lite
inherited = ort_lite.InferenceSession("model.onnx", threads=1)

def work(kernels):
    feeds = {"x0": np.full(200_000, 3, "f"), "x1": np.array(2, "f")}
    own = ort_lite.InferenceSession("model.onnx", threads=2, kernels=kernels)
    return [float(session.run(None, feeds)[0][-1]) for session in (inherited, own)]

if __name__ == "__main__":
    with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
        print(pool.map(work, ["compiled", "numpy"]))
"""
    )
    assert python("main.py", method, cwd=tmp_path).stdout == "[[9.0, 9.0], [9.0, 9.0]]\n"


@pytest.mark.parametrize("path", ["compiled", "numpy", EXTENSIONS])
def test_the_interpreter_exits_with_runs_in_flight(path):
    result = python(
        """
        import sys, threading, time
        from authoring import session_for
        from ort_lite import ops
        from support import normal

        path, started = sys.argv[1], threading.Barrier(5)
        operator, keywords = ops.log_softmax, {"host" if path == "extensions" else "kernels": path}
        session, feeds = session_for(operator, normal(100, 1000), threads=2, **keywords)
        session.run_async(None, feeds, lambda *report: None, None)

        def keep_running(opens):
            started.wait()
            while True:
                (session_for(operator, normal(1, 1), **keywords)[0] if opens else session).run(None, feeds)

        for opens in (False, False, False, True):
            threading.Thread(target=keep_running, args=[opens], daemon=True).start()
        started.wait()
        time.sleep(0.3)
        """,
        path,
        timeout=60,
    )
    assert result.stderr == ""


@pytest.mark.sweep
@HOSTS
@pytest.mark.parametrize(
    ("pauses", "printed"),
    [(30, "body\nbody\n"), pytest.param(10**9, "", marks=[pytest.mark.slow, pytest.mark.sweep])],
    ids=["short", "endless"],
)
def test_the_interpreter_exits_while_the_first_of_two_bodies_runs(host, pauses, printed):
    result = python(
        """
        import sys, threading, time, numpy as np
        from authoring import unary
        from ort_lite import InferenceSession, graphs

        entered = threading.Event()

        @unary
        def slow(x):
            entered.set()
            for _ in range(int(sys.argv[2])):
                time.sleep(0.01)
            print("body")
            return x

        graph = graphs.Graph()
        graph.output("y", graph.call(slow, graph.call(slow, graph.input("x", np.float32, [1]))))
        session = InferenceSession(graph.model(), host=sys.argv[1])
        threading.Thread(target=session.run, args=[None, {"x": np.ones(1, "f")}], daemon=True).start()
        entered.wait()
        """,
        host,
        pauses,
        timeout=60,
    )
    assert (result.stdout, result.stderr) == (printed, "")


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("host", "printed"),
    [("bridge", "[array([2.]"), pytest.param("extensions", "the interpreter is exiting", marks=pytest.mark.sweep)],
)
def test_a_run_from_an_exit_handler(host, printed):
    result = python(
        """
        import atexit, sys

        @atexit.register
        def last_run():
            try:
                print(session.run(None, feeds))
            except RuntimeError as error:
                print(error)

        import numpy as np
        from authoring import session_for, unary
        session, feeds = session_for(unary(lambda x: x + 1), np.ones(1, "f"), host=sys.argv[1])
        """,
        host,
    )
    assert result.stdout.startswith(printed)


def test_an_exit_handler_may_wait_for_a_worker_that_runs_sessions():
    result = python(
        """
        import atexit, queue, threading, time
        jobs = queue.Queue()
        atexit.register(jobs.join)

        from authoring import session_for, unary
        from support import f32
        session, feeds = session_for(unary(abs), f32(-1))

        def work():
            while jobs.get():
                time.sleep(0.05)
                print(session.run(None, feeds)[0], flush=True)
                jobs.task_done()

        threading.Thread(target=work, daemon=True).start()
        for _ in range(3):
            jobs.put(True)
        """,
        timeout=120,
    )
    assert result.stdout == "1.0\n" * 3


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("path", ["compiled", "extensions"])
def test_the_interpreter_exits_during_a_loop_that_would_not_end(path):
    python(
        """
        import sys, threading, time, numpy as np
        from onnx.helper import make_graph, make_node as node
        from ort_lite import InferenceSession
        from support import DOMAIN, declared, model_of, normal, quiet_options

        steps = [node("LogSoftmax", ["old"], ["new"], domain=DOMAIN), node("Identity", ["go"], ["still"])]
        ins = [declared("i", np.int64, []), declared("go", bool, []), declared("old", np.float32, [100, 1000])]
        body = make_graph(steps, "body", ins, [declared("still", bool, []), declared("new", np.float32, None)])
        feeds = {"x": normal(100, 1000)}
        model = model_of([node("Loop", ["trips", "", "x"], ["y"], body=body)], feeds, ["y"], {"trips": 10**12})
        keywords = {"host" if sys.argv[1] == "extensions" else "kernels": sys.argv[1]}
        session = InferenceSession(model, quiet_options(2), **keywords)
        threading.Thread(target=session.run, args=[None, feeds], daemon=True).start()
        time.sleep(0.2)
        """,
        path,
        timeout=120,
    )


@HOSTS
def test_what_a_signal_handler_raises_in_a_body_reaches_the_caller_as_it_is(host):
    result = python(
        """
        import signal, sys
        from authoring import run, unary
        from support import f32
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        try:
            run(unary(lambda x: signal.raise_signal(signal.SIGTERM)), f32(1), host=sys.argv[1])
        except Exception:
            pass
        """,
        host,
        check=False,
    )
    assert result.returncode == 7


def test_a_frame_that_a_sampler_holds_for_a_moment_is_not_a_kept_input():
    frames = []

    def body(x):
        frames.append(sys._getframe())
        threading.Timer(0.001, frames.clear).start()
        return x + 1

    assert run(unary(body), f32(1)) == 2
