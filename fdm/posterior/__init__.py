"""Posteriors of linear measurements by tilted transport (Bruna and Han)."""
