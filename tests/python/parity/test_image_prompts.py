"""Images in chats become the ids and the pixels that Transformers' processors give."""

import json
import shutil
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import torch
import transformers
from headrace import InputError, _engine
from headrace.hub import ModelSource
from headrace.infer.prompts import Prompts
from headrace.infer.settings import ChatFields, Settings, checked
from headrace.media import layouts
from headrace.media.images import Picture
from headrace.options.inference import ChatOptions
from headrace.text.codec import IGNORED
from headrace.text.messages import bind_media, clean_messages, media_of
from helpers.talkers import template_of
from helpers.vision import asking, encoded, image_url, inputs_of, picture, processor_of
from PIL import Image, ImageOps

FAMILIES = ["smolvlm", "gemma3", "gemma4-small", "qwen3.5"]
SIZES = [(70, 45), (33, 91), (64, 64), (5, 3), (397, 3), (301, 211)]


def prompt_of(folder, messages, **options):
    source = ModelSource(folder, own := ChatOptions(**options))
    prompts = Prompts(source.codec(own.chat_template), source.shape.vocabulary, [])
    prompts.context = 10**5
    return prompts.chat(checked(ChatFields, {"messages": messages}), Settings())


def pixels_of(prompt):
    """As the engine normalises them: one [3, height, width] for each input of the encoder."""
    for each in prompt.placed:
        shape = (each.medium.height, each.medium.width, 3)
        content = bytearray(prompt.processor.content(each.file, each.part))
        values = torch.frombuffer(content, dtype=torch.uint8).view(shape) / 255
        mean, deviation = map(torch.tensor, (each.medium.mean, each.medium.deviation))
        yield ((values - mean) / deviation).permute(2, 0, 1)


