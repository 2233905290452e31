"""What an analysis has to say beside its numbers."""


class Notes:
    def __init__(self) -> None:
        self._is_warning: dict[str, bool] = {}
        self.assumptions: list[str] = []
        # For each strategy and visit: the people who come on it, and those who follow it there.
        self.followers: dict[tuple[str, float], list[int]] = {}

    def add(self, *texts: str) -> None:
        for text in texts:
            self._is_warning.setdefault(text, False)

    def warn(self, text: str) -> None:
        self._is_warning[text] = True

    @property
    def warnings(self) -> list[str]:
        return [text for text, is_warning in self._is_warning.items() if is_warning]

    def all(self) -> list[str]:
        """Warnings first."""
        return sorted(self._is_warning, key=lambda text: not self._is_warning[text])
