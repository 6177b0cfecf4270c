"""Tells a caller who left the activation mode alone what the default costs."""

import logging
from typing import cast

from mxfp4._core.format import Activations


class _Unchosen(str):
    """Equal to the mode that it stands for, so signatures show an ordinary default."""


DEFAULT_ACTIVATIONS = cast(Activations, _Unchosen("mxfp4"))


def plain(activations: Activations) -> Activations:
    """As an ordinary string, which is what layers and pickles must hold."""
    return "mxfp4" if isinstance(activations, _Unchosen) else activations


def advise(activations: Activations, spelling: str = 'activations="{}"') -> str:
    """Logs and returns the advice, or returns "" if the caller chose a mode."""
    if not isinstance(activations, _Unchosen):
        return ""
    advice = (
        "mxfp4 quantises activations too by default (W4A4), which can spoil a model's answers. "
        f"Pass {spelling.format('unquantized')} or {spelling.format('fp8')} for the same size and "
        f"better accuracy, or {spelling.format('mxfp4')} to keep W4A4 without this note."
    )
    logging.getLogger("mxfp4").warning(advice)
    return advice
