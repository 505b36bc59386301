"""The algorithms for matrix products, convolutions and pools. ``layer`` has what they are all given."""
