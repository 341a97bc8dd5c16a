"""Measurements: time, bytes against the roofline, and quality."""
