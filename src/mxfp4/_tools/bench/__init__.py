"""`mxfp4 bench`: checks and times our product beside its peers."""
