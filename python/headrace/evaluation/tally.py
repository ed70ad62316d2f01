"""From the outcomes of cases to the figures of a result."""

import math
from collections import Counter
from typing import Any

from headrace.data.forms import named_media
from headrace.evaluation.cases import GENERATED, Case
from headrace.evaluation.window import Outcome


class Tally:
    def __init__(self, judges: dict[str, Any], show: int) -> None:
        """`judges` holds, by metric, what takes the outputs: see overlap.py and scripts.py."""
        self.counts: Counter[str] = Counter()
        self.samples: list[dict[str, Any]] = []
        self._judges, self._show = judges, show
        self._logprob = 0.0
        self._right = {"accuracy": 0, "accuracy_norm": 0}

    def add(self, case: Case, outcomes: list[Outcome]) -> None:
        self.counts.update(["examples", *case.metrics])
        self.counts["prompt_tokens"] += sum(outcome.prompt_tokens for outcome in outcomes)
        sample: dict[str, Any] = {}
        if "perplexity" in case.metrics:
            self._logprob += outcomes[0].logprob
            self.counts["scored_tokens"] += outcomes[0].tokens
        if "choice" in case.metrics:
            plain = [outcome.logprob for outcome in outcomes]
            pairs = zip(outcomes, case.texts, strict=True)
            normed = [outcome.logprob / (len(text) or outcome.tokens) for outcome, text in pairs]
            for name, scores in zip(self._right, (plain, normed), strict=True):
                self._right[name] += scores.index(max(scores)) == case.answer
            sample = {"output": case.texts[plain.index(max(plain))], "logprobs": plain}
        if case.metrics & GENERATED:
            sample = {"output": outcomes[-1].text}
            self.counts["output_tokens"] += outcomes[-1].tokens
            for name in case.metrics & GENERATED:
                self._judges[name].add(outcomes[-1].text, case.texts)
        if sample and len(self.samples) < self._show:
            turns = [] if isinstance(case.prompt, str) else named_media(case.prompt.messages)
            prompt = turns[-1]["content"] if turns else str(case.prompt)
            self.samples.append(
                {"prompt": prompt, "reference": (case.texts or [""])[case.answer]} | sample
            )

    def result(self) -> dict[str, Any]:
        figures = {}
        if self.counts["perplexity"]:
            loss = -self._logprob / self.counts["scored_tokens"]
            figures = {"perplexity": math.exp(min(loss, 700)), "loss": loss}
        if self.counts["choice"]:
            figures |= {name: right / self.counts["choice"] for name, right in self._right.items()}
        for name, judge in self._judges.items():
            figures |= judge.result(self.counts[name]) if self.counts[name] else {}
        sums = ("examples", "prompt_tokens", "scored_tokens", "output_tokens")
        result: dict[str, Any] = {name: self.counts[name] for name in sums} | {"metrics": figures}
        if self.counts["bleu"]:
            result["bleu_signature"] = self._judges["bleu"].signature
        return result | {"samples": self.samples}
