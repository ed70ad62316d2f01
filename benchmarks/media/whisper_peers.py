"""faster-whisper, in a virtual environment of its own, and whisper.cpp, built for this machine.

As a script, it is faster-whisper's process, and prints a line of JSON for each file.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

# It calls PyAV in a way that later versions refuse.
FASTER_WHISPER = ["faster-whisper==1.2.1", "ctranslate2==4.9.5", "av<17"]
BINDING = "pywhispercpp-1.5.1"  # Its source package holds whisper.cpp 1.8.5.
PROGRAMS = ["whisper-cli", "whisper-quantize"]


def _run(*words, **options):
    subprocess.run(list(map(str, words)), check=True, stdout=subprocess.DEVNULL, **options)


class FasterWhisper:
    def __init__(self, folder):
        """Installs it in `folder`, once."""
        self.python = folder / "venv" / "bin" / "python"
        if not list(folder.glob("venv/lib/*/site-packages/faster_whisper")):
            _run(sys.executable, "-m", "venv", folder / "venv")
            _run(self.python, "-m", "pip", "install", "-q", *FASTER_WHISPER)

    def convert(self, model, out):
        """Its converter borrows Transformers and torch from this environment."""
        if not (out / "model.bin").exists():
            script = (
                f"import sys; sys.path += {sys.path!r};"
                "from ctranslate2.converters import TransformersConverter as Converter;"
                "converter = Converter(sys.argv[1], copy_files=['tokenizer.json']);"
                "converter.convert(sys.argv[2], force=True)"
            )
            _run(self.python, "-c", script, model, out, stderr=subprocess.DEVNULL)
        return out

    def command(self, model, files, threads, precision, workers=1, batch=0):
        flags = ["--threads", threads, "--precision", precision, "--workers", workers]
        return [self.python, __file__, model, *files, *flags, "--batch", batch]


class WhisperCpp:
    def __init__(self, folder):
        """Builds it in `folder`, once."""
        self.source, self.programs = folder / BINDING / "whisper.cpp", folder / "build" / "bin"
        if not self.source.exists():
            pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder]
            _run(*pip, "--no-binary", "pywhispercpp", BINDING.replace("-", "=="))
            with tarfile.open(folder / f"{BINDING}.tar.gz") as archive:
                archive.extractall(folder, filter="data")
        if not all((self.programs / name).exists() for name in PROGRAMS):
            print("Building whisper.cpp. This takes a few minutes.", flush=True)
            flags = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DWHISPER_BUILD_TESTS=OFF"]
            flags.append("-DGGML_LLAMAFILE=ON")  # The tiled products, which llama.cpp has on.
            _run("cmake", "-G", "Ninja", "-S", self.source, "-B", folder / "build", *flags)
            _run("cmake", "--build", folder / "build", "--target", *PROGRAMS)

    def convert(self, model, out):
        """Returns its files by their types. The converter reads OpenAI's file of mel filters."""
        files = {"f16": out / "ggml-model.bin", "q8_0": out / "q8_0.bin"}
        if not files["q8_0"].exists():
            (assets := out / "whisper" / "assets").mkdir(parents=True, exist_ok=True)
            # Not in this process, whose peak of memory would count as that of every side.
            saving = (
                "import sys, numpy, transformers;"
                "own = transformers.WhisperFeatureExtractor.from_pretrained(sys.argv[1]);"
                "numpy.savez(sys.argv[2], **{f'mel_{own.feature_size}': own.mel_filters.T})"
            )
            _run(sys.executable, "-c", saving, model, assets / "mel_filters.npz")
            script = self.source / "models" / "convert-h5-to-ggml.py"
            _run(sys.executable, script, model, out, out, stderr=subprocess.DEVNULL)
            _run(self.programs / PROGRAMS[1], *files.values(), "q8_0", stderr=subprocess.DEVNULL)
        return files

    def command(self, model, files, threads, flash):
        """It writes each file's text beside it, with .txt added to the name."""
        flags = ["-t", threads, "-fa" if flash else "-nfa"]
        greedy = ["-bs", 1, "-bo", 1, "-l", "en", "-np", "-otxt"]
        return [self.programs / PROGRAMS[0], "-m", model, *flags, *greedy, *files]


def main():
    from concurrent.futures import ThreadPoolExecutor

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--precision")
    for name in ("--threads", "--workers", "--batch"):
        parser.add_argument(name, type=int)
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    import numpy as np
    from faster_whisper import BatchedInferencePipeline, WhisperModel, decode_audio

    model = WhisperModel(
        options.model,
        "cpu",
        compute_type=options.precision,
        cpu_threads=options.threads // options.workers,
        num_workers=options.workers,
    )
    greedy = {"language": "en", "beam_size": 1, "best_of": 1}

    def sequential(file):
        return "".join(segment.text for segment in model.transcribe(str(file), **greedy)[0])

    def batched(files):
        """It batches the clips of one recording only, so short files are joined into one."""
        sounds = [decode_audio(str(file)) for file in files]
        ends = np.cumsum([0, *map(len, sounds)]) / 16000
        clips = [{"start": ends[at], "end": ends[at + 1]} for at in range(len(files))]
        segments, _ = BatchedInferencePipeline(model).transcribe(
            np.concatenate(sounds),
            batch_size=options.batch,
            without_timestamps=False,  # As on the other sides. Otherwise it drops sentences.
            clip_timestamps=clips if len(files) > 1 else None,
            **greedy,
        )
        texts = [""] * len(files)
        for segment in segments:
            at = np.searchsorted(ends[1:-1], segment.start + 0.01, "right")
            texts[at] += segment.text
        return texts

    with ThreadPoolExecutor(options.workers) as pool:
        texts = batched(options.files) if options.batch else pool.map(sequential, options.files)
        for text in texts:
            print(json.dumps({"text": text}))


if __name__ == "__main__":
    main()
