"""Chat templates, one for each way of writing tool calls, with markers that no model has."""

_TOOLS = "{% if tools %}<|tools|>{{ tools | tojson }}<|stop|>{% endif %}"
_RAW = "{{ v if v is string else v | tojson }}"
_THOUGHT = "{% if m.reasoning_content %}<muse>{{ m.reasoning_content }}</muse>{% endif %}"


def make_template(calls, *, text="{{ m.content }}", prompt="", end="<|stop|>"):
    """A template whose assistant writes `text`, and then `calls` if it has any."""
    return (
        _TOOLS + "{% for m in messages %}<|turn|>{{ m.role }}:"
        "{% if m.role == 'assistant' %}" + text + "{% if m.tool_calls %}" + calls + "{% endif %}"
        "" + end + "{% else %}{{ m.tool_call_id }}{{ m.content }}<|stop|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant:" + prompt + "{% endif %}"
    ).replace("\n", "{{ '\\n' }}")


def each_call(text, separator=""):
    """`text` for each call, in which `f` is its function."""
    return (
        "{% for c in m.tool_calls %}{% set f = c.function %}" + text
        + "{% if not loop.last %}" + separator + "{% endif %}{% endfor %}"
    )  # fmt: skip


def each_pair(text, separator=""):
    """`text` for each argument, in which `k` is its key and `v` its value."""
    return (
        "{% for k, v in f.arguments.items() %}" + text
        + "{% if not loop.last %}" + separator + "{% endif %}{% endfor %}"
    )  # fmt: skip


_NAME = "{{ f.name }}"
_JSON = "{{ f.arguments | tojson }}"
_TYPE = (
    "{{ 'string' if v is string else 'boolean' if v is boolean else 'number' if v is number"
    " else 'null' if v is none else 'object' if v is mapping else 'array' }}"
)
_DIALECT = (
    "{% macro show(v) %}{% if v is string %}<q>{{ v }}<q>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v | dictsort %}{{ k }}:{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_XML_CALLS = "\n<acts>\n" + each_call(
    f'<act name="{_NAME}">\n' + each_pair(f'<arg name="{{{{ k }}}}">{_RAW}</arg>\n') + "</act>\n"
) + "</acts>"  # fmt: skip

