"""How each family resizes and cuts an image, and the text that stands for it in a prompt.

The arithmetic is that of Transformers' processors. Sizes are (width, height), as in Pillow.
"""

import math
from typing import Any, ClassVar, NamedTuple

from headrace import _engine
from headrace.errors import InputError

Size = tuple[int, int]
Cut = tuple[tuple[int, int, int, int] | None, Size]  # Left, top, right and bottom, and a new size.
RUN = "\0"  # In a layout's text, the placeholder tokens of one cut.
_COARSE_PIXELS = 512 * 512
_BILINEAR, _BICUBIC, _LANCZOS = 2, 3, 1
_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_CLIP = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_SQUARE = {"height": 224, "width": 224}
_USUAL = {"resample": _BICUBIC, "do_normalize": True, "do_rescale": True, "rescale_factor": 1 / 255}
# They are about tensors, batches and videos, or repeat what config.json says.
_HARMLESS = frozenset(
    """image_processor_type processor_class feature_extractor_type do_convert_rgb do_pad device
    data_format input_data_format default_to_square disable_grouping return_tensors video_sampling
    return_row_col_info image_seq_length temporal_patch_size patch_size merge_size
    pooling_kernel_size""".split()  # noqa: SIM905
)


class Layout(NamedTuple):
    text: str
    steps: list[Size]  # The whole image is resized to each in turn.
    cuts: list[Cut]  # Then each of these is cropped from it, and resized.


class Siglip:
    """One size, for a composed model. The other families say where they differ."""

    written = ""  # What the model's chat template writes for an image.
    tokens: tuple[str, ...] = ()  # The placeholder, and those around it.
    processors: tuple[str, ...] = ("Siglip", "Bit", "CLIP", "ViT")
    defaults: ClassVar[dict[str, Any]] = _HALVES | {"size": _SQUARE, "crop_size": _SQUARE}
    splitting = ""  # The key that --split-images sets.
    takes_any_size = False

    def __init__(self, stated: dict[str, Any], encoder: _engine.EncoderShape) -> None:
        """`stated` is the image processor's config."""
        stated = {key: value for key, value in stated.items() if value is not None}
        kind = str(stated.get("image_processor_type", self.processors[0]))
        if not kind.startswith(self.processors) or kind.startswith("Siglip2"):
            raise InputError(f"image_processor_type {kind} is not supported for this model")
        known = _USUAL | {"do_center_crop": False} | self.defaults
        fixed = {"do_resize": True} | ({"do_center_crop": False} if self.written else {})
        for key, value in stated.items():
            if value != fixed.get(key, value) or not (key in known | fixed or key in _HARMLESS):
                raise InputError(f"{key}: {value!r} is not supported")
        self.settings: dict[str, Any] = known | stated
        self.multiple = encoder.multiple
        self.resample = range(6).index(self.settings["resample"])
        # The engine divides by 255.
        scale = 255 * (self.settings["rescale_factor"] if self.settings["do_rescale"] else 1)
        values = [self.settings["image_mean"], self.settings["image_std"]]
        self.mean, self.deviation = (
            [channel / scale for channel in (value if isinstance(value, list) else [value] * 3)]
            for value in (values if self.settings["do_normalize"] else [0, 1])
        )

    def lay_out(self, width: int, height: int, most_pixels: int | None, is_coarse: bool) -> Layout:
        size, crop = self.settings["size"], self.settings["crop_size"]
        if size.keys() == {"shortest_edge"}:
            edge, short = size["shortest_edge"], min(width, height)
            width, height = int(edge * width / short), int(edge * height / short)
        else:
            width, height = size["width"], size["height"]
        if not self.settings["do_center_crop"]:
            return Layout(RUN, [], [(None, (width, height))])
        left, top = (width - crop["width"]) // 2, (height - crop["height"]) // 2
        box = (left, top, left + crop["width"], top + crop["height"])
        return Layout(RUN, [(width, height)], [(box, (crop["width"], crop["height"]))])


class Dinov2(Siglip):
    defaults = _CLIP | {
        "size": {"shortest_edge": 224},
        "crop_size": _SQUARE,
        "do_center_crop": True,
    }


