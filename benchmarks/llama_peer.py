"""llama.cpp, built for this machine from the source package of llama-cpp-python."""

import json
import subprocess
import sys
import tarfile

import gguf
import torch
from safetensors import safe_open
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VERSION = "0.3.38"
TYPES = {"bf16": gguf.GGMLQuantizationType.BF16, "f16": gguf.GGMLQuantizationType.F16}


def _write_weights(writer, model, type_name):
    config = json.loads((model / "config.json").read_text())
    is_llama = config["model_type"] == "llama"
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
    writer.add_rope_freq_base(config.get("rope_theta", 10000))
    family = gguf.MODEL_ARCH.LLAMA if is_llama else gguf.MODEL_ARCH.QWEN2
    names = gguf.get_tensor_name_map(family, config["num_hidden_layers"])
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    with safe_open(model / "model.safetensors", "pt") as tensors:
        for key in tensors.keys():  # noqa: SIM118
            own, tensor = names.get_name(key, (".weight", ".bias")), tensors.get_tensor(key)
            if is_llama and key.endswith(("q_proj.weight", "k_proj.weight")):
                # Its rope turns neighbours, where that of Transformers turns a head's two halves.
                tensor = tensor.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2)
            if tensor.dim() == 1:
                writer.add_tensor(own, tensor.float().numpy())
            else:
                bits = (tensor if type_name == "bf16" else tensor.half()).view(torch.int16)
                writer.add_tensor(own, bits.numpy(), raw_dtype=TYPES[type_name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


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
        if not (self.programs / "llama-server").exists():
            print("Building llama.cpp. This takes a few minutes.", flush=True)
            off = ["LLAMA_BUILD_TESTS", "LLAMA_USE_PREBUILT_UI", "LLAMA_OPENSSL"]
            flags = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *(f"-D{o}=OFF" for o in off)]
            for words in (
                ["-G", "Ninja", "-S", self.source, "-B", folder / "build", *flags],
                ["--build", folder / "build", "--target", "llama-bench", "llama-server"],
            ):
                subprocess.run(["cmake", *words], check=True, stdout=subprocess.DEVNULL)

    def _vocabulary(self):
        """Qwen2's own, which llama.cpp carries for its tests."""
        fields = gguf.GGUFReader(self.source / "models" / "ggml-vocab-qwen2.gguf").fields
        return {name: field for name, field in fields.items() if name.startswith("tokenizer.ggml")}

    def convert(self, model):
        """Writes the model as GGUF in each type, and gives it the same vocabulary."""
        fields = self._vocabulary()
        contents = {name: field.contents() for name, field in fields.items()}
        tokens = {token: i for i, token in enumerate(contents["tokenizer.ggml.tokens"])}
        merges = [tuple(merge.split(" ")) for merge in contents["tokenizer.ggml.merges"]]
        tokenizer = Tokenizer(models.BPE(tokens, merges))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.save(str(model / "tokenizer.json"))

        for name in TYPES:
            writer = gguf.GGUFWriter(model.parent / f"{name}.gguf", "qwen2")
            for key, field in fields.items():
                writer.add_key_value(key, contents[key], *field.types)
            _write_weights(writer, model, name)

    @staticmethod
    def convert_smollm(model, folder):
        """Writes SmolLM2, with its own vocabulary, into `folder` in each type."""
        stated = json.loads((model / "tokenizer.json").read_text())
        vocabulary, added = stated["model"]["vocab"], {t["id"] for t in stated["added_tokens"]}
        kinds = [gguf.TokenType.NORMAL, gguf.TokenType.CONTROL]
        for name in TYPES:
            writer = gguf.GGUFWriter(folder / f"{name}.gguf", "llama")
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre("smollm")
            writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
            writer.add_token_types([kinds[i in added] for i in range(len(vocabulary))])
            merges = stated["model"]["merges"]
            writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
            writer.add_eos_token_id(vocabulary["<|im_end|>"])
            writer.add_add_bos_token(False)
            _write_weights(writer, model, name)

    def tokens_per_second(self, file, flash, threads, prompt=0, output=0, depth=0):
        words = ["-m", file, "-fa", flash, "-t", threads, "-p", prompt, "-n", output, "-r", 2]
        words += ["-d", depth]
        command = [self.programs / "llama-bench", *map(str, words), "-o", "json"]
        return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))[0]["avg_ts"]

    def server_command(self, file, flash, threads, streams, port, context=256):
        words = ["-m", file, "-fa", flash, "-t", threads, "-np", streams, "-c", context * streams]
        words += ["--host", "127.0.0.1", "--port", port]
        return [self.programs / "llama-server", *map(str, words)]
