"""The stored forms of a model: a run's description and its checkpoints."""
