"""The keyboard, pointer and serial input of a VM that boots a disk, the same with and without a node."""

import abc
import numbers
from collections.abc import Sequence

from dsec.errors import InvalidSpec
from dsec.wire import screen
from dsec.wire.screen import Button, checked


def _pixel(value: object) -> object:
    """Points are often scaled from a smaller picture, or come from numpy."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return value  # for the model to refuse
    try:
        return round(float(value))
    except (ValueError, OverflowError):
        raise InvalidSpec(f"{value!r:.40} is not a place on the screen") from None


class Controls(abc.ABC):
    """A point is in pixels from the top left of a screenshot. `hold` is keys to keep down, such as "shift"."""

    @abc.abstractmethod
    async def _give_input(self, request: screen.Input) -> None: ...

    async def type_text(self, text: str) -> None:
        """Types on a US keyboard. A newline is Enter."""
        await self._give_input(checked(screen.TypeText, text=text))

    async def press(self, *keys: str) -> None:
        """Presses each in turn: a key such as "enter", or a chord such as "ctrl+shift+t"."""
        await self._give_input(checked(screen.Press, keys=keys))

    async def move(self, x: float, y: float) -> None:
        await self._give_input(checked(screen.Move, x=_pixel(x), y=_pixel(y)))

    async def click(
        self, x: float, y: float, *, button: Button = "left", count: int = 1, hold: str = ""
    ) -> None:
        request = checked(screen.Click, x=_pixel(x), y=_pixel(y), button=button, count=count, hold=hold)
        await self._give_input(request)

    async def drag(self, *path: Sequence[float], button: Button = "left", hold: str = "") -> None:
        """Presses the button at the first point, goes through the others, and lets go at the last."""
        try:
            points = [(_pixel(x), _pixel(y)) for x, y in path]
        except (TypeError, ValueError):
            raise InvalidSpec("path: give points, as in drag((10, 10), (200, 80))") from None
        await self._give_input(checked(screen.Drag, path=points, button=button, hold=hold))

    async def scroll(self, x: float, y: float, *, down: int = 0, right: int = 0, hold: str = "") -> None:
        """Turns the wheel at a point, by notches. Negative ones go up and left."""
        request = checked(screen.Scroll, x=_pixel(x), y=_pixel(y), down=down, right=right, hold=hold)
        await self._give_input(request)

    async def write_console(self, data: str | bytes) -> None:
        """Sends to the first serial port."""
        raw = data.encode(errors="surrogateescape") if isinstance(data, str) else data
        await self._give_input(checked(screen.WriteConsole, data=raw))
