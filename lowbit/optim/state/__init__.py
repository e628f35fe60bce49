"""What state an optimizer keeps, how it is held, and how it is loaded."""
