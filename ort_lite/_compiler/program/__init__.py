"""The array program: an immutable graph of a few kinds of step, whose sizes may stay open."""
