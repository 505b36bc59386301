"""Rewrites that turn one model into another with the same results."""
