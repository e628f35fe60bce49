"""How a step runs: the driver, and the rules, whose step decodes, updates and encodes in one pass over memory."""
