"""What `import fdm` offers and the commands call, in one module each to keep imports short."""
