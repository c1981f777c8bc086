"""The Triton and Gluon kernels, and their launchers."""
