"""Rows with images and sounds, and their training by Transformers."""

import json
import math
import re

import headrace
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from helpers import reference
from helpers.speech import RATE, save_tiny_whisper, write_sound
from helpers.support import call_cli, write_rows
from helpers.tiny_models import BPE_VOCABULARY, FAMILIES, save_tiny_model, with_bpe
from helpers.vision import picture

_TOWER = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
# Each has an odd number of patches on a side, and DINOv2 has learned its positions for another.
_IMAGE_ENCODERS = {
    "dinov2": (
        transformers.Dinov2Config(**_TOWER, image_size=32, mlp_ratio=2),
        transformers.BitImageProcessorPil(size={"shortest_edge": 24}, crop_size=20),
    ),
    "siglip": (
        transformers.SiglipVisionConfig(**_TOWER, image_size=20, intermediate_size=37),
        transformers.SiglipImageProcessorPil(size={"height": 20, "width": 20}),
    ),
}
# Adam turns the rounding noise in their gradients into whole steps, as they cancel in the softmax.
KEY_BIAS = re.compile(r"\.(k_proj|key)\.(.*\.)?bias$")


def save_composed(folder, image="dinov2", family="llama", **sizes):
    """In FOLDER/composed, beside its parts."""
    llm = save_tiny_model(FAMILIES[family], folder / "llm", vocab_size=BPE_VOCABULARY, **sizes)
    with_bpe(llm)
    config, processor = _IMAGE_ENCODERS[image]
    torch.manual_seed(0)
    encoder = transformers.AutoModel.from_config(config)
    for parameter in encoder.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    encoder.save_pretrained(folder / image)
    processor.save_pretrained(folder / image)
    parts = {
        "audio_encoder": save_tiny_whisper(folder / "whisper"),
        "image_encoder": folder / image,
    }
    headrace.compose(llm=llm, **parts, projector_layers=1, out=folder / "composed")
    return folder / "composed"


def write_mixed_rows(folder):
    """Some steps have no row of some kind, and two rows share their image."""
    for seed in range(3):
        picture(seed, (40 + 9 * seed, 45)).save(folder / f"{seed}.png")
        write_sound(folder / f"{seed}.wav", 0.37 + 0.41 * seed, seed)
    media = [{"image": "0.png"}, {}, {"audio": "0.wav"}, {"audio": "1.wav", "image": "1.png"}, {}]
    media += [{}, {"images": ["2.png", "0.png"]}, {"audio": "2.wav"}]
    rows = [
        own | {"prompt": "the wheel" + "?" * at, "completion": f"It turns {at} races"}
        for at, own in enumerate(media)
    ]
    return write_rows(folder / "rows.jsonl", rows)


def token_rows(model, data, *flags):
    result = call_cli("data", model, data, "--json", *flags)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def load_whisper(folder):
    """As `reference.load`. Loading forgets that the encoder's positions are constant."""
    kind = transformers.WhisperForConditionalGeneration
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    model.model.encoder.embed_positions.requires_grad_(False)
    return model


class _Scored(nn.Module):
    """For `reference.train`, which passes only ids. Here each is the number of its row."""

    def __init__(self, model, inputs):
        super().__init__()
        self.model, self.inputs = model, inputs

    def forward(self, input_ids, labels, num_items_in_batch):
        output = self.model(**self.inputs[input_ids[0, 0]], use_cache=False)
        total = functional.cross_entropy(output.logits[0, :-1], labels[0, 1:], reduction="sum")
        output.loss = total / num_items_in_batch
        return output


def _numbered(rows, more_tokens=0):
    return [
        {"input_ids": [at] * (len(row["labels"]) + more_tokens), "labels": row["labels"]}
        for at, row in enumerate(rows)
    ]


def train_reference(model, inputs, rows, recipe, more_tokens=0):
    """`inputs` are the model's for each row, which counts `more_tokens` in a step."""
    return reference.train(_Scored(model, inputs), _numbered(rows, more_tokens), **recipe)


def reference_loss(model, inputs, rows):
    with torch.no_grad():
        return reference.mean_loss(_Scored(model, inputs), _numbered(rows))


def assert_same_weights(exported, trained, before):
    """What the reference has left alone must be exactly as it was."""
    ours, start = exported.state_dict(), before.state_dict()
    for key, wanted in trained.state_dict().items():
        error, moved = ours[key] - wanted, wanted - start[key]
        if key.endswith("qkv.bias"):
            error = error.view(3, -1)[::2]
        assert KEY_BIAS.search(key) or error.norm() <= 2e-3 * moved.norm(), key


