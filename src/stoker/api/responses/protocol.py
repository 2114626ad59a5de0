"""The request types of the Responses API. `api/nested.py` explains their tags."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from stoker.api.nested import Nested, OtherObject, Variant, parse_nested
from stoker.api.openai.fields import SingleChoiceFields, parse_response_format
from stoker.engine.client_input import ClientInput
from stoker.engine.request import Constraint

# Tools


class DescribedTool(Variant, kw_only=True):
    """A tool that the client describes."""

    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class FunctionTool(DescribedTool, tag="(function)?"):
    """A function whose arguments have a JSON schema."""

    name: str


class CustomToolFormat(Nested):
    """The grammar that a custom tool's input should match. The model is told, not constrained."""

    definition: str = ""
    syntax: str | None = None


class CustomTool(DescribedTool, tag="custom"):
    """A tool whose input is free text."""

    name: str
    format: CustomToolFormat


class NamespaceTool(Variant, tag="namespace"):
    """A named group of function and custom tools."""

    name: str
    description: str = ""
    tools: list[FunctionTool | CustomTool | OtherObject] = []


class ToolSearchTool(DescribedTool, tag="tool_search"):
    """Looks up more tools. It is supported if `execution` is "client"."""

    execution: str = ""


class Skill(Nested):
    """A directory with a SKILL.md, which the model can read through the shell."""

    name: str
    path: str
    description: str = ""


class LocalEnvironment(Variant, tag="(local)?"):
    """A shell on the client's machine."""

    skills: list[Skill] = []


class ShellTool(Variant, tag="shell"):
    """Runs shell commands. It is supported if its environment is local."""

    environment: LocalEnvironment | OtherObject


class LocalShellTool(Variant, tag="local_shell"):
    """Runs one program on the client's machine."""


class ApplyPatchTool(Variant, tag="apply_patch"):
    """Creates, updates or deletes a file."""


class ComputerTool(Variant, tag="computer(_use_preview)?"):
    """Controls a mouse and a keyboard."""

    display_width: int = 0
    display_height: int = 0
    environment: str = ""


BuiltinTool = ShellTool | LocalShellTool | ApplyPatchTool | ComputerTool
Tool = FunctionTool | CustomTool | NamespaceTool | ToolSearchTool | BuiltinTool | OtherObject


class FunctionReference(Variant, tag="function|custom"):
    """Names a function or custom tool."""

    name: str
    namespace: str | None = None


class NamespaceReference(Variant, tag="namespace"):
    """Names all the tools of a namespace."""

    name: str


# A built-in tool is named by its type alone.
ToolReference = FunctionReference | NamespaceReference | OtherObject


class AllowedTools(Variant, tag="allowed_tools"):
    """Limits the model to some tools, which it may (auto) or must (required) call."""

    tools: list[ToolReference]
    mode: str = ""


# Content parts


class TextPart(Variant, tag="((input|output|summary|reasoning)_)?text"):
    """Plain text."""

    text: str


class RefusalPart(Variant, tag="refusal"):
    """The text with which a model declined to answer."""

    refusal: str


class ImagePart(Variant, tag="input_image|computer_screenshot"):
    """An image, by its URL or as a data URL."""

    image_url: str = ""


class AttachmentPart(Variant, tag="input_(file|audio|video).*"):
    """A file, audio or video, which the model cannot be given."""


ContentPart = TextPart | RefusalPart | ImagePart | AttachmentPart | OtherObject

# Input items


class MessageItem(Variant, tag="(message)?"):
    """A message, whose role is user, assistant, system or developer."""

    role: str
    content: str | list[ContentPart] = []


class ItemReference(Variant, tag="(item_reference)?"):
    """Names an output item of a stored response."""

    id: str


class AgentMessage(Variant, tag="agent_message"):
    """A message from one agent to another."""

    author: str = ""
    recipient: str = ""
    content: str | list[ContentPart] = []


class ReasoningText(Nested):
    """A piece of reasoning, or of its summary."""

    text: str = ""


class ReasoningItem(Variant, tag="reasoning"):
    """The reasoning of an earlier turn. The summary is used if there is no content."""

    content: str | list[ReasoningText] = []
    summary: str | list[ReasoningText] = []


class NamedCall(Variant, kw_only=True):
    """A call of a tool that the client named."""

    call_id: str
    name: str
    namespace: str | None = None


class FunctionCall(NamedCall, tag="function_call"):
    """A function call of an earlier turn."""

    arguments: Any = None


class CustomToolCall(NamedCall, tag="custom_tool_call"):
    """A call of a custom tool in an earlier turn."""

    input: str


class ToolSearchCall(Variant, tag="tool_search_call"):
    """A tool search in an earlier turn."""

    arguments: Any = None


class ShellCall(Variant, tag="shell_call"):
    """A call of the shell tool in an earlier turn."""

    action: dict[str, Any]


class LocalShellCall(Variant, tag="local_shell_call"):
    """A call of the local shell tool in an earlier turn."""

    action: dict[str, Any]


class ApplyPatchCall(Variant, tag="apply_patch_call"):
    """A call of the apply_patch tool in an earlier turn."""

    operation: dict[str, Any]


class ComputerCall(Variant, tag="computer_call"):
    """A call of the computer tool in an earlier turn, with several actions or one."""

    actions: list[dict[str, Any]] = []
    action: dict[str, Any] = {}


BuiltinCall = ShellCall | LocalShellCall | ApplyPatchCall | ComputerCall


class McpCall(Variant, tag="mcp_call"):
    """A call that OpenAI's servers made to an MCP server, with its result."""

    name: str
    arguments: Any = None
    output: str = ""
    error: Any = None


