"""Finds the matrix products, convolutions and pools of a program, and chooses an algorithm for each."""
