"""Machine code: optimizing, caching and loading it."""
