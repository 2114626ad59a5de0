"""The request types of the Messages API. `api/nested.py` explains their tags."""

from typing import Any

from stoker.api.nested import ANY_TYPE, Nested, OtherObject, Variant, parse_nested
from stoker.api.openai.fields import SingleChoiceFields
from stoker.engine.request import Constraint

DATE_SUFFIX = r"_\d{8}"  # The version of a tool that Anthropic defines, as in bash_20250124.
_DATED = f"({DATE_SUFFIX})?"

# Tools


class ClientTool(Variant, kw_only=True):
    """A tool that the client runs."""

    input_examples: list[Any] = []
    strict: bool = False


class NamedTool(ClientTool, kw_only=True):
    """A tool that the model sees as one function."""

    name: str


class SchemaTool(NamedTool, tag=f"(custom{_DATED})?"):
    """A tool that the client describes with a JSON schema."""

    selecting_field = "input_schema"

    description: str = ""
    input_schema: dict[str, Any] = {}


class BashTool(NamedTool, tag=f"bash{_DATED}"):
    """Runs commands in a persistent shell."""


class TextEditorTool(NamedTool, tag=f"text_editor{_DATED}"):
    """Views, creates and edits text files."""

    max_characters: int = 0


class MemoryTool(NamedTool, tag=f"memory{_DATED}"):
    """Keeps notes in files that outlast the conversation."""


class ComputerUseTool(NamedTool, tag=f"computer{_DATED}"):
    """Controls a mouse, a keyboard and a screen."""

    display_width_px: int
    display_height_px: int
    enable_zoom: bool = False


class WaitTool(NamedTool, tag=f"wait{_DATED}"):
    """Waits for the result of a tool call that is still running."""

    max_wait_seconds: int = 0


class Toolset(ClientTool, tag=f"(computer|browser)_toolset{_DATED}"):
    """A group of tools. `configs` enables or disables them by name."""

    configs: dict[str, Any] = {}


class ToolsetMemberConfig(Nested):
    """The settings of one tool in a toolset."""

    enabled: bool | None = None


BuiltinTool = BashTool | TextEditorTool | MemoryTool | ComputerUseTool | WaitTool
Tool = SchemaTool | BuiltinTool | Toolset | OtherObject


class ToolChoiceMode(Variant, tag=ANY_TYPE, kw_only=True):
    """Whether the model may (auto), must (any) or must not (none) call a tool."""

    disable_parallel_tool_use: bool = False


class NamedToolChoice(ToolChoiceMode, tag="tool"):
    """Forces a call of one tool."""

    name: str


# The content of a system prompt, a message, a tool result or a document


class TextBlock(Variant, tag="text"):
    """Plain text."""

    text: str


class Base64Source(Variant, tag="base64"):
    """An image that is sent inline."""

    media_type: str
    data: str


class UrlSource(Variant, tag="url"):
    """An image that the server fetches."""

    url: str


class ImageBlock(Variant, tag="image"):
    """An image, for a model that takes them."""

    source: Base64Source | UrlSource | OtherObject


class TextSource(Variant, tag="text"):
    """A document of plain text."""

    data: str


class ContentSource(Variant, tag="content"):
    """A document made of content blocks."""

    content: "str | list[ContentBlock]" = []


class DocumentBlock(Variant, tag="document"):
    """A document. The model can read it if its source is text or content blocks."""

    source: TextSource | ContentSource | OtherObject
    title: str = ""
    context: str = ""


class SearchResultBlock(Variant, tag="search_result"):
    """A search result that the client found."""

    title: str = ""
    source: str = ""
    content: "str | list[ContentBlock]" = []


class ToolReferenceBlock(Variant, tag="tool_reference"):
    """A tool that a tool search found."""

    tool_name: str


class BrowserStateBlock(Variant, tag="browser_state"):
    """The browser's tabs, in the result of a browser tool."""

    tabs: list[Any] = []
    state_changes: list[Any] = []


ContentBlock = (
    TextBlock
    | ImageBlock
    | DocumentBlock
    | SearchResultBlock
    | ToolReferenceBlock
    | BrowserStateBlock
    | OtherObject
)

# The blocks that only a message can hold


class ThinkingBlock(Variant, tag="thinking"):
    """The reasoning of an earlier turn. If it was not displayed, it is in the signature."""

    thinking: str = ""
    signature: str = ""


class ToolUseBlock(Variant, tag="(mcp_)?tool_use"):
    """A tool call of an earlier turn."""

    id: str
    name: str
    toolset_name: str | None = None
    input: Any = None


