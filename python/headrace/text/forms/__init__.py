"""The forms in which models write reasoning and tool calls. The chat template tells which."""

import copy
from functools import lru_cache

from headrace.text.forms.form import Conventions, Form
from headrace.text.forms.gemma import Gemma
from headrace.text.forms.harmony import Harmony
from headrace.text.forms.json_calls import Llama, Mistral
from headrace.text.forms.learned import Learned
from headrace.text.forms.tags import Tags

__all__ = ["FORMS", "Conventions", "Form", "form_of"]

FORMS = (Harmony(), Gemma(), Tags(), Mistral(), Llama(), Form())


@lru_cache(maxsize=16)
def form_of(template: str) -> Form:
    form = next((form for form in FORMS if form.is_in(template)), None)
    form = form or ("tool_calls" in template and Learned.of(template)) or Form()
    if "[THINK]" in template:
        form = copy.copy(form)
        form.think, form.end_think = "[THINK]", "[/THINK]"
    return form
