"""How long a step, a layer and a whole model take."""
