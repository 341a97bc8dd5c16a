# The multi-token prediction head: the model's own, or that of spec.source.
name: mtp
