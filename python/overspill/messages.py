"""Other libraries' errors, in our own messages."""


def first_line(error: BaseException) -> str:
    """Libraries follow the cause with advice that is meant for programmers."""
    return str(error).strip().partition("\n")[0].rstrip(". ") or type(error).__name__
