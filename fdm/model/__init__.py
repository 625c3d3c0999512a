"""A trained model: its settings, its units, its statistics and its file."""
