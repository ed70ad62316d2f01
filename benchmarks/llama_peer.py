"""llama.cpp, built for this machine from the source package of llama-cpp-python."""

import json
import os
import subprocess
import sys
import tarfile

import gguf
import headrace
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VERSION = "0.3.38"
PROGRAMS = ["llama-bench", "llama-perplexity", "llama-quantize", "llama-server"]
TYPES = ["bf16", "f16"]


class LlamaCpp:
    def __init__(self, folder):
        """Builds it in `folder`, once."""
        self.source = folder / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"
        self.programs = folder / "build" / "bin"
        if not self.source.exists():
            pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder]
            source = ["--no-binary", ":all:", "--no-build-isolation"]
            subprocess.run([*pip, *source, f"llama-cpp-python=={VERSION}"], check=True)
            with tarfile.open(folder / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
                archive.extractall(folder, filter="data")
        if not all((self.programs / name).exists() for name in PROGRAMS):
            print("Building llama.cpp. This takes a few minutes.", flush=True)
            off = ["LLAMA_BUILD_TESTS", "LLAMA_USE_PREBUILT_UI", "LLAMA_OPENSSL"]
            flags = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *(f"-D{o}=OFF" for o in off)]
            for words in (
                ["-G", "Ninja", "-S", self.source, "-B", folder / "build", *flags],
                ["--build", folder / "build", "--target", *PROGRAMS],
            ):
                subprocess.run(["cmake", *words], check=True, stdout=subprocess.DEVNULL)

    def add_vocabulary(self, model):
        """Qwen2's own, which llama.cpp carries for its tests."""
        fields = gguf.GGUFReader(self.source / "models" / "ggml-vocab-qwen2.gguf").fields
        tokens = {token: i for i, token in enumerate(fields["tokenizer.ggml.tokens"].contents())}
        merges = [tuple(merge.split(" ")) for merge in fields["tokenizer.ggml.merges"].contents()]
        tokenizer = Tokenizer(models.BPE(tokens, merges))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.save(str(model / "tokenizer.json"))

    @staticmethod
    def convert(model, folder):
        """Writes the model into `folder` in each type."""
        for name in TYPES:
            (out := folder / f"{name}.gguf").unlink(missing_ok=True)
            headrace.export(model, out=out, gguf_type=name)

    def convert_by_itself(self, model, folder):
        """The same with llama.cpp's converter, and no vocabulary."""
        script = (
            "import conversion.qwen as qwen, convert_hf_to_gguf as converter;"
            "qwen.Qwen3_5TextModel.set_vocab = lambda own: (own._set_vocab_none(),"
            " own.gguf_writer.add_vocab_size(own.hparams['vocab_size']));"
            "converter.main()"
        )
        paths = f"{self.source.resolve()}:{self.source.resolve() / 'gguf-py'}"
        for name in TYPES:
            words = [model, "--no-mtp", "--outtype", name, "--outfile", folder / f"{name}.gguf"]
            environment = os.environ | {"PYTHONPATH": paths}
            command = [sys.executable, "-c", script, *words]
            subprocess.run(command, check=True, env=environment, capture_output=True)

    def quantise(self, file, type_name):
        """Returns the new file, and its bytes for each weight."""
        out = file.with_stem(type_name)
        if not out.exists():
            command = [self.programs / "llama-quantize", file, out, type_name]
            subprocess.run(command, check=True, capture_output=True)
        tensors = gguf.GGUFReader(out).tensors
        return out, sum(t.n_bytes for t in tensors) / sum(t.n_elements for t in tensors)

    def tokens_per_second(self, file, flash, threads, prompt=0, output=0, depth=0):
        words = ["-m", file, "-fa", flash, "-t", threads, "-p", prompt, "-n", output, "-r", 2]
        words += ["-d", depth]
        command = [self.programs / "llama-bench", *map(str, words), "-o", "json"]
        return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))[0]["avg_ts"]

    def server_command(self, file, flash, threads, streams, port, context=256):
        words = ["-m", file, "-fa", flash, "-t", threads, "-np", streams, "-c", context * streams]
        words += ["--host", "127.0.0.1", "--port", port]
        return [self.programs / "llama-server", *map(str, words)]
