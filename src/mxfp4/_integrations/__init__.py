"""Code that knows other libraries' models."""
