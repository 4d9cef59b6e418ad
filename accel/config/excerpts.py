"""Keys, values and other libraries' errors, cut to a length that suits a message."""

import reprlib


class _Repr(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 3, 60, 60

    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to print more than 4300 digits.
        return super().repr_int(x, level) if x.bit_length() < 2000 else "<a huge number>"


def brief(value: object) -> str:
    """A value's repr, on one short line."""
    return shorten(_Repr().repr(value), 80)


def shorten(text: object, width: int = 60) -> str:
    """Text on one line, without its middle if it is longer than `width`. Anything else is shown by its repr."""
    if not isinstance(text, str):
        return brief(text)
    if len(text) > width:
        text = f"{text[: width // 2]}...{text[-width // 2 :]}"
    return " ".join(text.splitlines())


def first_line(error: BaseException) -> str:
    """What an error says first, or else its class."""
    return shorten(str(error).partition("\n")[0], 240) or type(error).__name__
