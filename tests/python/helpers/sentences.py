"""A tiny BERT in a sentence-transformers folder, and the embeddings that Transformers gives."""

import json
import string

import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer, BertTokenizer

TEXTS = ["The wheel turns", "a", "Water runs down the Race to the mill"]
_SIZES = {"hidden_size": 36, "intermediate_size": 53, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 3, "max_position_embeddings": 66, "pad_token_id": 0}


def save_tiny_bert(folder, family="bert"):
    """Each letter is a token, in either case. It pools by the mean, and normalises."""
    letters = [start + letter for start in ("", "##") for letter in string.ascii_letters]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    vocabulary = {token: at for at, token in enumerate(tokens)}
    BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained(folder)
    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.for_model(family, vocab_size=len(tokens), **_SIZES))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [{"type": f"sentence_transformers.models.{k}", "path": v} for k, v in paths.items()]
    (folder / "1_Pooling").mkdir()
    for name, content in {
        "modules.json": modules,
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
        "sentence_bert_config.json": {"max_seq_length": 64},
    }.items():
        (folder / name).write_text(json.dumps(content))
    return folder


@torch.no_grad()
def expected(folder, texts, pooling="mean", normalises=True, most=64):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model, vectors = AutoModel.from_pretrained(folder, dtype=torch.float32), []
    for text in texts:
        ids = tokenizer(text, truncation=True, max_length=most, return_tensors="pt").input_ids
        rows = model(ids).last_hidden_state[0]
        pooled = {"mean": rows.mean(0), "max": rows.amax(0), "cls": rows[0], "last": rows[-1]}
        vectors.append(pooled[pooling])
    return (
        torch.nn.functional.normalize(torch.stack(vectors)) if normalises else torch.stack(vectors)
    )
