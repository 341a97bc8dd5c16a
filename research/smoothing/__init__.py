"""A calibrated cache format's arrays: the statistics of a model, their file, and the maps that are fitted to them."""

from research.smoothing.fit import calibrate, smoothing_bytes

__all__ = ["calibrate", "smoothing_bytes"]
