"""Using a trained model. None of this needs Ray."""
