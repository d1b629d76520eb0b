"""The error behind mmaemu's one rule: a call returns the named hardware's bits, or raises."""


class NotReproducibleError(ValueError):
    """The named hardware's bits for this call are not known. The message names the cause and the way out."""
