"""Reads stored conversations for offline training: messages, a prompt and completion, token ids or saved rollouts."""

import math
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from groupwise.data.chat.messages import as_chat, normalized_messages, tools_in, with_system_column
from groupwise.data.chat.template import Chat
from groupwise.data.labels import TRUTH_WORDS, Labels, labels_in
from groupwise.data.masking import TokenizedChat, marked_history, marked_tokens, rollout_example, spans_in_prompt
from groupwise.data.prompts import PromptEncoder
from groupwise.errors import GroupwiseError, quoted
from groupwise.types import Branch, Example, Prompt, Rollout, Turn, find_column

_OTHER_MASKS = ("assistant_masks", "completion_mask", "labels")
_DECIMAL_COMMA = re.compile(r"(?<=^0),|(?<=^-0),|,(?!\d{3}\s*$)")


@dataclass(frozen=True, slots=True)
class Conversation:
    """A stored conversation as a training example, with its group and its rewards."""

    source: str
    example: Example
    group: Hashable
    rewards: Mapping[str, float | None]  # empty if its row has no such column
    labels: Labels = field(default_factory=dict)  # other columns that may say how good it is


def conversations_in(
    source: str, row: Mapping[str, Any], encode: PromptEncoder, strategy: str | None
) -> list[Conversation]:
    """Returns a row's conversations, masked by `strategy`. Only a line of rollouts.jsonl holds more than one."""
    if "rollouts" in row and "prompt_ids" in row:
        try:
            return _saved_rollouts(source, row, encode.chat, strategy)
        except (KeyError, TypeError, IndexError, OverflowError) as error:
            raise GroupwiseError(f"{source} is not a line of a run's rollouts.jsonl: {error!r}.") from error

    marked, own = _marked(source, row, encode)
    places = marked.places(strategy or own)
    if strategy is None and find_column(row, "completion"):
        places = [place for place in places if place >= (marked.prompt_length or 0)]
    if not places:
        raise GroupwiseError(f"{source} has no token to train on. It needs a turn of the assistant's.")
    start = places[0] if marked.prompt_length is None else marked.prompt_length
    example = Example(tuple(marked.token_ids), start, tuple(places), (math.nan,) * len(places), (0,) * len(places))
    group = example.token_ids[:start] if (label := _cell(row, "group")) is None else str(label).strip()
    rewards = {"reward": _reward(source, _cell(row, "reward"))} if find_column(row, "reward") else {}
    labels, said = {} if rewards else labels_in(row), str(_cell(row, "completion")).strip(" .\n").lower()
    # TRL's unpaired preferences. In a yes-or-no task the label is the answer itself.
    if (
        labels.get(find_column(row, "label") or "") is False
        and find_column(row, "completion")
        and said not in TRUTH_WORDS
    ):
        raise GroupwiseError(
            f"{source} has a false 'label', which is not read, so a bad completion would be learnt. If it is the "
            "reward, name it 'reward', as with Source(data, rename={'label': 'reward'}). Otherwise remove such rows."
        )
    return [Conversation(source, example, group, rewards, labels)]


def _marked(source: str, row: Mapping[str, Any], encode: PromptEncoder) -> tuple[TokenizedChat, str]:
    """Tokenizes a row. Also returns the masking strategy that applies if none is set."""
    if (token_ids := _cell(row, "input_ids")) is not None:
        flags, attended = _cell(row, "assistant_mask"), _cell(row, "attention_mask")
        if flags is None and (other := next((name for name in _OTHER_MASKS if find_column(row, name)), None)):
            raise GroupwiseError(f"{source}: {other!r} is not read. Give 'assistant_mask', with 1 on what is trained.")
        if not isinstance(token_ids, list) or any(type(token) is not int or token < 0 for token in token_ids):
            raise GroupwiseError(f"{source}: input_ids must be a list of token ids.")
        if attended is not None and attended != [1] * len(token_ids):
            raise GroupwiseError(f"{source} is padded, as its attention_mask shows. Save the rows without padding.")
        return marked_tokens(source, token_ids, _cell(row, "prompt_length"), flags), "sft" if flags is None else "rlhf"

    completion, chat = _cell(row, "completion"), encode.chat.with_tools(tools_in(source, row))
    if (messages := _messages(source, row)) is not None:
        return marked_history(chat, source, encode.messages(source, messages)), "rlhf"
    if completion is None:
        raise GroupwiseError(
            f"{source} needs 'messages', or a prompt and a 'completion', or 'input_ids'. "
            f"It has: {', '.join(map(str, row)) or 'none'}."
        )
    content = encode.content(source, row)[1]
    if isinstance(content, str) and encode.is_plain(content) and isinstance(completion, str):
        prompt_ids, end = encode.plain(source, content), encode.tokenizer.eos_token_id
        token_ids = [*prompt_ids, *chat.encode(source, completion)["input_ids"], *([] if end is None else [end])]
        return TokenizedChat(source, token_ids, len(prompt_ids), [(len(prompt_ids), len(token_ids))]), "rlhf"
    prompt = encode.messages(source, content)
    turns = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
    history = [*prompt, *normalized_messages(source, _checked(source, "completion", turns))]
    return marked_history(chat, source, history, len(prompt)), "rlhf"


