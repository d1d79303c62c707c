from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding, Trainer


def train(name, rows, args):
    tokenizer = AutoTokenizer.from_pretrained(name)
    rows = rows.map(
        lambda rows: tokenizer(rows["question"], rows["text"], truncation=True, max_length=24), batched=True
    )
    model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
    collator = DataCollatorWithPadding(tokenizer, pad_to_multiple_of=8)
    Trainer(model, args, collator, rows, processing_class=tokenizer).train()
    return model
