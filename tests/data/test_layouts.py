"""Rows as public datasets lay them out, under real chat templates."""

import json

import pandas
import pytest

from groupwise import GroupwiseError, Source
from groupwise.data.prompts import PromptEncoder
from groupwise.rewards import exact_match, final_number
from tests.chats import chat, chat_tokenizer, chat_trainer, follow_scripts
from tests.data.reading import feed
from tests.runs import read_lines
from tests.tiny import tiny_trainer

VERL = [
    {
        "data_source": "sums",
        "prompt": chat(f"say {number}"),
        "reward_model": {"style": "rule", "ground_truth": str(number)},
        "extra_info": {"question": f"tell {number}", "tests": ["a", "b"]},
    }
    for number in (7, 8)
]
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
CLOCK = {
    "name": "clock",
    "description": "Now.",
    "parameters": {"type": "object", "properties": {"zone": {"type": "string"}}},
}


def shown(data, template="qwen3", **options):
    tokenizer = chat_tokenizer(template)
    return tokenizer.decode(feed(data, PromptEncoder(tokenizer, **options)).first.token_ids)


@pytest.fixture
def parquet(tmp_path):
    pandas.DataFrame(VERL).to_parquet(tmp_path / "train.parquet")
    return tmp_path / "train.parquet"


@pytest.mark.parametrize("opened", [str, pandas.read_parquet, lambda f: pandas.read_parquet(f).to_dict("records")])
def test_verls_rows_work_with_the_built_in_rewards(parquet, opened, monkeypatch):
    follow_scripts(monkeypatch, ["7"])
    trainer = chat_trainer(opened(parquet), [final_number, exact_match], config={"prompts_per_batch": 2})
    (step,) = trainer.train()
    assert (step["rewards/final_number/mean"], step["rewards/exact_match/mean"]) == (0.5, 0.5)


def test_a_dotted_name_reaches_a_nested_field(parquet):
    source = Source(parquet, rename={"reward_model.ground_truth": "gold", "Extra_Info.tests.1": "test"})
    columns = feed(source).first.columns
    assert (columns["gold"], columns["test"], columns["extra_info"]) == ("7", "b", VERL[0]["extra_info"])
    assert shown(parquet, prompt_template="{extra_info.question}, {prompt.0.content}?") == "tell 7, say 7?"
    assert shown(parquet, prompt_column="extra_info.question") == "tell 7"
    with pytest.raises(GroupwiseError, match="row 1 lacks a column that rename names, 'extra_info.answer'"):
        feed(Source(parquet, rename={"extra_info.answer": "answer"}))


@pytest.mark.parametrize("template", ["qwen3", "qwen2_5", "llama3_1", "gemma3", None])
@pytest.mark.parametrize("keys", [("from", "value"), ("role", "content"), ("Role", "Content")])
def test_other_names_for_keys_and_roles_give_the_same_prompt(template, keys):
    said = [("developer", "Be brief."), ("Human", "Hi"), ("gpt", "Hello"), ("human", "Why?")]
    usual = [{"role": "system", "content": "Be brief."}, *chat("Hi", "Hello", "Why?")]
    got = shown([{"prompt": [dict(zip(keys, each, strict=True)) for each in said]}], template)
    assert got == chat_tokenizer(template).apply_chat_template(usual, tokenize=False, add_generation_prompt=True)


def test_a_sharegpt_row_as_a_prompt_has_its_system_column_and_not_its_answer():
    row = {
        "conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}],
        "system": "Be brief.",
    }
    assert shown([row], prompt_column="conversations") == shown([{"prompt": "Hi"}], system_prompt="Be brief.")


def test_a_message_that_the_template_drops_is_refused():
    messages = [*chat("Hi"), {"role": "context", "content": "It rains."}, *chat("Why?", "So.")]
    with pytest.raises(GroupwiseError, match="row 401: .* leaves out message 2, whose role is 'context'"):
        shown([{"prompt": chat("Hi")}] * 400 + [{"prompt": messages[:-1]}])
    with pytest.raises(GroupwiseError, match="leaves out message 2"):
        chat_trainer(conversations=[{"messages": messages}], template="qwen3")


def test_sharegpts_conversations_are_trained_like_messages():
    call = {"name": "weather", "arguments": {"city": "Oslo"}}
    said = [("human", "Rain?"), ("function_call", json.dumps(call)), ("observation", "dry"), ("gpt", "No.")]
    theirs = {
        "conversations": [{"from": a, "value": b} for a, b in said],
        "system": "Hm.",
        "tools": json.dumps([WEATHER]),
    }
    calling = {"role": "assistant", "content": "", "tool_calls": [{"function": call}]}
    messages = [{"role": "system", "content": "Hm."}, *chat("Rain?"), calling, {"role": "tool", "content": "dry"}]
    ours = {"messages": [*messages, {"role": "assistant", "content": "No."}], "tools": [WEATHER]}
    first, second = chat_trainer(conversations=[theirs, ours], template="qwen3")._run.data.conversations
    assert (first.example.token_ids, first.example.trained) == (second.example.token_ids, second.example.trained)


def test_a_rows_tools_reach_its_prompt_however_they_are_stored(tmp_path):
    schema = {"type": "function", "function": WEATHER}
    want = chat_tokenizer("qwen3").apply_chat_template(
        chat("Rain?"), [schema], tokenize=False, add_generation_prompt=True
    )
    for tools in ([schema], [WEATHER], json.dumps([schema]), [json.dumps(WEATHER)]):
        assert (
            shown([{"prompt": chat("Rain?"), "tools": tools}]) == shown([{"prompt": "Rain?", "Tools": tools}]) == want
        )
    pandas.DataFrame([{"prompt": "Rain?", "tools": [each]} for each in (WEATHER, CLOCK)]).to_parquet(
        tmp_path / "a.parquet"
    )
    assert shown(tmp_path / "a.parquet") == shown(pandas.read_parquet(tmp_path / "a.parquet")) == want
    assert shown([{"prompt": "Rain?", "tools": ["hammer"]}]) == "Rain?"
    with pytest.raises(GroupwiseError, match="'tools' must be a list of JSON schemas"):
        shown([{"prompt": "Rain?", "tools": '[{"name": '}])


def test_a_row_chooses_among_the_trainers_tools(tmp_path):
    def weather(city: str): ...
    def clock(zone: str): ...

    data, config = [{"prompt": "Rain?", "tools": [WEATHER]}], {"output_dir": tmp_path, "max_new_tokens": 2}
    chat_trainer(data, lambda completion: 0, template="qwen3", tools=[weather, clock], config=config).train()
    prompt = chat_tokenizer().decode(read_lines(tmp_path / "rollouts.jsonl")[0]["prompt_ids"])
    assert "weather" in prompt and "clock" not in prompt
    with pytest.raises(GroupwiseError, match="lists the tool 'weather', which the trainer cannot run"):
        chat_trainer(data, lambda completion: 0, template="qwen3", tools=[clock])


@pytest.mark.parametrize("cell", ["", " ", float("nan")], ids=repr)
def test_a_template_is_not_filled_with_nothing(cell):
    with pytest.raises(GroupwiseError, match="row 302"):
        tiny_trainer(data=[{"q": "a"}, *[{"q": 1.5}] * 300, {"q": cell}], prompt_template="solve: {q}")
