"""Turns the engine's "text so far" into deltas that add up to a row's final text."""

from collections.abc import Callable

from vlmbatch.api.records import Delta, Result


class Transcript:
    """The text that has been sent for one row."""

    def __init__(self, index: int, id: str, send: Callable[[Delta], None]) -> None:
        self._index, self._id, self._send = index, id, send
        self._sent: dict[int, str] = {}

    def hear(self, part: int, text: str) -> None:
        # After a failed step, the engine writes its rows again from the start, and mostly the same.
        if not self._sent.get(part, "").startswith(text):
            self._change(part, text)

    def finish(self, result: Result) -> None:
        for part, text in enumerate(_texts_of(result)):
            if text != self._sent.get(part, ""):
                self._change(part, text)
        end = len(self._sent.get(0, ""))
        self._send(Delta(index=self._index, id=self._id, part=0, offset=end, text="", result=result))
        self._sent = {}  # for the video's next stretch

    def _change(self, part: int, text: str) -> None:
        sent = self._sent.get(part, "")
        kept = min(len(sent), len(text))
        while not text.startswith(sent[:kept]):
            kept -= 1
        self._sent[part] = text
        self._send(Delta(index=self._index, id=self._id, part=part, offset=kept, text=text[kept:]))


def _texts_of(result: Result) -> list[str]:
    if result.answers is not None:
        return [one.answer or "" for one in result.answers]
    text = result.raw if result.caption is None else result.caption
    return [] if text is None else [text]