TEMPLATES = {
    "object": make_template(
        each_call("<act>\n{{ f | tojson }}\n</act>", "\n"), text=_THOUGHT + "{{ m.content }}"
    ),
    "object_list": make_template(
        "<|do|>["
        + each_call(
            f'{{"n": {{{{ loop.index }}}}, "with": {_JSON}, "tool": "{_NAME}", '
            '"id": "{{ c.id }}"}',
            ", ",
        )
        + "]"
    ),
    "nested_object": make_template(each_call("```act\n{{ c | tojson(indent=1) }}\n```", "\n")),
    "untagged_object": make_template(
        "{% set f = m.tool_calls[0].function %}{{ f | tojson }}",
        text="{{ m.content if not m.tool_calls }}",
    ),
    "name_as_key": make_template(
        "<|do|>[" + each_call(f'{{"{_NAME}": {_JSON}}}', ", ") + "]<|od|>"
    ),
    "name_and_json": make_template(
        "<|all|>"
        + each_call(f"<|one|>fn.{_NAME}:{{{{ loop.index0 }}}}<|args|>{_JSON}<|done|>")
        + "<|lla|>"
    ),
    "id_for_name": make_template(each_call(f"<|one|>{{{{ c.id }}}}<|args|>{_JSON}<|done|>")),
    "short_ids": make_template(
        each_call(
            "{{ raise_exception('Bad id') if c.id | length != 9 }}"
            f"[DO]{_NAME}[ID]{{{{ c.id }}}}[WITH]{_JSON}"
        )
    ),
    "text_arguments": make_template(each_call("<act={{ f.name }}>{{ '' + f.arguments }}</act>")),
    "xml": make_template(
        _XML_CALLS,
        text="<muse>\n{{ m.reasoning_content }}\n</muse>\n{{ m.content }}",
        prompt="<muse>\n{{ '\\n</muse>' if enable_thinking is false }}",
    ),
    "padded_xml": make_template(
        each_call(
            f"<act>\n<fn={_NAME}>\n"
            + each_pair("<arg={{ k }}>\n{{ v }}\n</arg>\n")
            + "</fn>\n</act>",
            "\n",
        )
    ),
    "keys_as_tags": make_template(
        each_call(f"<act>{_NAME}\n" + each_pair("<{{ k }}>" + _RAW + "</{{ k }}>\n") + "</act>")
    ),
    "cdata": make_template(
        each_call(
            f'<fn name="{_NAME}">'
            + each_pair(
                '<arg name="{{ k }}">{% if v is string and ("<" in v or "\\n" in v) %}'
                "<![CDATA[{{ v }}]]>{% else %}{{ v }}{% endif %}</arg>"
            )
            + "</fn>"
        )
    ),
    "token_within_tags": make_template(
        each_call(
            f'<§do name="{_NAME}">\n'
            + each_pair(f'<§arg name="{{{{ k }}}}" raw="{{{{ v is string }}}}">{_RAW}</§arg>\n')
            + "</§do>"
        )
    ),
    "typed_regions": make_template(
        "<|in|>acts<|go|>"
        + each_call(
            f'<|in|>act tool="{_NAME}" n="{{{{ loop.index }}}}"<|go|>'
            + each_pair(f'<|in|>arg key="{{{{ k }}}}" type="{_TYPE}"<|go|>{_RAW}<|out|>arg<|go|>')
            + "<|out|>act<|go|>"
        )
        + "<|out|>acts<|go|>",
        text="{% if thinking is not false %}<|in|>muse<|go|>{{ m.reasoning_content }}"
        "<|out|>muse<|go|>{% endif %}<|in|>say<|go|>{{ m.content }}<|out|>say<|go|>",
        prompt="<|in|>{{ 'say' if thinking is false else 'muse' }}<|go|>",
        end="<|out|>turn<|go|><|stop|>",
    ),
    "python": make_template(
        "<|do|>["
        + each_call(f"{_NAME}(" + each_pair("{{ k }}={{ v | tojson }}", ", ") + ")", ", ")
        + "]<|od|>"
    ),
    "python_lines": make_template(
        "```act\n"
        + each_call(f"{_NAME}(" + each_pair("{{ k }}={{ '%r' % (v,) }}", ", ") + ")", "\n")
        + "\n```"
    ),
    "python_raw": make_template(
        "[" + each_call(f"{_NAME}(" + each_pair('{{ k }}="{{ v }}"', ", ") + ")", ", ") + "]"
    ),
    "python_unquoted": make_template(
        "[" + each_call(f"{_NAME}(" + each_pair("{{ k }}={{ v }}", ", ") + ")", ", ") + "]"
    ),
    "json_dialect": _DIALECT
    + make_template(each_call(f"<|do|>run:{_NAME}{{{{ show(f.arguments) }}}}<|od|>")),
    "channels": make_template(
        "{% set f = m.tool_calls[0].function %}"
        f" for=tools.{_NAME}<|lane|>work json<|text|>{_JSON}",
        text="{% if m.reasoning_content %}<|lane|>muse<|text|>{{ m.reasoning_content }}"
        "<|next|><|turn|>assistant:{% endif %}"
        "{% if not m.tool_calls %}<|lane|>say<|text|>{{ m.content }}{% endif %}",
        end="{{ '<|wait|>' if m.tool_calls else '<|stop|>' }}",
    ),
    "recipients": make_template(
        each_call(
            f' to={_NAME}<|text|><act name="{_NAME}">\n'
            + each_pair(f'<arg name="{{{{ k }}}}">{_RAW}</arg>\n')
            + "</act>",
            "<|next|><|turn|>assistant:",
        ),
        text="{% if m.reasoning_content %} to=self<|text|>{{ m.reasoning_content }}"
        "<|next|><|turn|>assistant:{% endif %}"
        "{% if not m.tool_calls %} to=user<|text|>{{ m.content }}{% endif %}",
    ),
    "authors": make_template(
        each_call(f'{_NAME}<|json|>{{"name":"{_NAME}","args":{_JSON}}}<|next|>', "<|model|>"),
        text="{% if m.content %}<|text|>{{ m.content }}<|next|>{{ '<|model|>' if m.tool_calls }}"
        "{% endif %}",
    ),
}
# What a tokenizer for these templates has as special tokens.
SPECIAL_TOKENS = [
    *(f"<|{word}|>" for word in ["turn", "stop", "do", "od", "all", "lla", "one", "args", "done"]),
    *(
        f"<|{word}|>"
        for word in ["in", "out", "go", "lane", "text", "next", "wait", "json", "model"]
    ),
    *("<act>", "</act>", "</arg>", "<muse>", "</muse>", "<q>", "[DO]", "[ID]", "[WITH]", "§"),
]
