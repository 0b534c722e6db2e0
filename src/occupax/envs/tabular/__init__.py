"""Known models: `TabularMDP` and its constructors."""
