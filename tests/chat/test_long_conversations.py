"""Tool loops, rated replies and very many turns, under a limit."""

import pytest

from hfpad import HfpadError, Policy, Truncation, Windows, tasks
from hfpad.chat import conversations
from hfpad.chat.rendering import Renderer
from tests.chat.helpers import calls, reply, result, said, user
from tests.chat.real_templates import real
from tests.chat.sweep import run, targets
from tests.chat.test_generating import prompt_ids
from tests.chat.test_shapes import SYSTEM, table
from tests.support import expects_losses

STEPS = [message for n in range(20) for message in (calls({"q": f"C{n}_"}), result(f"R{n}_"))]
LOOP = [SYSTEM, user("The task."), *STEPS, reply("Done.")]


def ids_of(name, messages, **options):
    return real(name).tokenizer.apply_chat_template(messages, **options)["input_ids"]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "gptoss", "glm4moe"])
@pytest.mark.parametrize("stride", [0, 150])
def test_windows_of_a_tool_loop_train_each_reply_once_after_the_task_and_the_result_it_answers(name, stride):
    messages = [*LOOP, user("Thanks."), reply("Welcome.")]
    limit = len(ids_of(name, LOOP[:12]))
    tok = real(name).with_policy(Policy(limit, windows=Windows(stride)))
    rows, ledger, _ = run(tok, messages, None, {})
    runs = list(targets(tok, rows))
    assert sorted(text for _, text in runs) == sorted(said(real(name), messages))
    for n, word in enumerate([*(f"C{n}_" for n in range(1, 20)), "Done."]):
        [before] = [before for before, text in runs if word in text]
        assert ("The task." in before, f"C{n}_" in before, f"R{n}_" in before) == (True, True, True)
    assert (max(rows["length"]) <= limit, ledger.tokens_dropped) == (True, 0)
    assert stride or name == "qwen3" or len(rows["length"]) <= 9


@expects_losses
@pytest.mark.parametrize("side", ["left", "middle"])
def test_a_tool_loop_loses_its_oldest_steps_and_keeps_the_task(side):
    kept = [*LOOP[:2], *LOOP[-7:]]
    tok = real("qwen2_5").with_policy(Policy(len(ids_of("qwen2_5", kept)) + 20, truncation=Truncation(side=side)))
    assert run(tok, LOOP, None, {})[0]["input_ids"] == [ids_of("qwen2_5", kept)]
    assert said(tok, LOOP) == said(real("qwen2_5"), kept)[1:]
    assert prompt_ids(tok, LOOP[:-1]) == ids_of("qwen2_5", kept[:-1], add_generation_prompt=True)
    with pytest.raises(HfpadError, match="for a single exchange or tool step"):
        said(tok.with_policy(Policy(60, truncation=Truncation(side=side))), LOOP)


@expects_losses
def test_the_rated_reply_stays():
    talk = [user("A?"), reply("a."), user("B?"), reply("b."), user("C?")]
    rows = [{"messages": [*talk, reply(text)], "prompt": talk, "reply": text, "y": y} for y, text in enumerate("xz")]
    expected = [ids_of("qwen2_5", [*talk[2:], reply(text)]) for text in "xz"]
    tok = real("qwen2_5").with_policy(Policy(len(expected[0])))
    for task in (tasks.Classification("messages", label="y"), tasks.Classification("prompt", text_pair="reply")):
        assert tok.prepare(table(*rows), task)["input_ids"][:] == expected


def thoughtful(exchanges):
    def exchange(n):
        step = [calls({"q": n}, reasoning_content="look"), result("7")] * (n % 5 == 2)
        return [user(f"Q{n}?"), *step, reply(f"A{n}.", reasoning_content="why " * (n % 4), weight=int(n % 7 != 3))]

    return [SYSTEM, *(message for n in range(exchanges) for message in exchange(n))]


POLICIES = [*({"truncation": Truncation(side=side)} for side in ("right", "left", "middle")), {"windows": Windows(50)}]


@pytest.mark.parametrize("policy", POLICIES)
def test_the_work_is_linear_under_a_template_that_rewrites_earlier_turns(policy, monkeypatch):
    sizes, plain = [], Renderer.plain
    monkeypatch.setattr(Renderer, "plain", lambda *a, **k: sizes.append(len(text := plain(*a, **k))) or text)

    def characters(exchanges):
        sizes.clear()
        run(real("qwen3").with_policy(Policy(400, **policy)), thoughtful(exchanges), None, {})
        return sum(sizes)

    assert characters(100) < 2.2 * characters(50)


@pytest.mark.parametrize(("name", "policy"), list(zip(["qwen3", "gptoss", "glm4_7", "qwen3"], POLICIES, strict=True)))
def test_that_gives_the_rows_and_the_ledger_of_making_every_row_first(name, policy, monkeypatch):
    tok = real(name).with_policy(Policy(700, **policy))
    messages = [*thoughtful(30), user("Z?", id=1), reply("z.", tool_plan="lost")]
    fast = run(tok, messages, None, {})
    monkeypatch.setattr(conversations, "_MOST_RENDERINGS", None)
    assert fast == run(tok, messages, None, {})
