"""Sanitizers do not see compiled kernels, so their tensors lie against pages that cannot be read."""

import pytest

from support import ROOT, python


@pytest.mark.slow
@pytest.mark.parametrize("name", ["log_softmax", "gather", "unstack", "pow_fusion", "roi_pooling"])
def test_no_kernel_touches_memory_beside_its_tensors(name):
    assert int(python(str(ROOT / "tests/guard_pages.py"), name).stdout) > 1500
