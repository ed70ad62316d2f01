"""A model of gpt-oss-20b's shape, with random MXFP4 experts, generating in a fraction of its size.

It imports no torch, so the peak that it reports is the engine's. A random router is no guide to how
often a trained one returns to an expert, so the share of hits is not either.
"""

import argparse
import json
import math
import random
import struct
import tempfile
import time
from pathlib import Path

import headrace
from headrace._engine import format_size, parse_size

HIDDEN, LAYERS, EXPERTS, CHOSEN, VOCABULARY = 2880, 24, 32, 4, 201088
CONFIG = {
    "model_type": "gpt_oss",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 64,
    "num_local_experts": EXPERTS,
    "num_experts_per_tok": CHOSEN,
    "quantization_config": {"quant_method": "mxfp4"},
}
# 17 bytes for 32 weights, and the biases in bf16.
EXPERT_BYTES = 3 * HIDDEN * HIDDEN * 17 // 32 + 3 * HIDDEN * 2


def tensors():
    """Each one's name, shape, and the kind of values that it holds."""
    yield "model.embed_tokens.weight", [VOCABULARY, HIDDEN], "large"
    yield "lm_head.weight", [VOCABULARY, HIDDEN], "small"
    yield "model.norm.weight", [HIDDEN], "ones"
    for layer in range(LAYERS):
        prefix = f"model.layers.{layer}."
        yield prefix + "input_layernorm.weight", [HIDDEN], "ones"
        yield prefix + "post_attention_layernorm.weight", [HIDDEN], "ones"
        yield prefix + "self_attn.sinks", [64], "small"
        for name, out, width in [
            ("self_attn.q_proj", 4096, HIDDEN),
            ("self_attn.k_proj", 512, HIDDEN),
            ("self_attn.v_proj", 512, HIDDEN),
            ("self_attn.o_proj", HIDDEN, 4096),
            ("mlp.router", EXPERTS, HIDDEN),
        ]:
            yield f"{prefix}{name}.weight", [out, width], "small"
            yield f"{prefix}{name}.bias", [out], "small"
        for name, out in [
            ("mlp.experts.gate_up_proj", 2 * HIDDEN),
            ("mlp.experts.down_proj", HIDDEN),
        ]:
            yield f"{prefix}{name}_blocks", [EXPERTS, out, HIDDEN // 32, 16], "codes"
            yield f"{prefix}{name}_scales", [EXPERTS, out, HIDDEN // 32], "scales"
            yield f"{prefix}{name}_bias", [EXPERTS, out], "small"


def as_bf16(values):
    return b"".join(struct.pack("<f", value)[2:] for value in values)


def write_model(folder):
    """From pools of a prime length, so that no two rows repeat. Returns the file's bytes."""
    draw, count = random.Random(0), 500_009
    # A large embedding keeps tokens apart, so that each takes routes of its own.
    pools = {
        "large": as_bf16(draw.gauss(0, 1) for _ in range(count)),
        "small": as_bf16(draw.gauss(0, 0.005) for _ in range(count)),
        "ones": as_bf16([1]) * count,
        "codes": draw.randbytes(count),
        "scales": bytes(draw.choices([117, 118, 119], k=count)),
    }
    header, end = {}, 0
    for name, shape, kind in tensors():
        is_bytes = kind in ("codes", "scales")
        start, end = end, end + math.prod(shape) * (1 if is_bytes else 2)
        dtype = "U8" if is_bytes else "BF16"
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, _, kind in tensors():
            start, stop = header[name]["data_offsets"]
            pool, left = memoryview(pools[kind]), stop - start
            first = 2 * draw.randrange(count // 2)
            while left > 0:
                left -= file.write(pool[first : first + left])
                first = 0
    return end


def disk_read_bytes():
    """As the kernel counts them for this process."""
    lines = Path("/proc/self/io").read_text().splitlines()
    return int(dict(line.split(": ") for line in lines)["read_bytes"])


def measure(llm, name, prompts, max_tokens):
    before, read, start = llm.statistics(), disk_read_bytes(), time.perf_counter()
    llm.generate(prompts, max_tokens=max_tokens, ignore_eos=True, temperature=1, seed=0)
    seconds, read = time.perf_counter() - start, disk_read_bytes() - read
    after = llm.statistics()
    steps, reads, hits, weight_bytes = (
        after[key] - before[key]
        for key in ("steps", "expert_reads", "expert_hits", "weight_read_bytes")
    )
    tokens = sum(len(prompt) + max_tokens - 1 for prompt in prompts)
    print(
        f"{name}: {tokens / seconds:.2f} tokens/s over {steps} steps. "
        f"{reads} experts read and {hits} found ({hits / (reads + hits):.0%} hits).\n"
        f"  The disk gave {format_size(read)} at {read / seconds / 1e9:.2f} GB/s: "
        f"{format_size(reads * EXPERT_BYTES)} for those experts, and "
        f"{format_size(max(weight_bytes - reads * EXPERT_BYTES, 0))} of other weights."
    )
    unused = [own["experts_read_ahead"] - own["experts_foreseen"] for own in (after, before)]
    return steps, reads + hits, weight_bytes - (reads + unused[0] - unused[1]) * EXPERT_BYTES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ram", default="4GiB")
    parser.add_argument("--weights", help="for what is not MXFP4")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--folder", type=Path, default=Path.cwd(), help="where 13 GiB are free")
    options = parser.parse_args()
    draw = random.Random(1)

    def prompt(length):
        return draw.choices(range(VOCABULARY), k=length)

    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        print(f"checkpoint: {format_size(write_model(Path(folder)))}")
        start = time.perf_counter()
        more = {"weights": options.weights} if options.weights else {}
        with headrace.LLM(folder, device="cpu", speculate="off", ram=options.ram, **more) as llm:
            print(
                f"loaded in {time.perf_counter() - start:.1f} s, with room for "
                f"{llm.plan['experts_cached_in_ram']} of {llm.plan['experts']} experts"
            )
            steps, uses, other_bytes = measure(llm, "decoding", [prompt(1)], options.tokens)
            # Beside its experts, a token may read its tile of the embedding, of which there are 32.
            tile_bytes = math.ceil(VOCABULARY / 32) * HIDDEN * 2
            exact = uses == steps * LAYERS * CHOSEN and other_bytes <= steps * tile_bytes
            print(f"  All that was read was used or foreseen: {'met' if exact else 'MISSED'}")
            measure(llm, "8 sequences", [prompt(1) for _ in range(8)], max(options.tokens // 8, 1))
            measure(llm, "prefill", [prompt(8 * options.tokens)], 1)
            peak = llm.statistics()["peak_ram_bytes"]
        fits = peak <= parse_size(options.ram)
        print(f"peak RAM: {format_size(peak)} of {options.ram}, {'met' if fits else 'MISSED'}")


if __name__ == "__main__":
    main()
