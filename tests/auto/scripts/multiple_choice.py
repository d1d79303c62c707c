from transformers import AutoModelForMultipleChoice, AutoTokenizer, DataCollatorForMultipleChoice, Trainer


def train(name, rows, args):
    tokenizer = AutoTokenizer.from_pretrained(name)

    def with_choices(row):
        return tokenizer([row["question"]] * 2, [row["text"], "It rained"], truncation=True, max_length=20)

    rows = rows.map(with_choices, remove_columns=["question", "text"])
    model = AutoModelForMultipleChoice.from_pretrained(name)
    Trainer(model, args, DataCollatorForMultipleChoice(tokenizer), rows, processing_class=tokenizer).train()
    return model
