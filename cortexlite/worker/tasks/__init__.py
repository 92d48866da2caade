"""One runner for each kind of model: it turns jobs into work for the engine."""