class _AudioProjector(nn.Module):
    def __init__(self, width, hidden, layers):
        super().__init__()
        self.conv1, self.conv2, self.conv3 = (nn.Conv1d(width, width, 3, s) for s in (1, 2, 2))
        self.in_proj, self.in_norm = nn.Linear(width, width), nn.LayerNorm(width)
        sizes = {"hidden_size": width, "intermediate_size": width * 5 // 2}
        config = transformers.CLIPVisionConfig(
            **sizes, num_attention_heads=4, hidden_act="relu", attn_implementation="eager"
        )
        layer = transformers.models.clip.modeling_clip.CLIPEncoderLayer
        self.layers = nn.ModuleList(layer(config) for _ in range(layers))
        self.out_norm, self.out_proj = nn.LayerNorm(width), nn.Linear(width, hidden)

    def forward(self, x):
        for convolution in (self.conv1, self.conv2, self.conv3):
            x = functional.gelu(convolution(functional.pad(x.T, (2, 0)))).T
        rows, width = x.shape
        angles = torch.arange(rows)[:, None] / 1e4 ** (torch.arange(0, width, 2) / width)
        x = self.in_norm(self.in_proj(x)) * width**0.5
        x = x + torch.stack([angles.sin(), angles.cos()], 2).flatten(1)
        for layer in self.layers:
            x = layer(x[None], None)[0]
        return self.out_proj(self.out_norm(x))


class _ImageProjector(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.linear_fc1, self.linear_fc2 = nn.Linear(4 * width, hidden), nn.Linear(hidden, hidden)

    def forward(self, x):
        side = math.isqrt(len(x))
        grid = self.norm(x[-side * side :]).view(side, side, -1)
        grid = functional.pad(grid, (0, 0, 0, side % 2, 0, side % 2))
        corners = range(0, side, 2)
        x = torch.stack([grid[y : y + 2, x : x + 2].flatten() for y in corners for x in corners])
        return self.linear_fc2(functional.gelu(self.linear_fc1(x)))


class Composed(nn.Module):
    """Transformers' language model and encoders, from a composed folder."""

    def __init__(self, folder):
        super().__init__()
        tensors = load_file(folder / "model.safetensors")

        def under(prefix):
            return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

        options = {"attn_implementation": "eager", "dtype": torch.float32}
        self.llm = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
        audio, image = (self.llm.config.headrace_encoders[key] for key in ("audio", "image"))
        self.audio_encoder = WhisperEncoder(transformers.WhisperConfig(**audio["encoder"]))
        config = transformers.AutoConfig.for_model(**image["encoder"])
        kind = transformers.MODEL_MAPPING[type(config)]
        config.vision_use_head = False
        self.image_encoder = kind.from_pretrained(
            None, config=config, state_dict=under("image_encoder."), **options
        )
        if hasattr(self.image_encoder.embeddings, "mask_token"):
            self.image_encoder.embeddings.mask_token = None
        hidden, width = self.llm.config.hidden_size, self.audio_encoder.config.d_model
        self.audio_projector = _AudioProjector(width, hidden, audio["projector_layers"])
        self.image_projector = _ImageProjector(config.hidden_size, hidden)
        for name in ("audio_encoder", "audio_projector", "image_projector"):
            getattr(self, name).load_state_dict(under(f"{name}."))
        self.pixels = type(_IMAGE_ENCODERS[config.model_type.partition("_")[0]][1]).from_pretrained(
            folder
        )
        self.eval()

    def _hear(self, samples):
        """Whisper's encoder, which itself takes only 30 seconds."""
        own, length = self.audio_encoder, math.ceil(len(samples) / 320) * 320
        mel = transformers.WhisperFeatureExtractor()(
            samples, sampling_rate=RATE, max_length=length, return_tensors="pt"
        )
        x = functional.gelu(own.conv2(functional.gelu(own.conv1(mel.input_features)))).mT
        x = x + own.embed_positions.weight[: x.shape[1]]
        for layer in own.layers:
            x = layer(x, None)
        return self.audio_projector(own.layer_norm(x)[0])

    def _see(self, image):
        pixels = self.pixels(image, return_tensors="pt").pixel_values
        return self.image_projector(self.image_encoder(pixels).last_hidden_state[0])

    def forward(self, pieces, use_cache):
        """Each is token ids, a PIL image or samples."""
        embed = self.llm.get_input_embeddings()
        x = [
            embed(torch.tensor(piece))
            if isinstance(piece, list)
            else (self._see if hasattr(piece, "getbands") else self._hear)(piece)
            for piece in pieces
        ]
        return self.llm(inputs_embeds=torch.cat(x)[None], use_cache=use_cache)
