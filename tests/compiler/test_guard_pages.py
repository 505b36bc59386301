"""Sanitizers do not see compiled kernels, so their tensors lie against pages that cannot be read."""

import pytest
from generated_bodies import FIRST_SPECTRAL_SEED

from ort_lite import ops
from support import IS_SOAK, ROOT, python


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("name", ops.__all__)
def test_no_kernel_touches_memory_beside_its_tensors(name):
    assert int(python(str(ROOT / "tests/helpers/guard_pages.py"), name).stdout) > 1000, (
        "guard_pages.py needs cases of it"
    )


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(("first", "few"), [(6000, 10), (FIRST_SPECTRAL_SEED, 2)])
def test_nor_does_the_kernel_of_a_random_body(first, few):
    count = 400 if IS_SOAK else few
    runs = python(str(ROOT / "tests/helpers/guard_pages.py"), "generated", first, first + count, timeout=3000).stdout
    assert int(runs) >= 2 * count


@pytest.mark.slow
@pytest.mark.sweep
def test_nor_does_that_of_a_random_body_with_loops():
    count = 200 if IS_SOAK else 2
    runs = python(str(ROOT / "tests/helpers/guard_pages.py"), "control flow", 1000, 1000 + count, timeout=3000).stdout
    assert int(runs) >= 3 * count


@pytest.mark.slow
@pytest.mark.sweep
def test_nor_does_that_of_a_convolution_or_a_pool():
    count = 210 if IS_SOAK else 7
    runs = python(str(ROOT / "tests/helpers/guard_pages.py"), "layers", 14, 14 + count, timeout=3000).stdout
    assert int(runs) >= 2 * count


@pytest.mark.slow
@pytest.mark.sweep
def test_nor_does_that_of_a_product_with_narrow_weights():
    count = 120 if IS_SOAK else 2
    assert int(python(str(ROOT / "tests/helpers/guard_pages.py"), "narrow", 0, count, timeout=3000).stdout) == 6 * count
