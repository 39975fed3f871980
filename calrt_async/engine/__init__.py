"""Once for a request: finds the plan of a compiled model, and runs it."""
