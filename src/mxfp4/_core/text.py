"""Makes text from other people's files fit to print."""


def printable(text: object) -> str:
    """With line breaks and terminal escapes spelt out."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(text))


def one_line(text: str, longest: int = 600) -> str:
    """Printable, and without its middle if it is too long."""
    if len(text) > longest:
        text = f"{text[: longest // 2]} ... {text[-longest // 2 :]}"
    return printable(" ".join(text.split()))
