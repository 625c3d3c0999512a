"""What happens beside the training steps: previews, progress and saving."""
