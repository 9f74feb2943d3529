"""Answering live requests with a trained model: the application behind `rayrec serve`."""
