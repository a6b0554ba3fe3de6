"""The forms that conversations take for a model without a chat template."""

PLAIN = """\
{{ bos_token }}
{%- for message in messages %}
    {{- message.role | capitalize }}: {{ message.content }}
    {{- eos_token if message.role == "assistant" }}
    {{- "\\n\\n" if add_generation_prompt or not loop.last }}
{%- endfor %}
{{- "Assistant:" if add_generation_prompt }}"""

# RWKV's, from RWKV-v7/RWKV7-G1x-templates.txt in RWKV-LM. A blank line parts the turns, so the
# models have seen none in a user's or the system's. The prompt must not end in a space, which
# belongs to the reply's first token.
RWKV = """\
{% for message in messages %}
    {{- message.role | capitalize ~ ": " }}
    {%- if message.role != "assistant" %}
        {%- set lines = message.content.replace("\\r\\n", "\\n").split("\\n") %}
        {{- lines | reject("eq", "") | join("\\n") | trim }}
    {%- elif message.reasoning_content %}
        {{- "<think>\\n" ~ message.reasoning_content | trim ~ "\\n</think>\\n" }}
        {{- message.content | trim }}
    {%- else %}
        {{- message.content | trim }}
    {%- endif %}
    {{- "\\n\\n" }}
    {{- eos_token if loop.last and message.role == "assistant" and not add_generation_prompt }}
{%- endfor %}
{{- "Assistant:" if add_generation_prompt }}"""


def name_of_form(template: str) -> str:
    return "RWKV's form" if template == RWKV else "the plain template"
