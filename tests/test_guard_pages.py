"""Sanitizers do not see compiled kernels, so their tensors lie against pages that cannot be read."""

import pytest

from ort_lite import ops
from support import ROOT, python


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("name", ops.__all__)
def test_no_kernel_touches_memory_beside_its_tensors(name):
    assert int(python(str(ROOT / "tests/guard_pages.py"), name).stdout) > 1000, "guard_pages.py needs cases of it"
