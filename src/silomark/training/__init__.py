"""The one training loop, and what is measured on a trained model."""
