"""The command, and its page in a real browser."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from groupwise import GroupwiseError, Objective
from groupwise import rewards as built_in
from groupwise.cli.report import report
from groupwise.reporting.report import groups, success
from groupwise.reporting.report.conversation import completion_parts
from groupwise.reporting.report.curves import curves_of
from groupwise.reporting.report.paths import without_folders
from groupwise.reporting.run_folder import RunFolder
from tests.chats import chat_trainer, follow_scripts
from tests.envs.agents.policies import agent_trainer, answer_by, chatting, user
from tests.reporting.browser import drawn, search, settled
from tests.reporting.histories import DEMO
from tests.tiny import Echo, rows, tiny_trainer, vowels

MARKUP = "</script><script>alert(1)</script><img src=x onerror=alert(2)><!-- {{ 7 * 7 }} &lt;"
ESCAPES = "\x1b[31mred\x1b]0;title\x07\r\u202e é 😀"
NONE = "0 matching completions"
SPELLED = r"\x1b[31mred\x1b]0;title\x07\x0d\u202e é 😀"


def lines_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def data_of(file):
    return json.loads(re.search(r'id="data">(.*?)</script>', file.read_text(encoding="utf-8"))[1])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """24 groups in 6 batches of two steps. Those of even prompts are tied, and the weights do not move."""

    def odd(completion, number):
        return vowels(completion) if number % 2 else None

    def base(completion, number):
        return number

    folder, objective = tmp_path_factory.mktemp("runs") / "<b>still", Objective.preset("grpo", reward_weights=[2, 1])
    sizes = {"steps": 12, "prompts_per_batch": 4, "num_iterations": 2, "save_total_limit": 0, "shuffle_dataset": False}
    options = {"learning_rate": 1e-10, "evaluate": rows(2), "eval_steps": 6, "output_dir": folder}
    with pytest.warns(match="raise learning_rate"):
        tiny_trainer(data=rows(24), rewards=[odd, base], objective=objective, **sizes | options).train()
    return folder


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def sources(page):
    settled(page)
    return [int(text.split()[-1]) for text in page.locator(".group > .bar > .hint").all_inner_texts()]


def test_runs_are_compared_with_their_diagnosis(look, trained, run):
    (run / "metrics.jsonl").unlink()
    (run / "evaluations.jsonl").unlink()
    (run / "rollouts.jsonl").write_bytes(b"\0\0\n" + (run / "rollouts.jsonl").read_bytes())
    page = look(trained, DEMO, run, width=1440, height=700)
    faulty, healthy, starting = page.locator(".diagnosis").all_inner_texts()
    assert (
        starting == "Too early to tell\n\nNo step has ended yet.\n\nLeft out as unreadable: 1 line of rollouts.jsonl."
    )
    assert re.search(r"The weights are not moving\s*step 5\s+There was a gradient .* learning_rate=1e-10", faulty)
    assert healthy.startswith("It improved")
    rewards = [[step["reward"] for step in lines_of(each / "metrics.jsonl")] for each in (trained, DEMO)]
    assert drawn(page, "reward", "y")[::2] == [pytest.approx(each, rel=1e-5) for each in rewards]
    assert drawn(page, "reward", "x")[1] == [0, 6, 12]  # held out
    last = lines_of(trained / "metrics.jsonl")[-1]
    above = pytest.approx(last["eval/reward/high"] - last["eval/reward"], rel=1e-4)
    assert drawn(page, "eval/reward", "error_y.array[2]") == [above]
    differences = page.inner_text("#settings > .table")
    assert "learning_rate\t1e-10\t1.5e-05" in differences and "seed" not in differences

    page.locator("[data-metric=reward]").scroll_into_view_if_needed()
    end = page.locator("[data-metric=reward] .js-line").last.bounding_box()  # the demo's, which is nearly level
    at_step_3 = (end["x"] + end["width"] * 2 / 29, end["y"] + end["height"])
    page.mouse.move(*at_step_3)
    page.wait_for_selector(".hoverlayer :text('demo')")
    page.mouse.click(*at_step_3)
    page.wait_for_selector("#count:text-is('No groups are stored.')")
    assert (page.input_value("#run"), page.input_value("#step")) == ("1", "3")

    page.locator("[data-metric=reward]").scroll_into_view_if_needed()
    page.select_option("#axis", "tokens")
    page.locator(".run input").first.uncheck()
    page.wait_for_function("() => document.querySelector('[data-metric=reward]').data.length === 1")
    assert drawn(page, "reward", "x") == [[step["num_tokens"] for step in lines_of(DEMO / "metrics.jsonl")]]
    page.check("#smooth")
    assert drawn(page, "reward", "y")[1][1] == pytest.approx(sum(rewards[1][:3]) / 3, rel=1e-5)
    page.click("#more summary")
    page.locator("[data-metric=loss]").scroll_into_view_if_needed()
    page.wait_for_selector("[data-metric=loss] .trace")
    page.select_option("#run", "run")
    assert settled(page) == "4 of 24 groups, 16 completions"


def test_groups_are_browsed(look, trained):
    page = look(trained, height=500)
    assert (settled(page), sources(page)) == ("24 groups, 96 completions", [21, 22, 23, 24, 17, 18, 19, 20])
    stored = lines_of(trained / "rollouts.jsonl")[21]["rollouts"]
    want = sorted(((2 * each["rewards"]["odd"] + 21, each["advantage"]) for each in stored), reverse=True)
    shown = page.locator(".group").nth(1).locator(".reward, .advantage").all_inner_texts()
    got = [float(text.replace("\N{MINUS SIGN}", "-")) for text in shown]
    assert got == pytest.approx([number for pair in want for number in pair], rel=5e-3)
    first, second = (page.locator(".rollout").nth(n).bounding_box() for n in (0, 1))
    assert first["y"] == second["y"] and first["x"] + first["width"] < second["x"]

    page.click("#pager .next")
    page.wait_for_selector(".group:first-child h3:text-is('Step 7')")
    assert page.inner_text("#pager span") == "Page 2 of 3"
    page.select_option("#kind", "tied")
    page.select_option("#order", "lowest")
    assert sources(page) == list(range(1, 16, 2))
    page.select_option("#kind", "all")
    assert (search(page, "SAY XXX1"), sources(page)) == (f"3 of 24 groups, {NONE}, 3 matching prompts", [12, 16, 20])
    assert page.locator("mark").all_inner_texts() == ["say xxx1"] * 3
    assert (search(page, "say .*("), sources(page)) == (f"0 of 24 groups, {NONE}", [])
    assert (search(page, "say"), len(sources(page))) == (f"24 groups, {NONE}, 24 matching prompts", 8)

    page.locator("[data-metric=reward]").scroll_into_view_if_needed()
    box = page.locator("[data-metric=reward] .point").nth(1).bounding_box()  # of step 6, the second of its batch
    page.mouse.move(box["x"] + 4, box["y"] + 4)
    page.wait_for_selector(".hoverlayer :text('<b>still, held out')")
    page.clock.install()
    page.clock.pause_at(page.evaluate("Date.now() / 1000 + 600"))  # or a busy machine would part the two clicks
    page.mouse.dblclick(box["x"] + 4, box["y"] + 4)
    page.clock.run_for(1000)
    assert page.input_value("#step") == ""
    page.clock.resume()
    page.mouse.move(box["x"] + 5, box["y"] + 4)
    page.wait_for_selector(".hoverlayer :text('held out')")
    page.mouse.click(box["x"] + 5, box["y"] + 4)
    page.wait_for_selector(".group:first-child h3:text-is('Step 5')")
    assert sorted(sources(page)) == [9, 10, 11, 12]


@pytest.mark.real_model
@pytest.mark.filterwarnings("ignore::groupwise.GroupwiseWarning")
def test_an_agents_episode_shows_each_branch_and_how_it_ended(look, tmp_path, monkeypatch):
    def play(base_url, api_key):
        ask, example = chatting(base_url, api_key), {"role": "assistant", "content": "An example."}
        ask(user("Plan."))
        if "Yes" in ask(user(MARKUP), example, user("Sum up."))["content"]:
            return "the answer"
        raise ValueError(MARKUP)

    answer_by(monkeypatch, lambda _, number: "Yes." if number % 2 else "No.")
    agent_trainer(play, config={"output_dir": tmp_path / "run", "save_total_limit": 0}).train()
    best, failed = look(tmp_path / "run").locator(".rollout").all()
    assert best.locator(".part").all_text_contents() == [
        *("branch1 of 2", "turn 1Yes."),
        *("branch2 of 2", f"user{MARKUP}", "assistantAn example.", "userSum up.", "turn 2Yes."),
        "returnedthe answer",
    ]
    assert f"The agent raised ValueError: {MARKUP}" in failed.locator(".part.failure").text_content()


def test_episodes_stay_text_and_fit_a_phone(look, tmp_path, monkeypatch):
    def look_up(title: str):
        return f"found {MARKUP}{ESCAPES}" + "x" * 200

    def judged(completions, log_extra):
        log_extra(MARKUP, ["half \ud83d"] * len(completions))
        return [0.5] * len(completions)

    call = '<tool_call>\n{"name": "look_up", "arguments": {"title": "Emma"}}\n</tool_call>'
    follow_scripts(monkeypatch, [f"Let me see.{call} One moment.", MARKUP + ESCAPES], ["nice"])
    config = {"output_dir": tmp_path / "run", "save_total_limit": 0, "max_new_tokens": 300, "system_prompt": MARKUP}
    chat_trainer(rewards=[judged], tools=[look_up], environment=Echo, config=config).train()

    page = look(tmp_path / "run", width=375, height=600)
    long = page.locator(".rollout", has_text="Emma")
    assert long.locator(".part").evaluate_all(
        "(parts) => parts.map((part) => [part.classList[1], part.textContent])"
    ) == [
        ["assistant", "turn 1Let me see."],
        ["call", 'tool calllook_up{"title": "Emma"}'],
        ["after", "after the callOne moment."],
        ["tool", f"tool resultlook_upfound {MARKUP}{SPELLED}" + "x" * 200],
        ["assistant", f"turn 2reward {vowels(MARKUP + ESCAPES):.3g}{MARKUP}{SPELLED}"],
        ["user", "userheard " + "x" * 14],
    ]
    assert long.locator(".extra").text_content() == MARKUP + r"half \ud83d"
    assert page.text_content(".prompt .system pre").startswith(MARKUP)
    assert search(page, "one moment") == "1 group, 1 matching completion"
    assert search(page, "found </script>").startswith("1 group")
    assert page.locator(".tool mark").all_inner_texts() == ["found </script>"]
    search(page, "X")
    assert (long.locator(".tool mark").count(), long.locator(".tool pre").text_content()[-200:]) == (50, "x" * 200)
    page.click("#settings summary")
    assert MARKUP in page.inner_text("#settings")
    assert page.locator("main :is(script, img)").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_a_live_run_is_read_and_left_alone(run):
    for name in ("metrics.jsonl", "rollouts.jsonl"):
        (run / name).write_bytes((run / name).read_bytes()[:-20])
    writer = RunFolder(run)
    writer.claim()
    before = {file: (file.stat().st_size, file.stat().st_mtime_ns) for file in run.iterdir()}
    report([run])
    assert {file: (file.stat().st_size, file.stat().st_mtime_ns) for file in before} == before
    assert set(run.iterdir()) == {*before, run / "report.html"}
    writer.release()
    (shown,) = data_of(run / "report.html")
    assert (shown["curves"]["axes"]["step"][-1], len(shown["groups"]), shown["unreadable"]) == (11, 23, {})


def test_the_command_needs_no_torch_and_tells_runs_of_one_name_apart(tmp_path):
    for parent in "ab":
        shutil.copytree(DEMO, tmp_path / parent / "run")
    code = "import sys; sys.modules['torch'] = None; from groupwise.cli.main import main; main()"
    command = [sys.executable, "-c", code, "report", "a/run", "b/run", "b/../a/run/"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert re.match(r"a/run: It improved.*\nb/run: It improved.*\nWrote report.html \(", result.stdout), result.stderr
    assert [each["name"] for each in data_of(tmp_path / "report.html")] == ["a/run", "b/run"]


@pytest.mark.parametrize(("given", "text", "expected"), [
    ("absent", None, "There is no folder .*absent"),
    ("run/metrics.jsonl", None, "is a file. Name a run's folder: .*run"),
    (".", None, "is not a run, since it has no run.json. These are runs: .*run"),
    ("run", '{"format_version": 2}', "of format 2, which needs a later groupwise"),
    ("run", '{"format_version": 1, "versions"', "run.json is damaged"),
    ("run", '{"format_version": 1, "versions": {}, "recipe": {}}', "run.json is damaged"),
])  # fmt: skip
def test_what_is_not_a_run(run, given, text, expected):
    if text:
        (run / "run.json").write_text(text)
    with pytest.raises(GroupwiseError, match=expected):
        report([run.parent / given])
    assert not list(run.parent.rglob("*.html"))


def test_only_a_report_is_overwritten(run):
    report([DEMO], run / "report.html")
    report([run])
    assert data_of(run / "report.html")[0]["name"] == "run"
    for taken in (run / "metrics.jsonl", run):
        with pytest.raises(GroupwiseError, match="exists and is not a report"):
            report([run], taken)
    with pytest.raises(GroupwiseError, match="Cannot make .* --output"):
        report([run], run / "run.json/report.html")


def test_without_the_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    with pytest.raises(GroupwiseError, match=r"needs the package plotly.*pip install '.\[report\]'"):
        report([run])


def test_a_long_run_is_drawn_as_means():
    history = [{"step": n, "reward": n} | ({"rare": 1} if n == 5 else {}) for n in range(1, 4002)]
    curves = curves_of(history)
    assert (curves["axes"]["step"][:2], curves["axes"]["step"][-1]) == ([3, 6], 4001)
    assert (curves["values"]["reward"][:2], curves["values"]["rare"][:3]) == ([2, 5], [None, 1, None])


def test_entropy_that_was_not_measured_is_not_drawn(tmp_path):
    report([DEMO], tmp_path / "report.html")
    values = data_of(tmp_path / "report.html")[0]["curves"]["values"]
    assert None in values["entropy"]
    assert [each is None for each in values["entropy"]] == [each == 1 for each in values["frac_rows_skipped"]]


@pytest.mark.parametrize("call", [
    '<tool_call>\n{"name": "f", "arguments": {"x": "}"}}\n</tool_call>',
    '[TOOL_CALLS][{"name": "f", "arguments": {}}]',
    "<tool_call>\n<function=f>\n<parameter=x>\n1\n</parameter>\n</function>\n</tool_call>",
    "<tool_call>f\n<arg_key>x</arg_key>\n<arg_value>1</arg_value>\n</tool_call>",
])  # fmt: skip
def test_an_older_run_has_the_text_after_the_calls_of_its_last_turn(call):
    message = {"role": "assistant", "content": "Hm.", "tool_calls": [{"name": "f", "arguments": {}}]}
    for after, expected in (("", []), (' So {"name": 1}.', ['So {"name": 1}.'])):
        parts = completion_parts({"messages": [message], "completion": f"Hm.\n{call}{after}"})
        assert [part["text"] for part in parts] == ["Hm.", "{}", *expected]


@pytest.mark.parametrize(("text", "expected"), [
    ("/home/me/my data/rows.jsonl, line 3", "…/rows.jsonl, line 3"),
    ("data: '/home/m e/a.csv' -> '~/sets/b.csv'", "data: '…/a.csv' -> '…/b.csv'"),
    (r"Cannot read C:\Users\me\a.csv or /home/me/b.csv.", "Cannot read …/a.csv or …/b.csv."),
    ("org/model at http://host/v1/chat, 1 / 2 </a>", "org/model at http://host/v1/chat, 1 / 2 </a>"),
])  # fmt: skip
def test_local_folders_are_left_out(text, expected):
    assert without_folders(text) == expected


def test_solved_goes_by_the_built_in_rewards_that_check_an_answer():
    checking = {name for name in built_in.__all__ if hasattr(getattr(built_in, name), "check_row")}
    assert set(success.CHECK_ANSWERS) == checking


def test_text_that_looks_like_log_probs_is_kept(trained):
    group = lines_of(trained / "rollouts.jsonl")[0]
    group["rollouts"][0]["completion"] = text = '"logps": [1], "finish_reason"'
    assert json.loads(groups.read_group(json.dumps(group).encode()).text)["rollouts"][0]["parts"][0]["text"] == text
