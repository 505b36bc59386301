"""The benchmarks. Run ``python -m benchmarks --help`` in the checkout, with nothing else running."""
