"""Making nodes: for a new model, and for the standard forms that a model carries."""
