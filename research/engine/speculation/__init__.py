"""Speculative decoding: rounds that draft, verify, accept and roll back on the device."""
