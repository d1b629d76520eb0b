"""How much memory a call allocates through Python and NumPy."""

import tracemalloc


def peak_bytes(function, *arguments):
    """The call's result, and the most that it held at once."""
    tracemalloc.start()
    try:
        return function(*arguments), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
