"""`WatchedByUse`, which is here so that a class can extend it without importing torch."""


class WatchedByUse:
    """Of these objects' attributes, a recorded function depends only on those that it has used.

    The others, such as counters, may change without making a `Program` drop its record.
    """

    __slots__ = ()