class ToolResultBlock(Variant, tag="(mcp_)?tool_result"):
    """The result of a tool call."""

    tool_use_id: str
    content: str | list[ContentBlock] = []
    status: str = ""
    is_error: bool = False


class InlineTool(Variant, tag="tool_definition"):
    """A tool that is defined where it is added."""

    definition: Tool


class ToolByName(Variant, tag="tool_reference"):
    """A tool that was defined earlier."""

    name: str


class ToolChangeBlock(Variant, tag="tool_(addition|removal)"):
    """Adds or removes a tool in the middle of a conversation."""

    tool: InlineTool | ToolByName | OtherObject


class CompactionBlock(Variant, tag="compaction"):
    """A summary that replaces the messages before it."""

    content: str = ""
    encrypted_content: str = ""
    tool_changes: list[ToolChangeBlock] = []


_SERVER_BLOCK_TYPES = (
    "redacted_thinking",
    "server_tool_use",
    "web_search_tool_result",
    "web_fetch_tool_result",
    "tool_search_tool_result",
    "code_execution_tool_result",
    "bash_code_execution_tool_result",
    "text_editor_code_execution_tool_result",
    "advisor_tool_result",
    "container_upload",
    "mcp_tool_listing",
    "fallback",
)


class ServerBlock(Variant, tag="|".join(_SERVER_BLOCK_TYPES)):
    """Work that Anthropic's servers did, in a conversation that began there. It is skipped."""


MessageBlock = (
    ToolUseBlock
    | ToolResultBlock
    | ThinkingBlock
    | ToolChangeBlock
    | CompactionBlock
    | ServerBlock
    | ContentBlock
)

# The request


class OutputConfig(Nested):
    """Settings of the reply."""

    effort: str | None = None


class MessageParam(Nested):
    """One message, whose role is user, assistant or system."""

    role: str
    content: str | list[MessageBlock] = []
    output_config: OutputConfig | None = None
    clear_at: str = ""


class EditQuantity(Nested):
    """A number of tokens, tool uses or turns, in a context edit."""

    type: str = ""
    value: int | None = None


class ClearThinkingEdit(Variant, tag="clear_thinking_.*"):
    """Drops the reasoning of older turns. `keep` is "all" or a number of turns."""

    keep: str | EditQuantity


class TriggeredEdit(Variant, tag=ANY_TYPE):
    """A context edit that Stoker does not make. It is refused once its trigger is reached."""

    trigger: EditQuantity


class ContextManagement(Nested):
    """Edits that shorten the conversation."""

    edits: list[ClearThinkingEdit | TriggeredEdit] = []


class ThinkingConfig(Nested):
    """Whether the model reasons, for how many tokens, and whether the reply shows it."""

    type: str = ""
    budget_tokens: int | None = None
    display: str = ""


class Resumption(Nested):
    """Asks for a reply that can be resumed, which is refused if it is enabled."""

    type: str = ""


class MessagesInput(Nested, kw_only=True):
    """The fields of a Messages request that decide its prompt."""

    model: str = ""
    messages: list[MessageParam]
    system: str | list[ContentBlock] = []
    tools: list[Tool] = []
    tool_choice: NamedToolChoice | ToolChoiceMode
    thinking: ThinkingConfig
    output_config: OutputConfig
    context_management: ContextManagement
    resumption: Resumption
    chat_template_kwargs: dict[str, Any] = {}


class CreateMessageInput(MessagesInput):
    """The prompt and the token limit of a request to create a message."""

    max_tokens: int


class OutputSchema(Variant, tag="json_schema"):
    """The JSON schema that the answer must match."""

    schema: dict[str, Any]


class MessagesRequest(SingleChoiceFields, kw_only=True):
    """The sampling and output fields of a Messages request."""

    stop_sequences: list[str] = []
    output_config: dict[str, Any] = {}
    output_format: dict[str, Any] = {}  # The older spelling of output_config.format.

    def _list_constraints(self) -> list[Constraint]:
        formats = {
            "output_config.format": self.output_config.get("format"),
            "output_format": self.output_format,
        }
        constraints = []
        for location, value in formats.items():
            if value is None or value == {}:
                continue
            given: Variant = parse_nested(value, OutputSchema | OtherObject, location)
            if not isinstance(given, OutputSchema):
                given.refuse_type()
            constraints.append(Constraint("json", given.schema, location))
        return constraints + super()._list_constraints()
