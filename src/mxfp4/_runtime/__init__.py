"""The only code that knows compilers, the kernel cache and the drivers."""
