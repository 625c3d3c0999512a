"""The start, Langevin and the integrators: functions of a steering, clocks and noise."""
