"""Compiling in other processes."""

import os
import sys
import threading
from pathlib import Path

import pytest

from ort_lite._compiler.machine import optimizer, workers
from ort_lite._compiler.vectors.target import native_target


def kernel_ir(result):
    target = native_target()
    text = f"define i32 @ort_lite_kernel() {{ ret i32 {result} }} ; {'long ' * 100_000}"
    return optimizer.KernelIR((text,), optimizer.Processor(target.triple, target.cpu, target.features))


def children():
    return set(Path(f"/proc/self/task/{threading.get_native_id()}/children").read_text().split())


@pytest.fixture(autouse=True)
def two_cores_and_no_process_left(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 1})
    before = children()
    yield
    assert children() == before


def test_workers_give_the_same_machine_code_and_leave_out_what_fails():
    kernels = {str(result): kernel_ir(result) for result in (1, 2, "nonsense", 3, 4, 5, 6)}
    found = {key: (symbol, code) for key, symbol, code in workers.compiled(kernels.items(), len(kernels))}
    del kernels["nonsense"]
    assert found == {key: (kernel.symbol, optimizer.compile_object(kernel)) for key, kernel in kernels.items()}


def test_a_worker_of_another_version_is_not_believed(monkeypatch):
    monkeypatch.setattr(optimizer, "_OWN_VERSION", b"as it was before an upgrade")
    assert not list(workers.compiled([(str(result), kernel_ir(result)) for result in range(6)], 6))


@pytest.mark.parametrize(("name", "starts"), [("python", True), ("server", False), ("python-that-is-gone", False)])
def test_only_python_is_started_and_it_may_fail(tmp_path, monkeypatch, name, starts):
    for script in (tmp_path / "python", tmp_path / "server"):
        script.write_text(f"#!/bin/sh\n: > {tmp_path}/started\necho nonsense\n")
        script.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(tmp_path / name))
    assert not list(workers.compiled([(str(result), kernel_ir(result)) for result in range(6)], 6))
    assert (tmp_path / "started").exists() == starts


def test_an_interruption_ends_the_workers():
    def interrupted():
        yield "1", kernel_ir(1)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(workers.compiled(interrupted(), 6))