def _messages(source: str, row: Mapping[str, Any]) -> Sequence | None:
    """Returns a row's `messages`, or ShareGPT's `conversations`, or None if it is not a whole chat."""
    if (messages := _cell(row, "messages")) is not None:
        return _checked(source, "messages", messages)
    if _cell(row, "completion") is not None or (messages := _cell(row, "conversations")) is None:
        return None
    return with_system_column(_checked(source, "conversations", messages), row)


def _saved_rollouts(source: str, row: Mapping[str, Any], chat: Chat, strategy: str | None) -> list[Conversation]:
    prompt = Prompt(source, row["prompt"], tuple(row["prompt_ids"]), {}, tuple(row.get("prompt_messages", ())))
    prompt = replace(prompt, tools=tools_in(source, row))
    in_prompt = spans_in_prompt(chat, prompt) if strategy == "rlhf" else []
    conversations = []
    for saved in row["rollouts"]:
        token_ids, turns = tuple(saved["completion_ids"]), saved.get("turns", ())
        if "branches" in saved and not turns:  # its agent made no call
            continue
        rollout = Rollout(
            token_ids,
            tuple(math.nan if logp is None else logp for logp in saved["logps"]),
            saved["turn_texts"][-1] if "branches" in saved else saved["completion"],
            saved["finish_reason"],
            row["policy_version"],
            tuple(Turn((turn["start"], turn["stop"]), turn["reward"]) for turn in turns),
            branches=tuple(Branch(each["start"], each["message"]) for each in saved.get("branches", ())),
        )
        last_turn = list(token_ids[slice(*rollout.written[-1])])
        decodings = (
            chat.tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in (last_turn, last_turn[:-1])
        )
        if not any(text.startswith(rollout.text) for text in decodings):
            raise GroupwiseError(
                f"{source}: these token ids do not spell their completion, so another tokenizer made them or the text "
                "was edited. Use the run's own tokenizer, or save the rows with 'prompt' and 'completion' as text."
            )
        rewards = {name: _reward(source, value) for name, value in saved["rewards"].items()}
        example = rollout_example(prompt.token_ids, rollout, strategy, in_prompt)
        conversations.append(Conversation(source, example, source, rewards))
    return conversations


def _cell(row: Mapping[str, Any], name: str) -> Any:
    cell: Any = None if (column := find_column(row, name)) is None else row[column]
    return cell.tolist() if hasattr(cell, "tolist") else cell


def _checked(source: str, name: str, messages: Any) -> Sequence:
    if (chat := as_chat(messages)) is None:
        raise GroupwiseError(
            f"{source}: {name!r} must be {'text, or ' * (name == 'completion')}a list of messages with a role and "
            f"content each, not {quoted(messages)}."
        )
    return chat


def _reward(source: str, value: Any) -> float | None:
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    value = TRUTH_WORDS.get(value.strip().lower(), value) if isinstance(value, str) else value
    try:
        # Spreadsheets may write a decimal comma. One before three digits may separate thousands, so it is refused.
        reward = float(_DECIMAL_COMMA.sub(".", value.replace("\u2212", "-")) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        reward = math.inf
    if math.isinf(reward):
        raise GroupwiseError(f"{source}: a reward must be a finite number such as 0.5, or empty, not {quoted(value)}.")
    return None if math.isnan(reward) else reward
