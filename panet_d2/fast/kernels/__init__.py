"""Triton kernels as ``torch.library`` operators. Each gives way to the plain path if it must."""
