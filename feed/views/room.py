"""Bounds the memory of a batch of documents, whose size cannot be known before their neighbours are found."""


class NoRoom(Exception):
    """The batch must be built again with fewer roots."""


class Room:
    def __init__(self, size: int) -> None:
        self.size, self.used = size, 0

    def check(self, size: int) -> None:
        """For bytes that are held for a while."""
        if self.used + size > self.size:
            raise NoRoom

    def use(self, size: int) -> None:
        """For bytes that become part of the documents."""
        self.check(size)
        self.used += size
