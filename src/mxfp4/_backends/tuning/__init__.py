"""Plans that `mxfp4 tune` has measured: their file, and their use in dispatch."""
