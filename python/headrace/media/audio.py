"""From an audio file to samples: float32, mono, 16 kHz. FFmpeg decodes and resamples."""

import io
import itertools
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeAlias

from headrace.errors import InputError
from headrace.files import open_bytes
from headrace.media.files import MediaFile, needs_extra

if TYPE_CHECKING:
    import numpy as np

Samples: TypeAlias = "np.ndarray[Any, np.dtype[np.float32]]"

SAMPLE_RATE = 16000
_RATES = range(1000, 768_001)
_MAX_CHANNELS = 64
_PCM = "u8 s16le s16be s24le s24be s32le s32be f32le f32be f64le f64be alaw mulaw"
_CODECS = "flac mp2 mp2float mp3 mp3float vorbis opus libopus aac alac adpcm_ms adpcm_ima_wav"
# No playlist, no reference to another file, and no decoder of pictures, whatever the file holds.
_ALLOWED = {
    "format_whitelist": "wav,flac,mp3,ogg,mov,matroska",
    "codec_whitelist": ",".join([*_CODECS.split(), *(f"pcm_{kind}" for kind in _PCM.split())]),
    "protocol_whitelist": "none",
}
# By which a header's length may be off, for the padding of a codec.
_SLACK_SECONDS = 0.5


def _check_length(seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds:
        raise InputError(f"it is longer than the limit of {max_seconds:,g} seconds")


def _check_wav(source: BinaryIO) -> None:
    """FFmpeg takes what there is. A file that was written to a pipe states a huge size, or none."""
    if source.seekable():
        head, size = source.read(8), source.seek(0, io.SEEK_END)
        source.seek(0)
        if head[:4] == b"RIFF" and size < int.from_bytes(head[4:], "little") < 0x7FFF0000:
            raise InputError("it is cut off")


def _frames(container: Any, stream: Any) -> Iterator[Any]:
    """MP3 files that were joined have tags between their frames."""
    is_mp3 = container.format.name == "mp3"
    for packet in container.demux(stream):
        if not (is_mp3 and bytes(packet).startswith((b"ID3", b"TAG", b"APETAGEX", b"LYRICS"))):
            yield from packet.decode()


def _resampled(av: Any, frames: Iterator[Any]) -> Iterator[Any]:
    """The rate and the channels may change within a file."""
    kinds = itertools.groupby(
        frames, lambda f: (f.sample_rate, f.layout.nb_channels, f.format.name)
    )
    for (rate, channels, _), run in kinds:
        if rate not in _RATES or channels > _MAX_CHANNELS:
            limits = f"{_RATES[0]:,} to {_RATES[-1]:,} Hz and {_MAX_CHANNELS} channels"
            raise InputError(f"it has {rate:,} Hz and {channels} channels; the limits are {limits}")
        resampler = av.AudioResampler("flt", rate=SAMPLE_RATE, frame_size=SAMPLE_RATE)
        for frame in itertools.chain(run, [None]):
            yield from resampler.resample(frame)


def _decode(av: Any, container: Any, max_seconds: float) -> Iterator[Samples]:
    import numpy as np

    if not container.streams.audio:
        raise InputError("it has no sound")
    stream, count = container.streams.audio[0], 0
    if stream.codec_context is None:
        raise InputError("its codec is not supported")
    if stream.codec_context.name not in _ALLOWED["codec_whitelist"].split(","):
        raise InputError(f"its codec, {stream.codec_context.name}, is not supported")
    stated = float((stream.duration or 0) * stream.time_base)
    _check_length(
        (stated or (container.duration or 0) / av.time_base) - _SLACK_SECONDS, max_seconds
    )
    for frame in _resampled(av, _frames(container, stream)):
        _check_length((count := count + frame.samples) / SAMPLE_RATE, max_seconds)
        # FFmpeg's own mix would be louder than the channels are.
        with np.errstate(all="ignore"):
            samples = frame.to_ndarray().reshape(frame.samples, -1).mean(1)
        if not np.isfinite(samples).all():
            raise InputError("it has samples that are not finite")
        yield samples
    if not count:
        raise InputError("it has no sound")
    # An MP3's header gives its length with its delay. Other lengths may be guesses, or have gaps.
    is_exact = {"flac": True, "mp3": stream.start_time}.get(container.format.name)
    if is_exact and count / SAMPLE_RATE < stated - _SLACK_SECONDS:
        raise InputError(f"it is cut off after {count / SAMPLE_RATE:.1f} of {stated:.1f} seconds")


def stream_audio(file: MediaFile, max_seconds: float) -> Generator[Samples, None, None]:
    """In pieces of about a second, so that memory does not grow with the file's length."""
    with needs_extra("audio"):
        import av
    content, container = file.content, None
    with open_bytes(content) if isinstance(content, Path) else io.BytesIO(content) as source:
        try:
            _check_wav(source)
            with av.open(source, "r", container_options=_ALLOWED) as container:
                yield from _decode(av, container, max_seconds)
        except InputError as error:
            raise InputError(f"{file.name}: {error}") from None
        except (av.FFmpegError, ValueError, OSError) as error:
            cause = f"the audio is damaged: {getattr(error, 'strerror', None) or error}"
            if container is None:
                cause = "not a whole WAV, FLAC, MP3, Ogg, M4A or WebM file"
            raise InputError(f"{file.name}: {cause}") from None


def read_audio(file: MediaFile, max_seconds: float) -> Samples:
    import numpy as np

    return np.concatenate(list(stream_audio(file, max_seconds)))
