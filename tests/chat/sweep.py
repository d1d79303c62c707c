"""Random conversations through every chat template that TRL installs: `make sweep-templates`.

Each is held to the rule by `faults`, which knows only `apply_chat_template`. Every piece of text is a word of its own,
such as "W17", so that it can be followed into the rows.

    python -m tests.chat.sweep [--conversations N] [NAME ...]
"""

import argparse
import json
import random
import re
import sys
import warnings
from collections import Counter
from itertools import count, groupby, permutations

from hfpad import HfpadError, tasks
from hfpad.chat.stopping import stop_ids
from tests.chat.real_templates import names, real

_ARGUMENTS = {"type": "object", "properties": {"q": {"type": "string", "description": "What"}}, "required": ["q"]}
TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "Finds", "parameters": _ARGUMENTS}}]
_ODD = ["", "", "", " ", "\n", ' "ü\\', " 中文", " assistant"]


def conversation(seed):
    """Messages, tools and template variables."""
    rng, numbers = random.Random(seed), count()
    thinks, uses_tools = rng.choice([None, None, "reasoning_content", "tags"]), rng.random() < 0.5

    def text():
        return f"W{next(numbers)}_{rng.choice(_ODD)}"

    def reply(content):
        message = {"role": "assistant", "content": content, **({"weight": 0} if rng.random() < 0.15 else {})}
        if thinks == "tags" and rng.random() < 0.8:
            message["content"] = f"<think>\n{text()}\n</think>\n\n{content}"
        elif thinks and thinks != "tags" and rng.random() < 0.8:
            message[thinks] = text()
        return message

    messages = [{"role": "system", "content": text()}] if rng.random() < 0.3 else []
    for _ in range(rng.randint(1, 4)):
        messages.append({"role": "user", "content": text()})
        for _ in range(rng.choice([0, 1, 1, 2]) * uses_tools):
            ids = [f"id{next(numbers):07}" for _ in range(rng.choice([1, 1, 1, 2]))]
            calls = [
                {"id": n, "type": "function", "function": {"name": "look_up", "arguments": {"q": text()}}} for n in ids
            ]
            messages.append({**reply(text() if rng.random() < 0.2 else ""), "tool_calls": calls})
            messages += [{"role": "tool", "name": "look_up", "tool_call_id": n, "content": text()} for n in ids]
        messages.append(reply(text()))
    messages[-1].pop("weight", None)
    if uses_tools and "tool" in (roles := [message["role"] for message in messages]) and rng.random() < 0.2:
        messages = messages[: roles.index("tool")]
        messages[-1].pop("weight", None)
    options = rng.choice([{}, {}, {"enable_thinking": True, "thinking": True}, {"enable_thinking": False}])
    return messages, TOOLS if uses_tools else None, options


def words(value):
    return re.findall(r"W\d+_", value if isinstance(value, str) else json.dumps(value))


def renderings(tokenizer, messages, tools, options, **more):
    """What the template makes of messages in each form that means the same: as they are, as parts, and so on."""

    def with_text_arguments(call):
        return {
            **call,
            "function": {
                **call["function"],
                "arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False),
            },
        }

    def with_reasoning_key(message):
        match = re.fullmatch(r"<think>(.*)</think>\n*(.*)", message["content"], re.DOTALL)
        return {**message, "reasoning_content": match[1].strip("\n"), "content": match[2]} if match else message

    as_parts = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]
    as_text = [
        {**m, "tool_calls": [*map(with_text_arguments, m["tool_calls"])]} if "tool_calls" in m else m for m in messages
    ]
    for form in (messages, as_parts, as_text, [*map(with_reasoning_key, messages)]):
        try:
            yield tokenizer.apply_chat_template(form, tools=tools, tokenize=False, **options, **more)
        except Exception:
            continue


def run(tok, messages, tools, options, **settings):
    """The rows, the ledger, and the warnings."""
    mapper = tok.mapper(tasks.Chat(tools="tools", template_kwargs=options, **settings))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rows = mapper({"messages": [messages], "tools": [tools]}, [0])
    return rows, mapper.ledger, " ".join(str(warning.message) for warning in caught)


