"""Tool calls under published chat templates, on a small vocabulary that has each family's own added tokens."""

import json
from copy import deepcopy
from functools import cache
from random import Random

import numpy as np
import pyarrow as pa
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from groupwise import GroupwiseError, TrainConfig, Trainer
from groupwise.data.chat.dialogue import ChatDialogue
from groupwise.data.chat.messages import normalized_messages
from groupwise.data.chat.template import Chat
from groupwise.data.chat.turns import assistant_spans, call_stop_ids, end_of_turn_ids
from groupwise.engine.constraints.guide import Guide, Guides
from groupwise.reasoning import split_reasoning
from groupwise.types import Prompt
from tests.chats import TEMPLATES, _published, follow_scripts
from tests.envs.test_tools import ROWS, add, length, results
from tests.tiny import answers, tiny_model

_CHATML = "<|im_start|> <|im_end|>"
_TAGS = "<think> </think> <tool_call> </tool_call>"
# The special tokens, and the other added ones, by how a template's name starts.
ADDED = {
    "gptoss": ("<|start|> <|end|> <|message|> <|channel|> <|constrain|> <|return|> <|call|>", ""),
    "gemma4": (
        '<|turn> <turn|> <|channel> <channel|> <|think|> <|"|> <|tool> <tool|> <|tool_call> <tool_call|> '
        "<|tool_response> <tool_response|>",
        "",
    ),
    "lfm2_2_5": (_CHATML, "<think> </think> <|tool_call_start|> <|tool_call_end|>"),
    "lfm2_v2": (f"{_CHATML} <|tool_call_start|> <|tool_call_end|>", ""),
    "llama": ("<|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|> <|python_tag|>", ""),
    "glm": ("<|system|> <|user|> <|assistant|> <|observation|>", f"{_TAGS} <arg_key> </arg_key>"),
    "json calls": (f"{_CHATML} <call> </call>", ""),
    "": (_CHATML, _TAGS),
}
JSON_FORMATS = ["plain", "json calls", "qwen2_5", "qwen3", "llama3_1", "gptoss"]
TAGGED_FORMATS = ["qwen3_5_think", "nemotron_3_nano", "glm4moe"]
OTHER_FORMATS = [*TAGGED_FORMATS, "gemma4", "gemma4_v2", "gemma4_v5", "lfm2_2_5", "lfm2_v2"]
ASKED = [{"role": "user", "content": "Go."}]


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": parameters}}


KINDS = {"text": "string", "count": "integer", "share": "number", "flag": "boolean", "all": "array", "by": "object"}
TOOLS = [
    tool("add", a={"type": "integer"}, b={"type": "integer"}),
    tool("files.look-up", **{name: {"type": kind} for name, kind in KINDS.items()}),
    {"type": "function", "function": {"name": "now"}},
]


