"""How an operator's commands reach a pipeline: it reads them at each poll, and between its steps."""

from collections.abc import Sequence

from .pauses import Pauses
from .state import Request

_NO_PAUSES = Pauses()


class Commands:
    """What an operator wants, which another thread may change at any time. This base class wants nothing.

    Reading takes nothing away, so a pipeline that starts again from the checkpoint misses no command.
    """

    @property
    def pauses(self) -> Pauses:
        """What is to be set aside. `State.pauses` is what holds."""
        return _NO_PAUSES

    def requests(self) -> Sequence[Request]:
        """For resnapshots and repairs. The checkpoint says which of them have been taken."""
        return ()
