"""The options of `transcribe`."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from headrace.errors import InputError
from headrace.options.common import ModelArgument, Out, Seed
from headrace.options.declaring import Option, Parsed, PathLike, choice, option, switch
from headrace.options.inference import Engine
from headrace.options.values import as_number, as_paths, as_word

USUAL_FILES = 16  # That are under way at once.
# What each holds: its decoder, the samples read ahead, and a window's copies.
FILE_BYTES = 12 * 2**20


class Hearing(Seed):
    """How one file is transcribed."""

    language: Option[str | None] = option(
        None, as_word, "CODE", "what is spoken, such as en or german (default: detected)"
    )
    task: Option[str | None] = choice(
        ["transcribe", "translate"], "write it as it is spoken, or in English", has_default=False
    )
    prompt: Option[str | None] = option(
        None, as_word, "TEXT", "what came before, as a guide to names and spelling"
    )
    temperature: Option[float] = option(0, as_number(float, 0, 1), "T", "of the first attempt")
    no_fallback: Option[bool] = switch("keep the first attempt, even if it repeats or is unsure")
    no_timestamps: Option[bool] = switch("ask for the text alone, in a segment for each 30 s")
    split: Option[bool] = switch("cut long audio at pauses, and transcribe the pieces at once")


class AudioArgument(ModelArgument, kw_only=False):
    audio: Parsed[PathLike | Sequence[PathLike] | None, list[Path] | None] = option(
        None, as_paths, "AUDIO", "WAV, FLAC, MP3, Ogg, M4A or WebM files", repeats=True
    )


class TranscribeOptions(Hearing, Out, Engine, AudioArgument, command="transcribe"):
    helps: ClassVar[dict[str, str]] = {"out": "a folder that gets a file for each AUDIO"}

    format: Option[str] = choice(["text", "json", "srt", "vtt"], "of what is printed or written")

    def check(self) -> None:
        if self.json and self.format in ("srt", "vtt") and not self.out:
            raise InputError(f"with --json, --format {self.format} needs --out")
        if len(self.audio or ()) > 1 and self.format in ("srt", "vtt") and not self.out:
            raise InputError(f"--format {self.format} needs --out for several files")