def assert_as_in_transformers(prompt, processor, inputs):
    assert prompt.ids == inputs["input_ids"][0].tolist()
    runs = [
        at
        for p in prompt.placed
        for at in range(p.medium.first_token, p.medium.first_token + p.tokens)
    ]
    placeholder = processor.tokenizer.convert_tokens_to_ids(prompt.processor.family.tokens[0])
    assert runs == [at for at, token in enumerate(prompt.ids) if token == placeholder]
    ours, theirs = list(pixels_of(prompt)), inputs["pixel_values"]
    if "image_grid_thw" in inputs:
        ours = [torch.tensor(processor.image_processor.patchify(p, 4, 2, 2)[0]) for p in ours]
    elif "image_position_ids" in inputs:
        ours = [p.unfold(1, 2, 2).unfold(2, 2, 2).permute(1, 2, 3, 4, 0) for p in ours]
        theirs = theirs[inputs["image_position_ids"][..., 0] >= 0]
    flat = torch.cat([each.flatten() for each in ours])
    torch.testing.assert_close(flat, theirs.flatten(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_chat_with_images_has_the_ids_and_pixels_of_transformers(name, vision_model):
    first, *images = (picture(seed, size) for seed, size in enumerate(SIZES))
    messages = [
        {"role": "system", "content": "Be brief."},
        asking(first, " What is it? "),
        {"role": "assistant", "content": "A blot."},
        asking("Compare ", images[0], " and\n", *images[1:]),
    ]
    processor = processor_of(name)
    prompt = prompt_of(vision_model(name), messages)
    assert_as_in_transformers(prompt, processor, inputs_of(processor, messages))


_CROPS = {"pan_and_scan_min_crop_size": 256, "pan_and_scan_max_num_crops": 4}


@pytest.mark.parametrize(
    ("name", "options", "detail", "theirs"),
    [
        ("smolvlm", {"split_images": "off"}, "auto", {"do_image_splitting": False}),
        ("smolvlm", {}, "low", {"do_image_splitting": False}),
        ("smolvlm", {"max_image_pixels": 100**2}, "high", {"size": {"longest_edge": 96}}),
        ("gemma3", {"split_images": "on"}, "auto", {"do_pan_and_scan": True, **_CROPS}),
        ("gemma4-small", {"max_image_pixels": 150 * 36}, "auto", {"max_soft_tokens": 140}),
        ("gemma4-small", {"max_image_pixels": 150 * 36}, "low", {}),
        (
            "qwen3.5",
            {"max_image_pixels": 900},
            "auto",
            {"size": {"shortest_edge": 256, "longest_edge": 900}},
        ),
    ],
)
def test_flags_and_detail_shape_images_as_their_settings_do(
    name, options, detail, theirs, vision_model
):
    images, processor = [picture(0, (803, 290)), picture(1, (270, 601))], processor_of(name)
    content = [image_url(image, detail=detail) for image in images]
    prompt = prompt_of(vision_model(name), [{"role": "user", "content": content}], **options)
    text = processor.apply_chat_template([asking(*images)], add_generation_prompt=True)
    inputs = processor(
        [images], [text], add_special_tokens=False, return_tensors="pt", images_kwargs=theirs
    )
    assert_as_in_transformers(prompt, processor, inputs)


@pytest.mark.parametrize(
    ("family", "kind", "settings"),
    [
        (layouts.Siglip, "Siglip", {"size": {"height": 32, "width": 32}}),
        (layouts.Dinov2, "Bit", {"size": {"shortest_edge": 33}, "crop_size": 28}),
        (layouts.Dinov2, "Bit", {"size": {"shortest_edge": 21}, "crop_size": 28, "resample": 2}),
        (layouts.Siglip, "Siglip", {"do_rescale": False, "image_std": [90, 80, 70]}),
    ],
)
def test_the_encoders_of_composed_models_get_their_own_pixels(family, kind, settings, vision_model):
    theirs = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
    encoder = ModelSource(vision_model("gemma3")).shape.encoders[_engine.Modality.image]
    ours = family(json.loads(theirs.to_json_string()), encoder)
    for size in SIZES:
        layout = ours.lay_out(*size, None, False)
        [content] = Picture("", encoded(picture(0, size))).cut(layout, ours.resample)
        values = np.frombuffer(content, np.uint8).reshape(*layout.cuts[0][1][::-1], 3) / 255
        expected = theirs(picture(0, size))["pixel_values"][0].transpose(1, 2, 0)
        np.testing.assert_allclose((values - ours.mean) / ours.deviation, expected, atol=1e-6)


@pytest.mark.parametrize("name", FAMILIES)
def test_only_answers_are_labelled_among_images(name, vision_model):
    chat = [asking(picture(0)), "A blot.", asking(picture(1), " And?", picture(2)), "Two more."]
    chat = [{"role": "assistant", "content": m} if isinstance(m, str) else m for m in chat]
    codec = ModelSource(vision_model(name)).codec(None)
    example = codec.encode_chat(clean_messages(chat, ""), None, [1, 3], 10**4)
    assert example.ids == inputs_of(processor_of(name), chat, False)["input_ids"][0].tolist()
    # The same chat without its images has the same labels.
    plain = [m if m["role"] == "assistant" else asking("Q") for m in chat]
    expected = codec.encode_chat(clean_messages(plain, ""), None, [1, 3], 10**4).labels
    labelled = [(at, label) for at, label in enumerate(example.labels) if label != IGNORED]
    assert [label for _, label in labelled] == [label for label in expected if label != IGNORED]
    assert all(example.ids[at] == label for at, label in labelled)
    assert "Two more." in codec.tokenizer.decode([label for _, label in labelled])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_typed_placeholder_stays_text(name, vision_model):
    family = ModelSource(vision_model(name)).codec(None).processor.family
    typed = family.written + family.tokens[0]
    plain, own = (prompt_of(vision_model(name), [asking(t, picture())]) for t in ("A", typed))
    placeholder = plain.ids[plain.placed[0].medium.first_token]
    assert own.ids.count(placeholder) == plain.ids.count(placeholder)
    assert own.ids[own.placed[0].medium.first_token] == placeholder
    assert placeholder not in prompt_of(vision_model(name), [asking(typed)]).ids


def test_a_template_that_knows_no_images_gets_them_in_its_text(vision_model, tmp_path):
    (path := tmp_path / "own.jinja").write_text(template_of("qwen2_5"))
    chat = [{"role": "system", "content": "S"}, asking("A", picture(), "B")]
    own = prompt_of(vision_model("qwen3.5"), chat, chat_template=path).ids
    assert own == prompt_of(vision_model("qwen3.5"), chat).ids[: len(own)]


def turned(orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    return exif


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        *(("RGB", "JPEG", {"exif": turned(number)}) for number in range(1, 9)),
        *((mode, "JPEG", {"progressive": True}) for mode in ("L", "CMYK")),
        *((mode, "PNG", {}) for mode in ("RGBA", "LA", "L", "P", "1")),
        ("P", "PNG", {"transparency": 3}),
        ("RGB", "PNG", {"exif": turned(6)}),
        ("RGBA", "WEBP", {"exif": turned(8)}),
    ],
)
def test_files_decode_upright_and_on_white(mode, kind, options, tmp_path):
    image = picture(0, mode="RGBA" if "A" in mode else "RGB").convert(mode)
    (path := tmp_path / "image").write_bytes(encoded(image, kind, **options))
    with Image.open(path) as opened:
        upright = ImageOps.exif_transpose(opened)
    expected = transformers.image_transforms.convert_to_rgb(upright, return_numpy=True)
    header = Picture("", path.read_bytes())
    assert header.size == upright.size
    np.testing.assert_array_equal(header.decode(), expected)


@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0"])
def test_broken_exif_leaves_an_image_as_it_lies(kind, exif):
    content = encoded(picture(), kind, exif=exif, lossless=True)
    np.testing.assert_array_equal(Picture("", content).decode(), picture())


def test_sixteen_bits_of_grey_keep_their_range():
    grey = np.asarray(picture(mode="L"))
    decoded = Picture("", encoded(Image.fromarray(grey.astype(np.uint16) * 257))).decode()
    np.testing.assert_array_equal(decoded, np.stack([grey] * 3, -1))


def stating(width, height):
    """A PNG whose header has this size, and whose pixels are missing."""
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    whole = encoded(picture())
    return whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (encoded(picture(), "JPEG")[:400], "damaged or cut short"),
        (encoded(picture(), "JPEG")[:-200], "damaged or cut short"),
        (encoded(picture())[:-200], "damaged or cut short"),
        (encoded(picture(), "WEBP")[:-20], "damaged or cut short"),
        (encoded(picture(), "GIF"), "not a JPEG, PNG or WebP"),
        (encoded(picture(), "EPS"), "not a JPEG, PNG or WebP"),
        (encoded(picture(), save_all=True, append_images=[picture(1)]), "an animation"),
        (stating(10**5, 10**5), "100000 x 100000 pixels are over the limit of 80,000,000"),
        (stating(1, 201), "over 200 times the other"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_by_name(content, cause, vision_model):
    part = {"type": "image", "image": {"bytes": content, "path": "cat.jpg"}}
    with pytest.raises(InputError, match=f"^cat.jpg: .*{cause}"):
        prompt_of(vision_model("gemma3"), [{"role": "user", "content": [part]}]).media  # noqa: B018


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"content": [image_url(picture(), detail="fine")]}, '"detail" must be auto, low or high'),
        ({"content": [image_url(picture()) | {"max_pixels": 9}]}, '"max_pixels" in an image part'),
        ({"content": [image_url(picture())] * 129}, "over the limit of 128"),
        ({"content": [{"type": "image"}]}, "0 image files are given, but .* places for 1"),
        ({"content": [{"type": "video", "video": "a.mp4"}]}, 'of the type "video"'),
        ({"content": [{"type": "audio", "audio": b"RIFF"}]}, "this model takes no audio"),
        ({"content": [image_url(picture())], "role": "assistant"}, 'type "image" here'),
        ({"content": [image_url(picture())], "role": "system"}, "template"),
        ({"content": "\U0010fe00"}, "kept for internal use"),
        ({"content": "\U0010fe00", "media": ["a.png"]}, '"media" in a message'),
    ],
)
def test_what_would_not_reach_the_model_is_refused(message, cause, vision_model):
    with pytest.raises(InputError, match=cause):
        prompt_of(vision_model("gemma3"), [{"role": "user"} | message, asking("Well?")])


