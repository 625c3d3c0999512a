"""Numbers in; figures and the report out."""
