"""Running a model over inputs of any length."""
