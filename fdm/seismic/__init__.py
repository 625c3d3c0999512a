"""Training pairs for seismic imaging, simulated with the wave equation."""
