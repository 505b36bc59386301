"""Opens a model: the steps that adapt it, and the remedies for one that the runtime refuses."""
