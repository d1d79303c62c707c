from transformers import AutoModelForMaskedLM, AutoTokenizer, DataCollatorForLanguageModeling, Trainer


def train(name, rows, args):
    tokenizer = AutoTokenizer.from_pretrained(name)
    rows = rows.map(
        lambda rows: tokenizer(rows["text"], truncation=True, max_length=16, return_special_tokens_mask=True),
        batched=True,
        remove_columns=rows.column_names,
    )
    model = AutoModelForMaskedLM.from_pretrained(name)
    collator = DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.4)
    Trainer(model, args, collator, rows, processing_class=tokenizer).train()
    return model
