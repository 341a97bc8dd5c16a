"""Other libraries' attention kernels, timed as ours are: `python -m research.measure.peers --help`.

They run in processes of their own, on the PyTorch and FlashInfer of the GPU host. Neither is a dependency.
"""