class Idefics3(Siglip):
    """Tiles, and then the whole image at the size of one."""

    written, processors, splitting = "<image>", ("Idefics3", "SmolVLM"), "do_image_splitting"
    tokens, takes_any_size = ("<image>", "<fake_token_around_image>"), True
    defaults = _HALVES | {
        "resample": _LANCZOS,
        "size": {"longest_edge": 1456},
        "max_image_size": {"longest_edge": 364},
        "do_image_splitting": True,
    }

    def lay_out(self, width: int, height: int, most_pixels: int | None, is_coarse: bool) -> Layout:
        tile, fence = self.settings["max_image_size"]["longest_edge"], self.tokens[1]
        edge = self.settings["size"]["longest_edge"]
        edge = min(max(math.isqrt(most_pixels) // tile, 1) * tile if most_pixels else edge, 4096)

        def short_side(long: int, ratio: float) -> int:
            return int(long / ratio if ratio >= 1 else long * ratio)

        def oriented(long: int, short: int, ratio: float) -> Size:
            return (long, max(short, 1)) if ratio >= 1 else (max(short, 1), long)

        short = short_side(edge, width / height)
        first = oriented(edge, short + short % 2, width / height)
        ratio, count = first[0] / first[1], math.ceil(edge / tile)
        columns, rows = oriented(count, math.ceil(short_side(count * tile, ratio) / tile), ratio)
        text = f"{fence}<global-img>{RUN}{fence}"
        cuts: list[Cut] = [(None, (tile, tile))]
        if is_coarse or not self.settings[self.splitting] or count == 1:
            return Layout(text, [first], cuts)
        lines = [
            "".join(f"{fence}<row_{y + 1}_col_{x + 1}>{RUN}" for x in range(columns))
            for y in range(rows)
        ]
        corners = [(x * tile, y * tile) for y in range(rows) for x in range(columns)]
        cuts[:0] = [((x, y, x + tile, y + tile), (tile, tile)) for x, y in corners]
        return Layout("\n".join([*lines, "", text]), [first, (columns * tile, rows * tile)], cuts)


class Gemma3(Siglip):
    """The whole image, and with "pan and scan" also crops along its longer side."""

    written, processors, splitting = "<start_of_image>", ("Gemma3",), "do_pan_and_scan"
    tokens = ("<image_soft_token>", "<start_of_image>", "<end_of_image>")
    defaults = _HALVES | {
        "resample": _BILINEAR,
        "size": _SQUARE,
        "do_pan_and_scan": False,
        "pan_and_scan_min_crop_size": 256,
        "pan_and_scan_max_num_crops": 4,
        "pan_and_scan_min_ratio_to_activate": 1.2,
    }

    def lay_out(self, width: int, height: int, most_pixels: int | None, is_coarse: bool) -> Layout:
        least, most, least_ratio = (
            self.settings[f"pan_and_scan_{name}"]
            for name in ("min_crop_size", "max_num_crops", "min_ratio_to_activate")
        )
        size = self.settings["size"]["width"], self.settings["size"]["height"]
        whole = Layout(f"\n\n{self.tokens[1]}{RUN}{self.tokens[2]}\n\n", [], [(None, size)])
        short, long = sorted((width, height))
        count = min(max(min(long // least, math.floor(long / short + 0.5)), 2), most)
        step = math.ceil(long / count)
        is_worth = long / short >= least_ratio and min(short, step) >= least
        if is_coarse or not (self.settings[self.splitting] and is_worth):
            return whole
        spans = [(i * step, min((i + 1) * step, long)) for i in range(count)]
        boxes = [(a, 0, b, short) if width >= height else (0, a, short, b) for a, b in spans]
        text = f"Here is the original image {whole.text} and here are some crops to help you see "
        text += "better " + " ".join([whole.text] * count)
        return Layout(text, [], [*whole.cuts, *((box, size) for box in boxes)])


class Gemma4(Siglip):
    """As large as its budget of tokens allows, in its own proportions."""

    written, processors = "<|image|>", ("Gemma4",)
    tokens, takes_any_size = ("<|image|>", "<|image>", "<image|>"), True
    defaults = {"do_normalize": False, "image_mean": 0, "image_std": 1, "max_soft_tokens": 280}  # noqa: RUF012
    _BUDGETS = (70, 140, 280, 560, 1120)  # Those that it was trained with.

    def lay_out(self, width: int, height: int, most_pixels: int | None, is_coarse: bool) -> Layout:
        side, most = self.multiple, self.settings["max_soft_tokens"]
        if most_pixels or is_coarse:
            allowed = 0 if is_coarse else most_pixels or 0
            most = max((n for n in self._BUDGETS if n * side**2 <= allowed), default=70)
        factor = math.sqrt(most * side**2 / (width * height))
        columns, rows = math.floor(factor * width / side), math.floor(factor * height / side)
        if not rows or not columns:
            columns, rows = (min(max(n, 1), most) for n in (width // height, height // width))
        size = (columns * side, rows * side)
        return Layout(f"{self.tokens[1]}{RUN}{self.tokens[2]}", [], [(None, size)])


class Qwen(Siglip):
    """About its own size, within a least and a most number of pixels."""

    written, processors = "<|vision_start|><|image_pad|><|vision_end|>", ("Qwen2VL", "Qwen3VL")
    tokens, takes_any_size = ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>"), True
    defaults = _CLIP | {
        "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},
        "min_pixels": None,
        "max_pixels": None,
    }

    def lay_out(self, width: int, height: int, most_pixels: int | None, is_coarse: bool) -> Layout:
        own, side, pixels = self.settings, self.multiple, width * height
        most = most_pixels or own["max_pixels"] or own["size"]["longest_edge"]
        most = min(most, _COARSE_PIXELS) if is_coarse else most
        least = min(own["min_pixels"] or own["size"]["shortest_edge"], most)
        counts = [round(n / side) for n in (width, height)]
        if math.prod(counts) * side**2 > most:
            counts = [math.floor(n / math.sqrt(pixels / most) / side) for n in (width, height)]
        elif math.prod(counts) * side**2 < least:
            counts = [math.ceil(n * math.sqrt(least / pixels) / side) for n in (width, height)]
        size = (max(counts[0], 1) * side, max(counts[1], 1) * side)
        return Layout(f"{self.tokens[1]}{RUN}{self.tokens[2]}", [], [(None, size)])


# By config.json's model_type. A composed model's goes by that of its encoder.
FAMILIES: dict[str, type[Siglip]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), Idefics3),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), Qwen),
    **dict.fromkeys(("siglip", "siglip_vision_model"), Siglip),
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "dinov2": Dinov2,
}