def test_a_setting_that_cannot_be_honoured_is_refused(vision_model, tmp_path):
    folder = shutil.copytree(vision_model("gemma3"), tmp_path / "model")
    with pytest.raises(InputError, match="--max-image-pixels has no effect"):
        prompt_of(folder, [asking(picture())], max_image_pixels=10**6)
    (folder / "processor_config.json").unlink()
    for stated in ({"do_resize": False}, {"do_flip": True}, {"image_processor_type": "Llava"}):
        (folder / "preprocessor_config.json").write_text(json.dumps(stated))
        with pytest.raises(InputError, match=f"preprocessor_config.json: {min(stated)}"):
            prompt_of(folder, [asking(picture())])


def test_the_files_of_a_row_go_to_its_parts_or_its_tags_or_else_first(tmp_path):
    a, b = media_of(clean_messages([asking(tmp_path / "a", tmp_path / "b")], ""))

    def bound(content):
        chat = clean_messages([{"role": "user", "content": content}], "")
        [message] = bind_media(chat, tmp_path, [a, b])
        assert message["media"] == [a, b]
        return message["content"].replace("\U0010fe00", "#")

    bare, tag = {"type": "image", "text": None}, {"type": "text", "text": "<image>"}
    assert bound([bare, tag, bare]) == "#<image>#"
    assert bound("<image>\nor <image>?") == "#\nor #?"
    assert bound("Which?") == "##Which?"
    with pytest.raises(InputError, match=r"2 image files are given, but .* places for 1"):
        bound("<image>")


def test_pillow_loads_only_for_an_image_and_is_named_if_it_is_missing():
    script = "import sys; sys.modules['PIL'] = None; import headrace.cli.generate; print('text')"
    script += "; import headrace.media.images"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout, "pip install 'headrace[vision]'" in result.stderr) == ("text\n", True)
