"""Writing a metric so that its digits show, whatever its scale."""

_PLAIN = (0.01, 1e7)


def metric_text(value: float | None, decimals: int = 4, sign: str = "", like: float | None = None) -> str:
    """A metric with so many `decimals` or, if it is very small or large, with as many significant digits.

    A difference is written in the way of the metric that it is `like`. A `sign` of "+" marks positive values too.
    """
    if value is None:
        return "undefined"
    size = abs(value if like is None else like)
    is_plain = size == 0 or _PLAIN[0] <= size < _PLAIN[1]
    return format(value, f"{sign}.{decimals}{'f' if is_plain else 'g'}")
