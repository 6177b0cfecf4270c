"""Chooses a model's MXFP4 weights from sample inputs. `model.py` is the way in."""
