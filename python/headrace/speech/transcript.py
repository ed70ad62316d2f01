"""What was said and when, in each of the formats."""

import html
import json
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(slots=True)
class Segment:
    """As OpenAI's API has it. The last four are those of its whole window."""

    seek: int  # Where that window starts, in hundredths of a second.
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


def _clock(seconds: float, point: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}".replace(".", point)


@dataclass
class Transcript:
    language: str  # Its code.
    duration: float
    segments: list[Segment]

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()

    def fields(self) -> dict[str, Any]:
        segments = [{"id": at} | asdict(segment) for at, segment in enumerate(self.segments)]
        return {"text": self.text} | vars(self) | {"segments": segments}

    def written_as(self, form: str) -> str:
        """text, json, srt or vtt"""
        if form in ("text", "json"):
            return (self.text if form == "text" else json.dumps(self.fields())) + "\n"
        cues = ["WEBVTT\n\n"] if form == "vtt" else []
        for number, segment in enumerate(self.segments, 1):
            # An empty line would end the cue, and an arrow start another.
            text = " ".join(segment.text.split())
            head, point, text = f"{number}\n", ",", text.replace("-->", "->")
            if form == "vtt":
                head, point, text = "", ".", html.escape(text, quote=False)
            times = " --> ".join(_clock(time, point) for time in (segment.start, segment.end))
            cues.append(f"{head}{times}\n{text}\n\n")
        return "".join(cues)
