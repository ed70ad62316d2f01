"""A plan for inference in words, for `plan`, `serve` and `batch`."""

from headrace._engine import format_size
from headrace.report.plan import LIMITS, Lines, Plan, describe_homes, memory_lines

_DRAFTERS = {
    "ngram": "n-grams",
    "model": "the draft model and n-grams",
    "mtp": "the MTP head and n-grams",
    "self": "a four-bit copy of the model and n-grams",
}


def describe_speculation(plan: Plan) -> str:
    if plan["speculation"] == "off":
        return "off"
    text = f"{_DRAFTERS[plan['speculation']]}, up to {plan['draft_rows']:,} guesses a pass"
    if homes := describe_homes(plan["placement"]["draft"]):
        text += f", with {homes}"
    if (beside := plan["kv_tokens_beside_draft"]) < plan["kv_tokens"]:
        text += f", which the KV cache takes beyond {beside:,} tokens"
    return text


def serving_lines(plan: Plan) -> Lines:
    weights = describe_homes(plan["placement"]["weights"])
    if plan["streamed_in_place_bytes"]:
        weights += f", {format_size(plan['streamed_in_place_bytes'])} streamed from its files"
    tiers = {"kv_tokens": "", "kv_ram_tier_tokens": " in RAM", "kv_disk_tokens": " on disk"}
    cache = ", ".join(f"{plan[key]:,} tokens{place}" for key, place in tiers.items() if plan[key])
    if plan["kv_token_bytes"]:
        cache += f", at {format_size(plan['kv_token_bytes'])} a token"
        cache += " in int8" * (plan["kv_type"] == "int8")
    if (held := plan.get("kv_pool_layers")) and held < plan["kv_layers"]:
        spilled = f"{cache}, with {held} layers at a time on the device"
        cache = spilled if plan["kv_ram_tier_tokens"] else "none: each layer overwrites the last"
    for key, what in (("window_bytes", "sliding windows"), ("state_bytes", "recurrent state")):
        if plan[key]:
            cache += f", and {format_size(plan[key])} a sequence for its {what}"
    lines = [
        ("weights", weights),
        ("KV cache", cache),
        ("context", f"{plan['context_tokens']:,} tokens"),
        ("step", f"up to {plan['step_tokens']:,} tokens of {plan['sequences']:,} sequences"),
        ("speculation", describe_speculation(plan)),
        *memory_lines(plan),
    ]
    if "step_seconds" in plan:
        one = f"{plan['tokens_per_second']:,.2f} tokens/s, limited by {LIMITS[plan['limited_by']]}"
        one += ", before speculation" * (plan["speculation"] != "off")
        many = f"{plan['batch_tokens_per_second']:,.1f} tokens/s over {plan['sequences']:,} streams"
        prefill = f"{plan['prefill_tokens_per_second']:,.0f} tokens/s"
        lines += [("one stream", one), ("all streams", many), ("prefill", prefill)]
    if plan.get("advice"):
        lines.append(("streaming", plan["advice"]))
    return lines + [("note", text) for text in plan["notes"]]
