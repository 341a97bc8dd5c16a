"""Other libraries' kernels, timed as ours are: `python -m research.measure.peers --help`.

They run in processes of their own, on the PyTorch, FlashInfer and fla-core of the GPU host. None is a dependency.
"""
