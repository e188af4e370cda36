"""How large a batch a device has memory for."""

_FIRST_PATIENCE = 16
_MAX_PATIENCE = 256


class MemoryLimit:
    """A limit on size that halves when memory runs out, and doubles again after batches fit."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self.size = max_size
        self._safe = max_size
        """The limit before the trouble that is being split up now."""
        self._patience = _FIRST_PATIENCE
        self._fitted = 0
        self._probing = False

    def begin(self) -> None:
        """A new batch has arrived."""
        self._safe = self.size

    def fitted(self) -> None:
        self._fitted += 1
        if self._fitted >= self._patience and self.size < self._max_size:
            if self._probing:
                self._patience = _FIRST_PATIENCE
            self.size = min(2 * self.size, self._max_size)
            self._fitted, self._probing = 0, True

    def ran_out(self, size: int) -> None:
        """Several tasks, whose sizes add up to `size`, did not fit together."""
        if self._probing:
            self._patience = min(2 * self._patience, _MAX_PATIENCE)
        self.size = max(1, size // 2)
        self._fitted, self._probing = 0, False

    def blame_one(self) -> None:
        """One task did not fit even alone, so the size of its batch was not the cause."""
        self.size = self._safe
