"""A chat template in the Harmony format, and helpers that write such outputs and prompts."""

TAGS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]
TAGS += ["<|call|>", "<|return|>"]

# It has the limits of gpt-oss's own: one system message, one call in a turn, results that belong to
# the latest call, and failures on a missing description or on content beside reasoning.
TEMPLATE = """\
{%- macro say(header, body, end='<|end|>') %}<|start|>{{ header }}<|message|>{{ body + end }}
{%- endmacro %}
{{- say('system', 'Reasoning: ' + reasoning_effort | default('medium')) }}
{%- set brief = namespace(text='', callee=none) %}
{%- if messages[0].role in ('system', 'developer') %}
  {%- set brief.text = '# Instructions\\n\\n' + messages[0].content %}
{%- endif %}
{%- for tool in (tools or []) | map(attribute='function') %}
  {%- set brief.text = brief.text + '\\n' + tool.name + ': ' + tool.description %}
  {%- for key, spec in ((tool.parameters or {}).properties or {}).items() %}
    {%- set is_required = key in (tool.parameters.required or []) %}
    {%- set default = '=' + spec.default if spec.enum and spec.default is defined else '' %}
    {%- set brief.text = brief.text + ' ' + key + ('' if is_required else '?') + default %}
  {%- endfor %}
{%- endfor %}
{{- say('developer', brief.text) if brief.text }}
{%- for m in messages %}
  {%- if m.role == 'user' %}{{ say('user', m.content) }}
  {%- elif m.role == 'tool' %}
    {%- set author = 'functions.' + brief.callee %}
    {{- say(author + ' to=assistant<|channel|>commentary', m.content | tojson) }}
  {%- elif m.role != 'assistant' %}
  {%- elif '<|channel|>' in m.content + m.thinking | default('') %}{{ raise_exception('tags') }}
  {%- elif m.tool_calls %}
    {{- raise_exception('content and thinking') if m.content and m.thinking }}
    {%- set later = messages[loop.index:] | selectattr('role', 'eq', 'assistant') %}
    {%- if (m.content or m.thinking) and not later | rejectattr('tool_calls') | list %}
      {{- say('assistant<|channel|>analysis', m.content or m.thinking) }}
    {%- endif %}
    {%- set call = m.tool_calls[0].function %}
    {%- set brief.callee = call.name %}
    {%- set header = 'assistant to=functions.' + call.name + '<|channel|>commentary json' %}
    {{- say(header, call.arguments | tojson, '<|call|>') }}
  {%- else %}
    {%- set brief.callee = none %}
    {{- say('assistant<|channel|>final', m.content) }}
  {%- endif %}
{%- endfor %}
{{- '<|start|>assistant' if add_generation_prompt }}"""


def turn(*messages):
    """A model's output for these pairs of a header and a body, less the tag that ends the turn."""
    texts = (f"<|channel|>{header}<|message|>{body}" for header, body in messages)
    return "<|end|><|start|>assistant".join(texts)
