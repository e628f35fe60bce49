"""What will fit: a model on the meta device, the trace of its step, and the rows of the plan."""
