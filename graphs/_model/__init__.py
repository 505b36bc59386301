"""Reading and writing a model, and what is known about its nodes and values."""