class CallOutput(Variant, tag="(function|custom_tool|local_shell)_call_output"):
    """The result of a function, custom tool or local shell call."""

    output: str | list[ContentPart] = []


class CommandOutcome(Nested):
    """How a shell command ended: by a timeout, or with an exit code."""

    type: str = ""
    exit_code: int | None = None


class CommandOutput(Nested):
    """The output of one shell command."""

    outcome: CommandOutcome
    stdout: str = ""
    stderr: str = ""


class ShellCallOutput(Variant, tag="shell_call_output"):
    """The result of a shell call."""

    output: str | list[CommandOutput] = []


class ApplyPatchCallOutput(Variant, tag="apply_patch_call_output"):
    """The result of an apply_patch call."""

    status: str = ""
    output: str = ""


class Screenshot(Nested):
    """The screen after a computer call."""

    image_url: str = ""


class ComputerCallOutput(Variant, tag="computer_call_output"):
    """The result of a computer call."""

    output: Screenshot


class ToolSearchOutput(Variant, tag="tool_search_output"):
    """The tools that a tool search found, which the model can call from then on."""

    tools: list[Tool] = []


class AdditionalTools(Variant, tag="additional_tools"):
    """Adds tools in the middle of a conversation."""

    tools: list[Tool] = []


class EarlierTool(Variant, tag="(reference)?"):
    """Enables a tool that was defined earlier."""

    selecting_field = "reference"

    reference: ToolReference


# `FunctionTool` comes first, so that it is the one that takes an object with no type.
ToolUpdateEntry = FunctionTool | EarlierTool | Tool


class ToolUpdate(Nested):
    """Replaces, removes and adds tools, in that order."""

    replace: list[ToolUpdateEntry] | None = None
    remove: list[ToolReference] = []
    add: list[ToolUpdateEntry] = []


class ReasoningUpdate(Nested):
    """How much the model reasons."""

    effort: str | None = None


class TextUpdate(Nested):
    """The format of the answer: text, json_object or json_schema."""

    format: dict[str, Any] = {}


class ConfigurationUpdate(Variant, tag="configuration_update"):
    """Changes the request's settings in the middle of a conversation."""

    tools: ToolUpdate
    reasoning: ReasoningUpdate
    text: TextUpdate


class CurrentTimeReminder(Variant, tag="current_time_reminder"):
    """Tells the model the time."""

    current_time: str


class CompactionItem(Variant, tag="compaction"):
    """Earlier turns that OpenAI's servers summarised and encrypted."""


class WebSearchCall(Variant, tag="web_search_call"):
    """A search that OpenAI's servers ran. It holds no results, so it is skipped."""


InputItem = (
    MessageItem
    | FunctionCall
    | CallOutput
    | ReasoningItem
    | ItemReference
    | AgentMessage
    | CustomToolCall
    | ToolSearchCall
    | BuiltinCall
    | McpCall
    | ShellCallOutput
    | ApplyPatchCallOutput
    | ComputerCallOutput
    | ToolSearchOutput
    | AdditionalTools
    | ConfigurationUpdate
    | CurrentTimeReminder
    | CompactionItem
    | WebSearchCall
    | OtherObject
)

# The request


class ReasoningOptions(ReasoningUpdate):
    """How much the model reasons, and whether it sees the reasoning of earlier turns."""

    context: str = ""
    mode: str = "standard"


class TextOptions(TextUpdate):
    """The format of the answer, and its verbosity: low, medium or high."""

    verbosity: str = ""


class MultiAgentOptions(Nested):
    """Asks the server to run several agents, which is refused if `enabled` is set."""


class PromptCacheOptions(Nested):
    """Hints for the prefix cache. They are ignored, but `prewarm` is refused."""


class ResponsesInput(Nested, kw_only=True):
    """The fields of a Responses request that decide its prompt."""

    model: str = ""
    input: str | list[InputItem] = []
    instructions: str = ""
    previous_response_id: str = ""
    tools: list[Tool] = []
    tool_choice: str | AllowedTools | ToolReference | None = None
    parallel_tool_calls: bool = True
    truncation: str = "disabled"
    reasoning: ReasoningOptions
    text: TextOptions
    multi_agent: MultiAgentOptions
    prompt_cache_options: PromptCacheOptions
    chat_template_kwargs: dict[str, Any] = {}


class ContextStrategy(Variant, tag="compaction"):
    """Asks the server to compact the conversation. It is refused once its threshold is passed."""

    compact_threshold: int | None = None


class CreateResponseInput(ResponsesInput):
    """The prompt of a request to create a response, and how its context is managed."""

    context_management: list[ContextStrategy] = []


class TextSchema(Variant, tag="json_schema"):
    """The JSON schema that the answer must match."""

    schema: dict[str, Any]


class ResponsesRequest(SingleChoiceFields, kw_only=True):
    """The sampling, output and storage fields of a Responses request."""

    background: bool = False
    max_output_tokens: int | None = None
    include: list[str] = []
    metadata: dict[str, Any] = {}  # Only repeated in the response.
    top_logprobs: int = 0
    store: bool = True
    text: dict[str, Any] = {}
    truncation: Literal["auto", "disabled"] = "disabled"

    def _list_constraints(self) -> list[Constraint]:
        location = "text.format"
        value = self.text.get("format") or {}
        given: Variant = parse_nested(value, TextSchema | OtherObject, location)
        if isinstance(given, TextSchema):
            return [Constraint("json", given.schema, location), *super()._list_constraints()]
        return parse_response_format(value, location) + super()._list_constraints()


class RetrieveQuery(ClientInput, kw_only=True):
    """The query parameters that ask for a background response's events, and from which one on."""

    stream: bool = False
    starting_after: Annotated[int, Meta(ge=-1)] = -1
