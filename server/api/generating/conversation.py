"""From messages, tools and an output format to a Generation. Chat and Responses both come through here."""

import hashlib
from dataclasses import dataclass, field

from pydantic_core import from_json, to_json

from ...engine.protocol import ReasoningBudget
from ...text.form import ReplyForm
from ...text.schema.keywords import takes_no_keys, types_of
from ...text.syntax.calls import ID_LENGTH, MAX_CALLS
from ...text.template import TemplateRefusal
from ..errors import ApiError
from ..record import RequestRecord
from ..request.body import check_json_counts
from ..request.conversation_fields import Function, ToolMode
from ..request.fields import Json
from ..request.sampling_fields import SamplingFields
from ..served import AMPLE_CHARACTERS_PER_TOKEN, ServedModel
from .generation import Generation
from .grammars import check_schema_sizes, choose_grammars
from .job import Job


@dataclass(kw_only=True)
class Conversation:
    messages: list[Json]  # as templates take them
    max_tokens: int | None
    top_logprobs: int | None  # None asks for no logprobs at all
    content_schema: Json | None
    is_strict: bool  # whether the content must match its schema in full
    functions: list[Function]
    tool_mode: ToolMode
    allowed_tools: list[str] | None  # None allows all
    parallel_calls: bool
    prediction: str = ""  # what the reply is likely to contain
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None  # in tokens
    template_variables: Json = field(default_factory=dict)
    # What the route calls these fields, for its errors.
    messages_param: str
    format_param: str

    def to_generation(self, model: ServedModel, fields: SamplingFields, record: RequestRecord) -> Generation:
        """Render, tokenize and check the grammar. This can take a while, so call it off the event loop."""
        template = model.text.template
        callable_tools = self._callable_tools()
        check_schema_sizes([self.content_schema], self.format_param)
        check_schema_sizes([function.parameters for function in self.functions], "tools")

        text = self._render(model, shows_tools=bool(callable_tools))
        # A real chat template writes the special tokens itself.
        prompt = model.encode_prompt(text, add_special_tokens=template.is_plain, param=self.messages_param)

        reasoning = template.channels.reasoning_after(text)
        form = ReplyForm(
            reasoning=reasoning,
            schema=self.content_schema,
            tools=callable_tools,
            tool_format=template.tool_format,
            channels=template.channels,
            must_call=self.tool_mode == "required",
            parallel=self.parallel_calls,
            is_strict=self.is_strict,
            strict_tools=frozenset(function.name for function in self.functions if function.strict),
            call_ids=call_ids_after(prompt) if callable_tools and template.tool_format.has_ids else (),
            limits_reasoning=self.reasoning_budget is not None and reasoning != "no",
        )
        grammars = choose_grammars(form, model.text.tokenizer, self.format_param)
        if grammars.fullest and fields.min_tokens:
            reason = "'min_tokens' cannot be combined with tools, a JSON format or a budget for reasoning."
            raise ApiError(reason, "min_tokens")

        job = Job(
            prompts=[prompt],
            prompt_param=self.messages_param,
            max_tokens=self.max_tokens,
            top_logprobs=self.top_logprobs,
            form=form,
            grammar=grammars.fullest,
            fallback_grammar=grammars.fallback,
            reasoning_budget=self._budget_for(form, model),
            stops=template.stops,
            prediction=self._encode_prediction(model),
        )
        return Generation(model, fields, job, record)

    def _callable_tools(self) -> dict[str, Json]:
        """The tools that this reply may call, each with the schema of its arguments."""
        tools = {}
        for function in self.functions:
            schema = {"type": "object"} | (function.parameters or {})
            if function.name in tools or "object" not in types_of(schema):
                raise ApiError("Each tool needs a name of its own, and parameters of the type object.", "tools")
            schema["type"] = "object"  # even if it allowed other types too
            if takes_no_keys(schema):
                schema["additionalProperties"] = False
            tools[function.name] = schema

        if self.allowed_tools is not None:
            if any(name not in tools for name in self.allowed_tools):
                raise ApiError("'tool_choice' names a tool that is not in 'tools'.", "tool_choice")
            tools = {name: tools[name] for name in self.allowed_tools}
        if self.tool_mode == "required" and not tools:
            raise ApiError("'tool_choice' requires a call, but there are no tools.", "tool_choice")
        return {} if self.tool_mode == "none" else tools

    def _render(self, model: ServedModel, shows_tools: bool) -> str:
        tools = [function.for_template() for function in self.functions]
        num_characters = len(to_json([self.messages, tools]).decode())
        model.check_characters(num_characters, self.messages_param)

        variables: Json = {}
        if self.reasoning_effort:
            variables["enable_thinking"] = self.reasoning_effort != "none"
            variables["reasoning_effort"] = self.reasoning_effort
        variables.update(self.template_variables)

        messages = [with_parsed_calls(message) for message in self.messages]
        try:
            return model.text.template.render(messages, tools if shows_tools else [], variables)
        except TemplateRefusal as error:
            reason = f"The model's chat template refused these messages: {error}"
            raise ApiError(reason, self.messages_param) from None

    def _budget_for(self, form: ReplyForm, model: ServedModel) -> ReasoningBudget | None:
        if self.reasoning_budget is None or not form.limits_reasoning:
            return None
        channels = form.channels
        return ReasoningBudget(
            max_tokens=self.reasoning_budget,
            opener=b"" if form.reasoning == "begun" else channels.think.encode(),
            closer=channels.think_end.encode(),
            closing_tokens=model.text.tokenizer.encode(channels.think_end),
        )

    def _encode_prediction(self, model: ServedModel) -> list[int]:
        """A prediction is only a hint, so one that is too long is cut and not refused."""
        if not self.prediction:
            return []
        text = self.prediction[: AMPLE_CHARACTERS_PER_TOKEN * model.max_context]
        return model.text.tokenizer.encode(text)[: model.max_context]


def call_ids_after(prompt: list[int]) -> tuple[str, ...]:
    """For a model that writes them. It reads them too, so a seeded reply repeats only if they do."""
    digest = hashlib.shake_256(repr(prompt).encode()).hexdigest(MAX_CALLS * ID_LENGTH)
    return tuple(digest[index * ID_LENGTH :][:ID_LENGTH] for index in range(MAX_CALLS))


def with_parsed_calls(message: Json) -> Json:
    """Clients send a call's arguments as JSON text, but templates expect an object."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        function = call["function"] | {"arguments": parse_arguments(call["function"]["arguments"])}
        calls.append(call | {"function": function})
    return message | {"tool_calls": calls}


def parse_arguments(arguments: str | Json) -> object:
    if not isinstance(arguments, str):
        return arguments
    try:
        encoded = arguments.encode() or b"{}"
        check_json_counts(encoded)
        return from_json(encoded)
    except ValueError:
        return arguments  # those of a call that was cut off stay text
