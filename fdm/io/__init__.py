"""Files and arrays in memory to labelled arrays, and ensembles to files."""
