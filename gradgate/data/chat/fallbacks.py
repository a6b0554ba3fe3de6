"""The chat templates for a model that has none."""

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
{% macro cleaned(text) %}
    {{- text.replace("\\r\\n", "\\n").split("\\n") | reject("eq", "") | join("\\n") | trim -}}
{% endmacro %}
{% macro compact(value) %}
    {{- value | tojson(separators=(",", ":")) -}}
{% endmacro %}
{% if tools %}
    {{- "System: " }}
    {{- cleaned(messages[0].content) ~ "\\n" if messages[0].role == "system" }}
    {{- "Tools:\\n[\\n" }}
    {%- for tool in tools %}
        {%- set function = tool.function or tool %}
        {%- set schema = function.parameters or function.arguments or {} %}
        {{- '{"name":' ~ compact(function.name or "") }}
        {{- ',"description":' ~ compact(function.description) if function.description }}
        {%- set is_schema = schema.type is string or schema.properties is mapping %}
        {{- ',"arguments":' ~ compact((schema.properties or {}) if is_schema else schema) }}
        {{- "}\\n" if loop.last else "},\\n" }}
    {%- endfor %}
    {{- "]\\nReturn only a JSON function call.\\n\\n" }}
{%- endif %}
{% for message in messages %}
    {%- if message.role == "assistant" %}
        {{- "Assistant: " }}
        {%- if message.reasoning_content %}
            {{- "<think>\\n" ~ message.reasoning_content | trim ~ "\\n</think>\\n" }}
        {%- endif %}
        {%- set text = (message.content or "") | trim %}
        {{- text }}
        {%- for call in message.tool_calls or [] %}
            {{- "\\n" if text or not loop.first }}
            {{- '```json\\n{"name":' ~ compact(call.function.name) }}
            {{- ',"arguments":' ~ compact(call.function.arguments) ~ "}\\n```" }}
        {%- endfor %}
        {{- "\\n\\n" }}
        {{- eos_token if loop.last and not add_generation_prompt }}
    {%- elif message.role == "tool" %}
        {{- "User: " if loop.first or messages[loop.index0 - 1].role != "tool" }}
        {{- ("Function output:\\n" ~ cleaned(message.content)) | trim ~ "\\n" }}
        {{- "\\n" if loop.last or messages[loop.index0 + 1].role != "tool" }}
    {%- elif not (tools and loop.first and message.role == "system") %}
        {{- message.role | capitalize ~ ": " ~ cleaned(message.content) ~ "\\n\\n" }}
    {%- endif %}
{%- endfor %}
{{- "Assistant:" if add_generation_prompt }}"""


def name_of_form(template: str) -> str:
    return "the plain template" if template == PLAIN else "RWKV's form"
