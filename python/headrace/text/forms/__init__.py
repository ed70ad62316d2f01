"""The forms in which models write reasoning and tool calls. The chat template tells which."""

from headrace.text.forms.form import Form
from headrace.text.forms.gemma import Gemma
from headrace.text.forms.harmony import Harmony
from headrace.text.forms.json_calls import Llama, Mistral
from headrace.text.forms.tags import Tags

__all__ = ["FORMS", "Form", "form_of"]

FORMS = (Harmony(), Gemma(), Tags(), Mistral(), Llama(), Form())


def form_of(template: str) -> Form:
    return next(form for form in FORMS if form.is_in(template))