@cache
def tokenizer_of(template):
    """Its EOS is not the template's end of turn, as in a config that lists no other."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    learner = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    backend.train_from_iterator([json.dumps(TOOLS), "now() now{} </x>\n\n"], learner)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>")
    special, others = next(tokens for start, tokens in ADDED.items() if template.startswith(start))
    tokenizer.add_tokens(special.split(), special_tokens=True)
    tokenizer.add_tokens(others.split())
    tokenizer.chat_template = TEMPLATES.get(template) or _published(template)
    return tokenizer


class Conversation:
    """A first turn's prompt, and the dialogue that reads what follows it."""

    def __init__(self, template, tools=TOOLS, messages=ASKED, tokenizer=None, **template_kwargs):
        self.tokenizer = tokenizer or tokenizer_of(template)
        self.chat = Chat(self.tokenizer, template_kwargs, tools)
        self.dialogue, self.text = ChatDialogue(self.chat), self.chat.render("", messages, prompting=True)
        self.prompt = Prompt("row", "", tuple(self.ids(self.text)), {}, tuple(messages))

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def read(self, text):
        return self.dialogue.read(self.prompt, self.prompt.token_ids, self.ids(text), text)

    def calls(self, text):
        """None if one is malformed."""
        message, malformed = self.read(text)
        return None if malformed else [tuple(each["function"].values()) for each in message.get("tool_calls", ())]

    def written(self, name, arguments):
        """A call as the template writes it, with the token that ends its turn."""
        call = {"id": "call00000", "type": "function", "function": {"name": name, "arguments": arguments}}
        result = {"role": "tool", "name": name, "tool_call_id": "call00000", "content": "5"}
        token_ids, spans = assistant_spans(
            self.chat, "", [*ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
        )
        return self.tokenizer.decode(token_ids[slice(*spans[1])])

    def read_back(self, name, arguments):
        return self.calls(self.tokenizer.decode(self.ids(self.written(name, arguments))[:-1]))


def hermes(name="add", **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.mark.parametrize("template", JSON_FORMATS + OTHER_FORMATS)
def test_what_a_template_writes_is_read_back(template):
    conversation = Conversation(template)
    values = {"count": -7, "share": 1e-07, "flag": False, "all": [1, "a, b]", None, [True]], "by": {"a b": {"c": "}"}}}
    texts = [
        "7",
        "",
        'it\'s "so",\n  é)',
        "a</think>b<think>c",
        "<channel|>[THINK]",
        hermes(a=1),
        "</parameter> </arg_value>.",
    ]
    for text in texts:
        arguments = {"text": text, **values}
        assert conversation.read_back("files.look-up", arguments) == [("files.look-up", arguments)]
    assert conversation.read_back("now", {}) == [("now", {})]


ADD = [("add", {"a": 2})]
_THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
_TO_ADD = '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a":2}'


@pytest.mark.parametrize(
    ("template", "text", "calls"),
    [
        ("gptoss", _THOUGHT + _TO_ADD, ADD),
        ("gptoss", f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{_TO_ADD}", ADD),
        ("gptoss", f"<|channel|>analysis<|message|>I could write {_TO_ADD}", []),
        ("gptoss", f'{_THOUGHT}<|channel|>final<|message|>to=functions.add {{"a":2}}', []),
        ("gptoss", _THOUGHT + _TO_ADD[:-1], None),
        ("gptoss", f"{_TO_ADD}<|end|><|start|>assistant{_TO_ADD}", None),
        ("gemma4", "<|channel>thought\nHm.<channel|>" + "<|tool_call>call:add{a:2}<tool_call|>" * 2, ADD * 2),
        ("gemma4", "<|channel>thought\n<|tool_call>call:add{a:2}<tool_call|>", []),
        ("gemma4", '<|tool_call>call:add{<|"|>a<|"|>: "x", b: null}<tool_call|>', [("add", {"a": "x", "b": None})]),
        ("gemma4", '<|tool_call>call:add{a:<|"|>2}<tool_call|>', None),
        (
            "lfm2_2_5",
            "<think>Hm.</think><|tool_call_start|>[add(a=2), now()]<|tool_call_end|>Wait.",
            [*ADD, ("now", {})],
        ),
        (
            "lfm2_2_5",
            r'<|tool_call_start|> [add(from="\d\n\"\u00e9", b=(1, true,))]<|tool_call_end|>',
            [("add", {"from": '\\d\n"é', "b": [1, True]})],
        ),
        ("lfm2_2_5", "<|tool_call_start|>[add(a=now())]<|tool_call_end|>", None),
        ("lfm2_2_5", "<|tool_call_start|>[add(2)]<|tool_call_end|>", None),
        ("lfm2_2_5", "[add(a=2)]", []),
        ("llama3_1", '{"parameters": {"a": 2}, "name": "add"}', ADD),
        ("llama3_1", '<|python_tag|>{"name": "add", "type": "function", "parameters": {"a": 2}}', ADD),
        ("llama3_1", '{"parameters": {"a": 2}, "name": "ad', None),
        ("llama3_1", '{"name": "Llama", "parameters": 8, "layers": 32}', []),
        ("llama3_1", '{"parameters": {"a": 2}}', []),
        ("qwen3_5_think", "So <tool_call>\n<function=now>\n</function>\n</tool_call>", []),
        (
            "qwen3_5_think",
            "<tool_call> no</think><tool_call>\n<function=now>\n</function>\n</tool_call>",
            [("now", {})],
        ),
        ("prefills think", hermes(a=2), []),
        ("qwen3", f"<think>{hermes(a=1)}</think>{hermes(a=2)}<think>{hermes(a=3)}", ADD),
        ("qwen3", f"{hermes(a=2)}<think>And?</think>{hermes(a=2)}", ADD * 2),
        ("qwen3", f"{hermes(a=1)}</think>{hermes(a=2)}", ADD),
        ("plain", f"[THINK]{hermes(a=1)}[/THINK]No.", []),
    ],
)
def test_what_models_write(template, text, calls):
    assert Conversation(template).calls(text) == calls


def test_a_prefilled_message_may_have_opened_the_reasoning():
    conversation = Conversation("qwen3", messages=[*ASKED, {"role": "assistant", "content": "<think>\n" + "So, " * 20}])
    assert (conversation.calls(hermes(a=1)), conversation.calls("</think>" + hermes(a=2))) == ([], ADD)


def test_a_response_template_has_the_same_rules():
    tokenizer = deepcopy(tokenizer_of("gemma4_v5"))
    tokenizer.response_template = pytest.importorskip("trl.chat_template_utils").gemma4_template
    conversation = Conversation(None, tokenizer=tokenizer)
    message, _ = conversation.read("<|channel>thought\nHm.<channel|>Wait.<|tool_call>call:add{a:2}<tool_call|>")
    assert split_reasoning(message["content"], "") == ("Hm.", "Wait.") and message["tool_calls"]
    assert conversation.calls("<|channel>thought\n<|tool_call>call:add{a:2}<tool_call|>") == []
    assert conversation.read_back("files.look-up", {"text": "a"}) == [("files.look-up", {"text": "a"})]


@pytest.mark.parametrize("template", ["function tags", "key tags"])
def test_a_tagged_argument_gets_a_type_that_its_schema_allows(template):
    number, null = {"type": "integer"}, {"type": "null"}
    cases = [
        ({"anyOf": [number, null]}, [7, None]),
        ({"oneOf": [{"type": "array"}, {"type": "string"}]}, [["a"], "7", "[a"]),
        ({"type": ["integer", "string"]}, [7, "seven", "007", "true", '"7"']),
        ({"type": "string", "nullable": True}, [None, "7"]),
        ({"allOf": [{"$ref": "#/$defs/tree"}]}, [{"left": None}, 7]),
        ({"enum": [1, "2"]}, [1, "2"]),
        ({"$ref": "#/nowhere"}, ["a"]),
        ({}, ["7"]),
        (True, ["7"]),
    ]
    for schema, values in cases:
        listed = tool("f", x=schema)
        listed["function"]["parameters"]["$defs"] = {
            "tree": {"anyOf": [{"properties": {}}, {"$ref": "#/$defs/tree"}, number]}
        }
        conversation = Conversation(template, [listed])
        assert [conversation.read_back("f", {"x": each}) for each in values] == [
            [("f", {"x": each})] for each in values
        ]
    for parameters, value in (({"type": "object"}, "7"), ({"additionalProperties": number}, 7)):
        conversation = Conversation(
            template, [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
        )
        assert conversation.read_back("f", {"x": value}) == [("f", {"x": value})]


@pytest.mark.parametrize(
    ("template", "turns", "between"),
    [
        (
            "gptoss",
            [_THOUGHT + _TO_ADD.replace("2", '2,"b":3') + "<|call|>", "<|channel|>final<|message|>Five<|return|>"],
            '<|start|>functions.add to=assistant<|channel|>commentary<|message|>"5"<|end|><|start|>assistant',
        ),
        (
            "gemma4_v5",
            ["<|tool_call>call:add{a:2,b:3}<tool_call|><|tool_response>", "Five<turn|>"],
            'response:add{value:<|"|>5<|"|>}<tool_response|>',
        ),
        (
            "lfm2_2_5",
            ["<|tool_call_start|>[add(a=2, b=3)]<|tool_call_end|><|im_end|>", "Five<|im_end|>"],
            "\n<|im_start|>tool\n5<|im_end|>\n<|im_start|>assistant\n",
        ),
    ],
    ids=["gpt-oss", "Gemma 4", "LFM2.5"],
)
def test_an_episode_stops_where_the_model_waits_for_its_result(monkeypatch, template, turns, between):
    tokenizer = tokenizer_of(template)
    follow_scripts(monkeypatch, [tokenizer.encode(turn) for turn in turns])
    model = tiny_model(vocab_size=len(tokenizer), max_position_embeddings=2048)
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    config = TrainConfig(steps=1, prompts_per_batch=1, group_size=2, max_new_tokens=200, progress=False, device="cpu")
    (group,), _ = answers(Trainer(model, ROWS, length, tokenizer=tokenizer, tools=[add], config=config), ROWS, 1)
    assert (tokenizer.decode(group.rollouts[0].token_ids), results(group.rollouts[0])) == (between.join(turns), ["5"])


def test_gemma_gets_its_markup_whichever_token_ended_the_turn():
    conversation = Conversation("gemma4_v5", enable_thinking=True)
    stops = conversation.ids("<turn|><|tool_response>")

    def after(text, last, *replies):
        turn = conversation.read(text)[0]
        token_ids = conversation.dialogue.between(
            conversation.prompt, turn, conversation.ids(last)[0], replies, stops, 200
        )
        return conversation.tokenizer.decode(token_ids)

    replies = [{"role": "tool", "name": "now", "tool_call_id": f"call0000{n}", "content": "9"} for n in (0, 1)]
    assert after("<|tool_call>call:now{}<tool_call|>" * 2, "<turn|>", *replies) == (
        '<|tool_response>response:now{value:<|"|>9<|"|>}<tool_response|>' * 2 + "<|channel>thought\n"
    )
    assert after("<|tool_call>now", "<|tool_response>", *ASKED) == "<turn|>\n<|turn>user\nGo.<turn|>\n<|turn>model\n"


def test_a_stored_call_teaches_the_token_that_waits_for_its_result():
    assert Conversation("gemma4").written("now", {}) == "<|tool_call>call:now{}<tool_call|><|tool_response>"


def test_a_dialogue_takes_other_tools_without_probing_again(monkeypatch):
    conversation = Conversation("gptoss", tools=())
    bare = {"type": "function", "function": {"name": "add", "description": None}}
    first = conversation.dialogue.with_tools([bare])
    opened = first.opened(conversation.prompt, "Go on.")
    assert "type add = () => any" in conversation.tokenizer.decode(opened.token_ids)
    monkeypatch.setattr(conversation.tokenizer, "apply_chat_template", None)
    for tools, calls in ((TOOLS, ADD), ([], [])):
        conversation.dialogue = first.with_tools(tools)
        assert conversation.calls(_TO_ADD) == calls


def test_an_unreadable_format_is_refused_only_with_tools():
    dialogue = Conversation("python calls", tools=()).dialogue.with_tools([])
    with pytest.raises(GroupwiseError, match="response_template"):
        dialogue.with_tools(TOOLS)


class Forced(Conversation):
    """A turn under the grammar for some of the tools."""

    def guide(self, names):
        self.stops = {*end_of_turn_ids(self.chat, ()), *call_stop_ids(self.chat), self.tokenizer.eos_token_id}
        grammar = self.dialogue.call_grammar(names)
        return Guide(guides_of(self.tokenizer), grammar, None, self.stops, "row", self.prompt.token_ids)

    def walk(self, names, random, most=2000):
        guide, tokens = self.guide(names), []
        closers = [token for token in range(len(self.tokenizer)) if guides_of(self.tokenizer).text([token]) in '"}],']
        while len(tokens) < most:
            allowed = np.flatnonzero(np.unpackbits(guide.allowed()[0], bitorder="little")).tolist()
            soon = random.random() < 0.3 and [token for token in closers if token in allowed]
            if (token := random.choice(soon or allowed)) in self.stops:
                break
            tokens.append(token)
            guide.advance(token)
        return self.tokenizer.decode(tokens)

    def allows(self, names, text):
        guide = self.guide(names)
        for token in self.ids(text):
            if not guide.allowed()[0][token // 8] >> token % 8 & 1:
                return False
            guide.advance(token)
        return True


@cache
def guides_of(tokenizer):
    return Guides(tokenizer, len(tokenizer))


@pytest.mark.parametrize("template", JSON_FORMATS)
def test_any_walk_through_the_grammar_is_one_call_of_an_allowed_tool(template):
    referring = tool("pick", one={"$ref": "#/$defs/side"}, tags={"type": "array", "maxItems": 1, "uniqueItems": True})
    referring["function"]["parameters"]["$defs"] = {"side": {"enum": ["left", "right"], "x-own": 1}}
    forced = Forced(template, [*TOOLS, referring, tool("broken", x={"$ref": "#/nowhere"})])
    random, seen = Random(0), set()
    for names in [["add", "now"]] * 8 + [["files.look-up"], ["pick"], ["broken"]] * 2:
        ((name, arguments),) = forced.calls(forced.walk(names, random))
        assert name in names
        seen.add(name)
        kinds = {"add": {"a": int, "b": int}, "now": {}, "pick": {"one": str, "tags": list}}
        assert name not in kinds or {key: type(value) for key, value in arguments.items()} == kinds[name]
    assert len(seen) == 5


@pytest.mark.parametrize("template", JSON_FORMATS + OTHER_FORMATS)
def test_the_grammar_allows_the_templates_own_call_and_no_other_name(template):
    forced = Forced(template)
    thought = "Hm.</think>\n\n" * forced.text.endswith("<think>\n")

    def turn(name, **arguments):
        return thought + forced.written(name, arguments).rpartition("</think>")[2].lstrip("\n")

    assert forced.allows(["add", "now"], turn("add", a=2, b=3)) and forced.allows(["now"], turn("now"))
    assert not any(forced.allows(["now"], text) for text in (turn("add", a=2, b=3), turn("nowhere"), thought + "No"))
    with pytest.raises(GroupwiseError, match="later"):
        forced.dialogue.call_grammar(["later"])


@pytest.mark.parametrize(
    ("before", "text", "parts"),
    [
        ("", " Plain </think> text, <think> too. ", ("", " Plain </think> text, <think> too. ")),
        ("", "\n<think>\nHm.\n</think>\n\nEnd with </think>.", ("Hm.", "End with </think>.")),
        ("", "<think>Hm.", ("Hm.", "")),
        ("<think>\n", "Hm.", ("Hm.", "")),
        ("<think>\n", "<think>Hm.</think>Yes", ("Hm.", "Yes")),
        ("<think>\n\n</think>\n\n", "Yes", ("", "Yes")),
        ("", "<|channel>thought\nHm.<channel|>Yes", ("Hm.", "Yes")),
        ("<|channel>thought\n", "Hm.<channel|>Yes", ("Hm.", "Yes")),
        ("", "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>Yes<|END_RESPONSE|>", ("Hm.", "Yes")),
        ("", f"{_THOUGHT}<|channel|>final<|message|>Yes<|return|>", ("Hm.", "Yes")),
        ("", "<|channel|>final<|message|>Yes", ("", "Yes")),
        ("", "<|channel|>analysis<|message|>Hm.", ("Hm.", "")),
        ("", _THOUGHT, ("Hm.", "")),
        ("", f"{_THOUGHT}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{_TO_ADD}", ("Hm.", "Wait.")),
        (
            "<|channel|>analysis<|message|>",
            "Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes",
            ("Hm.", "Yes"),
        ),
    ],
)
def test_reasoning_is_split_from_the_answer(before, text, parts):
    assert split_reasoning(text, before) == parts


def test_arrows_nulls_are_dropped_from_stored_arguments_and_written_ones_stay():
    def calling(arguments):
        return {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}

    def arguments_of(messages):
        return [each["tool_calls"][0]["function"]["arguments"] for each in normalized_messages("row", messages)]

    stored = [{"a": 1, "by": [{"x": "1"}]}, {"b": [True, False], "by": [{"y": "2"}, None]}]
    table = pa.table({"messages": [list(map(calling, stored))]})
    assert arguments_of(table.to_pylist()[0]["messages"]) == arguments_of(table.to_pandas()["messages"][0]) == stored
    as_text = [calling('{"a": null}'), {"from": "function_call", "value": '{"name": "f", "arguments": {"a": null}}'}]
    assert arguments_of(as_text) == [{"a": None}] * 2
