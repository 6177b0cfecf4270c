"""`mxfp4 convert`: rewrites a float checkpoint as a packed one."""
