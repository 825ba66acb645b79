"""Trained models that apps ship, none of which was built to be quantized."""
