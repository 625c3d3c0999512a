"""The forced VP-SPDE in plain torch. docs/method.md has the notation."""
