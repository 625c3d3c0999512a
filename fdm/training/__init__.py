"""The LightningModule, its optimiser, and the callbacks of a run."""
