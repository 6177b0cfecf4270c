"""The public operations: their checks, their dispatch and their torch operators."""