def targets(tok, rows):
    """For each run of targets, the text before it and its own."""
    for ids, labels in zip(rows["input_ids"], rows["labels"], strict=True):
        for is_target, places in groupby(range(len(ids)), lambda place, labels=labels: labels[place] != -100):
            if is_target:
                first, *others = places
                yield tok.decode(ids[:first]), tok.decode(ids[first : first + len(others) + 1])


def faults(tok, messages, tools=None, options=None):
    """How the rows of a conversation break the rule. Raises `HfpadError` if it is refused."""
    options, stock = options or {}, tok.tokenizer
    rows, ledger, warned = run(tok, messages, tools, options)
    runs, found = list(targets(tok, rows)), []
    chosen = [n for n, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight", 1)]
    trained = Counter(word for _, said in runs for word in words(said))
    found += [f"trains {word}" for word in trained.keys() - set(words([messages[n] for n in chosen]))]

    alone, stops = [], stop_ids(stock)
    for number in chosen:
        finished = next(renderings(stock, messages[: number + 1], tools, options), "")
        for word in words(messages[number]):
            if trained[word] != 1 and (trained[word] or word in finished or not ledger.fields_left_out):
                found.append(f"trains {word} {trained[word]} times")
        prompts = list(renderings(stock, messages[:number], tools, options, add_generation_prompt=True))
        for before, said in runs:
            if set(words(said)) & set(words(messages[number])):
                is_cut_short = "no room for reasoning" in warned and any(
                    prompt.startswith(before) for prompt in prompts
                )
                if before not in prompts and not is_cut_short:
                    found.append(f"message {number} follows {before[-80:]!r}, not its prompt {prompts[0][-80:]!r}")
                if stock.encode(said, add_special_tokens=False)[-1] not in stops:
                    found.append(f"message {number} ends in {said[-30:]!r}, which is no stop token")
        try:
            only = [{**message, "weight": int(n == number)} for n, message in enumerate(messages[: number + 1])]
            alone += targets(tok, run(tok, only, tools, options)[0])
        except HfpadError:
            pass
    if sorted(alone) != sorted(runs):
        found.append(f"differs from each reply alone: {set(alone) ^ set(runs)}")

    ends = [max(n for n, label in enumerate(labels) if label != -100) + 1 for labels in rows["labels"]]
    for (ids, end), (other, _) in permutations(zip(rows["input_ids"], ends, strict=True), 2):
        found += ["two rows could be one"] * (ids[:end] == other[:end])
    is_whole = set(words(messages)) <= set(words([*map("".join, runs)]))
    is_whole &= all(trained[word] for number in chosen for word in words(messages[number]))
    if is_whole and set(ledger.field_names) - {"tools"}:
        found.append(f"counts a loss that there is not: {warned}")
    return found


def outcome(name, seed):
    tok, (messages, tools, options) = real(name, all_special=seed % 3 == 2), conversation(seed)
    try:
        found = faults(tok, messages, tools, options)
    except HfpadError as error:
        if "cannot express" in str(error) and not any(renderings(tok.tokenizer, messages, tools, options)):
            return "the template raises", []
        return (
            ("nothing to train", []) if "the chat template leaves them out" in str(error) else ("FAULT", [str(error)])
        )
    return "FAULT" if found else "right", found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=names())
    parser.add_argument("--conversations", type=int, default=20, help="for each template")
    arguments, total = parser.parse_args(), Counter()
    for name in arguments.names:
        first = names().index(name) * 1000
        for seed in range(first, first + arguments.conversations):
            kind, found = outcome(name, seed)
            total[kind] += 1
            if found:
                print(f"{name}, conversation {seed}: {found[0][:400]}", flush=True)
    print(dict(total))
    return bool(total["FAULT"])


if __name__ == "__main__":
    sys.exit(main())
