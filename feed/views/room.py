"""Bounds the memory of work whose size is not known beforehand, such as a batch of documents."""


class NoRoom(Exception):
    """The work must be done again in a way that holds less, as with fewer roots."""


class Room:
    def __init__(self, size: int) -> None:
        self.size, self.used = size, 0

    def check(self, size: int) -> None:
        """For bytes that are held for a while."""
        if self.used + size > self.size:
            raise NoRoom

    def use(self, size: int) -> None:
        """For bytes that are kept."""
        self.check(size)
        self.used += size
