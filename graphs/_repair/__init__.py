"""Why the runtime refuses a model, and what can be done about it."""
