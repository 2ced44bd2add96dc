"""Draft-length policies, and the step shapes and statistics that they use. Imports no torch."""
