"""Compilers, the kernel cache and the drivers; programs, and the launcher that runs them."""
