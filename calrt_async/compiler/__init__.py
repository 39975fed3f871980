"""Once for a model: rewrites its graph, cuts it into stages, and packs its weights."""
