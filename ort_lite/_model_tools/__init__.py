"""``inspect``: what a model needs, and what of that is missing."""
