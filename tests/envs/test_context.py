"""What tools and rewards see of their episode."""

from functools import partial

import pytest

import groupwise as gw
from groupwise.envs.tools import Toolbox
from tests.chats import chat_trainer, follow_scripts
from tests.envs.test_tools import call, length, results
from tests.runs import read_lines
from tests.tiny import answers

ROWS = [{"prompt": "Shop.", "prices": {"tea": 3}}]


def buy(item: str, episode: gw.Episode) -> int:
    """Buy an item.

    Args:
        item: What to buy.
        episode: Never shown.
    """
    episode.state["spent"] = episode.state.get("spent", 0) + episode.row["prices"].pop(item, 1)
    return episode.state["spent"]


def spent(completion, episode):
    return episode.state["spent"]


def test_a_tool_gets_its_own_row_and_state_which_the_model_cannot_see_or_set(monkeypatch):
    tea = call("buy", item="tea")
    follow_scripts(monkeypatch, [tea, tea, "Done."], [call("buy", item="tea", episode={}), tea, "Done."])
    trainer = chat_trainer(ROWS, spent, tools=[buy], config={"max_new_tokens": 300})
    (group,), scores = answers(trainer, ROWS, 2)
    assert "episode" not in trainer.tokenizer.decode(group.prompt.token_ids)
    assert results(group.rollouts[0]) == ["3", "4"] and "TypeError" in results(group.rollouts[1])[0]
    assert scores.by_reward == {"spent": [4, 3]} and group.prompt.columns == {"prices": {"tea": 3}}
    assert group.rollouts[0].episode.row["prompt"] == "Shop."


def test_an_annotation_may_be_text_or_optional():
    def look(place: str, context: "gw.Episode | None" = None): ...

    assert [*Toolbox([look]).schemas[0]["function"]["parameters"]["properties"]] == ["place"]


@pytest.mark.parametrize("config", [{}, {"reward_workers": 1}])
def test_every_kind_of_reward_can_name_the_episode(monkeypatch, config):
    async def slow(completion, episode):
        return episode.state["spent"]

    def batch(completions, episode):
        return [each.state["spent"] for each in episode]

    def group(prompt, completions, episode):
        return [each.state["spent"] for each in episode]

    def others(completions, **columns):
        return [3 * ("episode" not in columns)] * len(completions)

    follow_scripts(monkeypatch, [call("buy", item="tea"), "Done."])
    (step,) = chat_trainer(ROWS, [slow, batch, group, others], tools=[buy], config=config).train()
    assert step["reward"] == 12


def test_a_column_named_episode_wins_and_without_episodes_it_is_needed(monkeypatch):
    follow_scripts(monkeypatch, ["Done."])
    data = [{"prompt": "Shop.", "episode": 7}]
    assert chat_trainer(data, lambda completion, episode: episode, tools=[buy]).train()[0]["reward"] == 7
    with pytest.raises(gw.GroupwiseError, match="needs 'episode'"):
        chat_trainer(ROWS, spent)


class Counter:
    tools = ("add", "read")

    def __init__(self, step_size=1):
        self.step_size, self.is_closed = step_size, False

    def reset(self):
        self.count = 0

    def add(self, times: int, episode: gw.Episode) -> int:
        """Add to the count."""
        assert episode.environment is self
        self.count += times * self.step_size
        return self.count

    async def read(self) -> int:
        return self.count

    def close(self):
        self.is_closed = True


def test_an_environment_lists_its_methods_as_tools_and_a_reward_reads_it(monkeypatch, tmp_path):
    async def counted(completion, episode):
        return episode.environment.count * episode.environment.is_closed

    follow_scripts(monkeypatch, [call("add", times=2), call("read"), "Done."], [call("add", times=1), "Done."])
    config = {"output_dir": tmp_path, "max_new_tokens": 160}
    chat_trainer(ROWS, counted, tools=[buy], environment=partial(Counter, step_size=5), config=config).train()
    first, second = read_lines(tmp_path / "rollouts.jsonl")[0]["rollouts"]
    assert [each["content"] for each in first["messages"] if each["role"] == "tool"] == ["10", "10"]
    assert (first["rewards"]["counted"], second["rewards"]["counted"]) == (10, 5)
    assert "Counter.add" not in (tmp_path / "recipe.yaml").read_text()


def test_tools_that_cannot_be_offered_are_named():
    misspelt = type("Misspelt", (Counter,), {"tools": ("add", "raed")})
    with pytest.raises(gw.GroupwiseError, match="Misspelt.tools lists 'raed'"):
        chat_trainer(ROWS, length, environment=misspelt)
    stepping = type("Stepping", (Counter,), {"step": lambda self, action: (None, 0, True)})
    with pytest.warns(gw.GroupwiseWarning, match="pass that class"):
        chat_trainer(ROWS, length, environment=lambda: stepping())
